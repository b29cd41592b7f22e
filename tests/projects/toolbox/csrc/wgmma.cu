__global__ void on_hopper() { asm volatile("wgmma.fence.sync.aligned;"); }
