// What the CUTLASS kernels offer to op.cpp.
#pragma once

#include <cuda_runtime_api.h>

#include <cstdint>

namespace kernelwright {

// c[m, n] = a[m, k] times the transpose of b[n, k]. Every row is contiguous and 16-byte aligned.
struct Int8Matmul {
  const int8_t* a;
  const int8_t* b;
  int32_t* c;
  int m;
  int n;
  int k;
};

// Each queues a kernel on the current device, and returns null, or what CUTLASS objects to.
const char* launch_sm80(const Int8Matmul& args, cudaStream_t stream);
const char* launch_sm90a(const Int8Matmul& args, cudaStream_t stream);

}  // namespace kernelwright
