// Sizes of launches, and the check of an index that only the device can see.
#pragma once

// An index out of range must stop the kernel in a release build too, as it does in torch's own.
#undef NDEBUG
#include <cassert>
#include <cstdint>

namespace kernelwright {

constexpr int kWarpSize = 32;
constexpr int kMaxThreads = 1024;
constexpr int kWidestAccess = 16;

__host__ __device__ constexpr int64_t ceil_div(int64_t a, int64_t b) { return (a + b - 1) / b; }

// Enough blocks for `work`. A count too large for a grid becomes 0, which fails the launch.
inline unsigned blocks_for(int64_t work, int64_t per_block) {
  const int64_t blocks = ceil_div(work, per_block);
  return blocks <= INT32_MAX ? blocks : 0;
}

__device__ inline int64_t thread_index() { return int64_t{blockIdx.x} * blockDim.x + threadIdx.x; }

}  // namespace kernelwright
