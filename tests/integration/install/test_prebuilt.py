"""A wheel that fits is taken, and its bytes decide that."""

import shutil

import pytest
from packaging.version import Version

from kernelwright.files import sha256_of
from kernelwright.record import RECORD_NAME
from kernelwright.wheel.archive import open_wheel
from kernelwright.wheel.stamping import Draft

TIED = {
    "setup.py": """
        from setuptools import setup
        from torch.utils.cpp_extension import BuildExtension, CUDAExtension
        setup(name="tied", version="1.0", packages=["tied"], cmdclass={"build_ext": BuildExtension},
              ext_modules=[CUDAExtension("tied.libk", ["k.cu"])])
        """,
    "k.cu": """
        #include <c10/util/Exception.h>
        __global__ void k() {}
        extern "C" int value() { return c10::WarningUtils::get_warnAlways() + 7; }
        """,
    "tied/__init__.py": """
        import ctypes, pathlib, torch
        value = ctypes.CDLL(str(next(pathlib.Path(__file__).parent.glob("libk*.so")))).value()
        """,
}


@pytest.fixture(scope="module")
def dist(tmp_path_factory, write_extension, cli):
    """The output of a build, with wheels of demo for 8.0 and for 9.0."""
    root = write_extension(tmp_path_factory.mktemp("prebuilt"), "demo")
    cli("build", root, "--cuda", "13.0", "--archs", "8.0", "--archs", "9.0")
    return root / "dist"


@pytest.fixture
def farm(shelf, environment):
    """Puts a wheel on the shelf as a stranger would: with no build record or pin, and any label."""

    def put(wheel, label, change=lambda content: content):
        with open_wheel(wheel) as archive:
            draft = Draft(archive)
            draft.fields = [each for each in draft.fields if not each.startswith("Requires-Dist")]
            del draft.members[f"{archive.dist_info}/{RECORD_NAME}"]
            for name in filter(archive.is_elf, list(draft.members)):
                draft.members[name] = draft.members[name].of(change(draft.members[name].read()))
            return draft.write(Version(f"1.0+{label}"), shelf, environment)

    return put


def wheel_for(arch, dist):
    (wheel,) = dist.glob(f"*{arch}/*.whl")
    return wheel


def test_the_bytes_decide_and_no_toolchain_is_fetched(user, dist, farm, shelf, tmp_path):
    unfit = farm(wheel_for("80", dist), "cu130torch2.11sm90")
    farm(wheel_for("90", dist), "cu118torch2.1sm70")
    said = user.install("demo", "-f", shelf, KERNELWRIGHT_HOME=tmp_path / "home").stdout
    assert f"Passed over {unfit.name}" in said and "compiled only for 8.0" in said
    assert user.packages == ["demo==1.0+cu118torch2.1sm70"] and user.value("demo") == 42
    assert user.origin("demo") is None and not (tmp_path / "home/toolchains").exists()


def test_what_no_wheel_fits_is_compiled(user, dist, extension, publish, shelf):
    shutil.copy(wheel_for("80", dist), shelf)
    (shelf / "demo-1.0+zz-py3-none-any.whl").write_text("This is no zip file.")
    user.install("demo", "-f", shelf, status=2, code="no-sdist", UV_NO_INDEX=1)
    publish(extension("demo"))
    assert user.install("demo", "-f", shelf).stdout.count("Passed over") == 2
    assert user.packages == ["demo==1.0"] and user.value("demo") == 42


@pytest.mark.parametrize("option", ["--no-binary", "--set=env.TILE=2"])
def test_a_wheel_does_not_stand_in_for_a_build_that_was_asked_for(
    user, dist, extension, publish, shelf, option
):
    shutil.copy(wheel_for("90", dist), shelf)
    publish(extension("demo"))
    assert " + demo==1.0\n" in user.install("demo", "-f", shelf, option, "--dry-run").stdout


def test_our_own_index_serves_from_its_root_behind_a_login(user, dist, cli, stand_in, tmp_path):
    site = tmp_path / "site"
    cli("index", dist, "--out", site)
    for file in filter(lambda path: path.is_file(), site.rglob("*")):
        path = f"/{file.relative_to(site)}".removesuffix("index.html")
        stand_in.files[path] = file.read_bytes()
    stand_in.login = "me:SECRET"
    said = user.install("demo", "--index", stand_in.url.replace("//", "//me:SECRET@")).output
    assert user.packages == ["demo==1.0+cu130.sm90"] and "SECRET" not in said
    assert not any(b"SECRET" in content for content in user.files().values() if content)


def test_the_users_index_and_a_builds_folder_serve_too(user, dist, stand_in):
    wheel = wheel_for("90", dist)
    stand_in.files["/simple/demo/"] = f'<a href="/{wheel.name.replace("+", "%2B")}">x</a>'.encode()
    stand_in.files[f"/{wheel.name}"] = wheel.read_bytes()
    for arguments in ([], ["-f", dist]):
        variables = {"UV_DEFAULT_INDEX": f"{stand_in.url}/simple"}
        said = user.install("demo", "--dry-run", *arguments, **variables).stdout
        assert " + demo==1.0+cu130.sm90" in said and not user.packages


def test_a_wheel_that_is_named_is_judged_and_held_to_its_hash(user, dist, tmp_path):
    user.install(wheel_for("80", dist), status=1, code="no-wheel-fits")
    wheel, file = wheel_for("90", dist), tmp_path / "requirements.txt"
    file.write_text(f"{wheel} --hash=sha256:{'0' * 64}")
    user.install("-r", file, status=1, code="no-wheel-fits")
    file.write_text(f"{wheel} --hash=sha256:{sha256_of(wheel)}")
    user.install("-r", file)
    assert user.origin("demo")["url"].endswith(wheel.name[-20:])


def test_a_wheel_that_calls_torch_must_be_for_this_torch(user, project, cli, farm, shelf):
    root = project(files=TIED)
    cli("build", root, "--cuda", "13.0", "--archs", "9.0")
    (wheel,) = root.glob("dist/*/*.whl")
    farm(wheel, "cu130torch2.11", lambda code: code.replace(b"get_warnAlways", b"get_warnAlwayz"))
    farm(wheel, "pt210cu130")
    said = user.install("tied", "-f", shelf, status=2, code="no-sdist", UV_NO_INDEX=1).stdout
    assert "get_warnAlwayz" in said and "not for torch 2.11" in said
    farm(wheel, "cu130")
    user.install("tied", "-f", shelf)
    assert user.value("tied") == 7


def test_a_requirement_whose_sdist_has_nothing_to_compile_is_installed(
    user, dist, extension, project, publish, shelf
):
    shutil.copy(wheel_for("80", dist), shelf)
    script = "import setuptools; setuptools.setup(name='demo', version='1.0', py_modules=['demo'])"
    publish(project(files={"setup.py": script, "demo.py": "value = 5"}, folder="demo-1.0"))
    user.install(extension("top", requires=["demo"]), "-f", shelf)
    assert user.value("demo") == 5
