"""Compare what `kernelwright verify --gpu native` says with what a real GPU does.

`build FOLDER` needs only nvcc, so wheels from several toolkits can share a folder. `run FOLDER`
launches each wheel's kernels. The cases are chosen for a GPU of capability 9.0.
"""

import argparse
import json
import os
import platform
import re
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

from kernelwright import process
from kernelwright.arch.sets import ArchSet
from kernelwright.environment import Environment
from kernelwright.text import table_text
from kernelwright.wheel.archive import Member, file_member, open_wheel, pack


class Case(NamedTuple):
    #: Of the sources of the two kernels.
    first: str
    second: str = ""
    flags: tuple[str, ...] = ()
    one_source: bool = False


CASES = {
    "native": Case("9.0"),
    "a_target": Case("9.0a"),
    "plain_and_a": Case("9.0;9.0a"),
    "ptx_only": Case("8.0-virtual"),
    "older_with_ptx": Case("7.5-virtual;8.6+PTX"),
    "a_target_ptx": Case("9.0a-virtual"),
    "zstd": Case("9.0", flags=("-Xfatbin=-compress-all", "--compress-mode=size")),
    "rdc_ptx": Case("8.0+PTX", flags=("-rdc=true",)),
    "older_only": Case("8.0;8.9"),
    "newer_with_ptx": Case("10.0+PTX"),
    "other_a_target": Case("10.0a+PTX"),
    "one_object_lacks": Case("9.0", "8.0"),
    "kernel_left_out": Case("8.0+PTX;9.0;10.0", flags=("-DLEAVE_OUT",), one_source=True),
}

SOURCE = """
#if !(defined(LEAVE_OUT) && __CUDA_ARCH__ == 900 && {number} == 2)
__global__ void kernel{number}(int* arch) {{
#ifdef __CUDA_ARCH_FEAT_SM90_ALL
  *arch = -__CUDA_ARCH__;
#elif defined(__CUDA_ARCH__)
  *arch = __CUDA_ARCH__;
#endif
}}
#endif
#ifndef __CUDA_ARCH__
extern "C" const char* launch{number}(int* arch) {{
  int* cell;
  cudaError_t error = cudaMalloc(&cell, sizeof(int));
  if (!error) {{ kernel{number}<<<1, 1>>>(cell); error = cudaGetLastError(); }}
  if (!error) error = cudaMemcpy(arch, cell, sizeof(int), cudaMemcpyDeviceToHost);
  return error ? cudaGetErrorName(error) : "";
}}
#endif
"""
LAUNCH = """
import ctypes, sys
library, arch = ctypes.CDLL(sys.argv[1]), ctypes.c_int()
for launch in (library.launch1, library.launch2):
    launch.restype = ctypes.c_char_p
    error = launch(ctypes.byref(arch)).decode()
    print(error or f"ran:{abs(arch.value) // 10}{'a' * (arch.value < 0)}")
"""


def build(name: str, folder: Path, nvcc: list[str], env: Environment) -> None:
    case = CASES[name]
    release = re.findall(r"release (\d+)\.(\d)", _output([*nvcc, "--version"], env))[0]
    stem, tag = f"{name}-1+cu{''.join(release)}", f"py3-none-linux_{platform.machine()}"
    texts = [SOURCE.format(number=number) for number in (1, 2)]
    with tempfile.TemporaryDirectory() as scratch:
        objects: list[str] = []
        library = Path(scratch, "k.so")
        for text, archs in zip(
            ["".join(texts)] if case.one_source else texts,
            (case.first, case.second or case.first),
            strict=False,
        ):
            source = Path(scratch, f"{len(objects)}.cu")
            source.write_text(text)
            objects.append(f"{source}.o")
            flags = [*case.flags, *ArchSet.from_canonical(archs).nvcc_flags(), "-Xcompiler=-fPIC"]
            _output([*nvcc, *flags, "-c", source, "-o", objects[-1]], env)
        _output([*nvcc, *flags, "-shared", *objects, "-o", library], env)
        members = {
            "k.so": file_member(library),
            f"{stem}.dist-info/METADATA": Member.of(b"Metadata-Version: 2.4\n"),
        }
        pack(folder / f"{stem}-{tag}.whl", members, env)


def compare(wheel: Path, env: Environment) -> list[str]:
    command = [sys.executable, "-m", "kernelwright", "verify", str(wheel), "--gpu=native", "--json"]
    done = process.capture(command, env=env.variables, check=False)
    if not done.stdout:
        raise SystemExit(done.stderr)
    said = json.loads(done.stdout)["gpus"][0]
    with tempfile.TemporaryDirectory() as scratch:
        launch: process.Command = [
            sys.executable,
            "-c",
            LAUNCH,
            _library_in(wheel, Path(scratch)),
        ]
        usual, without_ptx = (
            _output(launch, env, CUDA_CACHE_DISABLE="1", CUDA_DISABLE_PTX_JIT=off).split()
            for off in "01"
        )
    ran, native = (sum(w.startswith("ran") for w in words) for words in (usual, without_ptx))
    agrees = (said["native"], said["ptx"], said["cannot"]) == (native, ran - native, 2 - ran)
    results = (" ".join(dict.fromkeys(words)) for words in (usual, without_ptx))
    return [wheel.name.partition("-py3")[0], said["verdict"], *results, "yes" if agrees else "NO"]


def _output(command: process.Command, env: Environment, **more: str) -> str:
    return process.capture(command, env={**env.variables, **more}).stdout


def _library_in(wheel: Path, folder: Path) -> Path:
    with open_wheel(wheel) as archive:
        return archive.extract("k.so", folder / "k.so")


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("step", choices=["build", "run"])
    parser.add_argument("folder", type=Path)
    parser.add_argument("--nvcc", default="nvcc", help="with any options of its own")
    parser.add_argument("--case", action="append", choices=CASES)
    options, env = parser.parse_args(), Environment.current()
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        if options.step == "build":
            nvcc = options.nvcc.split()
            list(
                pool.map(lambda name: build(name, options.folder, nvcc, env), options.case or CASES)
            )
            return 0
        rows = list(pool.map(lambda each: compare(each, env), sorted(options.folder.glob("*.whl"))))
    print(table_text(["wheel", "verdict", "launch", "launch with PTX off", "agrees"], rows))
    return int(not rows or any(row[-1] != "yes" for row in rows))


if __name__ == "__main__":
    sys.exit(main())
