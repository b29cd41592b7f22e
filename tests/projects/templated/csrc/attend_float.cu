#include "attend.cuh"

bool attend_float(const Attention& work) { return attend<float, 16, 32, 48, 64, 80, 96>(work); }
