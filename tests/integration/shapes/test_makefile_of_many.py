"""One MakeLibrary for a Makefile that writes several libraries."""

import zipfile

SETUP = """
    from kernelwright import MakeLibrary, setup

    many = MakeLibrary(["pkg.libone", "pkg.sub.libtwo"], "native", output="lib/{}.so")
    setup(name="pkg", version="1", packages=["pkg", "pkg.sub"], ext_modules=[many])
"""
MAKEFILE = """\
$(info make has started)
all: lib/libone.so lib/libtwo.so
lib/lib%.so: %.c
\tmkdir -p lib && $(CC) -shared -fPIC $< -o $@
"""
FILES = {
    "setup.py": SETUP,
    "pkg/__init__.py": "",
    "pkg/sub/__init__.py": "",
    "native/Makefile": MAKEFILE,
    "native/one.c": "int number(void) { return 1; }",
    "native/two.c": "int number(void) { return 2; }",
}


def test_make_runs_once_and_each_library_gets_its_place(machine, project, tmp_path):
    root = project(files=FILES)
    wheel, log = machine.hook(root, "build_wheel")
    assert log.count("make has started") == 1
    assert "-py3-none-" in wheel.name
    with zipfile.ZipFile(wheel) as archive:
        archive.extractall(tmp_path / "site")
    assert machine.call(tmp_path / "site/pkg/libone.so", "number") == 1
    assert machine.call(tmp_path / "site/pkg/sub/libtwo.so", "number") == 2


def test_a_library_that_make_does_not_write_is_named(machine, project):
    root = project(files=FILES | {"native/Makefile": MAKEFILE.replace(" lib/libtwo.so", "")})
    log = machine.build(root, fails=True)
    assert "Error code: no-make-output" in log
    assert "pkg.sub.libtwo: " in log and "lib/libtwo.so" in log


def test_libraries_cannot_share_one_file(machine, project):
    root = project(files=FILES | {"setup.py": SETUP.replace("lib/{}.so", "lib/libone.so")})
    assert "Error code: shared-make-output" in machine.build(root, fails=True)
