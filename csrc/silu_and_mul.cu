#include "kernels.h"
#include "pack.cuh"

namespace kernelwright {

constexpr int kThreads = 256;

__device__ inline float silu(float x) { return __fdividef(x, 1.0f + expf(-x)); }

// One thread for each pack of the output, so that every shape fills the device alike.
template <typename P>
__global__ void __launch_bounds__(kThreads) silu_and_mul_kernel(const SiluAndMul args) {
  const int64_t packs = args.width / P::size;
  const int64_t index = int64_t{blockIdx.x} * kThreads + threadIdx.x;
  const int64_t row = index / packs;
  if (row >= args.rows) return;

  const P gate = P::load(args.x, index + row * packs);
  const P up = P::load(args.x, index + (row + 1) * packs);
  P::of([&](int i) { return silu(gate[i]) * up[i]; }).store(args.y, index);
}

void launch(const SiluAndMul& args, Dtype dtype, cudaStream_t stream) {
  with_pack(dtype, args.width, {args.x, args.y}, [&](auto pack) {
    using P = decltype(pack);
    const int64_t blocks = ceil_div(args.rows * (args.width / P::size), kThreads);
    silu_and_mul_kernel<P><<<blocks, kThreads, 0, stream>>>(args);
  });
}

}  // namespace kernelwright
