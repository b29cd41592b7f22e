// The kernels as torch ops, on torch's stable ABI. Every output is new and contiguous.
#include <torch/csrc/stable/library.h>
#include <torch/csrc/stable/ops.h>

#include <tuple>
#include <vector>

#include "kernels.h"
#include "op_call.h"

namespace kernelwright {
namespace {

using torch::stable::new_empty;

// The test saves a trip through the dispatcher.
Tensor dense(const Tensor& tensor) {
  return tensor.is_contiguous() ? tensor : torch::stable::contiguous(tensor);
}

int64_t width_of(const Tensor& x) { return x.size(x.dim() - 1); }

// `residual` and `sum` are both null, or both dense.
Tensor normalize(const OpCall& call, const Tensor& x, const Tensor& weight, double eps,
                 const void* residual, void* sum) {
  const int64_t width = width_of(x);
  call.require_like_x("weight", weight);
  call.require(weight.dim() == 1 && weight.size(0) == width, "weight must have shape [", width,
               "] to match x's last dimension, but has ", ShapeOf{weight});
  call.require(eps >= 0, "eps must be zero or more, but is ", eps);

  Tensor y = new_empty(x, x.sizes());
  if (y.numel() == 0) return y;
  const Tensor dense_x = dense(x), dense_weight = dense(weight);
  call.run(RmsNorm{dense_x.const_data_ptr(), residual, dense_weight.const_data_ptr(),
                   y.mutable_data_ptr(), sum, y.numel() / width, width, static_cast<float>(eps)});
  return y;
}

Tensor rms_norm(const Tensor& x, const Tensor& weight, double eps) {
  return normalize(OpCall("rms_norm", x), x, weight, eps, nullptr, nullptr);
}

std::tuple<Tensor, Tensor> add_rms_norm(const Tensor& x, const Tensor& residual,
                                        const Tensor& weight, double eps) {
  const OpCall call("rms_norm", x);
  call.require_like_x("residual", residual);
  call.require(residual.sizes().equals(x.sizes()), "residual must have x's shape, ", ShapeOf{x},
               ", but has ", ShapeOf{residual});

  const Tensor dense_residual = dense(residual);
  Tensor sum = new_empty(x, x.sizes());
  const void* addend = dense_residual.const_data_ptr();
  return {normalize(call, x, weight, eps, addend, sum.mutable_data_ptr()), sum};
}

Tensor silu_and_mul(const Tensor& x) {
  const OpCall call("silu_and_mul", x);
  call.require(width_of(x) % 2 == 0, "x's last dimension must be even, but x has shape ",
               ShapeOf{x});

  std::vector<int64_t> shape = x.sizes().vec();
  const int64_t width = shape.back() /= 2;
  Tensor y = new_empty(x, shape);
  if (y.numel() == 0) return y;
  const Tensor dense_x = dense(x);
  call.run(SiluAndMul{dense_x.const_data_ptr(), y.mutable_data_ptr(), y.numel() / width, width});
  return y;
}

}  // namespace

STABLE_TORCH_LIBRARY(kernelwright_ops, m) {
  m.def("rms_norm(Tensor x, Tensor weight, float eps) -> Tensor");
  m.def("add_rms_norm(Tensor x, Tensor residual, Tensor weight, float eps) -> (Tensor, Tensor)");
  m.def("silu_and_mul(Tensor x) -> Tensor");
}

// For every backend, so that a CPU tensor gets our one-line error and not the dispatcher's page.
STABLE_TORCH_LIBRARY_IMPL(kernelwright_ops, CompositeExplicitAutograd, m) {
  m.impl("rms_norm", TORCH_BOX(&rms_norm));
  m.impl("add_rms_norm", TORCH_BOX(&add_rms_norm));
  m.impl("silu_and_mul", TORCH_BOX(&silu_and_mul));
}

}  // namespace kernelwright
