// Registers a source's kernels with CUDA when one is first named, and has them compiled for that.
// The linker's --wrap leads each call that is listed at the end of this file through here.

#include <spawn.h>
#include <sys/socket.h>
#include <sys/wait.h>
#include <unistd.h>

#include <atomic>
#include <cerrno>
#include <cstdint>
#include <cstring>
#include <functional>
#include <mutex>
#include <stdexcept>
#include <string>
#include <unordered_map>
#include <vector>

extern "C" {
void** __cudaRegisterFatBinary(void*);
void __cudaRegisterFatBinaryEnd(void**);
void __cudaRegisterFunction(void**, const char*, char*, const char*, int, void*, void*, void*,
                            void*, int*);
void __cudaRegisterVar(void**, char*, char*, const char*, int, size_t, int, int);
}

namespace {

struct FatbinHeader {
  uint32_t magic;
  uint16_t version, header_bytes;
  uint64_t body_bytes;

  const char* body() const { return reinterpret_cast<const char*>(this) + header_bytes; }
};

// This is what nvcc's host code gives to __cudaRegisterFatBinary.
struct FatbinWrapper {
  int magic, version;
  const FatbinHeader* fatbin;
  void* unused;
};

const uint32_t kFatbinMagic = 0xBA55ED50;
const size_t kImageHeaderBytes = 64;

// Runs a command with this input, and returns all that it wrote. Its standard error is ours.
std::string Ask(std::vector<char*> command, const char* input, size_t input_bytes) {
  int ends[2];
  if (socketpair(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0, ends)) return strerror(errno);
  posix_spawn_file_actions_t actions;
  posix_spawn_file_actions_init(&actions);
  posix_spawn_file_actions_adddup2(&actions, ends[1], STDIN_FILENO);
  posix_spawn_file_actions_adddup2(&actions, ends[1], STDOUT_FILENO);
  command.push_back(nullptr);
  pid_t child;
  int error = posix_spawn(&child, command[0], &actions, nullptr, command.data(), environ);
  posix_spawn_file_actions_destroy(&actions);
  close(ends[1]);
  if (error) {
    close(ends[0]);
    return std::string(command[0]) + " can't be run: " + strerror(error) + ".";
  }
  for (size_t sent = 0; sent < input_bytes;) {
    ssize_t count = send(ends[0], input + sent, input_bytes - sent, MSG_NOSIGNAL);
    if (count < 0 && errno != EINTR) break;
    if (count > 0) sent += count;
  }
  shutdown(ends[0], SHUT_WR);
  std::string output;
  std::vector<char> chunk(1 << 16);
  while (ssize_t count = read(ends[0], chunk.data(), chunk.size())) {
    if (count < 0 && errno != EINTR) break;
    if (count > 0) output.append(chunk.data(), count);
  }
  close(ends[0]);
  while (waitpid(child, nullptr, 0) < 0 && errno == EINTR) continue;
  return output;
}

class Source {
 public:
  explicit Source(const FatbinWrapper& wrapper) : wrapper_(wrapper) {}

  // These are the calls by which the source's host code would have registered itself.
  std::vector<std::function<void(void**)>> registrations;

  void Load() {
    if (is_loaded_) return;
    std::lock_guard<std::mutex> lock(loading_);
    if (is_loaded_) return;
    fatbin_ = Compile();
    wrapper_.fatbin = reinterpret_cast<const FatbinHeader*>(fatbin_.data());
    void** handle = __cudaRegisterFatBinary(&wrapper_);
    for (const auto& registration : registrations) registration(handle);
    __cudaRegisterFatBinaryEnd(handle);
    is_loaded_ = true;
  }

 private:
  // The job is the one image of the next fatbin. It starts with the words of its command and the
  // text of its error, each of which ends in a null byte. An empty word ends the command.
  std::string Compile() const {
    const FatbinHeader* withheld = wrapper_.fatbin;
    auto job = reinterpret_cast<const FatbinHeader*>(withheld->body() + withheld->body_bytes);
    const char* next = job->body() + kImageHeaderBytes;
    std::vector<char*> command;
    for (; *next; next += strlen(next) + 1) command.push_back(const_cast<char*>(next));
    std::string error = ++next;
    next += error.size() + 1;

    std::string answer = Ask(command, next, job->body() + job->body_bytes - next);
    FatbinHeader header = {};
    answer.copy(reinterpret_cast<char*>(&header), sizeof header);
    if (header.magic != kFatbinMagic) throw std::runtime_error(error + "\n" + answer);
    if (header.header_bytes + header.body_bytes > answer.size()) throw std::runtime_error(error);
    return answer;
  }

  FatbinWrapper wrapper_;
  std::string fatbin_;
  std::mutex loading_;
  std::atomic<bool> is_loaded_{false};
};

// The source of each kernel and device variable, by its address on the host. It is filled while
// the library is loaded, and lasts as long as the process.
std::unordered_map<const void*, Source*>& Sources() {
  static auto sources = new std::unordered_map<const void*, Source*>;
  return *sources;
}

void Defer(void** handle, const void* address, std::function<void(void**)> registration) {
  auto source = reinterpret_cast<Source*>(handle);
  source->registrations.push_back(registration);
  Sources().emplace(address, source);
}

void Named(const void* address) {
  auto found = Sources().find(address);
  if (found != Sources().end()) found->second->Load();
}

void NamedFirstIn(const void* parameters) {
  if (parameters) Named(*static_cast<const void* const*>(parameters));
}

void AnyMayBeNamed() {
  for (const auto& each : Sources()) each.second->Load();
}

}  // namespace

#define HIDDEN extern "C" __attribute__((visibility("hidden")))

// The launch stubs of a deferred source call these in place of CUDA's own.

HIDDEN void** kernelwright_lazy__cudaRegisterFatBinary(void* wrapper) {
  return reinterpret_cast<void**>(new Source(*static_cast<FatbinWrapper*>(wrapper)));
}

HIDDEN void kernelwright_lazy__cudaRegisterFatBinaryEnd(void**) {}

HIDDEN void kernelwright_lazy__cudaUnregisterFatBinary(void**) {}

HIDDEN void kernelwright_lazy__cudaRegisterFunction(void** handle, const char* host, char* device,
                                                    const char* name, int threads, void* tid,
                                                    void* bid, void* block, void* grid, int* warp) {
  Defer(handle, host, [=](void** real) {
    __cudaRegisterFunction(real, host, device, name, threads, tid, bid, block, grid, warp);
  });
}

HIDDEN void kernelwright_lazy__cudaRegisterVar(void** handle, char* host, char* device,
                                               const char* name, int is_extern, size_t bytes,
                                               int is_constant, int is_global) {
  Defer(handle, host, [=](void** real) {
    __cudaRegisterVar(real, host, device, name, is_extern, bytes, is_constant, is_global);
  });
}

// All these calls take only integers, pointers and dim3, which x86-64 and aarch64 pass as words.
// So ten words carry any of them on. The real one is weak, as not every CUDA release has it.
#define WORDS void* a, void* b, void* c, void* d, void* e, void* f, void* g, void* h, void* i, void* j
#define WRAP(name, preparation)                       \
  extern "C" __attribute__((weak)) int __real_##name(WORDS); \
  HIDDEN int __wrap_##name(WORDS) {                   \
    preparation;                                      \
    return __real_##name(a, b, c, d, e, f, g, h, i, j); \
  }

WRAP(__cudaGetKernel, Named(b))
WRAP(cudaGetKernel, Named(b))
WRAP(cudaGetFuncBySymbol, Named(b))
WRAP(cudaLaunchKernel, Named(a))
WRAP(cudaLaunchKernel_ptsz, Named(a))
WRAP(cudaLaunchKernelExC, Named(b))
WRAP(cudaLaunchKernelExC_ptsz, Named(b))
WRAP(cudaLaunchCooperativeKernel, Named(a))
WRAP(cudaLaunchCooperativeKernel_ptsz, Named(a))
WRAP(cudaFuncGetAttributes, Named(b))
WRAP(cudaFuncGetName, Named(b))
WRAP(cudaFuncGetParamCount, Named(a))
WRAP(cudaFuncGetParamInfo, Named(a))
WRAP(cudaFuncSetAttribute, Named(a))
WRAP(cudaFuncSetCacheConfig, Named(a))
WRAP(cudaFuncSetSharedMemConfig, Named(a))
WRAP(cudaOccupancyAvailableDynamicSMemPerBlock, Named(b))
WRAP(cudaOccupancyMaxActiveBlocksPerMultiprocessor, Named(b))
WRAP(cudaOccupancyMaxActiveBlocksPerMultiprocessorWithFlags, Named(b))
WRAP(cudaOccupancyMaxActiveClusters, Named(b))
WRAP(cudaOccupancyMaxPotentialClusterSize, Named(b))
WRAP(cudaGetSymbolAddress, Named(b))
WRAP(cudaGetSymbolSize, Named(b))
WRAP(cudaMemcpyFromSymbol, Named(b))
WRAP(cudaMemcpyFromSymbol_ptds, Named(b))
WRAP(cudaMemcpyFromSymbolAsync, Named(b))
WRAP(cudaMemcpyFromSymbolAsync_ptsz, Named(b))
WRAP(cudaMemcpyToSymbol, Named(a))
WRAP(cudaMemcpyToSymbol_ptds, Named(a))
WRAP(cudaMemcpyToSymbolAsync, Named(a))
WRAP(cudaMemcpyToSymbolAsync_ptsz, Named(a))
WRAP(cudaGraphAddKernelNode, NamedFirstIn(e))
WRAP(cudaGraphKernelNodeSetParams, NamedFirstIn(b))
WRAP(cudaGraphExecKernelNodeSetParams, NamedFirstIn(c))
WRAP(cudaGraphAddMemcpyNodeToSymbol, Named(e))
WRAP(cudaGraphAddMemcpyNodeFromSymbol, Named(f))
WRAP(cudaGraphMemcpyNodeSetParamsToSymbol, Named(b))
WRAP(cudaGraphMemcpyNodeSetParamsFromSymbol, Named(c))
WRAP(cudaGraphExecMemcpyNodeSetParamsToSymbol, Named(c))
WRAP(cudaGraphExecMemcpyNodeSetParamsFromSymbol, Named(d))
// Where these name a kernel differs between CUDA's releases, or between the items of a list.
WRAP(cudaGraphAddNode, AnyMayBeNamed())
WRAP(cudaGraphAddNode_v2, AnyMayBeNamed())
WRAP(cudaGraphNodeSetParams, AnyMayBeNamed())
WRAP(cudaGraphExecNodeSetParams, AnyMayBeNamed())
WRAP(cudaLaunchCooperativeKernelMultiDevice, AnyMayBeNamed())
