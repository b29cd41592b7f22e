#if defined(__CUDA_ARCH__) && __CUDA_ARCH__ / 100 != 8
#error "only for 8.x"
#endif
__global__ void on_ampere(int* out) { *out = 8; }
