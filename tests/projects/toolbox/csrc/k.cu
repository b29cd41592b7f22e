#include <cuda_runtime.h>

#include "answer.cuh"

__global__ void fill(int* out) { *out = kAnswer; }
extern "C" int from_k_cu() { return kAnswer; }
extern "C" int launch(int* out, cudaStream_t stream) {
  fill<<<1, 1, 0, stream>>>(out);
  return cudaGetLastError();
}
