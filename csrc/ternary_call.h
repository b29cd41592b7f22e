// What the CPU's and the GPU's ternary_linear agree on.
//
// A weight of -1, 0 or 1 is stored as that plus one, in two bits. A row is cut into four quarters,
// and byte j holds weight j of each, the first quarter's in the lowest bits. Masking a vector of
// any length so gives weights that lie side by side in x.
#pragma once

#include "op_call.h"

namespace kernelwright {

// The new, empty result.
inline Tensor check_ternary_linear(const OpCall& call, const Tensor& x, const Tensor& weight,
                                   const Tensor& scales) {
  constexpr int64_t kMaxWidth = 1 << 20;  // keeps every sum within 32 bits
  const int64_t width = width_of(x);
  call.require(width % 64 == 0 && width > 0 && width <= kMaxWidth,
               "x's last dimension must be a multiple of 64, from 64 to ", kMaxWidth,
               ", but x has shape ", ShapeOf{x});
  call.require_tensor("weight", weight, ScalarType::Byte);
  call.require(weight.dim() == 2 && weight.size(1) == width / 4,
               "weight must have shape [outputs, ", width / 4,
               "], four weights to a byte, but has ", ShapeOf{weight});
  call.require_tensor("scales", scales, ScalarType::Float);
  call.require_shape("scales", scales, {weight.size(0)}, "to match weight's rows");
  return new_empty(x, with_width(x, weight.size(0)));
}

}  // namespace kernelwright
