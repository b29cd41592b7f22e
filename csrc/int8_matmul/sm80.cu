// With mma.sync, for every GPU from capability 8.0.
#include <cutlass/gemm/device/gemm.h>

#include "gemm.h"
#include "run.cuh"

namespace kernelwright {

using cutlass::gemm::GemmShape;
using cutlass::layout::ColumnMajor;
using cutlass::layout::RowMajor;

// Never scaled, so that the sums stay exact integers.
using Store = cutlass::epilogue::thread::LinearCombination<
    int32_t, 4, int32_t, int32_t, cutlass::epilogue::thread::ScaleType::Nothing>;

// Three stages take 72 KiB of shared memory, which every such GPU has.
using Gemm = cutlass::gemm::device::Gemm<
    int8_t, RowMajor, int8_t, ColumnMajor, int32_t, RowMajor, int32_t,
    cutlass::arch::OpClassTensorOp, cutlass::arch::Sm80, GemmShape<128, 256, 64>,
    GemmShape<64, 64, 64>, GemmShape<16, 8, 32>, Store,
    cutlass::gemm::threadblock::GemmIdentityThreadblockSwizzle<8>, 3>;

const char* launch_sm80(const Int8Matmul& args, cudaStream_t stream) {
  const auto [a, b, c, m, n, k] = args;
  return run<Gemm>({{m, n, k}, {a, k}, {b, k}, {c, n}, {c, n}}, stream);
}

}  // namespace kernelwright
