#include <cfloat>

#include "kernels.h"
#include "rows.cuh"

namespace kernelwright {

constexpr int kThreads = 256;

template <typename Word, int kCount>
__global__ void __launch_bounds__(kThreads) block_copy_kernel(const KvBlockCopy args) {
  const Spread<kCount> mine(args.block_bytes / sizeof(Word));
  const int64_t layer = mine.row / args.copies;
  if (layer >= args.layers) return;

  const int64_t* pair = args.pairs + 2 * (mine.row - layer * args.copies);
  const int64_t from = pair[0], to = pair[1];
  if (from == -1 && to == -1) return;
  const bool in_cache = 0 <= from && from < args.blocks && 0 <= to && to < args.blocks;
  assert(in_cache && "kv_block_copy: a pair names a block that is not in the cache");

  Word* blocks = static_cast<Word*>(args.cache) + layer * args.blocks * mine.packs;
  Word words[kCount];
  mine.for_each([&](int k, int64_t column) { words[k] = blocks[from * mine.packs + column]; });
  mine.for_each([&](int k, int64_t column) { blocks[to * mine.packs + column] = words[k]; });
}

template <typename Word, int kCount>
static void copy_blocks(const KvBlockCopy& args, cudaStream_t stream) {
  const int64_t per_block = Spread<kCount>::threads_per_row(args.block_bytes / sizeof(Word));
  const unsigned grid = blocks_for(args.layers * args.copies * per_block, kThreads);
  block_copy_kernel<Word, kCount><<<grid, kThreads, 0, stream>>>(args);
}

void launch(const KvBlockCopy& args, cudaStream_t stream) {
  const uintptr_t offsets = reinterpret_cast<uintptr_t>(args.cache) | args.block_bytes;
  if (offsets % kWidestAccess == 0) return copy_blocks<uint4, 2>(args, stream);
  copy_blocks<uint8_t, 8>(args, stream);
}

// cpu/ternary_op.cpp has the same arithmetic, so that both devices give the same bits.
template <typename P>
__global__ void __launch_bounds__(kMaxThreads) quantize_kernel(const Quantize args) {
  HeldRow<P> held(args.rows, args.width);
  const auto read = [&](int64_t column) { return P::load(args.x, held.start + column); };

  // Magnitudes compare as their bits do, and then a NaN wins, which fmaxf would drop.
  unsigned largest = 0;
  held.first_pass(read, [&](const P& x, int64_t) {
#pragma unroll
    for (int i = 0; i < P::size; ++i) largest = max(largest, __float_as_uint(x[i]) & 0x7fffffffu);
  });
  largest = reduce_row(largest, [](unsigned a, unsigned b) { return max(a, b); });
  float scale = __fdiv_rn(__uint_as_float(largest), 127.0f);
  if (scale < FLT_MIN) scale = FLT_MIN;
  if (threadIdx.x == 0 && held.row < args.rows) args.scales[held.row] = scale;

  const float inverse = __frcp_rn(scale);
  held.second_pass(read, [&](const P& x, int64_t column) {
    const auto codes = Pack<int8_t, P::size>::of([&](int i) { return x[i] * inverse; });
    codes.store(args.codes, held.start + column);
  });
}

void launch(const Quantize& args, cudaStream_t stream) {
  with_pack(args.dtype, args.width, {args.x, args.codes}, [&](auto pack) {
    using P = decltype(pack);
    const dim3 block = block_for_rows<P>(args.width / P::size);
    quantize_kernel<P><<<blocks_for(args.rows, block.y), block, 0, stream>>>(args);
  });
}

template <typename P, int kCount>
__global__ void __launch_bounds__(kThreads) dequantize_kernel(const Dequantize args) {
  using Codes = Pack<int8_t, P::size>;
  const Spread<kCount> mine(args.width / P::size);
  if (mine.row >= args.rows) return;
  const int64_t start = mine.row * mine.packs;

  const float scale = args.scales[mine.row];
  Codes codes[kCount];
  mine.for_each([&](int k, int64_t column) { codes[k] = Codes::load(args.codes, start + column); });
  mine.for_each([&](int k, int64_t column) {
    P::of([&](int i) { return codes[k][i] * scale; }).store(args.x, start + column);
  });
}

void launch(const Dequantize& args, cudaStream_t stream) {
  with_pack(args.dtype, args.width, {args.codes, args.x}, [&](auto pack) {
    using P = decltype(pack);
    constexpr int kCount = P::size == 1 ? 8 : 2;
    const int64_t threads = args.rows * Spread<kCount>::threads_per_row(args.width / P::size);
    dequantize_kernel<P, kCount><<<blocks_for(threads, kThreads), kThreads, 0, stream>>>(args);
  });
}

}  // namespace kernelwright
