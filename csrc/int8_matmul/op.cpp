// int8_matmul as a torch op. Only a build with that feature has it.
#include <torch/csrc/stable/library.h>

#include "../cuda_call.h"
#include "gemm.h"

namespace kernelwright {
namespace {

using Launch = decltype(&launch_sm80);

#ifdef KERNELWRIGHT_WITH_INT8_MATMUL_SM90A
constexpr Launch kSm90a = launch_sm90a;
#else
constexpr Launch kSm90a = nullptr;
#endif

Launch launch_for(const OpCall& call, const Tensor& a, const std::string& kernel) {
  int major = 0;
  const cudaError_t error =
      cudaDeviceGetAttribute(&major, cudaDevAttrComputeCapabilityMajor, a.get_device_index());
  if (error != cudaSuccess) call.fail("the GPU can't be queried: ", cudaGetErrorString(error));
  call.require(major >= 8, "needs a GPU of capability 8.0 or newer, but has ", major, ".x");

  const Launch sm90a = major == 9 ? kSm90a : nullptr;
  if (sm90a && (kernel == "auto" || kernel == "sm90a")) return sm90a;
  if (kernel == "auto" || kernel == "sm80") return launch_sm80;
  call.fail("kernel is '", kernel, "', but this build on this GPU offers: auto ",
            sm90a ? "sm90a sm80" : "sm80");
}

Tensor int8_matmul(const Tensor& a, const Tensor& b, const std::string& kernel) {
  constexpr int64_t kMaxWidth = INT32_MAX / (128 * 128);  // keeps every sum within 32 bits
  const CudaCall call("int8_matmul", "a", a);
  call.require_tensor("a", a, ScalarType::Char);
  call.require_tensor("b", b, ScalarType::Char);
  const int64_t k = width_of(a);
  call.require(k % 16 == 0 && k > 0 && k <= kMaxWidth,
               "a's last dimension must be a multiple of 16, from 16 to ", kMaxWidth / 16 * 16,
               ", but a has shape ", ShapeOf{a});
  call.require(b.dim() == 2 && b.size(0) % 4 == 0 && b.size(1) == k, "b must have shape [n, ", k,
               "] with n a multiple of 4, but has ", ShapeOf{b});
  const int64_t m = a.numel() / k, n = b.size(0);
  call.require(m <= INT32_MAX && n <= INT32_MAX, "a and b must each have fewer than 2^31 rows");
  const Launch launch = launch_for(call, a, kernel);

  Tensor c = new_empty(a, with_width(a, n), ScalarType::Int);
  if (c.numel() == 0) return c;
  const Tensor dense_a = dense_and_aligned(a), dense_b = dense_and_aligned(b);
  const Int8Matmul args{items_of<int8_t>(dense_a),    items_of<int8_t>(dense_b),
                        mutable_items_of<int32_t>(c), static_cast<int>(m),
                        static_cast<int>(n),          static_cast<int>(k)};
  call.on_stream([&](cudaStream_t stream) {
    if (const char* objection = launch(args, stream)) call.fail("CUTLASS reports: ", objection);
  });
  return c;
}

}  // namespace

STABLE_TORCH_LIBRARY_FRAGMENT(kernelwright_ops, m) {
  m.def("int8_matmul(Tensor a, Tensor b, str kernel) -> Tensor");
}

STABLE_TORCH_LIBRARY_IMPL(kernelwright_ops, CompositeExplicitAutograd, m) {
  m.impl("int8_matmul", TORCH_BOX(&int8_matmul));
}

}  // namespace kernelwright
