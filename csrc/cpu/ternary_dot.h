// The inner loop of ternary_linear, once for each instruction set.
#pragma once

#include <cstdint>
#include <vector>

namespace kernelwright {

// The sum of 4 * `bytes` codes, each times its two-bit field of `weights` (see ternary_call.h).
// `bytes` is a multiple of 16.
using TernaryDot = int32_t (*)(const uint8_t* weights, const int8_t* codes, int64_t bytes);

struct Isa {
  const char* name;
  TernaryDot dot;
};

// Those that this processor can run, fastest first.
const std::vector<Isa>& usable_isas();

}  // namespace kernelwright
