"""Every route takes its archs from the same sources in the same order, and reads them alike."""

import dataclasses
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest

from kernelwright import SharedLibrary, devices
from kernelwright.arch.lists import ArchSupport
from kernelwright.builder import compilers
from kernelwright.builder.context import Compilers
from kernelwright.cli import main
from kernelwright.cli import verify as verify_command
from kernelwright.companion import arch_request
from kernelwright.config import load_config
from kernelwright.config.switches import Switches
from kernelwright.develop import editable
from kernelwright.environment import Environment
from kernelwright.errors import ArchError
from kernelwright.extension import building
from kernelwright.install.sources.order import Order
from kernelwright.install.target.description import TargetEnvironment, cell_for
from kernelwright.jit.arch_choice import lacking, usual_request
from kernelwright.jit.build import warming
from kernelwright.jit.declarations import kernels_of
from kernelwright.project.companion_settings import Companion
from kernelwright.project.planning import MatrixOverrides, Project, plan_matrix
from kernelwright.record import BuildRecord
from kernelwright.toolchain.python import describe
from kernelwright.toolchain.torch import TorchInstall
from kernelwright.versions import Release
from kernelwright.wheel.archive import Member, pack

CUDA = Release(13, 0)
SUPPORT = ArchSupport(CUDA)
DEFAULT = "7.5;8.0;8.6;9.0;10.0;12.0+PTX"
DECLARATION = """
from kernelwright.jit import Kernels
kernels = Kernels("demo", __file__)
kernels.add("k", "k.cu", nvcc_flags={flags})
"""


@pytest.fixture(scope="module")
def target():
    torch = TorchInstall(Path("/torch"), "2.11.0+cu130", CUDA, None, True)
    found = describe(Path(sys.executable), Environment.current())
    return TargetEnvironment(**vars(dataclasses.replace(found, torch=torch)))


class Routes:
    """One project on one machine. Each public method returns the archs that a route builds."""

    def __init__(self, root, target, patch, settings="", given=None, variable="", gpus=()):
        self.root, self.target, self.patch, self.given, self.gpus = root, target, patch, given, gpus
        self.env = Environment({"TORCH_CUDA_ARCH_LIST": variable, "KERNELWRIGHT_HOME": str(root)})
        text = f'[tool.kernelwright]\nkernels = "_kernels.py"\n{settings}\n'
        (root / "pyproject.toml").write_text(text)
        (root / "_kernels.py").write_text(DECLARATION.format(flags=[]))
        (root / "k.cu").write_text("")
        (root / "setup.py").write_text("")
        found = [devices.Device("a GPU", capability) for capability in gpus]
        patch(devices, "find_gpus", lambda env: devices.Gpus(found, None))
        patch(compilers, "arch_support", lambda *_: SUPPORT)

    def cell(self):
        given = [self.given] if self.given else []
        choices = MatrixOverrides(cudas=[CUDA], pythons=[Release(3, 12)], archs=given)
        return plan_matrix(Project.at(self.root), choices, self.env).cells[0].archs

    def pip(self):
        found = Compilers(None, "a toolkit", None, None, Path())
        self.patch(building, "installed_compilers", lambda *_, **__: found)
        self.patch(building.LocalBuild, "on_machine", lambda context, *_: context.archs)
        extensions = [SharedLibrary("m", "k.cu")]
        return building._machine_build(extensions, load_config(self.root), Switches(self.env))

    def install(self):
        return cell_for(self.target, Project.at(self.root), self.given, self.env).archs

    def editable(self):
        class Chosen(Exception):
            pass

        def choose_and_stop(*arguments, **options):
            raise Chosen(cell_for(*arguments, **options).archs)

        self.patch(editable, "cell_for", choose_and_stop)
        with pytest.raises(Chosen) as stop:
            editable.install_editable(
                self.root, self.target, self.given, {}, self.env, Order(), system=False, debug=False
            )
        return stop.value.args[0]

    def jit(self):
        flags = [f"-gencode=arch=compute_{n},code=sm_{n}" for n in (self.given or "").split()]
        flags = [flag.replace(".", "") for flag in flags]
        (self.root / "_kernels.py").write_text(DECLARATION.format(flags=flags))
        (spec,) = kernels_of(self.root, load_config(self.root))
        in_use = self.gpus[0] if self.gpus else None
        machine = SimpleNamespace(
            device=in_use, devices=self.gpus, get=lambda n: self.env.get(n) or ""
        )
        return usual_request(spec, machine).resolve(SUPPORT)

    def kernel_cache(self):
        folder = self.root / "kernel-cache"
        folder.mkdir(exist_ok=True)
        given = {"archs": self.given} if self.given else {}
        companion = Companion.at(folder, load_config(folder), self.env, given)
        return arch_request(companion, self.env).resolve(SUPPORT)

    def warm(self):
        calls = []
        self.patch(
            warming, "warm", lambda specs, asked, *_, **__: calls.append((*specs, asked)) or []
        )
        assert main(["warm", str(self.root), "--archs", self.given]) == 0
        ((spec, request),) = calls
        archs = request.resolve(SUPPORT)
        # The next run must find this library enough.
        assert not lacking({"cuda": "13.0", "archs": str(archs)}, spec, request)
        return archs

    def verify(self):
        record = BuildRecord("c", "cu130", "13.0", "", "", "2.11.0", "13.0", "none", "3.12", "9.0")
        members = {"demo-1.dist-info/kernelwright.json": Member.of(record.to_json().encode())}
        wheel = pack(self.root / "demo-1-py3-none-any.whl", members, self.env)
        return verify_command._expected_archs(self.given, wheel, self.env)


@pytest.fixture
def routes(tmp_path, target, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return lambda **sources: Routes(tmp_path, target, monkeypatch.setattr, **sources)


#: Each source, best first, with what it is set to and the archs that it then gives.
SOURCES = {
    "given": ("8.0 9.0", "8.0;9.0"),
    "variable": ("7.5 9.0", "7.5;9.0"),
    "gpus": ([(9, 0)], "9.0"),
    "settings": ('archs = "8.6"', "8.6"),
}
LACKS = {
    "cell": {"variable", "gpus"},
    "pip": {"given"},
    "jit": set(),
    "install": set(),
    "editable": set(),
    "kernel_cache": {"gpus"},
}


@pytest.mark.parametrize("route", LACKS)
@pytest.mark.parametrize("unset", range(len(SOURCES) + 1))
def test_every_route_has_the_same_precedence(routes, route, unset):
    present = list(SOURCES)[unset:]
    build = getattr(routes(**{name: SOURCES[name][0] for name in present}), route)
    winner = next((name for name in present if name not in LACKS[route]), None)
    if winner is None and route in ("install", "editable"):
        with pytest.raises(ArchError) as refusal:
            build()
        assert refusal.value.code == "no-gpu"
    elif winner == "gpus" and route == "pip":
        assert str(build()) == "9.0+PTX"  # As from torch's own builder, since the wheel may travel.
    else:
        assert str(build()) == (SOURCES[winner][1] if winner else DEFAULT)


@pytest.mark.parametrize(
    ("route", "variable", "expected"),
    [
        ("install", "7.5", "7.5;9.0"),
        ("install", "8.0+PTX", "8.0+PTX;9.0"),
        ("install", "9.0a", "9.0a"),
        ("editable", "7.5", "7.5;9.0"),
        ("jit", "7.5", "7.5;9.0"),
        ("pip", "7.5", "7.5"),
    ],
)
def test_what_is_built_for_this_machine_runs_on_it(routes, route, variable, expected):
    assert str(getattr(routes(variable=variable, gpus=[(9, 0)]), route)()) == expected


@pytest.mark.parametrize("route", ["cell", "pip", "install", "warm", "kernel_cache", "verify"])
@pytest.mark.parametrize(
    ("settings", "text", "expected"),
    [
        ("", "sm_90a, 8.0+ptx", "8.0+PTX;9.0a"),
        ("", "hopper", "9.0+PTX"),
        ("", "H100, RTX 4090", "8.9;9.0"),
        ('archs = { hopper = "9.0a" }', "hopper", "9.0a"),
        ('archs = { ours = "ampere 9.0" }', "ours+PTX", "8.0;8.6+PTX;9.0+PTX"),
        ('ptx = "highest"', "8.0 9.0", "8.0;9.0+PTX"),
        ('ptx = "none"', "hopper", "9.0"),
        ("", "all-major", "7.5;8.0;9.0;10.0;11.0;12.0+PTX"),
    ],
)
def test_every_route_reads_a_list_alike(routes, route, settings, text, expected):
    source = "variable" if route == "pip" else "given"
    assert str(getattr(routes(settings=settings, **{source: text}), route)()) == expected


def test_the_choices_in_an_error_hold_no_empty_name(tmp_path):
    (tmp_path / "kernelwright.toml").write_text('archs = "9.0"')
    with pytest.raises(ArchError, match="Choose from: ada, "):
        load_config(tmp_path).arch_request("zzzz", "--archs").resolve()
