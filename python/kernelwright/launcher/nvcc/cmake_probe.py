"""Give CMake the cell's archs when it asks which GPUs the machine has.

CMake finds what `CUDA_ARCHITECTURES native` means by running its compiler probe, and stops if
that sees no GPU. In a cell, the probe is compiled so that it sees one GPU for each of our archs.
"""

from __future__ import annotations

import os
from pathlib import Path

from kernelwright.arch.sets import ArchSet
from kernelwright.files import write_if_changed
from kernelwright.launcher.command_line import Argument, CommandLine
from kernelwright.launcher.settings import Settings

_PROBE = "CMakeCUDACompilerABI.cu"
_HEADER = """\
#include <cuda_runtime.h>
static const int cell_gpus[][2] = {%s};
static cudaError_t cell_gpu_count(int* count) {
  *count = sizeof(cell_gpus) / sizeof(cell_gpus[0]);
  return cudaSuccess;
}
static cudaError_t cell_gpu_properties(cudaDeviceProp* properties, int index) {
  properties->major = cell_gpus[index][0];
  properties->minor = cell_gpus[index][1];
  return cudaSuccess;
}
#undef cudaGetDeviceProperties
#define cudaGetDeviceProperties cell_gpu_properties
#define cudaGetDeviceCount cell_gpu_count
"""


def with_cell_gpus(line: CommandLine, settings: Settings) -> CommandLine:
    """Return the nvcc command, with the pretended GPUs if it compiles CMake's probe."""
    is_probe = [os.path.basename(source) for source in line.sources] == [_PROBE]
    if not (is_probe and settings.archs):
        return line
    capabilities = sorted(
        {arch.capability for arch in ArchSet.from_canonical(settings.archs).archs}
    )
    header = Path(settings.folder, "cell_gpus.h")
    rows = ", ".join(f"{{{major}, {minor}}}" for major, minor in capabilities)
    write_if_changed(header, _HEADER % rows)
    return line.plus([Argument.of("-include", str(header))])
