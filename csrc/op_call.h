// What every op does around its kernel: check the arguments, and launch where torch expects it.
#pragma once

#include <torch/csrc/stable/accelerator.h>
#include <torch/csrc/stable/tensor.h>

#include <sstream>
#include <stdexcept>
#include <string>

#include "kernels.h"

namespace kernelwright {

using torch::stable::Tensor;

// These two print a tensor's shape or device, and cost nothing unless a check fails.
struct ShapeOf {
  const Tensor& tensor;
};

struct DeviceOf {
  const Tensor& tensor;
};

inline std::ostream& operator<<(std::ostream& out, ShapeOf of) {
  out << '[';
  for (int64_t d = 0; d < of.tensor.dim(); ++d) out << (d ? ", " : "") << of.tensor.size(d);
  return out << ']';
}

inline std::ostream& operator<<(std::ostream& out, DeviceOf of) {
  if (of.tensor.is_cuda()) return out << "cuda:" << of.tensor.get_device_index();
  return out << (of.tensor.is_cpu() ? "cpu" : "another kind of device");
}

// One call of an op. Its first argument, `x`, decides the device and the dtype.
class OpCall {
 public:
  OpCall(const char* name, const Tensor& x) : name_(name), x_(x) {
    require(x.is_cuda(), "x must be on a CUDA device, but is on ", DeviceOf{x});
    require(x.dim() > 0, "x must have at least one dimension, but is a scalar");
    dtype_ = dtype_of(x);
  }

  template <typename... Words>
  void require(bool holds, const Words&... words) const {
    if (!holds) fail(words...);
  }

  void require_like_x(const char* argument, const Tensor& other) const {
    require(other.is_cuda() && other.get_device_index() == x_.get_device_index(), argument,
            " must be on x's device, ", DeviceOf{x_}, ", but is on ", DeviceOf{other});
    require(other.scalar_type() == x_.scalar_type(), argument, " must have x's dtype, ",
            x_.scalar_type(), ", but has ", other.scalar_type());
  }

  // Queues the kernel on x's device and that device's current stream. Our own copy of the CUDA
  // runtime follows the context that torch's guard makes current, but keeps its own last error.
  template <typename Args>
  void run(const Args& args) const {
    const auto device = x_.get_device_index();
    const torch::stable::accelerator::DeviceGuard guard(device);
    void* stream = nullptr;
    TORCH_ERROR_CODE_CHECK(aoti_torch_get_current_cuda_stream(device, &stream));
    launch(args, dtype_, static_cast<cudaStream_t>(stream));
    const cudaError_t error = cudaGetLastError();
    if (error != cudaSuccess) fail("the launch failed: ", cudaGetErrorString(error));
  }

 private:
  template <typename... Words>
  [[noreturn]] void fail(const Words&... words) const {
    std::ostringstream message;
    message << name_ << ": ";
    (message << ... << words);
    throw std::runtime_error(message.str());
  }

  Dtype dtype_of(const Tensor& x) const {
    using torch::headeronly::ScalarType;
    const ScalarType type = x.scalar_type();
    if (type == ScalarType::Float) return Dtype::Float32;
    if (type == ScalarType::Half) return Dtype::Float16;
    if (type == ScalarType::BFloat16) return Dtype::BFloat16;
    fail("x must be float32, float16 or bfloat16, but is ", type);
  }

  const char* name_;
  const Tensor& x_;
  Dtype dtype_;
};

}  // namespace kernelwright
