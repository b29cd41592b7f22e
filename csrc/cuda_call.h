// Launches a kernel where torch expects it.
#pragma once

#include <cuda_runtime_api.h>
#include <torch/csrc/stable/accelerator.h>

#include "op_call.h"

#pragma GCC visibility push(hidden)  // as torch's stable classes are
namespace kernelwright {

class CudaCall : public OpCall {
 public:
  CudaCall(const char* op, const char* first_name, const Tensor& first)
      : OpCall(op, first_name, first) {
    require(first.is_cuda(), first_name, " must be on a CUDA device, but is on ", DeviceOf{first});
  }

  // Calls `queue` on the first argument's device, with that device's current stream. Our own copy
  // of the CUDA runtime follows the context that torch's guard makes current, but keeps its own
  // last error.
  template <typename F>
  void on_stream(F queue) const {
    const auto device = first().get_device_index();
    const torch::stable::accelerator::DeviceGuard guard(device);
    void* stream = nullptr;
    TORCH_ERROR_CODE_CHECK(aoti_torch_get_current_cuda_stream(device, &stream));
    queue(static_cast<cudaStream_t>(stream));
    const cudaError_t error = cudaGetLastError();
    if (error != cudaSuccess) fail("the launch failed: ", cudaGetErrorString(error));
  }

  template <typename Args>
  void run(const Args& args) const {
    on_stream([&](cudaStream_t stream) { launch(args, stream); });
  }
};

}  // namespace kernelwright
#pragma GCC visibility pop
