__device__ int twice(int x);
__global__ void call_twice(int* x) { *x = twice(*x); }
