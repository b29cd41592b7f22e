#include <cstdint>

#include "../common/answer.cuh"

__global__ void fill(int* out) { *out = kAnswer; }
int64_t answer() { return kAnswer; }
