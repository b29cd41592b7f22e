"""The kernel-cache wheel: its backend, its cells, and loads that it serves."""

import json
import tarfile
import zipfile

import pytest

from kernelwright.binary.fatbin import read_fatbins
from kernelwright.launcher.events import Compile
from kernelwright.launcher.journal import Journal


def hook(user, name, settings=None, *, cwd=None, **variables):
    """Calls one hook as a frontend would. Returns what it made."""
    out = user.root.parent / "out"
    out.mkdir(exist_ok=True)
    code = f"import kernelwright.companion as b; print(b.{name}({str(out)!r}, {settings!r}))"
    done = user.code(code, cwd=cwd or user.root / "kernel-cache", **variables)
    return done.stderr if variables.get("status") else out / done.stdout.splitlines()[-1]


def install(wheel, site):
    with zipfile.ZipFile(wheel) as archive:
        archive.extractall(site)
    return sorted(each.stem for each in site.glob("demo_kernel_cache/*.so"))


def tree(root):
    return {each: each.stat().st_mtime_ns for each in root.rglob("*")}


def test_hooks_agree_and_the_sdist_builds_by_itself(user, tmp_path, toolchain_12):
    before = tree(user.root)
    info, sdist = hook(user, "prepare_metadata_for_build_wheel"), hook(user, "build_sdist")
    direct = hook(user, "build_wheel", {"specs": "fill"})
    assert tree(user.root) == before
    stem = "demo_kernel_cache-0.1.1+cu130.gabc"
    assert (info.name, sdist.name) == (f"{stem}.dist-info", f"{stem}.tar.gz")
    assert direct.name.startswith(f"{stem}-py3-none-linux_")
    with zipfile.ZipFile(direct) as archive:
        assert archive.read(f"{info.name}/METADATA") == (info / "METADATA").read_bytes()

    with tarfile.open(sdist) as tar:
        tar.extractall(tmp_path / "unpacked", filter="data")
    unpacked, site = tmp_path / "unpacked" / stem, tmp_path / "site"
    away = user.root.rename(tmp_path / "away")
    wheel = hook(user, "build_wheel", cwd=unpacked)
    away.rename(user.root)
    assert wheel.name == direct.name
    assert install(wheel, site) == ["fill", "width_char", "width_int"]
    refusal = hook(user, "build_wheel", cwd=unpacked, status=1, CUDA_HOME=toolchain_12.toolkit.root)
    assert "Error code: wrong-label" in refusal

    path = {"PYTHONPATH": user.with_path(site)}
    assert user.load(hit=True, **path) == "42 kernel-cache wheel"
    assert user.load("width(T='int')", hit=True, **path) == "4 kernel-cache wheel"
    assert user.load("width(T='long long')", **path) == "8 compile"
    older = f"{site}:{user.torch_that_says('2.10.0', '12.8')}"
    assert "built with CUDA 13.0, and torch with 12.8" in user.explain(PYTHONPATH=older)
    user.write("demo/csrc/answer.h", "#define ANSWER 43\n")
    assert "no kernel-cache wheel: it was built from other sources" in user.explain(**path)


def test_rebuilds_are_incremental_and_a_removed_kernel_is_not_packaged(user, tmp_path):
    settings = {"specs": "width", "build-dir": str(tmp_path / "objects"), "label": "mine"}
    first = hook(user, "build_wheel", settings)
    assert first.name.startswith("demo_kernel_cache-0.1.1+mine.gabc-")
    assert install(first, tmp_path / "first") == ["width_char", "width_int"]
    (folder,) = tmp_path.glob("objects/*/")

    file = user.root / "demo/_kernels.py"
    file.write_text(file.read_text().replace('"char", ', ""))
    assert install(hook(user, "build_wheel", settings), tmp_path / "second") == ["width_int"]
    assert {each.how for each in Journal(folder).events(Compile) if each.sources} == {"cached"}
    assert (folder / "width_char").exists()
    hook(user, "build_wheel", settings, KERNELWRIGHT_KERNEL_CACHE_INCREMENTAL=0)
    assert not (folder / "width_char").exists()


@pytest.mark.parametrize(
    ("variables", "archs"),
    [
        pytest.param(
            {"TORCH_CUDA_ARCH_LIST": ""},
            "7.5;8.0;8.6;9.0;10.0;12.0+PTX",
            marks=pytest.mark.slow,
        ),
        ({"TVM_FFI_CUDA_ARCH_LIST": "9.0a"}, "9.0a"),
    ],
)
def test_archs(user, tmp_path, variables, archs):
    runtime = user.root / "pyproject.toml"
    runtime.write_text(runtime.read_text().replace('archs = "9.0"', ""))
    install(hook(user, "build_wheel", {"specs": "fill"}, **variables), tmp_path / "site")
    fatbins = read_fatbins(tmp_path / "site/demo_kernel_cache/fill.so")
    assert {
        str(each.archs) for each in fatbins if any(image.kernels() for image in each.images)
    } == {archs}


def test_a_dynamic_version_comes_from_the_runtimes_own_backend(user):
    file = user.root / "pyproject.toml"
    file.write_text(file.read_text().replace('version = "0.1.1+gabc"', 'dynamic = ["version"]'))
    user.write(
        "setup.py", "import setuptools; open('litter', 'w'); setuptools.setup(version='2.5')"
    )
    assert hook(user, "build_sdist").name == "demo_kernel_cache-2.5+cu130.tar.gz"
    assert not (user.root / "litter").exists()


def test_wrong_input_is_named(user):
    older = user.torch_that_says("2.10.0", "12.8")
    for settings, variables, code, facts in (
        ({}, {"PYTHONPATH": older}, "toolkit-mismatch", ["CUDA 12.8", "CUDA_HOME", "CUDA 13"]),
        ({"label": "x"}, {"PYTHONPATH": older}, "toolkit-mismatch", ["CUDA 12.8"]),
        ({"spec": "fill"}, {}, "unknown-setting", ["'specs'"]),
        ({"specs": "fil"}, {}, "no-kernels", ["'fil'"]),
        ({"label": "a b"}, {}, "bad-label", ["'a b'"]),
        ({"archs": "7.0"}, {}, "arch-unsupported", ["config setting archs", "CUDA 13.0", "7.0"]),
    ):
        error = hook(user, "build_wheel", settings, status=1, **variables)
        assert f"Error code: {code}" in error and all(fact in error for fact in facts), error
        assert "Traceback" not in error


def test_it_is_a_cell_of_the_matrix(user, cli, tmp_path):
    def ids(*arguments):
        return [
            each["id"] for each in json.loads(cli("plan", *arguments, "--json").stdout)["cells"]
        ]

    (own,) = ids(user.root)
    assert ids(user.root / "kernel-cache") == ["cu130-sm90"]
    assert ids(user.root, "--companion", "kernel-cache") == [own, "cu130-sm90-kernel-cache"]
    with (user.root / "pyproject.toml").open("a") as file:
        file.write('companions = ["kernel-cache"]\n')
    user.write("noxfile.py", "import kernelwright.sessions\nkernelwright.sessions.register()\n")
    user.run("-m", "nox", "-t", "kernel-cache")

    (entry,) = json.loads((user.root / "dist/manifest.json").read_text())["wheels"]
    assert (entry["cell"], entry["archs"]) == ("cu130-sm90-kernel-cache", "9.0")
    assert entry["path"].startswith(
        "cu130.sm90/demo_kernel_cache-0.1.1+cu130.sm90.gabc-py3-none-many"
    )
    install(user.root / "dist" / entry["path"], tmp_path / "site")
    assert (
        user.load(hit=True, PYTHONPATH=user.with_path(tmp_path / "site")) == "42 kernel-cache wheel"
    )


def test_an_install_warms_the_cache_or_says_that_it_did_not(user):
    def install_with(name, **variables):
        code = f"import setuptools.build_meta as b; b.{name}('out')"
        return user.code(code, **variables).stderr

    assert "Their first call will compile them" in install_with("build_wheel")
    assert not user.libraries
    with (user.root / "pyproject.toml").open("a") as file:
        file.write("warm-on-install = true\n")
    assert "Their first call will compile them" in install_with("build_wheel", KERNELWRIGHT_WARM=0)
    assert "first call" not in install_with("build_editable")
    assert user.load(hit=True) == "42 cache"
    user.write("demo/csrc/width.cpp", "int broken = no_such_name;")
    assert "int broken = no_such_name;" in install_with(
        "build_wheel", status=1, KERNELWRIGHT_WARM=1
    )
