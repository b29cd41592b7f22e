#include "kernels.h"
#include "rows.cuh"

namespace kernelwright {

template <typename P, bool kAddResidual>
__global__ void __launch_bounds__(kMaxThreads) rms_norm_kernel(const RmsNorm args) {
  HeldRow<P> held(args.rows, args.width);
  const int64_t start = held.start;

  float squares = 0.0f;
  held.first_pass(
      [&](int64_t column) {
        const P x = P::load(args.x, start + column);
        if constexpr (kAddResidual) {
          const P residual = P::load(args.residual, start + column);
          return P::of([&](int i) { return x[i] + residual[i]; });
        } else {
          return x;
        }
      },
      [&](const P& x, int64_t column) {
        if (kAddResidual) x.store(args.sum, start + column);
#pragma unroll
        for (int i = 0; i < P::size; ++i) squares += x[i] * x[i];
      });
  squares = reduce_row(squares, [](float a, float b) { return a + b; });
  const float scale = rsqrtf(squares / args.width + args.eps);

  held.second_pass(
      [&](int64_t column) { return P::load(kAddResidual ? args.sum : args.x, start + column); },
      [&](const P& x, int64_t column) {
        const P weight = P::load(args.weight, column);
        P::of([&](int i) { return x[i] * scale * weight[i]; }).store(args.y, start + column);
      });
}

void launch(const RmsNorm& args, cudaStream_t stream) {
  const auto run = [&](auto pack) {
    using P = decltype(pack);
    const auto kernel = args.residual ? rms_norm_kernel<P, true> : rms_norm_kernel<P, false>;
    const dim3 block = block_for_rows<P>(args.width / P::size);
    kernel<<<blocks_for(args.rows, block.y), block, 0, stream>>>(args);
  };
  with_pack(args.dtype, args.width, {args.x, args.residual, args.weight, args.y, args.sum}, run);
}

}  // namespace kernelwright
