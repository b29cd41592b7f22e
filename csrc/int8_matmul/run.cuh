// Runs a GEMM of either of CUTLASS's interfaces.
#pragma once

#include <cutlass/cutlass.h>

namespace kernelwright {

template <typename Gemm>
const char* run(const typename Gemm::Arguments& arguments, cudaStream_t stream) {
  if (Gemm::get_workspace_size(arguments) != 0) return "the kernel needs a workspace";
  cutlass::Status status = Gemm::can_implement(arguments);
  if (status == cutlass::Status::kSuccess) status = Gemm()(arguments, nullptr, stream);
  return status == cutlass::Status::kSuccess ? nullptr : cutlassGetStatusString(status);
}

}  // namespace kernelwright
