"""`install` mends what it safely can, and names the rest."""

from pathlib import Path

import pytest

KERNEL = '{}\n__global__ void k() {{}}\nextern "C" int value() {{ return {}; }}\n'
NEEDS_CMAKE = """
    version = subprocess.check_output(["cmake", "--version"])
    assert os.path.dirname(sys.executable) in __import__("shutil").which("cmake")
"""
SEVERAL = """
    modules = []
    if os.getenv("WANT_SMALL"):
        modules.append(Extension("demo.libsmall", ["small.cu"]))
    if os.getenv("WANT_MOST"):
        modules.append(Extension("demo.libk", ["k.cu", "more.cu"]))
    os.getenv("COLOUR")
"""
AT_RUN_TIME = """
    import pathlib
    def load():
        from torch.utils import cpp_extension
        source = str(pathlib.Path(__file__).with_name("op.cu"))
        return cpp_extension.load("lent_op", [source], is_python_module=False)
"""


@pytest.mark.parametrize(
    "steps",
    [
        'modules *= dict(a=os.getenv("DEMO_MODE", "")).get("a") == "gpu"',
        'modules *= "--fast_parts" in sys.argv\nmodules and sys.argv.remove("--fast_parts")',
    ],
)
def test_the_one_switch_for_every_kernel_is_found_by_running_the_script(user, extension, steps):
    user.install(extension("demo", steps=steps))
    assert user.value("demo") == 42


def test_several_switches_are_ranked_with_what_each_adds(user, extension):
    root = extension("demo", steps=SEVERAL, files={"small.cu": "", "more.cu": ""})
    said = user.install(root, status=1, code="no-kernels").stderr
    most, small = (line for line in said.splitlines() if "--set env." in line)
    assert "WANT_MOST=1" in most and "demo.libk" in most and "WANT_SMALL=1" in small
    assert "COLOUR" not in said


@pytest.mark.parametrize(("pattern", "code"), [("*.c", None), ("*.cu", "no-kernels")])
def test_host_code_alone_is_enough_unless_kernels_are_missed(user, project, pattern, code):
    script = f"""
        import glob, setuptools
        library = setuptools.Extension("libhost", sorted({{"host.c", *glob.glob({pattern!r})}}))
        setuptools.setup(name="host", version="1", py_modules=[], ext_modules=[library])
    """
    root = project(files={"setup.py": script, "host.c": "int value;"})
    user.install(root, "--set=torch-abi=none", status=int(bool(code)), code=code)
    assert user.packages == ([] if code else ["host==1"])


def test_a_published_wheel_serves_where_a_build_has_no_kernels_either(
    user, extension, publish, shelf, stand_in
):
    publish(extension("demo", steps="modules = []"))
    stand_in.publish("simple", "demo", "1.0", {"demo/__init__.py": "value = 4"})
    name = "demo-1.0-py3-none-any.whl"
    (shelf / name).write_bytes(stand_in.files[f"/simple/{name}"])
    assert "Compiling demo" in user.install("demo", "-f", shelf).stdout
    assert user.value("demo") == 4


def test_forgotten_standard_headers_are_included(user, extension):
    source = KERNEL.format("std::optional<int> unused;", "FLT_MAX > 1")
    user.install(extension("demo", files={"k.cu": source}))
    assert user.value("demo") == 1


def test_a_well_known_header_library_is_supplied(user, extension):
    source = KERNEL.format("#include <glm/glm.hpp>", "glm::ivec2(2, 3).y")
    user.install(extension("demo", files={"k.cu": source}))
    assert user.value("demo") == 3


def test_cmake_is_supplied(user, extension, tmp_path):
    (tmp_path / "bin").mkdir()
    user.install(extension("demo", steps=NEEDS_CMAKE), PATH=tmp_path / "bin")
    assert user.packages == ["demo==1.0"]


def test_a_removed_name_is_explained_and_a_patch_mends_it(user, extension, tmp_path):
    source = KERNEL.format("#include <cub/thread/thread_operators.cuh>", "cub::Max()(1, 5)")
    root = extension("demo", files={"k.cu": source})
    assert "CUDA 12.9" in user.install(root, status=1, code="compile-failed").stderr
    old = source.splitlines()[-1]
    hunk = f"@@ -3 +3 @@\n-{old}\n+{old.replace('cub::Max', 'cuda::maximum<>')}\n"
    (tmp_path / "fix.diff").write_text(f"--- a/k.cu\n+++ b/k.cu\n{hunk}")
    (tmp_path / "mine.toml").write_text('[package.demo]\npatches = ["fix.diff"]\n[package.dmeo]')
    assert "[package.dmeo]" in user.install(root, "--config", tmp_path / "mine.toml").stdout
    assert user.value("demo") == 5 and (root / "k.cu").read_text() == source


def test_a_package_that_compiles_at_run_time_gets_our_toolkit_from_run(
    user, extension, cli, tmp_path, torch_env
):
    files = {"demo/__init__.py": AT_RUN_TIME, "demo/op.cu": KERNEL.format("", 9)}
    root = extension("demo", steps="modules = []", files=files)
    assert "kernelwright run" in user.install(root).stdout
    script = "import ctypes, demo; raise SystemExit(ctypes.CDLL(demo.load()).value())"
    command = ["run", "--into", user.prefix, "--archs", "9.0", "--", "python", "-c", script]
    built = tmp_path / "built"
    variables = {"TORCH_EXTENSIONS_DIR": built, "CUDA_HOME": "/absent"}
    assert cli(*command, status=9, **variables).stdout == ""
    (library,) = built.rglob("*.so")
    cli("verify", library, "--archs", "9.0", "--torch", torch_env.torch.root)
    written = library.stat().st_mtime_ns
    cli(*command, status=9, **variables)
    assert library.stat().st_mtime_ns == written


def test_dispatch_on_a_tensors_old_type_compiles_again(user, project):
    source = """
        #include <ATen/Dispatch.h>
        #include <ATen/core/Tensor.h>
        __global__ void k() {}
        int size_of(const at::Tensor& x) {
          return AT_DISPATCH_FLOATING_TYPES(x.type(), "size", [] { return int(sizeof(scalar_t)); });
        }"""
    script = """
        from setuptools import setup
        from torch.utils.cpp_extension import BuildExtension, CUDAExtension
        setup(name="old", version="1", packages=["old"], cmdclass={"build_ext": BuildExtension},
              ext_modules=[CUDAExtension("old.libk", ["k.cu"])])"""
    root = project(files={"setup.py": script, "k.cu": source, "old/__init__.py": ""})
    assert "kernelwright/tensor_type.h" in user.install(root).stdout
    assert user.packages == ["old==1"]


def test_a_required_compilers_wheel_is_taken_although_it_ships_cuda_sources(
    user, extension, publish, shelf, stand_in, toolchain
):
    publish(extension("compiler"))
    library = Path(toolchain.host.link_flags[1])
    files = {"compiler/template.cu": "", "compiler/libown.so": library.read_bytes()}
    stand_in.publish("simple", "compiler", "1.0", files)
    name = "compiler-1.0-py3-none-any.whl"
    (shelf / name).write_bytes(stand_in.files[f"/simple/{name}"])
    said = user.install(extension("demo", requires=["compiler"]), "-f", shelf).stdout
    assert "Compiling compiler" not in said and (user.site / "compiler/template.cu").exists()
