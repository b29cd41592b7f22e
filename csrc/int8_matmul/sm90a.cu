// With wgmma and the tensor memory accelerator, for capability 9.0 alone.
#include <cutlass/gemm/device/gemm_universal_adapter.h>

#include <cutlass/epilogue/collective/collective_builder.hpp>
#include <cutlass/gemm/collective/collective_builder.hpp>
#include <cutlass/gemm/kernel/gemm_universal.hpp>

#include "gemm.h"
#include "run.cuh"

namespace kernelwright {

using cutlass::arch::OpClassTensorOp;
using cutlass::arch::Sm90;
using cutlass::layout::ColumnMajor;
using cutlass::layout::RowMajor;
using Tile = cute::Shape<cute::_128, cute::_256, cute::_128>;
using Cluster = cute::Shape<cute::_2, cute::_1, cute::_1>;

// Computed in int32, so that the sums stay exact.
using Epilogue = cutlass::epilogue::collective::CollectiveBuilder<
    Sm90, OpClassTensorOp, Tile, Cluster, cutlass::epilogue::collective::EpilogueTileAuto, int32_t,
    int32_t, void, RowMajor, 4, int32_t, RowMajor, 4,
    cutlass::epilogue::TmaWarpSpecializedCooperative>::CollectiveOp;

using Stages =
    cutlass::gemm::collective::StageCountAutoCarveout<sizeof(Epilogue::SharedStorage)>;

using Mainloop = cutlass::gemm::collective::CollectiveBuilder<
    Sm90, OpClassTensorOp, int8_t, RowMajor, 16, int8_t, ColumnMajor, 16, int32_t, Tile, Cluster,
    Stages, cutlass::gemm::KernelTmaWarpSpecializedCooperative>::CollectiveOp;

using Gemm = cutlass::gemm::device::GemmUniversalAdapter<
    cutlass::gemm::kernel::GemmUniversal<cute::Shape<int, int, int>, Mainloop, Epilogue>>;

const char* launch_sm90a(const Int8Matmul& args, cudaStream_t stream) {
  const auto [a, b, c, m, n, k] = args;
  const auto rows_of = [](int64_t width) {
    return cute::make_stride(width, cute::_1{}, int64_t{0});
  };
  Gemm::Arguments arguments{cutlass::gemm::GemmUniversalMode::kGemm,
                            {m, n, k},
                            {a, rows_of(k), b, rows_of(k)},
                            {{}, nullptr, rows_of(n), c, rows_of(n)}};
  // Swizzling helps the cache, but pads each side to whole groups of tiles.
  arguments.scheduler.max_swizzle_size = m >= 4096 && n >= 4096 ? 8 : 1;
  return run<Gemm>(arguments, stream);
}

}  // namespace kernelwright
