"""Whatever input of a compile or link is edited, the result shows it, and so would a cell."""

import ctypes
import os
import random
import shutil
import time

import pytest

from kernelwright.launcher.events import Invocation
from kernelwright.stamps import first_changed, stamps_of


def write(path, text):
    """An equal file is left alone. Another keeps an old time stamp, as from an archive."""
    if not path.exists() or path.read_text() != text:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text)
        os.utime(path, (1_000_000_000, 1_000_000_000))
    return path


def point(link, target):
    if not link.is_symlink() or link.readlink() != target:
        link.parent.mkdir(parents=True, exist_ok=True)
        link.unlink(missing_ok=True)
        link.symlink_to(target)


class Mutable:
    """Sources in which every input shows as a number. Each input has two versions."""

    INPUTS = ()
    #: These are in the command, and not in a file.
    IN_COMMAND = ("macro", "flag")

    def __init__(self, each):
        each.settings = each.settings._replace(records_invocations=True)
        self.each, self.root, self.project = each, each.project.parent, each.project
        self.versions = dict.fromkeys(self.INPUTS, 0)
        self.reads, self.cached = set(), False

    def number(self, name, version=None):
        version = self.versions[name] if version is None else version
        return 1_000_000 + 1000 * self.INPUTS.index(name) + version

    def optional_file(self, name, path, text):
        if self.versions[name]:
            write(path, text)
        else:
            path.unlink(missing_ok=True)

    def run(self, *command):
        self.each.run(*command)
        (call,) = self.each.journal.events(Invocation)
        assert call.knows_inputs
        self.reads.update(call.inputs)
        self.cached |= self.each.last.how == "cached"


class Kernel(Mutable):
    BOTH = ("header", "macro", "compiler", "torch", "optional", "shadow", "link", "system_link")
    INPUTS = (*BOTH, "host_branch", "device_branch", "flag", "option_file")

    def __init__(self, each):
        super().__init__(each)
        self.real_compiler = each.settings.ccbin
        each.settings = each.settings._replace(ccbin=str(self.root / "bin/g++"))

    def lay_out(self):
        project, root, number = self.project, self.root, self.number
        source = f"""
            #include "header.cuh"
            #include <torch.h>
            #include <deep/shadowed.h>
            #include <linked.h>
            #include <a/rather_long_name/system.h>
            #if __has_include("optional.h")
            #include "optional.h"
            #else
            #define OPTIONAL {number("optional", 0)}
            #endif
            __host__ __device__ void fill(volatile int* x) {{
              x[0] = HEADER; x[1] = MACRO; x[2] = COMPILER; x[3] = torch(); x[4] = OPTIONAL;
              x[5] = SHADOW; x[6] = LINKED; x[7] = SYSTEM;
            #ifdef __CUDA_ARCH__
              x[8] = {number("device_branch")};
            #else
              x[8] = {number("host_branch")};
            #endif
            }}
            __global__ void kernel(int* x, float* y) {{ fill(x); *y /= y[1]; }}
        """
        torch = f"constexpr __host__ __device__ int torch() {{ return {number('torch')}; }}"
        compiler = f'#!/bin/sh\nexec {self.real_compiler} -DCOMPILER={number("compiler")} "$@"\n'
        write(project / "k.cu", source)
        write(project / "header.cuh", f"#define HEADER {number('header')}\n")
        write(root / "library/torch.h", torch)
        write(root / "library/deep/shadowed.h", f"#define SHADOW {number('shadow', 0)}\n")
        write(root / "bin/g++", compiler)
        if not os.access(root / "bin/g++", os.X_OK):
            (root / "bin/g++").chmod(0o755)
        write(root / "first/deep/other.h", "")
        shadow = f"#define SHADOW {number('shadow')}\n"
        self.optional_file("shadow", root / "first/deep/shadowed.h", shadow)
        optional = f"#define OPTIONAL {number('optional')}\n"
        self.optional_file("optional", project / "optional.h", optional)
        for version in (0, 1):
            write(root / f"v{version}/linked.h", f"#define LINKED {number('link', version)}\n")
            system = f"#define SYSTEM {number('system_link', version)}\n"
            write(root / f"s{version}/system.h", system)
        point(root / "current", root / f"v{self.versions['link']}")
        point(root / "system/a/rather_long_name", root / f"s{self.versions['system_link']}")
        write(root / "ptxas.options", f"-O{3 * self.versions['option_file']}\n")

    def build_and_check(self):
        flags = [f"-I{self.root}/{name}" for name in ("first", "library", "current")]
        flags += ["-isystem", self.root / "system", "-arch=sm_80", "-Xfatbin=-compress=false"]
        flags += [f"-DMACRO={self.number('macro')}", f"-Xptxas=-optf={self.root}/ptxas.options"]
        flags += ["--use_fast_math"] * self.versions["flag"]
        self.run("nvcc", "-c", self.project / "k.cu", "-o", self.root / "out/k.o", *flags)
        made = (self.root / "out/k.o").read_bytes()
        for name in (*self.BOTH, "host_branch"):
            assert self.number(name).to_bytes(4, "little") in made, f"stale host code: {name}"
        for name in (*self.BOTH, "device_branch"):
            assert b" %d;" % self.number(name) in made, f"stale device code: {name}"
        assert (b"div.approx" in made) == bool(self.versions["flag"])
        assert b"-O %d" % (3 * self.versions["option_file"]) in made
        return made


class Library(Mutable):
    INPUTS = ("embedded", "embedded_shadow", "archive", "archive_link", "archive_shadow", "script")

    def lay_out(self):
        root, number = self.root, self.number
        source = r"""
            #include <torch.h>
            #define EMBED(name, file) extern "C" const char name[]; \
              asm(".pushsection .rodata\n.hidden " #name "\n" #name ":\n.inc" "bin \"" file \
                  "\"\n.byte 0\n.popsection")
            EMBED(embedded_text, TABLE);
            EMBED(embedded_shadow_text, "found.txt");
            extern "C" int atoi(const char*);
            extern "C" int embedded() { return atoi(embedded_text); }
            extern "C" int embedded_shadow() { return atoi(embedded_shadow_text); }
        """
        write(self.project / "a.cpp", source)
        write(self.project / "b.cpp", "#include <torch.h>\nint unrelated() { return 1; }")
        write(root / "library/torch.h", "int unused();")
        write(root / "table.txt", str(number("embedded")))
        write(root / "library/found.txt", str(number("embedded_shadow", 0)))
        shadow = str(number("embedded_shadow"))
        self.optional_file("embedded_shadow", root / "first/found.txt", shadow)
        self.archive(root / "dep/named.a", "archive", number("archive"))
        for version in (0, 1):
            self.archive(root / f"v{version}.a", "archive_link", number("archive_link", version))
            self.archive(root / f"s{version}.a", "script", number("script", version))
        point(root / "dep/liblinked.a", root / f"v{self.versions['archive_link']}.a")
        write(root / "dep/libscript.so", f"INPUT({root}/s{self.versions['script']}.a)")
        self.archive(root / "dep/libfound.a", "archive_shadow", number("archive_shadow", 0))
        if self.versions["archive_shadow"]:
            self.archive(root / "first/libfound.a", "archive_shadow", number("archive_shadow"))
        else:
            (root / "first/libfound.a").unlink(missing_ok=True)

    def archive(self, path, function, value):
        stored = self.root / f"archives/{value}.a"
        if not stored.exists():
            source = write(stored.with_suffix(".c"), f"int {function}() {{ return {value}; }}")
            os.system(f"cd {source.parent}; cc -fPIC -c {source} && ar rcs {stored} {value}.o")
        if not path.exists() or path.read_bytes() != stored.read_bytes():
            path.parent.mkdir(exist_ok=True)
            shutil.copy2(stored, path)

    def build_and_check(self):
        root, out = self.root, self.root / "out"
        flags = ["-fPIC", f"-I{root}/first", f"-I{root}/library", f'-DTABLE="{root}/table.txt"']
        for name in "ab":
            self.run("g++", "-c", self.project / f"{name}.cpp", "-o", out / f"{name}.o", *flags)
        library = out / f"{time.time_ns()}.so"
        wanted = [f"-Wl,-u,{name}" for name in self.INPUTS]
        folders = [f"-L{root}/first", f"-Wl,-L,{root}/dep"]
        archives = ["-l:named.a", "-llinked", "-lscript", "-lfound"]
        self.run("g++", "-shared", out / "a.o", *wanted, *folders, *archives, "-o", library)
        loaded = ctypes.CDLL(str(library))
        for name in self.INPUTS:
            assert getattr(loaded, name)() == self.number(name), f"stale: {name}"
        return library.read_bytes()


@pytest.mark.parametrize("kind", [Kernel, Library])
@pytest.mark.parametrize(
    ("seed", "rounds"), [(1, 1), pytest.param(2, 4, marks=pytest.mark.slow)], ids=["short", "long"]
)
def test_no_mutation_gives_a_stale_result(launcher, kind, seed, rounds):
    source, chance = kind(launcher()), random.Random(seed)
    (source.root / "out").mkdir()
    forward = [name for _ in range(rounds) for name in chance.sample(kind.INPUTS, len(kind.INPUTS))]
    seen, marks, hits = {}, {}, 0
    for name in [None, *forward, *reversed(forward[-3:])]:
        if name:
            source.lay_out()
            assert first_changed(marks) is None
            source.versions[name] ^= 1
        source.lay_out()
        if name and name not in source.IN_COMMAND:
            assert first_changed(marks), f"a cell would be called unchanged after: {name}"
        time.sleep(0.02)  # A file as new as the compile is not trusted.
        source.reads, source.cached = set(), False
        made = source.build_and_check()
        marks = stamps_of(source.reads)
        assert seen.setdefault(str(source.versions), made) == made
        hits += source.cached
    assert hits >= 3, "going back to earlier inputs should be served by the cache"
