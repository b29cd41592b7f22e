#include "kernels.h"
#include "pack.cuh"
#include "reduce.cuh"

namespace kernelwright {

// A thread keeps this many packs in registers between the two passes, so that a row of up to
// kHeld * kMaxThreads packs is read once. Only the rest of a longer row is read again.
constexpr int kHeld = 4;
constexpr int kMinThreads = 128;

template <typename P, bool kAddResidual>
__global__ void __launch_bounds__(kMaxThreads) rms_norm_kernel(const RmsNorm args) {
  const int64_t row = int64_t{blockIdx.x} * blockDim.y + threadIdx.y;
  // Threads past the last row have nothing to read, but must still take part in the sum.
  const int64_t packs = row < args.rows ? args.width / P::size : 0;
  const int64_t start = row * packs;

  const auto read = [&](int64_t column) {
    const P x = P::load(args.x, start + column);
    if constexpr (kAddResidual) {
      const P residual = P::load(args.residual, start + column);
      return P::of([&](int i) { return x[i] + residual[i]; });
    } else {
      return x;
    }
  };

  P held[kHeld];
#pragma unroll
  for (int k = 0; k < kHeld; ++k) {
    const int column = threadIdx.x + k * blockDim.x;
    if (column < packs) held[k] = read(column);
  }
  const auto for_each_pack = [&](auto visit) {
#pragma unroll
    for (int k = 0; k < kHeld; ++k) {
      const int column = threadIdx.x + k * blockDim.x;
      if (column < packs) visit(held[k], column);
    }
#pragma unroll 1
    for (int64_t column = threadIdx.x + kHeld * blockDim.x; column < packs; column += blockDim.x) {
      visit(read(column), column);
    }
  };

  float squares = 0.0f;
  for_each_pack([&](const P& x, int64_t column) {
    if (kAddResidual) x.store(args.sum, start + column);
#pragma unroll
    for (int i = 0; i < P::size; ++i) squares += x[i] * x[i];
  });
  const float scale = rsqrtf(sum_over_row(squares) / args.width + args.eps);

  for_each_pack([&](const P& x, int64_t column) {
    const P weight = P::load(args.weight, column);
    P::of([&](int i) { return x[i] * scale * weight[i]; }).store(args.y, start + column);
  });
}

// Just enough threads to hold a row, and several rows to a block when they are short.
static dim3 block_for(int64_t packs) {
  const int64_t wanted = ceil_div(packs, kHeld);
  int threads = 1;
  while (threads < wanted && threads < kMaxThreads) {
    threads += threads < kWarpSize ? threads : kWarpSize;
  }
  return dim3(threads, ceil_div(kMinThreads, threads));
}

void launch(const RmsNorm& args, Dtype dtype, cudaStream_t stream) {
  const Arrays arrays = {args.x, args.residual, args.weight, args.y, args.sum};
  with_pack(dtype, args.width, arrays, [&](auto pack) {
    using P = decltype(pack);
    const auto kernel = args.residual ? rms_norm_kernel<P, true> : rms_norm_kernel<P, false>;
    const dim3 block = block_for(args.width / P::size);
    kernel<<<ceil_div(args.rows, block.y), block, 0, stream>>>(args);
  });
}

}  // namespace kernelwright
