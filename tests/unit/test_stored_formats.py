"""The files that 0.1.0 wrote still open whole, and today's code acts on them."""

import dataclasses
import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import kernelwright
from kernelwright.config import load_config
from kernelwright.gpu_testing.run_suites import record_results
from kernelwright.jit.stamp import read_stamp
from kernelwright.ownership import ForeignFilesError
from kernelwright.pipeline.dist import Dist
from kernelwright.provision.pins import read_lock
from kernelwright.record import BuildRecord
from kernelwright.release import parts
from kernelwright.release.parts import require_replaceable

RELEASED = Path(__file__).parents[1] / "data/0.1.0"


def stored(name):
    return json.loads((RELEASED / name).read_text())


def assert_kept(old, new):
    """Every key of `old` is in `new` with the same value. Keys may have been added."""
    if isinstance(old, dict):
        for key in old.keys() - {"format"}:
            assert_kept(old[key], new[key])
    else:
        assert new == old


def test_every_setting_is_read(tmp_path):
    shutil.copy(RELEASED / "every-setting.toml", tmp_path / "kernelwright.toml")
    config = load_config(tmp_path)
    assert (config.env_prefix, config.cxx_std, config.pypi_size_limit) == ("TINY", 20, 200 << 20)


def test_the_lock_file_keeps_every_package():
    old = (RELEASED / "kernelwright.lock").read_text()
    assert set(old.splitlines()[2:]) <= set(read_lock(RELEASED).text().splitlines())


def test_the_build_record():
    record = BuildRecord.from_json((RELEASED / "build-record.json").read_text(), "the record")
    assert_kept(stored("build-record.json"), record.to_dict())


def test_the_manifest():
    (entry,) = Dist(RELEASED).present_entries().values()
    assert_kept(stored("manifest.json")["wheels"][0], dataclasses.asdict(entry))


def test_gpu_results_stay_when_the_file_is_written_again(tmp_path):
    path = Path(shutil.copy(RELEASED / "parts/wheels/gpu-tests.json", tmp_path))
    (old,) = stored("parts/wheels/gpu-tests.json")["results"]
    record_results(path, [], {old["sha256"]})
    (new,) = json.loads(path.read_text())["results"]
    assert_kept(old, new)


@pytest.mark.parametrize(
    ("kind", "name"),
    [
        (parts.Source, "source/source.json"),
        (parts.BuiltWheel, "wheels/cu130-default/built.json"),
        (parts.SelfCheck, "wheels/self-check.json"),
    ],
)
def test_the_parts_of_a_release(kind, name):
    part = parts.load(kind, RELEASED / "parts" / name)
    assert_kept(stored(f"parts/{name}"), dataclasses.asdict(part))


def test_release_folders_are_recognised_until_a_user_adds_to_them(tmp_path):
    old = shutil.copytree(RELEASED, tmp_path / "old")
    for folder in ("release", "parts/source", "parts/wheels"):
        (old / folder / ".gitignore").write_text("*\n")
    require_replaceable(old / "release")
    parts.Parts(old / "parts").prepare()

    for folder in ("release", "parts/source"):
        (old / folder / "notes.txt").touch()
    with pytest.raises(ForeignFilesError):
        require_replaceable(old / "release")
    with pytest.raises(ForeignFilesError):
        parts.Parts(old / "parts").prepare()


@pytest.mark.parametrize(("name", "kernel"), [("fill", "fill"), ("width_int", "width(T='int')")])
def test_a_library_with_an_old_stamp_is_loaded(tmp_path, name, kernel):
    stamp = (RELEASED / f"jit/{name}.stamp").read_text()
    shutil.copytree(RELEASED / "jit/demo", tmp_path / "demo")
    library = tmp_path / f"demo_kernel_cache/{name}.so"
    library.parent.mkdir()
    library.with_name("__init__.py").touch()
    source = f"""
        __attribute__((section(".kernelwright"))) const char stamp[{len(stamp)}] =
            {json.dumps(stamp)};
        int answer(void) {{ return 7; }}
    """
    command = ["cc", "-shared", "-fPIC", "-xc", "-", "-o", library]
    subprocess.run(command, input=source, text=True, check=True)
    assert_kept(dict(line.split("=", 1) for line in stamp.splitlines()), read_stamp(str(library)))

    code = f"from demo._kernels import *; k = {kernel}; print(k.load().answer(), k.served.route)"
    variables = {
        "PATH": os.defpath,
        "PYTHONPATH": str(Path(kernelwright.__file__).parents[1]),
        "CUDA_VISIBLE_DEVICES": "",
        "KERNELWRIGHT_NO_COMPILE": "1",
        "KERNELWRIGHT_HOME": str(tmp_path / "home"),
    }
    done = subprocess.run(
        [sys.executable, "-c", code], cwd=tmp_path, env=variables, capture_output=True, text=True
    )
    assert done.stdout == "7 kernel-cache wheel\n", done.stderr
