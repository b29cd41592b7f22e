// Sums across the threads of a block.
#pragma once

namespace kernelwright {

constexpr int kWarpSize = 32;
constexpr int kMaxThreads = 1024;

__device__ inline float sum_over_lanes(float value, int lanes) {
#pragma unroll
  for (int step = kWarpSize / 2; step > 0; step /= 2) {
    if (step < lanes) value += __shfl_xor_sync(0xffffffffu, value, step);
  }
  return value;
}

// The sum over the threads that share this threadIdx.y. blockDim.x is a power of two or a multiple
// of the warp size, the block is whole warps, and each of its threads calls this exactly once.
__device__ inline float sum_over_row(float value) {
  value = sum_over_lanes(value, blockDim.x);
  if (blockDim.x <= kWarpSize) return value;

  __shared__ float warp_sums[kMaxThreads / kWarpSize];
  const int warps = blockDim.x / kWarpSize;
  const int lane = threadIdx.x % kWarpSize;
  float* row_sums = warp_sums + threadIdx.y * warps;
  if (lane == 0) row_sums[threadIdx.x / kWarpSize] = value;
  __syncthreads();
  return sum_over_lanes(lane < warps ? row_sums[lane] : 0.0f, kWarpSize);
}

}  // namespace kernelwright
