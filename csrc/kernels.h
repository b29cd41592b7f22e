// What the kernels offer to ops.cpp. The .cu files include nothing of torch, because nvcc would
// parse its headers again for every arch.
#pragma once

#include <cuda_runtime_api.h>

#include <cstdint>

namespace kernelwright {

enum class Dtype { Float32, Float16, BFloat16 };

// All arrays are contiguous and not empty. `weight` is [width] and the others are [rows, width].
struct RmsNorm {
  const void* x;
  const void* residual;  // null, like `sum`, when there is nothing to add
  const void* weight;
  void* y;
  void* sum;
  int64_t rows;
  int64_t width;
  float eps;
};

// `x` is [rows, 2 * width] and `y` is [rows, width], both contiguous and not empty.
struct SiluAndMul {
  const void* x;
  void* y;
  int64_t rows;
  int64_t width;
};

// Each queues a kernel on the current device. cudaGetLastError() tells whether that worked.
void launch(const RmsNorm& args, Dtype dtype, cudaStream_t stream);
void launch(const SiluAndMul& args, Dtype dtype, cudaStream_t stream);

}  // namespace kernelwright
