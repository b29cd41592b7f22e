#include <cublas_v2.h>
#include <cuda.h>
#include <cuda_runtime_api.h>

extern "C" int start_driver() { return cuInit(0); }
extern "C" int synchronize() { return cudaDeviceSynchronize(); }
extern "C" int cublas_major() {
  int major = 0;
  cublasGetProperty(MAJOR_VERSION, &major);
  return major;
}
