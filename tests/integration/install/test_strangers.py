"""`install`, and `build` of other people's projects, with the real toolchain."""

import json
import shutil
import subprocess

import pytest

CELL = ("--cuda", "13.0", "--archs")
#: A stranger's project: a switch, arch flags of its own, and a pin on another torch.
STRANGER = {
    "k.cu": """
        __global__ void kernel() { asm volatile("wgmma.fence.sync.aligned;"); }
        extern "C" int answer() { return 42; }
        """,
    "setup.py": """
        import os, subprocess
        from setuptools import Extension, setup
        from setuptools.command.build_ext import build_ext

        class WithNvcc(build_ext):
            def build_extension(self, extension):
                os.makedirs(self.build_lib, exist_ok=True)
                flags = ["-gencode=arch=compute_90a,code=sm_90a", "-shared", "-Xcompiler=-fPIC"]
                output = f"{self.build_lib}/libstranger.so"
                subprocess.check_call(["nvcc", *flags, "k.cu", "-o", output])

        modules = []
        if os.getenv("STRANGER_OPS", "0") == "1":
            modules.append(Extension("stranger", ["k.cu"]))
        setup(name="stranger", version="1.0", py_modules=[], install_requires=["torch==2.1.0"],
              ext_modules=modules, cmdclass={"build_ext": WithNvcc})
        """,
}


def test_a_strangers_sdist_is_installed_with_no_settings(cli, project, user, tmp_path):
    root = project(files=STRANGER, folder="stranger-1.0")
    sdist = shutil.make_archive(root, "gztar", tmp_path, root.name)
    said = user.install(sdist).stdout
    assert 'STRANGER_OPS = "1"' in said and 'arch-flags = "override"' in said
    assert "requires torch==2.1.0. That was dropped" in said
    assert "replaced by the flags for 9.0a" in said and "not requested" not in said
    assert user.packages == ["stranger==1.0"]
    script = f"import ctypes; print(ctypes.CDLL('{user.site}/libstranger.so').answer())"
    assert subprocess.check_output([user.prefix / "bin/python", "-c", script]) == b"42\n"


def test_build_names_the_switch_and_does_not_set_it(cli, project):
    said = cli("build", project(files=STRANGER), *CELL, "9.0", status=1, code="no-kernels").stderr
    assert "--set env.STRANGER_OPS=1" in said


def test_outside_settings_reach_the_projects_own_build(cli, project):
    script = "from pathlib import Path\nfrom kernelwright.config import load_config\n"
    script += "raise SystemExit(f'error: saw {load_config(Path()).env_prefix}')"
    root = project(files={"setup.py": script})
    assert "saw MINE" in cli("build", root, *CELL, "9.0", "--set=env-prefix=MINE", status=1).stderr


@pytest.mark.slow
def test_build_puts_a_fetched_source_into_a_folder_of_its_own(cli, project, tmp_path):
    sdist = shutil.make_archive(project("tiny"), "gztar", tmp_path, "tiny")
    cli("build", sdist, *CELL, "8.0", cwd=tmp_path)
    (wheel,) = json.loads((tmp_path / "dist/tiny/manifest.json").read_text())["wheels"]
    assert wheel["archs"] == "8.0"


@pytest.mark.slow
@pytest.mark.parametrize("archs", ["8.0 9.0", "8.0+PTX"])
def test_link_time_optimisation_survives_other_archs(cli, project, archs):
    commands = """
                own = ["nvcc", "-arch=sm_90", "-dlto", "-Xcompiler=-fPIC"]
                subprocess.check_call([*own, "-rdc=true", "-c", "k.cu"])
                subprocess.check_call([*own, "-shared", "k.o", "-o", output])
        """
    script = STRANGER["setup.py"].replace(
        '\n                subprocess.check_call(["nvcc", *flags, "k.cu", "-o", output])\n',
        commands,
    )
    root = project(files={"setup.py": script, "k.cu": "__global__ void kernel() {}"})
    settings = ["--set=arch-flags=override", "--set=env.STRANGER_OPS=1"]
    said = cli("build", root, *CELL, archs, *settings).stdout
    assert "-arch=sm_90 was replaced" in said and "verified" in said
