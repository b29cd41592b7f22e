__global__ void extra(float* x) { *x = no_such_name; }
