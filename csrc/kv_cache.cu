#include <cfloat>

#include "held_row.cuh"
#include "kernels.h"
#include "reduce.cuh"
#include "spread.cuh"

namespace kernelwright {

constexpr int kCopyThreads = 128;
constexpr int kWordsPerThread = 2;

// A thread's words are all in one block, a step apart, so that it looks up one pair.
template <typename Word>
__global__ void __launch_bounds__(kCopyThreads) block_copy_kernel(const KvBlockCopy args) {
  const int64_t length = args.block_bytes / sizeof(Word), step = ceil_div(length, kWordsPerThread);
  const int64_t copy = thread_index() / step, column = thread_index() - copy * step;
  const int64_t layer = copy / args.copies;
  if (layer >= args.layers) return;

  const int64_t* pair = args.pairs + 2 * (copy - layer * args.copies);
  const int64_t from = pair[0], to = pair[1];
  if (from == -1 && to == -1) return;
  const bool in_cache = 0 <= from && from < args.blocks && 0 <= to && to < args.blocks;
  assert(in_cache && "kv_block_copy: a pair names a block that is not in the cache");

  Word* blocks = static_cast<Word*>(args.cache) + layer * args.blocks * length + column;
  Word words[kWordsPerThread];
#pragma unroll
  for (int k = 0; k < kWordsPerThread; ++k) {
    if (column + k * step < length) words[k] = blocks[from * length + k * step];
  }
#pragma unroll
  for (int k = 0; k < kWordsPerThread; ++k) {
    if (column + k * step < length) blocks[to * length + k * step] = words[k];
  }
}

template <typename Word>
static void copy_blocks(const KvBlockCopy& args, cudaStream_t stream) {
  const int64_t per_block = ceil_div(args.block_bytes / sizeof(Word), kWordsPerThread);
  const unsigned grid = blocks_for(args.layers * args.copies * per_block, kCopyThreads);
  block_copy_kernel<Word><<<grid, kCopyThreads, 0, stream>>>(args);
}

void launch(const KvBlockCopy& args, cudaStream_t stream) {
  const uintptr_t offsets = reinterpret_cast<uintptr_t>(args.cache) | args.block_bytes;
  if (offsets % kWidestAccess == 0) return copy_blocks<uint4>(args, stream);
  copy_blocks<uint8_t>(args, stream);
}

// cpu/ternary_op.cpp has the same arithmetic, so that both devices give the same bits.
template <typename Row>
__global__ void __launch_bounds__(kMaxThreads) quantize_kernel(const Quantize args) {
  using T = typename Row::Item;
  Row held(args.rows, args.width);
  const T* x = static_cast<const T*>(args.x) + held.start;
  const auto read = [&](auto& pack, int column) { pack.load(x + column); };

  // Magnitudes compare as their bits do, and then a NaN wins, which fmaxf would drop.
  unsigned largest = 0;
  held.first_pass(read, [&](auto pack, int) {
#pragma unroll
    for (int i = 0; i < pack.size; ++i) largest = max(largest, __float_as_uint(pack[i]) << 1);
  });
  largest = reduce_row(largest, [](unsigned a, unsigned b) { return max(a, b); });
  float scale = __fdiv_rn(__uint_as_float(largest >> 1), 127.0f);
  if (scale < FLT_MIN) scale = FLT_MIN;
  if (threadIdx.x == 0 && held.row < args.rows) args.scales[held.row] = scale;

  const float inverse = __frcp_rn(scale);
  held.second_pass(read, [&](auto pack, int column) {
    using Codes = Pack<int8_t, decltype(pack)::size>;
    Codes::of([&](int i) { return pack[i] * inverse; }).store(args.codes + held.start + column);
  });
}

void launch(const Quantize& args, cudaStream_t stream) {
  with_row(args.dtype, args.width, [&](auto* row) {
    using Row = std::remove_pointer_t<decltype(row)>;
    const dim3 block = Row::block_for(args.width);
    quantize_kernel<Row><<<blocks_for(args.rows, block.y), block, 0, stream>>>(args);
  });
}

template <typename P, typename Share>
__global__ void __launch_bounds__(Share::threads) dequantize_kernel(const Dequantize args) {
  const Share mine(args.rows, args.width / P::size);
  const int8_t* first_codes = args.codes + mine.first * P::size;
  const float* first_scale = args.scales + mine.row;
  auto* x = static_cast<typename P::Item*>(args.x) + mine.first * P::size;

  Pack<int8_t, P::size> codes[Share::count];
  float scales[Share::count];
  mine.for_each([&](int k, int packs_on, int rows_on) {
    codes[k].load(first_codes + packs_on * P::size);
    scales[k] = first_scale[rows_on];
  });
  mine.for_each([&](int k, int packs_on, int) {
    P::of([&](int i) { return codes[k][i] * scales[k]; }).store(x + packs_on * P::size);
  });
}

void launch(const Dequantize& args, cudaStream_t stream) {
  with_pack(args.dtype, args.width, {args.codes, args.x}, [&](auto pack) {
    using P = decltype(pack);
    using Share = Spread<P::size == 1 ? 8 : 2>;
    const unsigned blocks = Share::blocks(args.rows, args.width / P::size);
    dequantize_kernel<P, Share><<<blocks, Share::threads, 0, stream>>>(args);
  });
}

}  // namespace kernelwright
