#include <scale.h>

extern "C" int from_k_cpp() { return scaled(2); }
