"""torch's ops and torch's own `load` arguments, with the real torch."""

import shutil
from pathlib import Path

import pytest

STABLE_OP = """
#include <torch/csrc/stable/library.h>
static int64_t answer() { return ANSWER; }
STABLE_TORCH_LIBRARY(demo, m) { m.def("answer() -> int"); }
STABLE_TORCH_LIBRARY_IMPL(demo, CompositeExplicitAutograd, m) {
  m.impl("answer", TORCH_BOX(&answer));
}
"""


def test_the_extension_serves_until_its_sources_change(torch_user):
    user = torch_user
    user.write("demo/csrc/op.cpp", '#include "answer.h"\n' + STABLE_OP)
    user.declare(
        'op = kernels.add("op", "csrc/op.cpp", stable_abi="2.10", namespace="demo", '
        'extension="demo._C")'
    )
    user.run("setup.py", "build_ext", "--inplace", KERNELWRIGHT_BUILD_NATIVE=1)
    assert user.load("op", KERNELWRIGHT_NO_COMPILE=1) == "42 extension"
    older = user.explain("op", PYTHONPATH=user.torch_that_says("2.9.0", "12.8"))
    assert "no extension: it needs torch 2.10 or newer, and this is 2.9.0" in older

    user.write("demo/csrc/answer.h", "#define ANSWER 43\n")
    assert user.load("op") == "43 compile"
    assert "op: cache" in user.explain("op")
    assert "op: compile" in user.explain("op", PYTHONPATH=user.torch_that_says("2.12.0", "13.0"))
    shutil.rmtree(user.root / "demo/csrc")
    assert "op: extension" in user.explain("op")


@pytest.mark.slow
def test_load_takes_torchs_arguments(torch_user):
    torch_user.write("op.cpp", STABLE_OP)
    done = torch_user.code("""
        import torch
        from kernelwright.jit import load
        for _ in range(2):
            path = load(
                "op", ["op.cpp", "demo/csrc/fill.cu"], ["-DANSWER=9 -Wall"], ["-arch=sm_80"],
                build_directory="demo", is_python_module=False,
            )
        print(torch.ops.demo.answer(), path in torch.ops.loaded_libraries)
    """)
    assert done.stdout == "9 True\n"
    assert done.stderr.count("compiling op for 8.0+PTX (its nvcc flags)") == 1
    assert (torch_user.root / "demo/op.so").is_file()


@pytest.mark.slow
def test_load_inline_binds_functions(torch_user):
    code = """
        import torch
        from kernelwright.jit import load_inline
        module = load_inline(
            "inline", "at::Tensor twice(at::Tensor x) { return x * 2; } int five();",
            "__global__ void idle() {} int five() { return 5; }",
            functions={"twice": 'Says "twice".', "five": ""},
        )
        print(module.twice(torch.ones(1)).item(), module.five(), module.twice.__doc__.split()[-1])
    """
    assert torch_user.code(code).stdout == '2.0 5 "twice".\n'
    assert torch_user.code(code, KERNELWRIGHT_NO_COMPILE=1).stdout == '2.0 5 "twice".\n'


@pytest.mark.slow
def test_the_reference_kernels_compile_after_a_plain_install(torch_user, tmp_path):
    repository = Path(__file__).parents[3]
    copy = tmp_path / "checkout"
    for name in ("python", "csrc"):
        shutil.copytree(repository / name, copy / name, symlinks=True)
    for name in ("pyproject.toml", "setup.py", "README.md", "LICENSE"):
        shutil.copy(repository / name, copy)
    torch_user.code("import kernelwright.backend as b; b.build_wheel('out')", cwd=copy)
    shutil.unpack_archive(next(copy.glob("out/*-none-any.whl")), tmp_path / "site", "zip")
    shutil.rmtree(copy)
    code = """
        import torch, kernelwright_ops
        print(torch.ops.kernelwright_ops.rms_norm, kernelwright_ops._binary.served())
    """
    for route in ("compile", "cache"):
        done = torch_user.code(code, PYTHONPATH=tmp_path / "site")
        assert done.stdout.startswith(f"kernelwright_ops.rms_norm kernelwright_ops.ops: {route}")
