#include <cuda_runtime_api.h>

extern "C" const char* error_name(int code) { return cudaGetErrorName(cudaError_t(code)); }
