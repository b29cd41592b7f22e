"""With no setting, a wheel that uses torch refuses another one, however its binaries are loaded."""

import sysconfig
import venv

import pytest
from uv import find_uv_bin

from kernelwright import process
from kernelwright.wheel.archive import open_wheel

# Only the stand-in for torch 2.11 has this symbol, and it is needed as soon as the library loads.
USES_TORCH = "namespace c10 { extern int of_2_11; } int* used = &c10::of_2_11;"
MODULE = """
    #include <Python.h>
    static PyModuleDef definition = {PyModuleDef_HEAD_INIT, "ext"};
    PyMODINIT_FUNC PyInit_ext() { return PyModule_Create(&definition); }
"""
TORCH = """
import ctypes

ctypes.CDLL(__path__[0] + "/libc10.so", ctypes.RTLD_GLOBAL)


class Ops:
    def load_library(self, path):
        try:
            ctypes.CDLL(path)
        except Exception as error:
            raise OSError("Could not load this library") from error


ops = Ops()
from . import version
"""
TIED = {"label": "cu130.torch2.11", "torch_abi": "tied"}
LOADS = [
    "import torch, ext",
    "import torch, pkg.ext",
    "import torch, space.inner.ext",
    "import torch; torch.ops.load_library('{site}/space/libops.so')",
    "import torch, ctypes; ctypes.CDLL('{site}/space/libops.so')",
    "import torch, importlib.util as u; u.module_from_spec(u.find_spec('ext'))",
]


class User:
    """A virtual environment with a stand-in for torch."""

    def __init__(self, shop, c10):
        self.c10, self.folder = c10, shop.path("env")
        venv.create(self.folder, symlinks=True)
        (self.site,) = self.folder.glob("lib/*/site-packages")
        (self.site / "torch").mkdir()
        (self.site / "torch/__init__.py").write_text(TORCH)

    def pip(self, *arguments):
        command = [find_uv_bin(), "pip", *arguments, "--no-config", "--offline", "--no-cache"]
        process.capture([*command, "--python", self.folder / "bin/python"], env={})

    def run(self, statement, torch="2.11.0", cuda="13.0", **variables):
        """Return the output of the statement, which is empty unless it fails."""
        (self.site / "torch/version.py").write_text(f"__version__ = {torch!r}\ncuda = {cuda!r}")
        (self.site / "torch/libc10.so").write_bytes(self.c10["2.11" in torch].read_bytes())
        command = [self.folder / "bin/python", "-Bc", statement.format(site=self.site)]
        return process.capture(command, env=variables, check=False).output


@pytest.fixture(scope="module")
def c10(shop):
    return {True: shop.library("namespace c10 { int of_2_11; }"), False: shop.library()}


@pytest.fixture(scope="module")
def library(shop):
    return shop.library(MODULE + USES_TORCH, f"-I{sysconfig.get_path('include')}")


@pytest.fixture(scope="module")
def wheel(shop, library, plain):
    files = dict.fromkeys(
        ["ext.so", "pkg/ext.so", "space/inner/ext.so", "space/libops.so"], library
    )
    files |= {"pkg/__init__.py": "", "pkg/libfree.so": plain}
    files["pkg/libgpu.so"] = shop.library(USES_TORCH, shop.library(name="libc10_cuda.so"))
    return shop.stamp(shop.wheel(files), **TIED)


@pytest.fixture(scope="module")
def user(shop, c10, wheel):
    user = User(shop, c10)
    user.pip("install", "--no-deps", wheel)
    return user


@pytest.mark.parametrize("statement", LOADS)
def test_every_way_to_load_names_both_versions_and_the_cure(user, statement):
    assert user.run(statement) == ""
    error = user.run(statement, "2.12.0").partition("\nImportError: pkg 0.1+cu130.torch2.11 ")[2]
    assert "Traceback" not in error
    assert all(words in error for words in ("torch 2.11.0", "torch 2.12.0", "Install torch==2.11"))
    assert "undefined symbol" in user.run(statement, "2.12.0", KERNELWRIGHT_GUARD="0")


@pytest.mark.parametrize("statement", ["import ext", "import ctypes as c; c.CDLL('{site}/ext.so')"])
def test_torch_need_not_be_imported_first(user, statement):
    assert "ImportError: pkg 0.1" in user.run(statement, "2.12.0")


def test_only_what_can_not_work_is_refused(user):
    load = "import torch, pkg, ctypes; ctypes.CDLL('{site}/pkg/%s')"
    assert user.run(load % "libfree.so", "2.12.0") == ""
    assert user.run(load % "ext.so", "2.11.1+cpu", None) == ""
    assert "needs torch==2.11.* for CUDA 13" in user.run(load % "libgpu.so", "2.11.0", "12.8")


def test_python_starts_without_the_check_and_a_fitting_torch_leaves_no_hook(user):
    assert user.run("import sys; assert not any('torch_check' in m for m in sys.modules)") == ""
    assert user.run("import sys; sys.addaudithook = None; import torch, pkg.ext") == ""


def test_a_package_checks_where_no_pth_file_is_read(shop, c10, wheel):
    user, target = User(shop, c10), shop.path("target")
    with open_wheel(wheel) as archive:
        archive.install(target)
    for statement in ("import torch, pkg.ext", "import torch, pkg, ext"):
        assert user.run(statement, PYTHONPATH=str(target)) == ""
        assert "ImportError: pkg 0.1" in user.run(statement, "2.12.0", PYTHONPATH=str(target))


def test_two_wheels_keep_apart_and_each_leaves_nothing_behind(shop, c10, wheel, library):
    user = User(shop, c10)
    before = set(user.site.iterdir())
    other = shop.wheel({"space/libother.so": library}, name="other.one")
    user.pip("install", "--no-deps", wheel, shop.stamp(other, torch_abi="tied", torch="2.12.0"))
    load_other = "import torch; torch.ops.load_library('{site}/space/libother.so')"
    assert user.run("import torch, ext") == ""
    assert "ImportError: other-one 0.1" in user.run(load_other)
    user.pip("uninstall", "pkg")
    assert "ImportError: other-one 0.1" in user.run(load_other)
    user.pip("uninstall", "other-one")
    assert set(user.site.iterdir()) == before


def test_the_stable_abi_refuses_only_a_torch_below_its_floor(shop, c10):
    links = shop.library(name="libc10_cuda.so")
    files = {"libops.so": shop.library("", links, "-Wl,-rpath,$ORIGIN")}
    user, built = User(shop, c10), shop.wheel(files)
    user.pip("install", "--no-deps", shop.stamp(built, torch_abi="stable", stable_abi="2.10"))
    (user.site / links.name).symlink_to(links)
    load = "import torch; torch.ops.load_library('{site}/libops.so')"
    assert user.run(load, "2.10.0", "12.8") == user.run(load, "3.0.0+cpu", None) == ""
    assert "needs torch>=2.10, but torch 2.9.1" in user.run(load, "2.9.1")


def test_an_init_file_for_a_newer_python_is_left_as_it_is(shop, library):
    source = "a syntax that is yet to come"
    wheel = shop.stamp(shop.wheel({"pkg/__init__.py": source, "pkg/ext.so": library}), **TIED)
    with open_wheel(wheel) as archive:
        assert archive.members["pkg/__init__.py"].read() == source.encode()


def test_the_real_torch_does_not_hide_the_error(shop, library, torch_env):
    built, site = shop.wheel({"libops.so": library}), shop.path("site")
    with open_wheel(shop.stamp(built, torch_abi="tied", torch="2.10.0")) as archive:
        archive.install(site)
    code = "import site; site.addsitedir('.'); import torch; torch.ops.load_library('libops.so')"
    error = process.capture([torch_env.python, "-c", code], env={}, cwd=site, check=False).stderr
    assert error.splitlines()[-2].startswith("ImportError: pkg 0.1+cu130 needs torch==2.10.*")
