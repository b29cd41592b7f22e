"""Edits to projects without torch's headers, which compile in a moment."""

import json
import re
import shutil
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

import kernelwright
from kernelwright import process
from kernelwright.develop.request import EDITABLE_FOLDER, folder_for
from kernelwright.files import write_atomically
from kernelwright.ownership import CELL_FOLDER
from kernelwright.provision.python_packages import uv

SETUP = """
    import glob, os, pathlib
    from setuptools import Extension, setup

    with open("../runs", "a") as runs:
        runs.write("x")
    assert os.environ["KERNELWRIGHT_EDITABLE_TEST"] == "set"
    macros = [("FROM_SCRIPT", "0"), ("OPTIONAL", "5000" if os.path.exists("opt/on") else "0")]
    outside = str(pathlib.Path("../outside").resolve())
    setup(
        name="edited",
        version="1",
        packages=["edited"],
        ext_modules=[
            Extension(
                "edited._C",
                sorted(glob.glob("csrc/*.c")),
                include_dirs=[outside],
                define_macros=macros,
                extra_link_args=[f"{outside}/linked.ld"],
            ),
            Extension("loose", ["loose.c"]),
        ],
    )
"""
MODULE = """
    #include <Python.h>
    static struct PyModuleDef module = {PyModuleDef_HEAD_INIT, "NAME"};
    PyMODINIT_FUNC PyInit_NAME(void) {
      PyObject* made = PyModule_Create(&module);
      PyModule_AddIntConstant(made, "number", number());
      return made;
    }
"""
NUMBER = """
    #include "own.h"
    #include <far.h>
    __attribute__((weak)) int added(void) { return 0; }
    int number(void) { return 1 + OWN + FAR + FROM_SCRIPT + OPTIONAL + added(); }
"""
STOCK = {
    "setup.py": SETUP,
    "edited/__init__.py": "",
    "csrc/module.c": "int number(void);" + MODULE.replace("NAME", "_C"),
    "csrc/number.c": NUMBER,
    "csrc/own.h": "#define OWN 10\n",
    "loose.c": "static int number(void) { return 7; }" + MODULE.replace("NAME", "loose"),
    "../outside/far.h": "#define FAR 100\n",
    "../outside/linked.ld": "before = number;\n",
}
IMPORT = "import edited._C as C; print(C.number)"


def edit(file, old, new):
    """Saves as many editors do, by renaming a new file."""
    assert old in file.read_text()
    file.with_name(".saving").write_text(file.read_text().replace(old, new))
    file.with_name(".saving").replace(file)


def by_path(binary, function="number"):
    return f"import ctypes; print(ctypes.CDLL({str(binary)!r}).{function}())"


def test_each_edit_reaches_the_next_process_without_running_setup_py(user, project):
    root = project(files=STOCK, folder="a project")
    user.install(root)
    (binary,), runs = root.glob("edited/*.so"), (root / "../runs").read_text()
    (root / "csrc/.number.c.swp").touch()
    (root / "edited/new.py").touch()
    assert user.run(IMPORT).output == "111\n"

    edit(root / "csrc/number.c", "return 1 +", "return 2 +")
    done = user.run(IMPORT)
    assert done.stdout == "112\n"
    assert done.stderr == "kernelwright: rebuilding a project, as csrc/number.c changed\n"
    edit(root / "csrc/own.h", "10", "20")
    assert user.run(by_path(binary)).stdout == "122\n"
    edit(root / "../outside/far.h", "100", "200")
    with ThreadPoolExecutor() as pool:
        both = list(pool.map(user.run, [IMPORT, IMPORT]))
    assert [each.stdout for each in both] == ["222\n", "222\n"]
    assert sum(each.stderr.count("rebuilding") for each in both) == 1
    edit(root / "../outside/linked.ld", "before", "after")
    assert user.run(by_path(binary, "after")).stdout == "222\n"
    edit(root / "csrc/own.h", "20", "30")
    by_spec = f"u.module_from_spec(u.spec_from_file_location('_C', {str(binary)!r}))"
    assert user.run(f"import importlib.util as u; print({by_spec}.number)").stdout == "232\n"
    edit(root / "csrc/own.h", "30", "20")
    edit(root / "loose.c", "return 7", "return 8")
    assert user.run("import loose; print(loose.number)").stdout == "8\n"

    edit(root / "csrc/number.c", "return 2 +", "return typo +")
    for _ in range(2):
        caught = user.run("try: import edited\nexcept ImportError as error: print(error)")
        assert re.search(r"csrc/number.c:\d+:\d+: error: .typo. undeclared", caught.stdout)
        assert "undeclared" in caught.stderr
    edit(root / "csrc/number.c", "typo", "3")
    assert user.run(IMPORT).stdout == "223\n"
    binary.unlink()
    assert user.run(IMPORT).stdout == "223\n"
    assert user.run(IMPORT).stderr == ""
    assert (root / "../runs").read_text() == runs

    (root / "csrc/added.c").write_text("int added(void) { return 1000; }")
    assert user.run(IMPORT).stdout == "1223\n"
    assert user.run(IMPORT).stderr == ""


@pytest.mark.slow
def test_what_setup_py_depends_on_runs_it_again(user, project):
    root = project(files=STOCK | {"build/compile_commands.json": '[{"file": "theirs"}]'})
    assert "--compile-commands-dir=" in user.install(root).stdout
    edit(root / "setup.py", '"FROM_SCRIPT", "0"', '"FROM_SCRIPT", undefined')
    assert "NameError: name 'undefined'" in user.run(IMPORT, fails=True).stderr
    edit(root / "setup.py", "undefined", '"1000"')
    assert user.run(IMPORT).stdout == "1111\n"
    (root / "opt").mkdir()
    (root / "opt/on").touch()
    assert user.run(IMPORT).stdout == "6111\n"
    edit(root / "setup.py", 'Extension("loose", ["loose.c"]),', "")
    assert "No module named 'loose'" in user.run("import loose", fails=True).stderr
    assert user.run(IMPORT).output == "6111\n"
    assert (root / "build/compile_commands.json").read_text() == '[{"file": "theirs"}]'


OURS = {
    "setup.py": """
        from kernelwright import SharedLibrary, setup

        library = SharedLibrary("ours.libk", "csrc/*.cu", extra_link_args=["-s"])
        setup(name="ours", version="1", packages=["ours"], ext_modules=[library])
    """,
    "ours/__init__.py": "",
    "csrc/k.cu": """\
        __global__ void fill(int* x) {
          *x = 41;
        }
        extern "C" int number() { return 1; }
    """,
}


def test_debuggers_find_the_checkout_after_an_edit(user, project, toolchain, environment, tmp_path):
    root = project(files=OURS)
    user.install(root, "--debug")
    source, binary = root / "csrc/k.cu", root / "ours/libk.so"
    edit(source, "{ return 1; }", "{ return 2; }")
    edit(source, "__global__", "\n__global__")
    assert user.run(by_path(binary)).stdout == "2\n"

    def output_of(*command):
        return process.capture(command, env=environment.variables, cwd=tmp_path).stdout

    (address,) = re.findall(r"(\w+) T number", output_of("nm", binary))
    assert output_of("addr2line", "-e", binary, address) == f"{source}:5\n"
    programs = toolchain.toolkit.nvcc.parent
    output_of(programs / "cuobjdump", "-xelf", "all", binary)
    listings = [output_of(programs / "nvdisasm", "-g", each) for each in tmp_path.glob("*.cubin")]
    assert f'File "{source}", line 3' in "".join(listings)
    (entry,) = json.loads((root / "build/compile_commands.json").read_text())
    assert entry["file"] == str(source)
    assert "--cuda-gpu-arch=sm_90" in entry["arguments"]


@pytest.mark.slow
def test_a_build_by_make_follows_every_file_of_the_project(user, project):
    files = {
        "setup.py": """
            import subprocess
            from setuptools import setup

            subprocess.run(["make"], check=True)
            setup(name="made", version="1", packages=["made"])
        """,
        "Makefile": "include ../base.mk\nmade/lib.so: a.c\n"
        "\t$(CC) -shared -DBASE=$(BASE)$(ZERO) a.c -o $@ && strip $@\n",
        "../base.mk": "BASE=1\n",
        "made/__init__.py": "",
        "a.c": '#include "../a.h"\nint number(void) { return BASE + A; }',
        "../a.h": "#define A 1\n",
    }
    root = project(files=files)
    user.install(root, ZERO="0")
    call = by_path(root / "made/lib.so")
    assert user.run(call).output == "11\n"
    # make itself would notice neither of these.
    edit(root / "../a.h", "1", "2")
    assert user.run(call).stdout == "12\n"
    edit(root / "../base.mk", "=1", "=2")
    assert user.run(call).stdout == "22\n"
    assert user.run(call).stderr == ""


def test_a_new_package_and_what_only_a_shell_reads_are_followed(user, project):
    files = {
        "setup.py": """
            import subprocess
            from setuptools import Extension, find_packages, setup

            value = subprocess.check_output(["sh", "gen.sh"], text=True).strip()
            module = Extension("first._C", ["a.c"], define_macros=[("VALUE", value)])
            packages = find_packages(exclude=["tests"])
            setup(name="first", version="1", packages=packages, ext_modules=[module])
        """,
        "gen.sh": "cat data/*",
        "data/table.txt": "1",
        "a.c": "int number(void) { return VALUE; }" + MODULE.replace("NAME", "_C"),
        "first/__init__.py": "",
        "second/notes.txt": "",
        "tests/__init__.py": "",
    }
    root = project(files=files)
    user.install(root)
    edit(root / "data/table.txt", "1", "2")
    assert user.run("import first._C as C; print(C.number)").stdout == "2\n"
    (root / "second/__init__.py").write_text("print('second')")
    assert user.run("import second").stdout == "second\n"
    assert user.run("import second").output == "second\n"
    assert "rebuilding" not in user.run("import tests", fails=True).stderr


def test_what_another_program_opens_or_asks_for_is_followed(user, project):
    files = {
        "setup.py": """
            import subprocess
            from setuptools import Extension, setup

            value = subprocess.check_output(["sh", "generate"], text=True).strip()
            module = Extension("opens._C", ["a.c"], define_macros=[("VALUE", value)])
            setup(name="opens", version="1", packages=["opens"], ext_modules=[module])
        """,
        "generate": "for name in opens/table.p .knob ../common/valu; do cat $name?; done\n"
        'cat ../../far/*.txt "$FARTHER/digit"; echo $LAST_DIGIT',
        "a.c": "int number(void) { return VALUE; }" + MODULE.replace("NAME", "_C"),
        "opens/__init__.py": "",
    }
    read = ["opens/table.py", ".knobs", "../common/value", "../../far/a.txt", "../../more/digit"]
    root = project(files=files | dict.fromkeys(read, "1"), folder="top/opens")
    process.capture(["sh", "-c", "git init && git add ."], env={}, cwd=root.parent)
    user.install(root, FARTHER=root.parents[1] / "more", LAST_DIGIT=7)
    code = "import opens._C as C; print(C.number)"
    (root / "opens/__init__.py").write_text("unread = True")
    assert user.run(code).output == "111117\n"
    for count, name in enumerate(read, 1):
        edit(root / name, "1", "2")
        assert user.run(code).stdout == ("2" * count).ljust(5, "1") + "7\n"
    assert user.run(code).stderr == ""


BARE = {
    "setup.py": """
        import os, shutil
        from setuptools import Extension, setup

        os.chmod("vendor/libvendor.so", 0o755)
        shutil.copy("vendor/libvendor.so", "vendor/saved.so")
        macros = [("LIMIT", os.environ.get("TINY_MAX_TOKENS", "0")), ("EDIT", "1")]
        folders = ["../first", "second"]
        module = Extension("bare._C", ["module.c"], include_dirs=folders, define_macros=macros)
        setup(name="bare", version="1", ext_modules=[module])
    """,
    "kernelwright.toml": "fast = false",
    "module.c": "#include <sub/a.h>\nint number(void) { return LIMIT + EDIT + A; }"
    + MODULE.replace("NAME", "_C"),
    "second/sub/a.h": "#define A 10\n",
    "../first/sub/other.h": "",
    "vendor/libvendor.so": "the user's own",
}


def test_a_rebuild_gives_what_a_new_install_would_and_leaves_no_secret(user, project, environment):
    """The package has no __init__.py, nor even a folder, and the launcher lists no headers."""
    root, code = project(files=BARE), "import bare._C as C; print(C.number)"
    user.install(root, TINY_MAX_TOKENS=8000, GH_PAT="never-asked-for")
    assert user.run(code).output == "8011\n"
    edit(root / "setup.py", '"EDIT", "1"', '"EDIT", "2"')
    edit(root / "setup.py", "shutil.copy", "print")
    assert user.run(code, TINY_MAX_TOKENS="1").stdout == "8012\n"
    (root / "../first/sub/a.h").write_text("#define A 20\n")
    assert user.run(code).stdout == "8022\n"
    assert user.run(code).stderr == ""
    for name in ("libvendor.so", "saved.so"):
        assert (root / "vendor" / name).read_text() == "the user's own"

    (private,) = user.site.glob("*_bare.json")
    ours = folder_for(root, user.prefix, environment).rglob("*")
    files = [each for each in ours if each.is_file() and not each.is_symlink()]
    assert not [each for each in (*files, private) if b"never-asked-for" in each.read_bytes()]
    assert not [each for each in files if b'"TINY_MAX_TOKENS": ' in each.read_bytes()]
    uv.run(["pip", "uninstall", "--python", user.prefix, "bare"], "uninstall", environment)
    assert not list(user.site.glob("*bare*"))


def test_an_extension_deep_in_packages_that_are_not_declared_imports(user, project):
    setup = """
        from setuptools import Extension, setup

        module = Extension("inner._C", ["a.c"])
        setup(name="deep", version="1", ext_package="outer", ext_modules=[module])
    """
    source = "int number(void) { return 7; }" + MODULE.replace("NAME", "_C")
    user.install(project(files={"setup.py": setup, "a.c": source}))
    assert user.run("import outer.inner._C as C; print(C.number)").output == "7\n"


def test_binaries_that_are_tied_to_one_torch_refuse_another(user, project, torch_env):
    setup = f"""
        from setuptools import Extension, setup

        link = ["-L{torch_env.torch.library_dir}", "-Wl,--as-needed", "-lc10"]
        module = Extension("tied", ["a.c"], extra_link_args=link)
        setup(name="tied", version="1", ext_modules=[module])
    """
    source = "int number(void) { return 7; }" + MODULE.replace("NAME", "tied")
    other = {"other/torch/__init__.py": "", "other/torch/version.py": "__version__ = '2.99.0'"}
    root = project(files={"setup.py": setup, "a.c": source, **other})
    user.install(root)
    assert user.run("import tied; print(tied.number)").output == "7\n"
    error = user.run("import tied", fails=True, PYTHONPATH=str(root / "other")).stderr
    assert re.search(r"ImportError: .* torch 2\.11.* torch 2\.99\.0.*install -e", error)


def test_an_install_by_the_release_is_rebuilt_with_its_variables(user, tmp_path, environment):
    released = Path(__file__).parents[2] / "data/0.1.0/editable"
    root = shutil.copytree(released / "project", tmp_path / "project")
    folder = folder_for(root, user.prefix, environment)
    EDITABLE_FOLDER.claim(folder)
    places = {
        "FOLDER": folder,
        "PROJECT": root,
        "PREFIX": user.prefix,
        "HOME": environment.home,
        "CACHE": environment.cache_dir,
        "TOOL": Path(kernelwright.__file__).parents[1],
        "PYTHON": sys.executable,
    }
    for name, place in {
        "request.json": folder / "request.json",
        "last-build.json": folder / "last-build.json",
        "hook.py.txt": user.site / "_kernelwright_editable_tiny.py",
        "hook.pth.txt": user.site / "_kernelwright_editable_tiny.pth",
    }.items():
        text = (released / name).read_text()
        place.write_text(re.sub(r"@([A-Z]+)@", lambda found: str(places[found[1]]), text))

    # An edit that the release replayed left its events behind.
    events = folder / "work/launcher/journal/events"
    CELL_FOLDER.claim(folder / "work")
    write_atomically(events, 'Invocation ["cc", [], "/", {}, "a.o", 0, 0, [], true]\n')
    # The sample's variables were cut short, and a download may need those of this machine.
    request = json.loads((folder / "request.json").read_text())
    request["variables"] |= environment.variables
    (folder / "request.json").write_text(json.dumps(request))

    binary = f"glob.glob('{root}/tiny/*.so')[0]"
    code = f"import ctypes, glob, tiny; print(ctypes.CDLL({binary}).number())"
    assert user.run(code, PYTHONPATH=str(root)).stdout == "41\n"
    assert "variables" not in json.loads((folder / "request.json").read_text())
    edit(root / "setup.py", 'version="1"', 'version="2"')
    edit(root / "number.c", "+ 1", "+ 2")
    assert user.run(code).stdout == "42\n"
    assert user.run(code).stderr == ""


def test_only_a_folder_can_be_editable(user, cli):
    user.install("causal-conv1d", status=2, code="not-a-checkout")
    assert "--debug" in cli("install", ".", "--debug", status=2).stderr
