// For elementwise kernels over the packs of a matrix.
#pragma once

#include "grid.cuh"

namespace kernelwright {

// A block takes a run of packs, whatever rows they are in, so that every shape fills the device
// alike. Each thread has kCount of them, whose loads can all be in flight at once.
template <int kCount>
class Spread {
 public:
  static constexpr int count = kCount;
  static constexpr int threads = 128;

  static unsigned blocks(int64_t rows, int64_t packs) {
    return blocks_for(rows * packs, kCount * threads);
  }

  __device__ Spread(int64_t rows, int packs)
      : first(int64_t{blockIdx.x} * (kCount * threads) + threadIdx.x),
        row(first / packs),
        packs_(packs),
        left_(min(rows * packs - first, int64_t{kCount * threads})) {}

  // Calls `visit(k, packs_on, rows_on)` for this thread's packs. Counting from its first pack and
  // that pack's row keeps this in 32 bits, without which narrow packs can't keep up with memory.
  template <typename F>
  __device__ void for_each(F visit) const {
    const int rows_per_step = threads / packs_, columns_per_step = threads % packs_;
    int column = first - row * packs_, rows_on = 0;
#pragma unroll
    for (int k = 0; k < kCount; ++k) {
      if (k * threads < left_) visit(k, k * threads, rows_on);
      rows_on += rows_per_step;
      column += columns_per_step;
      if (column >= packs_) column -= packs_, ++rows_on;
    }
  }

  const int64_t first;  // counted from the start of the matrix
  const int64_t row;

 private:
  const int packs_, left_;
};

}  // namespace kernelwright
