#include "attend.cuh"

bool attend_half(const Attention& work) { return attend<__half, 16, 32, 48, 64, 80, 96>(work); }
