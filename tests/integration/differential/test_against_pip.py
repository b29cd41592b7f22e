"""Generated projects go through random changes, and every route must give what pip gives.

Each input of a project shows as a number in `probe.report()`. KERNELWRIGHT_TEST_SEEDS=0-499 runs
other seeds than the few that always run.
"""

import os
import random
import shutil
import subprocess
import time
from functools import partial

import pytest

FIRST, LAST = map(int, os.environ.get("KERNELWRIGHT_TEST_SEEDS", "0-1").split("-"))
ROUNDS = 2

SOURCE = """\
#include "own.h"
#include <outside.h>
#include <linked.h>
#include <shadowed.h>
#if __has_include("generated.h")
#include "generated.h"
#else
#define IGNORED_HEADER 0
#endif
#ifndef COMPILER_VARIABLE
#define COMPILER_VARIABLE 0
#endif
#include <stdio.h>
#ifdef __CUDACC__
__global__ void kernel(int *out) { *out = OWN_HEADER; }
#endif
#ifdef __cplusplus
extern "C" {
#endif
int archived(void);
int extra(void) __attribute__((weak));
__attribute__((visibility("default"))) void numbers(char *text) {
  sprintf(text, "source=%d header=%d outside_header=%d linked_folder=%d shadow=%d "
    "ignored_header=%d compiler_variable=%d archive=%d extra_source=%d script=%d "
    "outside_module=%d outside_marker=%d read_file=%d variable=%d",
    NUMBER, OWN_HEADER, OUTSIDE_HEADER, LINKED, SHADOWED, IGNORED_HEADER, COMPILER_VARIABLE,
    archived(), extra ? extra() : 0, SCRIPT, OUTSIDE_MODULE, MARKER, READ_FILE, VARIABLE);
}
#ifdef __cplusplus
}
#endif
"""
EXTRA_SOURCE = """\
#ifdef __cplusplus
extern "C"
#endif
int extra(void) { return NUMBER; }
"""
PACKAGE = """\
import ctypes, json
from pathlib import Path

def report():
    here, text = Path(__file__).parent, ctypes.create_string_buffer(1000)
    (library,) = here.glob("native*.so")
    ctypes.CDLL(str(library)).numbers(text)
    found = dict(each.split("=") for each in text.value.decode().split())
    for file in [*here.rglob("*.json"), *here.rglob("*.py")]:
        # A wheel that uses torch gains a check of its version, which this file calls.
        if str(file) != __file__ and not file.name.startswith("_kernelwright_"):
            found[str(file.relative_to(here))] = file.read_text()
    return found
"""
SCRIPT = """\
import glob, os, subprocess, sys
from setuptools import Extension, find_packages, setup
from setuptools.command.build_ext import build_ext

sys.path.insert(0, os.path.abspath("../outside"))
import outside_flags

os.chmod("vendor/libuser.so", 0o755)
macros = {{
    "SCRIPT": NUMBER,
    "OUTSIDE_MODULE": outside_flags.VALUE,
    "MARKER": int(os.path.exists("../outside/marker")),
    "READ_FILE": open("tuning.txt").read(),
    "VARIABLE": os.environ.get("{variable}", "0"),
}}
folders = ["csrc/first", "csrc/include", "../outside/include", "../outside/current"]
arguments = dict(
    name="probe.native",
    sources=sorted(glob.glob("csrc/*.c*")),
    include_dirs=[{place}(each) for each in folders],
    define_macros=[(name, str(value)) for name, value in macros.items()],
    extra_objects=[os.path.abspath("../outside/libdep.a")],
)
commands = {{}}
{builder}
setup(
    name="probe", version="1.0", ext_modules=[extension], cmdclass=commands,
    package_dir={{"": "{top}"}}, packages=find_packages("{top}"), package_data={{"": ["*.json"]}},
)
"""
BUILDERS = {
    "setuptools": "extension = Extension(**arguments)",
    "ours": """
from kernelwright import SharedLibrary, setup
extension = SharedLibrary(**arguments)
""",
    "torch": """
from torch.utils.cpp_extension import BuildExtension, CppExtension
extension, commands["build_ext"] = CppExtension(**arguments), BuildExtension
""",
    "nvcc": """
class WithNvcc(build_ext):
    def build_extension(self, extension):
        output = self.get_ext_fullpath(extension.name)
        os.makedirs(os.path.dirname(output), exist_ok=True)
        flags = [f"-I{each}" for each in extension.include_dirs]
        flags += [f"-D{name}={value}" for name, value in extension.define_macros]
        inputs = extension.sources + extension.extra_objects
        command = ["nvcc", "-arch=sm_90", "-shared", "-Xcompiler=-fPIC", *flags, *inputs]
        subprocess.check_call([*command, "-o", output])

extension, commands["build_ext"] = Extension(**arguments), WithNvcc
""",
}
#: The builder, the sources' suffix, the variable that takes compiler flags, and how often it comes.
KINDS = [
    ("setuptools", "c", "CFLAGS", 10),
    ("setuptools", "cpp", "CPPFLAGS", 5),
    ("ours", "cpp", "CXXFLAGS", 3),
    ("nvcc", "cu", "NVCC_APPEND_FLAGS", 2),
    ("torch", "cpp", "CXXFLAGS", 1),
]


class World:
    """A project, and the files and variables around it."""

    def __init__(self, root, chance):
        self.root, self.project, self.chance = root, root / "project", chance
        self.files, self.variables, self.history = {}, {}, []
        kind = chance.choices(KINDS, [each[-1] for each in KINDS])[0]
        builder, suffix, flags_variable, _ = kind
        top, self.has_git = chance.choice([".", "src"]), chance.random() < 0.8
        variable = chance.choice(["PROBE_TILE", "NUM_COLOR_CHANNELS", "PROBE_MAX_TOKENS", "TERMS"])
        # torch's builder compiles in another folder, so it needs absolute paths.
        place = (
            "os.path.abspath" if builder == "torch" else chance.choice(["str", "os.path.abspath"])
        )
        script = SCRIPT.format(builder=BUILDERS[builder], variable=variable, top=top, place=place)
        self.history.append(f"{kind[:2]} in {top}, with git: {self.has_git}")
        self.flags_variable, package = flags_variable, f"project/{top}/probe"

        def file(path, text):
            return partial(self.set_file, path, text)

        required = [
            file(f"project/csrc/main.{suffix}", SOURCE),
            file("project/csrc/include/own.h", "#define OWN_HEADER NUMBER\n"),
            file("project/csrc/include/shadowed.h", "#define SHADOWED 1NUMBER\n"),
            file("project/setup.py", script),
            file("project/tuning.txt", "NUMBER"),
            file("project/vendor/libuser.so", "NUMBER"),
            file("outside/include/outside.h", "#define OUTSIDE_HEADER NUMBER\n"),
            self.set_outside_module,
            self.set_archive,
            self.set_link,
        ]
        # For these, 0 stands for absence.
        optional = [
            file("project/csrc/first/shadowed.h", "#define SHADOWED NUMBER\n"),
            file("project/csrc/generated.h", "#define IGNORED_HEADER NUMBER\n"),
            file(f"project/csrc/extra.{suffix}", EXTRA_SOURCE),
            file(f"{package}/table.json", "NUMBER"),
            file(f"{package}/_version.py", "version = NUMBER"),
            file(f"{package}/lib/__init__.py", "value = NUMBER"),
            file(f"{package}/module.py", "value = NUMBER"),
            file("outside/marker", "NUMBER"),
            partial(self.set_variable, variable, "NUMBER"),
            partial(self.set_variable, flags_variable, "-DCOMPILER_VARIABLE=NUMBER"),
        ]
        # The numbers are few, so that an edit often brings back what a cache has seen.
        self.inputs = [(each, [1, 2, 3]) for each in required]
        self.inputs += [(each, [0, 0, 1, 2]) for each in optional]

        ignored = ["build/", "*.egg-info", "native*.so", "generated.h", "table.json", "_version.py"]
        ignored += chance.sample(["lib/", "extra.*", "tuning.txt", "first/"], 2)
        self.write("project/.gitignore", "\n".join(ignored))
        self.write(f"{package}/__init__.py", "import torch\n" * (builder == "torch") + PACKAGE)
        settings = f"device-code = {str(suffix == 'cu').lower()}\n"
        settings += f'torch-abi = "{"tied" if builder == "torch" else "none"}"\n'
        self.write("project/kernelwright.toml", settings + chance.choice(["", "", "fast = false"]))
        for number in (1, 2, 3):
            self.write(f"outside/v{number}/linked.h", f"#define LINKED {number}\n")
        self.numbers = [chance.choice(numbers) for _, numbers in self.inputs]
        for (set_input, _), number in zip(self.inputs, self.numbers, strict=True):
            set_input(number)
        self.commit()

    def change(self):
        index = self.chance.randrange(len(self.inputs))
        set_input, numbers = self.inputs[index]
        self.numbers[index] = self.chance.choice([n for n in numbers if n != self.numbers[index]])
        set_input(self.numbers[index])
        if self.chance.random() < 0.2:
            self.commit()

    def set_file(self, path, text, number):
        if number:
            self.write(path, text.replace("NUMBER", str(number)))
        elif self.files.pop(path, None):
            self.history.append(f"delete {path}")
            (self.root / path).unlink()

    def set_variable(self, name, text, number):
        self.history.append(f"{name} = {number}")
        self.variables.pop(name, None)
        if number:
            self.variables[name] = text.replace("NUMBER", str(number))

    def set_outside_module(self, number):
        # Python itself takes stale bytecode if the size and the second are the same.
        self.write("outside/outside_flags.py", f"VALUE = {number}" + "\n" * len(self.history))

    def set_archive(self, number):
        scratch = self.root.parent / "archive"
        scratch.mkdir(parents=True, exist_ok=True)
        (scratch / "d.c").write_text(f"int archived(void) {{ return {number}; }}")
        subprocess.run("cc -fPIC -c d.c && ar rcs d.a d.o", shell=True, cwd=scratch, check=True)
        self.write("outside/libdep.a", (scratch / "d.a").read_bytes())

    def set_link(self, number):
        self.history.append(f"link to v{number}")
        (self.root / "outside/next").symlink_to(f"v{number}")
        (self.root / "outside/next").replace(self.root / "outside/current")

    def write(self, name, content):
        """Saves a file in one of the ways that editors, `cp -p` and archives do."""
        path = self.root / name
        path.parent.mkdir(parents=True, exist_ok=True)
        self.files[name] = content if isinstance(content, bytes) else content.encode()
        now = time.time_ns()
        before = path.stat().st_mtime_ns if path.exists() else now
        dates = {"now": None, "kept": before, "past": now - 10**16, "future": now + 10**13}
        date, is_renamed = self.chance.choice(list(dates)), self.chance.random() < 0.3
        self.history.append(f"write {name}, dated {date}, by a rename: {is_renamed}")
        written = self.root / "saving" if is_renamed else path
        written.write_bytes(self.files[name])
        if dates[date]:
            os.utime(written, ns=(now, dates[date]))
        written.replace(path)

    def commit(self):
        if self.has_git:
            self.history.append("commit")
            author = "-c user.name=test -c user.email=test@example.org"
            commands = f"git init -q && git add -A && git {author} commit -q --allow-empty -m edit"
            subprocess.run(commands, shell=True, cwd=self.project, check=True)

    def copy_to(self, folder):
        """Copies the user's own files, and returns the project among them."""
        for name, content in self.files.items():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            (folder / name).write_bytes(content)
        shutil.copy(self.root / "outside/current", folder / "outside", follow_symlinks=False)
        return folder / "project"

    def damaged_files(self):
        found = {name: self.root / name for name in self.files}
        return [n for n, f in found.items() if not f.exists() or f.read_bytes() != self.files[n]]


def disturb(world, routes, chance):
    """Interrupts a run, or changes the project under it."""
    route = chance.choice(["build", "install", "editable"])
    stop = chance.choice(["SIGKILL", "SIGINT", None])
    seconds = round(chance.uniform(0.1, 3), 2)
    world.history.append(f"after {seconds} s of {route}: {stop or 'the next change'}")
    with routes.running(route, seconds, stop):
        if not stop:
            world.change()


def compare(world, routes):
    expected = routes.pip()
    built, said = routes.build()
    if built["compiler_variable"] != expected["compiler_variable"]:
        # A cell may leave the user's compiler variables out, if it names them.
        assert built["compiler_variable"] == "0" and world.flags_variable in said
        built["compiler_variable"] = expected["compiler_variable"]
    assert built == expected
    assert routes.install() == expected
    assert routes.editable() == expected
    assert not world.damaged_files()


@pytest.mark.parametrize("seed", range(FIRST, LAST + 1))
def test_every_route_gives_what_pip_gives(routes, tmp_path, seed):
    chance = random.Random(seed)
    world = World(tmp_path / "world", chance)
    ways = routes(world)
    try:
        compare(world, ways)
        for _ in range(ROUNDS):
            world.history.append("All agree.")
            for _ in range(chance.choice([1, 1, 2, 4])):
                world.change()
            if chance.random() < 0.4:
                disturb(world, ways, chance)
            compare(world, ways)
    finally:
        print(*world.history, sep="\n")
