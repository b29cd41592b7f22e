#include "answer.cuh"

__global__ void made_kernel(int* out) { *out = kAnswer; }
extern "C" int made() { return kAnswer; }
