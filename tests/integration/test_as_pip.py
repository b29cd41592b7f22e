"""A build sees what pip would see, in the folder, around it and in the variables."""

import json
import os
import re
import shutil
import subprocess
import sys
import venv
import zipfile

import pytest

from kernelwright.errors import InputError
from kernelwright.pipeline.dist import Dist
from kernelwright.pipeline.run import Run
from kernelwright.project.planning import MatrixOverrides, Project, plan_matrix
from kernelwright.provision.python_packages import uv

SETUP = """
import glob, os, shutil, subprocess, sys
from setuptools import Extension, find_packages, setup
options, version = dict(include_dirs=["generated", "defaults", "../../include"]), "1"
{script}
setup(name="p", version=version, packages=find_packages(), package_data={{"p": ["*.json"]}},
      ext_modules=[Extension("p.native", sorted(glob.glob("csrc/*.c*")), **options)])
"""
FILES = {
    ".gitignore": "generated/\n*.json\n*.pt\n*.so\nlib/\n_version.py",
    "kernelwright.toml": 'device-code = false\ntorch-abi = "none"',
    "p/__init__.py": "",
    "defaults/tune.h": "#ifndef TILE\n#define TILE 16\n#endif",
    "csrc/native.c": "#include <tune.h>\nint value(void) { return TILE; }",
}
IGNORED = {
    "generated/tune.h": "#define TILE 128",
    "p/table.json": "{}",
    "p/_version.py": "",
    "p/lib/__init__.py": "",
}
LARGE = 40 << 20


@pytest.fixture
def checkout(project, toolchain, torch_env):
    def make(script="", files=(), *, has_git=True):
        files = {**FILES, "setup.py": SETUP.format(script=script), **dict(files)}
        root = project(files=files, folder="top/bindings/py")
        if has_git:
            subprocess.run(["git", "init", "-q"], cwd=root, check=True)
        return root

    return make


@pytest.fixture
def user_env(tmp_path, torch_env):
    venv.create(tmp_path / "env", symlinks=True)
    (uv.site_dir(tmp_path / "env") / "torch.pth").write_text(str(torch_env.torch.site_dir))
    return tmp_path / "env"


def unpacked(root):
    (wheel,) = root.glob("dist/*/*.whl")
    with zipfile.ZipFile(wheel) as archive:
        archive.extractall(folder := root.parents[2] / os.urandom(4).hex())
    return folder


def value_in(site):
    (library,) = site.glob("p/native*.so")
    script = "import ctypes, sys; print(ctypes.CDLL(sys.argv[1]).value())"
    return int(subprocess.check_output([sys.executable, "-c", script, library]))


def test_ignored_files_are_used_and_data_is_copied_only_if_it_is_read(checkout, cli, tmp_path):
    script = 'assert os.stat("unread.pt").st_blocks == 0; open("used.pt", "a").write("more")\n'
    script += 'open("p/head.json", "w").write(open("used.pt").read(4))'
    root = checkout(script, IGNORED)
    for name in ("used.pt", "unread.pt"):
        (root / name).write_bytes(b"data".ljust(LARGE))
    cache = tmp_path / "cache"
    assert "again with used.pt." in cli("build", root, KERNELWRIGHT_CACHE_DIR=cache).stdout
    site = unpacked(root)
    assert value_in(site) == 128 and (site / "p/head.json").read_text() == "data"
    assert all((site / name).exists() for name in IGNORED if name.startswith("p/"))
    assert (root / "used.pt").stat().st_size == LARGE
    assert not list((cache / "work").iterdir())


def test_an_sdist_keeps_the_data_that_only_its_list_of_sources_names(checkout, cli):
    files = {"PKG-INFO": "", "p.egg-info/SOURCES.txt": "p/table.csv", "p/table.csv": ""}
    script = "import functools; setup = functools.partial(setup, include_package_data=True)"
    root = checkout(script, files, has_git=False)
    cli("build", root)
    assert (unpacked(root) / "p/table.csv").exists()


@pytest.mark.parametrize(
    ("script", "code", "is_blamed"),
    [
        ('assert os.path.exists("deps/cutlass/a.h"), "cutlass is missing"', "script-failed", True),
        ("1 / 0", "script-failed", False),
        ("", "header-not-searched", False),
        ('options["include_dirs"] = ["deps/cutlass"]', "header-not-searched", True),
    ],
)
def test_an_empty_submodule_is_blamed_only_if_it_can_be_the_cause(
    checkout, cli, script, code, is_blamed
):
    files = {".gitmodules": "path = deps/cutlass", "csrc/native.c": "#include <cuda_fp16.h>"}
    said = cli("build", checkout(script, files, has_git=False), status=1).output
    assert f"Error code: {code}" in said
    assert ("git+URL" in said.partition("Failed")[2]) == is_blamed


def test_a_release_names_the_ignored_files_that_the_build_reads(checkout, environment, refused):
    root = checkout('open("p/_version.py", "w").close()', {**IGNORED, "notes.json": ""})
    project = Project.at(root)
    (cell,) = plan_matrix(project, MatrixOverrides(), environment).cells
    with refused(InputError, "ignored-files") as caught:
        Run(project, Dist(root / "dist"), environment).require_committed(cell)
    assert re.search(
        r"\w generated/tune.h, p/lib/__init__.py, p/table.json, \w+ ", caught.value.message
    )


def test_no_change_outside_the_project_leaves_a_stale_wheel(checkout, cli, project):
    script = """
sys.path.insert(0, "../../common")
import flags
parts = [os.environ["NUM_COLOR_CHANNELS"], flags.VALUE, os.path.exists("../../marker")]
options["define_macros"] = [("SCRIPT", str(sum(map(int, parts))))]
version = subprocess.check_output("../../date", text=True).strip()
options.update(libraries=["near"], library_dirs=[os.path.realpath("../../libs")])
if not os.path.exists("../../libs/swapped"):
    import atexit
    atexit.register(subprocess.run, "cp -p next.h outside.h; touch ../libs/swapped", shell=True,
                    cwd=os.path.realpath("../../include"))
"""
    source = (
        "#include <outside.h>\nint near(void);\nint value(void) { return SCRIPT + H + near(); }"
    )
    root = checkout(script, {"csrc/native.c": source}, has_git=False)
    outside = {"common/flags.py": "VALUE = 0", "date": "#!/bin/sh\necho 1", "libs/far.c": ""}
    outside |= {"include/outside.h": "#define H 0", "include/next.h": "#define H 8"}
    top = project(files=outside, folder="top")
    (top / "date").chmod(0o755)
    shutil.copystat(top / "include/outside.h", top / "include/next.h")

    def library(name, body, *more):
        (top / f"libs/{name}.c").write_text(f"int far(void); int {name}(void) {{ return {body}; }}")
        command = ["cc", "-shared", "-fPIC", f"{name}.c", "-o", f"lib{name}.so", *more]
        subprocess.run(command, cwd=top / "libs", check=True)

    def built(channels):
        said = cli("build", root, NUM_COLOR_CHANNELS=channels).stdout
        return value_in(unpacked(root)), "unchanged" in said

    library("far", 0)
    library("near", "far()", "-L.", "-lfar", "-Wl,-rpath,$ORIGIN")
    assert built(0) == (0, False)
    assert built(0) == (8, False)  # The header was replaced, with its old date, during the build.
    assert built(0) == (8, True)
    library("far", 16)  # Only repair sees this one.
    assert built(0) == (24, False)
    (top / "common/flags.py").write_text("VALUE = 2  # and no longer 0")
    (top / "marker").touch()
    (top / "date").write_text("#!/bin/sh\necho 2")
    assert built(4) == (31, False)
    assert list(root.glob("dist/*/p-2+*.whl"))


def test_the_script_of_a_killed_build_is_waited_for(checkout, environment, tmp_path):
    os.mkfifo(gate := tmp_path / "gate")
    root = checkout('if "GATE" in os.environ:\n    open(os.environ["GATE"]).read()')
    command = [sys.executable, "-m", "kernelwright", "build", root]
    first = subprocess.Popen(command, env={**environment.variables, "GATE": str(gate)})
    with gate.open("w"):  # The script has reached the gate, and stays there until it is closed.
        first.kill()
        first.wait()
        second = subprocess.Popen(command, env=environment.variables, stdout=subprocess.PIPE)
        assert any(b"killed build" in line for line in second.stdout)
    second.communicate()
    assert second.returncode == 0 and value_in(unpacked(root)) == 16


def test_compiler_variables_count_for_an_install_and_a_cell_names_them(checkout, cli, user_env):
    source = '#include <mine.h>\nextern "C" int value() { return MINE + CXX; }'
    script = """
options["extra_compile_args"] = [f"-std=c++{7 * 2}"]
subprocess.check_call(["nvcc", "-c", "-Xcompiler=-fPIC", "k.cu"])
assert os.environ["FP8_ARCH_LIST"] == "9.0"
"""
    files = {
        "csrc/native.c": "",
        "csrc/more.cpp": f"static_assert(__cplusplus >= 201703L);\n{source}",
        "k.cu": "static_assert(FOR_NVCC == 1);",
        "elsewhere/mine.h": "#define MINE 1",
    }
    root = checkout(script, files)
    flags = {"CPATH": root / "elsewhere", "NVCC_APPEND_FLAGS": "-DFOR_NVCC=1"}
    flags |= {"CXXFLAGS": "-DCXX=2 -march=native", "FP8_ARCH_LIST": "9.0"}
    cli("install", root, "--into", user_env, "--archs", "9.0", **flags)
    assert value_in(uv.site_dir(user_env)) == 3

    failed = cli(
        "install",
        root,
        "--into",
        user_env,
        "--archs",
        "9.0",
        "--set=cxx-std=20",
        status=1,
        code="missing-header",
        **{**flags, "CPATH": ""},
    )
    assert "--set build-requires=" in failed.output
    said = cli("build", root, status=1, **flags).stdout
    assert all(name in said.partition("Left out")[2].splitlines()[0] for name in flags)


def test_options_reach_the_backend_and_no_credential_reaches_a_log(checkout, cli):
    leaks = [
        "https://example.invalid/a.whl?private_token=SECRET1",
        "torch @ http://user:SECRET2@example.invalid/t.whl",
        "http://user:SEC/RET3@example.invalid/simple",
        "bad name @@ https://user:SECRET4@example.invalid/x",
    ]
    script = f"print(*{leaks}, sep='\\n')\n"
    script += "for option in ('--one', '--two'):\n    sys.argv.remove(option)"
    root = checkout(script)
    options = [f"--set=config-settings.--build-option={each}" for each in ("--one", "--two")]
    said = cli("build", root, *options, "--plain", "--report", "--verbose").output
    assert "csrc/native.c: plain" in said and "peak" in said and value_in(unpacked(root)) == 16
    (wheel,) = root.glob("dist/*/*.whl")
    logs = [each.read_text() for each in root.glob("dist/logs/*.log")]

    failed = cli("build", root, f"--set=build-requires={leaks[3]}", status=2)
    logs += [each.read_text() for each in root.glob("dist/logs/*.log")]
    assert "example.invalid" in logs[0]
    assert not [text for text in (said, failed.output, *logs) if "SECRET" in text or "RET3" in text]
    assert wheel.exists()
    assert json.loads((root / "dist/manifest.json").read_text())["wheels"][0]["outdated"]


def test_a_script_that_asks_the_gpu_and_assigns_its_own_archs_installs(project, cli, user_env):
    script = """
        import os, subprocess, torch
        from setuptools import setup
        from torch.utils.cpp_extension import BuildExtension, CUDAExtension
        query = "nvidia-smi --query-gpu=compute_cap,memory.total --format=csv,noheader,nounits"
        card = torch.cuda.get_device_properties(torch.cuda.current_device())
        assert subprocess.getoutput(query) == f"9.0, {card.total_memory >> 20}"
        assert torch.cuda.is_bf16_supported(False) and torch.cuda.get_arch_list() == ["sm_90"]
        os.environ["TORCH_CUDA_ARCH_LIST"] = "3.0;5.2;6.1+PTX"
        flags = {"cxx": [], "nvcc": [f"-DSMS={card.multi_processor_count}"]}
        setup(name="p", version="1", cmdclass={"build_ext": BuildExtension},
              ext_modules=[CUDAExtension("p.native", ["k.cu"], extra_compile_args=flags)])
    """
    kernel = '__global__ void k() {}\nextern "C" int value() { return SMS; }'
    root = project(files={"setup.py": script, "k.cu": kernel})
    said = cli(
        "install", root, "--into", user_env, "--archs", "9.0", CUDA_VISIBLE_DEVICES=""
    ).stdout
    assert "nvidia-smi got the cell's answer" in said
    assert list(uv.site_dir(user_env).glob("p/native*.so"))
