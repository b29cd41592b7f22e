// The floating-point types that the kernels take.
#pragma once

namespace kernelwright {

enum class Dtype { Float32, Float16, BFloat16 };

}  // namespace kernelwright
