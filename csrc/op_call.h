// The checks that every op makes on its arguments. Nothing here needs CUDA.
#pragma once

#include <torch/csrc/stable/ops.h>
#include <torch/csrc/stable/tensor.h>

#include <sstream>
#include <stdexcept>
#include <string>
#include <vector>

#include "dtype.h"

#pragma GCC visibility push(hidden)  // as torch's stable classes are
namespace kernelwright {

using torch::headeronly::ScalarType;
using torch::stable::new_empty;
using torch::stable::Tensor;
using Shape = std::vector<int64_t>;

// These two print a shape or a device, and cost nothing unless a check fails.
struct ShapeOf {
  torch::headeronly::IntHeaderOnlyArrayRef sizes;
  explicit ShapeOf(const Tensor& tensor) : sizes(tensor.sizes()) {}
  explicit ShapeOf(const Shape& shape) : sizes(shape) {}
};

struct DeviceOf {
  const Tensor& tensor;
};

inline std::ostream& operator<<(std::ostream& out, ShapeOf of) {
  out << '[';
  for (size_t d = 0; d < of.sizes.size(); ++d) out << (d ? ", " : "") << of.sizes[d];
  return out << ']';
}

inline std::ostream& operator<<(std::ostream& out, DeviceOf of) {
  if (of.tensor.is_cuda()) return out << "cuda:" << of.tensor.get_device_index();
  return out << (of.tensor.is_cpu() ? "cpu" : "another kind of device");
}

// The test saves a trip through the dispatcher.
inline Tensor dense(const Tensor& tensor) {
  return tensor.is_contiguous() ? tensor : torch::stable::contiguous(tensor);
}

// For kernels that only have 16-byte accesses. A new allocation is always aligned.
inline Tensor dense_and_aligned(const Tensor& tensor) {
  const Tensor result = dense(tensor);
  const bool aligned = reinterpret_cast<uintptr_t>(result.const_data_ptr()) % 16 == 0;
  return aligned ? result : torch::stable::clone(result);
}

inline int64_t width_of(const Tensor& x) { return x.size(x.dim() - 1); }

// x's shape without its last `dims` dimensions.
inline Shape leading_shape(const Tensor& x, int dims = 1) {
  return Shape(x.sizes().begin(), x.sizes().end() - dims);
}

inline Shape with_width(const Tensor& x, int64_t width) {
  Shape shape = leading_shape(x);
  shape.push_back(width);
  return shape;
}

template <typename T>
const T* items_of(const Tensor& tensor) {
  return static_cast<const T*>(tensor.const_data_ptr());
}

template <typename T>
T* mutable_items_of(const Tensor& tensor) {
  return static_cast<T*>(tensor.mutable_data_ptr());
}

// One call of an op. Its first argument decides the device.
class OpCall {
 public:
  OpCall(const char* op, const char* first_name, const Tensor& first)
      : op_(op), first_name_(first_name), first_(first) {
    require(first.dim() > 0, first_name, " must have at least one dimension, but is a scalar");
  }

  template <typename... Words>
  [[noreturn]] void fail(const Words&... words) const {
    std::ostringstream message;
    message << op_ << ": ";
    (message << ... << words);
    throw std::runtime_error(message.str());
  }

  template <typename... Words>
  void require(bool holds, const Words&... words) const {
    if (!holds) fail(words...);
  }

  // `other` is beside the first argument, and has this dtype.
  void require_tensor(const char* name, const Tensor& other, ScalarType type) const {
    require_beside(name, other);
    require(other.scalar_type() == type, name, " must have dtype ", type, ", but has ",
            other.scalar_type());
  }

  void require_like_first(const char* name, const Tensor& other) const {
    require_beside(name, other);
    require(other.scalar_type() == first_.scalar_type(), name, " must have ", first_name_,
            "'s dtype, ", first_.scalar_type(), ", but has ", other.scalar_type());
  }

  void require_shape(const char* name, const Tensor& other, const Shape& shape,
                     const char* reason) const {
    require(other.sizes().equals(shape), name, " must have shape ", ShapeOf{shape}, " ", reason,
            ", but has ", ShapeOf{other});
  }

  Dtype float_dtype(const char* name, ScalarType type) const {
    if (type == ScalarType::Float) return Dtype::Float32;
    if (type == ScalarType::Half) return Dtype::Float16;
    if (type == ScalarType::BFloat16) return Dtype::BFloat16;
    fail(name, " must be float32, float16 or bfloat16, but is ", type);
  }

  Dtype float_dtype() const { return float_dtype(first_name_, first_.scalar_type()); }

 protected:
  const Tensor& first() const { return first_; }

 private:
  void require_beside(const char* name, const Tensor& other) const {
    const bool beside = first_.is_cuda() && other.is_cuda()
                            ? other.get_device_index() == first_.get_device_index()
                            : first_.is_cpu() && other.is_cpu();
    require(beside, name, " must be on ", first_name_, "'s device, ", DeviceOf{first_},
            ", but is on ", DeviceOf{other});
  }

  const char* op_;
  const char* first_name_;
  const Tensor& first_;
};

}  // namespace kernelwright
#pragma GCC visibility pop
