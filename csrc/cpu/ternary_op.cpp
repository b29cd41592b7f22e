// ternary_linear on the CPU, and the op's schema.
#include <torch/csrc/stable/library.h>
#include <torch/headeronly/util/BFloat16.h>
#include <torch/headeronly/util/Half.h>

#include <algorithm>
#include <cfloat>
#include <cmath>

#include "../ternary_call.h"
#include "ternary_dot.h"

namespace kernelwright {
namespace {

struct QuantizedRow {
  std::vector<int8_t> codes;
  int32_t sum_of_codes = 0;
  float scale;
};

// The arithmetic of kv_cache.cu, so that both devices give the same bits.
template <typename T>
QuantizedRow quantize(const T* x, int64_t width) {
  float largest = 0.0f;
  for (int64_t i = 0; i < width; ++i) {
    const float size = std::fabs(static_cast<float>(x[i]));
    if (size > largest || std::isnan(size)) largest = size;
  }
  QuantizedRow row{std::vector<int8_t>(width), 0, largest / 127.0f};
  if (row.scale < FLT_MIN) row.scale = FLT_MIN;
  if (!std::isfinite(row.scale)) return row;

  const float inverse = 1.0f / row.scale;
  for (int64_t i = 0; i < width; ++i) {
    row.codes[i] = static_cast<int8_t>(std::rint(static_cast<float>(x[i]) * inverse));
    row.sum_of_codes += row.codes[i];
  }
  return row;
}

// All tensors are dense.
template <typename T>
void multiply(TernaryDot dot, const Tensor& x, const Tensor& weight, const Tensor& scales,
              const Tensor& y) {
  const int64_t width = width_of(x), bytes = width / 4, outputs = weight.size(0);
  std::vector<QuantizedRow> rows;
  for (int64_t start = 0; start < x.numel(); start += width) {
    rows.push_back(quantize(items_of<T>(x) + start, width));
  }

  const uint8_t* weights = items_of<uint8_t>(weight);
  const float* weight_scales = items_of<float>(scales);
  T* results = mutable_items_of<T>(y);
  constexpr int64_t kWeightsPerTask = 1 << 18;  // less is not worth waking a thread for
  const int64_t grain = std::max<int64_t>(1, kWeightsPerTask / x.numel());
  torch::stable::parallel_for(0, outputs, grain, [&](int64_t begin, int64_t end) {
    for (int64_t n = begin; n < end; ++n) {
      for (size_t r = 0; r < rows.size(); ++r) {
        const QuantizedRow& row = rows[r];
        // Each weight is stored one too high.
        const int32_t sum = dot(weights + n * bytes, row.codes.data(), bytes) - row.sum_of_codes;
        results[r * outputs + n] = static_cast<T>(sum * (row.scale * weight_scales[n]));
      }
    }
  });
}

// The names of the usable instruction sets, fastest first, with spaces between.
std::string cpu_isas() {
  std::string names;
  for (const Isa& isa : usable_isas()) names += (names.empty() ? "" : " ") + std::string(isa.name);
  return names;
}

TernaryDot dot_for(const OpCall& call, const std::string& name) {
  for (const Isa& isa : usable_isas()) {
    if (name == "auto" || name == isa.name) return isa.dot;
  }
  call.fail("isa is '", name, "', but this processor offers: auto ", cpu_isas());
}

Tensor ternary_linear(const Tensor& x, const Tensor& weight, const Tensor& scales,
                      const std::string& isa) {
  const OpCall call("ternary_linear", "x", x);
  call.require(x.is_cpu(), "this build has no kernel for x, which is on ", DeviceOf{x});
  const Dtype dtype = call.float_dtype();
  const TernaryDot dot = dot_for(call, isa);
  Tensor y = check_ternary_linear(call, x, weight, scales);
  if (y.numel() == 0) return y;

  const auto run = dtype == Dtype::Float32   ? multiply<float>
                   : dtype == Dtype::Float16 ? multiply<torch::headeronly::Half>
                                             : multiply<torch::headeronly::BFloat16>;
  run(dot, dense(x), dense(weight), dense(scales), y);
  return y;
}

}  // namespace

STABLE_TORCH_LIBRARY_FRAGMENT(kernelwright_ops, m) {
  m.def("ternary_linear(Tensor x, Tensor weight, Tensor scales, str isa) -> Tensor");
  m.def("cpu_isas() -> str");
}

// For every backend but those that bring their own, so that the others get a one-line error.
STABLE_TORCH_LIBRARY_IMPL(kernelwright_ops, CompositeExplicitAutograd, m) {
  m.impl("ternary_linear", TORCH_BOX(&ternary_linear));
  m.impl("cpu_isas", TORCH_BOX(&cpu_isas));
}

}  // namespace kernelwright
