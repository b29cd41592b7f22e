#include "kernels.h"
#include "rows.cuh"

namespace kernelwright {

constexpr int kThreads = 256;

__device__ inline float silu(float x) { return __fdividef(x, 1.0f + expf(-x)); }

template <typename P, int kCount>
__global__ void __launch_bounds__(kThreads) silu_and_mul_kernel(const SiluAndMul args) {
  const Spread<kCount> mine(args.width / P::size);
  if (mine.row >= args.rows) return;
  const int64_t start = mine.row * mine.packs;

  P gate[kCount], up[kCount];
  mine.for_each([&](int k, int64_t column) {
    gate[k] = P::load(args.x, 2 * start + column);
    up[k] = P::load(args.x, 2 * start + mine.packs + column);
  });
  mine.for_each([&](int k, int64_t column) {
    P::of([&](int i) { return silu(gate[k][i]) * up[k][i]; }).store(args.y, start + column);
  });
}

void launch(const SiluAndMul& args, cudaStream_t stream) {
  with_pack(args.dtype, args.width, {args.x, args.y}, [&](auto pack) {
    using P = decltype(pack);
    constexpr int kCount = P::size == 1 ? 8 : 1;
    const int64_t threads = args.rows * Spread<kCount>::threads_per_row(args.width / P::size);
    silu_and_mul_kernel<P, kCount><<<blocks_for(threads, kThreads), kThreads, 0, stream>>>(args);
  });
}

}  // namespace kernelwright
