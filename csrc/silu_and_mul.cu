#include "kernels.h"
#include "pack.cuh"
#include "spread.cuh"

namespace kernelwright {

__device__ inline float silu(float x) { return __fdividef(x, 1.0f + expf(-x)); }

template <typename P, typename Share>
__global__ void __launch_bounds__(Share::threads) silu_and_mul_kernel(const SiluAndMul args) {
  using T = typename P::Item;
  const int width = args.width;
  const Share mine(args.rows, width / P::size);
  const T* x = static_cast<const T*>(args.x) + mine.first * P::size + mine.row * width;
  T* y = static_cast<T*>(args.y) + mine.first * P::size;

  P gate[Share::count] = {}, up[Share::count] = {};
  mine.for_each([&](int k, int packs_on, int rows_on) {
    const T* gates = x + rows_on * width + packs_on * P::size;
    gate[k].load(gates);
    up[k].load(gates + width);
  });
  // Outside for_each, whose branches would keep these from overlapping.
#pragma unroll
  for (int k = 0; k < Share::count; ++k) {
    up[k] = P::of([&](int i) { return silu(gate[k][i]) * up[k][i]; });
  }
  mine.for_each([&](int k, int packs_on, int) { up[k].store(y + packs_on * P::size); });
}

void launch(const SiluAndMul& args, cudaStream_t stream) {
  with_pack(args.dtype, args.width, {args.x, args.y}, [&](auto pack) {
    using P = decltype(pack);
    using Share = Spread<P::size == 1 ? 16 : 1>;
    const unsigned blocks = Share::blocks(args.rows, args.width / P::size);
    silu_and_mul_kernel<P, Share><<<blocks, Share::threads, 0, stream>>>(args);
  });
}

}  // namespace kernelwright
