"""The same words mean the same archs in a cell, pip, `warm`, a kernel-cache wheel and `verify`."""

from types import SimpleNamespace

import pytest

from kernelwright.builder import installed_compilers
from kernelwright.cli import main
from kernelwright.cli import verify as verify_command
from kernelwright.companion import wheel as companion_wheel
from kernelwright.config import load_config
from kernelwright.environment import Environment
from kernelwright.errors import ArchError
from kernelwright.jit.arch_choice import lacking
from kernelwright.jit.build import compile_kernel, warming
from kernelwright.project.companion_settings import Companion
from kernelwright.project.planning import MatrixOverrides, Project, plan_matrix
from kernelwright.record import BuildRecord
from kernelwright.versions import Release
from kernelwright.wheel.archive import Member, pack

ENV = Environment({})
TOOLKIT = SimpleNamespace(release=Release(13, 0))
DECLARATION = """
from kernelwright.jit import Kernels
kernels = Kernels("demo", __file__)
kernels.add("k", "k.cu")
"""


def in_a_cell(root, text, patch):
    choices = MatrixOverrides(cudas=[TOOLKIT.release], pythons=[Release(3, 12)], archs=[text])
    return plan_matrix(Project.at(root), choices, ENV).cells[0].archs


def with_pip(root, text, patch):
    patch(installed_compilers, "nvcc_archs", lambda *_: None)
    env = Environment({"TORCH_CUDA_ARCH_LIST": text})
    return installed_compilers.requested_archs(TOOLKIT, env, config=load_config(root))


def with_warm(root, text, patch):
    calls = []
    patch(warming, "warm", lambda specs, request, *_, **__: calls.append((*specs, request)) or [])
    patch(compile_kernel, "nvcc_archs", lambda *_: None)
    assert main(["warm", str(root), "--archs", text]) == 0
    ((spec, request),) = calls
    compilers = SimpleNamespace(toolkit=TOOLKIT)
    archs = compile_kernel._archs(SimpleNamespace(spec=spec), request, compilers, ENV)
    # The next run must find this library enough.
    assert not lacking({"cuda": "13.0", "archs": str(archs)}, spec, request)
    return archs


def in_a_kernel_cache(root, text, patch):
    patch(companion_wheel, "nvcc_archs", lambda *_: None)
    folder = root / "kernel-cache"
    folder.mkdir()
    companion = Companion.at(folder, load_config(folder), ENV, {"archs": text})
    return companion_wheel._archs(companion, TOOLKIT, ENV)


def with_verify(root, text, patch):
    record = BuildRecord("c", "cu130", "13.0", "", "", "2.11.0", "13.0", "none", "3.12", "9.0")
    members = {"demo-1.dist-info/kernelwright.json": Member.of(record.to_json().encode())}
    wheel = pack(root / "demo-1-py3-none-any.whl", members, ENV)
    return verify_command._expected_archs(text, wheel, ENV)


@pytest.mark.parametrize("route", [in_a_cell, with_pip, with_warm, in_a_kernel_cache, with_verify])
@pytest.mark.parametrize(
    ("settings", "text", "expected"),
    [
        ("", "sm_90a, 8.0+ptx", "8.0+PTX;9.0a"),
        ("", "hopper", "9.0+PTX"),
        ('archs = { hopper = "9.0a" }', "hopper", "9.0a"),
        ('archs = { ours = "ampere 9.0" }', "ours+PTX", "8.0;8.6+PTX;9.0+PTX"),
        ('ptx = "highest"', "8.0 9.0", "8.0;9.0+PTX"),
        ('ptx = "none"', "hopper", "9.0"),
        ("", "all-major", "7.5;8.0;9.0;10.0;11.0;12.0+PTX"),
    ],
)
def test_every_route_gives_the_same_archs(tmp_path, monkeypatch, route, settings, text, expected):
    (tmp_path / "pyproject.toml").write_text(
        f'[tool.kernelwright]\nkernels = "_kernels.py"\n{settings}\n'
    )
    (tmp_path / "_kernels.py").write_text(DECLARATION)
    (tmp_path / "k.cu").write_text("")
    monkeypatch.chdir(tmp_path)
    assert str(route(tmp_path, text, monkeypatch.setattr)) == expected


def test_the_choices_in_an_error_hold_no_empty_name(tmp_path):
    (tmp_path / "kernelwright.toml").write_text('archs = "9.0"')
    with pytest.raises(ArchError, match="Choose from: ada, "):
        load_config(tmp_path).arch_request("zzzz", "--archs").resolve()
