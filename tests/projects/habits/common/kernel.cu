__global__ void bump(float* x) { x[threadIdx.x] += 1; }

extern "C" void launch(float* x) { bump<<<1, 32>>>(x); }
