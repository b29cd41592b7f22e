"""The launcher with the real nvcc and GCC."""

import os
import re
import signal
import subprocess
import time
from pathlib import Path

import pytest

from kernelwright.launcher.events import Invocation, Retry, Step
from kernelwright.launcher.shims import write_shims
from kernelwright.stamps import first_changed, stamps_of
from kernelwright.toolchain.view import add_nvcc, toolkit_view

KERNEL = """
namespace { __global__ void bump(float* x) { x[threadIdx.x] += 1; } }
const char* launch(float* x) { bump<<<1, 32>>>(x); return __FILE__; }
"""
SM80, SM90 = (f"-gencode=arch=compute_{n},code=sm_{n}" for n in (80, 90))


def write(path, text):
    """Keeps the time stamp, and waits until the file is clearly older than any compile."""
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text)
    os.utime(path, (1_000_000_000, 1_000_000_000))
    time.sleep(0.02)
    return path


def compile_kernel(each, *flags, status=0):
    source = each.project / "k.cu"
    if not source.exists():
        write(source, KERNEL)
    done = each.run("nvcc", "-c", source, "-o", "k.o", *(flags or [SM80]), status=status)
    return done if status else (each.project / "k.o").read_bytes()


@pytest.mark.parametrize("tools", ["toolchain", "toolchain_12"])
def test_objects_are_the_same_in_any_folder_and_then_come_from_the_cache(launcher, tools, request):
    tools = request.getfixturevalue(tools)
    first, second = launcher("a", tools=tools), launcher("b $x 'y' 核", tools=tools)
    second.settings = second.settings._replace(folder=f"{first.settings.folder}2")
    second.journal = type(first.journal)(second.settings.folder)
    made = compile_kernel(first, SM80, "-lineinfo")
    assert compile_kernel(second, SM80, "-lineinfo") == made
    assert b"/build/project/k.cu" in made

    third = launcher("c", tools=tools, cache_dir=first.settings.cache_dir)
    assert compile_kernel(third, SM80, "-lineinfo") == made
    assert (third.last.how, third.steps_run) == ("cached", [])


def test_arch_sets_share_steps_and_the_cache_never_changes_the_bytes(launcher):
    warm, cold = launcher("warm"), launcher("cold")
    compile_kernel(warm, SM80, SM90)
    assert compile_kernel(warm, SM90) == compile_kernel(cold, SM90)
    assert "flags changed" in warm.last.why
    assert "cicc" in cold.steps_run
    assert "cicc" not in warm.steps_run
    compile_kernel(warm, SM90, "-Xcompiler", "-fwrapv")
    assert warm.last.why == "the flags changed: -fwrapv"


def test_an_unused_include_folder_costs_only_preprocessing(launcher):
    each = launcher()
    made = compile_kernel(each, SM90)
    (each.project / "python3.11").mkdir()
    assert compile_kernel(each, SM90, f"-I{each.project}/python3.11") == made
    assert set(each.steps_run) == {"preprocess"}


def test_another_working_folder_costs_only_preprocessing(launcher):
    """torch runs ninja in a folder that is named after the Python."""
    each = launcher()
    source = write(each.project / "k.cu", KERNEL)
    for python in ("311", "312"):
        (each.project / python).mkdir()
        command = each.command("nvcc", "-c", source, SM90, f"-I{each.project / python}")
        subprocess.run(command, cwd=each.project / python, check=True)
    assert set(each.steps_run) == {"preprocess"}


def test_equal_compiles_at_one_time_do_the_work_once(launcher):
    each = launcher()
    source = write(each.project / "a.cpp", "#include <regex>\nint f() { return 1; }")
    commands = [each.command("g++", "-c", source, "-o", f"{n}.o") for n in range(3)]
    children = [subprocess.Popen(command, cwd=each.project) for command in commands]
    assert [child.wait() for child in children] == [0, 0, 0]
    assert sorted(each.steps_run) == ["compile", "preprocess"]
    assert len({(each.project / f"{n}.o").read_bytes() for n in range(3)}) == 1


def test_a_damaged_cache_is_a_miss(launcher):
    each = launcher()
    made = compile_kernel(each)
    for index, entry in enumerate(sorted(Path(each.settings.cache_dir).glob("*/??/*"))):
        content = entry.read_bytes()
        entry.write_bytes([content[:-3], b"", content[:-1] + bytes([content[-1] ^ 1])][index % 3])
    assert compile_kernel(each) == made
    assert "cicc" in each.steps_run


def test_a_killed_build_resumes(launcher):
    each = launcher()
    source = write(each.project / "k.cu", KERNEL)
    for steps_before_the_kill in (1, 4, 5):
        command = each.command("nvcc", "-c", source, "-o", "k.o", SM80, SM90)
        with subprocess.Popen(command, cwd=each.project, start_new_session=True) as child:
            while len(each.journal.events(Step)) < steps_before_the_kill and child.poll() is None:
                time.sleep(0.01)
            os.killpg(child.pid, signal.SIGKILL)
    assert compile_kernel(each, SM80, SM90) == compile_kernel(launcher("calm"), SM80, SM90)


def test_a_killed_compiler_is_retried_alone(launcher, tmp_path):
    each = launcher()
    dies_once = f"""#!/bin/sh
    case "$*" in *object.o*) mkdir {tmp_path}/died 2>/dev/null && kill -9 $$;; esac
    exec {each.settings.ccbin} "$@"
    """
    write(tmp_path / "g++", dies_once).chmod(0o755)
    each.settings = each.settings._replace(cxx=[str(tmp_path / "g++")])
    each.run("g++", "-c", write(each.project / "a.cpp", "int f() { return 1; }"))
    assert [event.step for event in each.journal.events(Retry)] == ["compile"]
    assert (each.project / "a.o").exists()


def test_an_error_is_shown_once_and_with_the_real_path(launcher):
    each = launcher()
    library = write(each.project.parent / "library/lib.h", "inline int unused() { return 1; }")
    write(each.project / "k.cu", "#include <lib.h>\nint f() { return unknown_name; }")
    done = compile_kernel(each, SM80, SM90, f"-I{library.parent}", status=1)
    assert done.stderr.count("is undefined") == 1
    assert f"{each.project}/k.cu(2): error" in done.stderr


@pytest.mark.parametrize(
    ("flags", "why"),
    [(["-DNAME=$HOME"], "shell would expand"), (["--keep"], "--keep"), (["-dc", "-dlto"], "")],
)
def test_what_is_not_recognised_goes_to_plain_nvcc(launcher, flags, why):
    each = launcher()
    assert compile_kernel(each, "-arch=sm_80", *flags).startswith(b"\x7fELF")
    assert each.last.how == "plain"
    assert why in each.last.why


@pytest.mark.parametrize("fast", [True, False])
def test_a_folders_name_never_reaches_a_shell(launcher, fast):
    each = launcher(fast=fast)
    source = write(each.project / '$(touch ran) "`touch ran`' / "k.cu", KERNEL)
    each.run("nvcc", "-c", source, "-o", "k.o", SM80)
    assert b"bump" in (each.project / "k.o").read_bytes()
    assert (each.last.how == "plain") != fast
    assert not (each.project / "ran").exists()


def test_the_clock_and_included_binaries_are_never_cached(launcher):
    each = launcher()
    clock = write(each.project / "clock.c", "const char* now = __TIME__;")
    blob = write(each.project / "blob.c", 'asm(".data\\n.incbin \\"payload\\"");')
    for payload in ("first payload", "other payload"):
        write(each.project / "payload", payload)
        each.run("gcc", "-c", blob)
        assert payload.encode() in (each.project / "blob.o").read_bytes()
        each.run("gcc", "-c", clock)
        assert each.last.how != "cached"


def test_the_resolved_nvcc_lies_in_an_ordinary_toolkit(launcher, tmp_path):
    each = launcher()
    view = toolkit_view(each.toolkit, [], tmp_path / "cuda")
    add_nvcc(view, write_shims(each.settings) / "nvcc")
    home = (view.root / "bin/nvcc").resolve().parents[1]
    assert (home / "include/cuda_runtime.h").is_file()
    assert (home / "lib64/libcudart.so").is_file()
    assert b"release 13.0" in subprocess.check_output([home / "bin/nvcc", "--version"])


@pytest.mark.parametrize(
    "command",
    [["g++", "a.o"], ["gcc", "a.c"], ["nvcc", "a.o"]],
    ids=["host link", "compile and link", "nvcc link"],
)
def test_every_link_finds_the_stubs_and_keeps_them_off_the_run_path(launcher, tmp_path, command):
    each = launcher(cuda_home=str(tmp_path / "cuda"))
    toolkit_view(each.toolkit, [], tmp_path / "cuda")
    write(each.project / "a.c", "int cuInit(int); int start() { return cuInit(0); }")
    each.run("gcc", "-c", "a.c", "-fPIC")
    each.run(*command, "-shared", "-lcuda", "-o", "a.so")
    dynamic = subprocess.check_output(["readelf", "-d", each.project / "a.so"], text=True)
    assert "libcuda.so.1" in dynamic
    assert "stubs" not in dynamic


def wrap_compiler(each, script):
    """Put a script in the place of g++. In it, $real is the real one."""
    path = write(each.project.parent / "g++", f"#!/bin/sh\nreal={each.settings.ccbin}\n{script}\n")
    path.chmod(0o755)
    each.settings = each.settings._replace(cxx=[str(path)], ccbin=str(path))


def word_in(each, tool, name="a.cpp", *flags):
    """Compile a source, and return the string that it holds between two bars."""
    each.run(tool, "-c", each.project / name, "-o", "a.o", *flags)
    return re.search(rb"\|\|(\w+)\|\|", (each.project / "a.o").read_bytes())[1].decode()


SHOWS_WORD = '#define S(x) #x\n#define T(x) S(x)\nconst char* word = "||" T(WORD) "||";\n'


@pytest.mark.parametrize(("tool", "name"), [("g++", "a.cpp"), ("nvcc", "k.cu")])
def test_a_wrappers_flags_file_counts(launcher, tool, name):
    each = launcher(records_invocations=True)
    flags = each.project.parent / "flags"
    wrap_compiler(each, 'exec $real $(cat "$(dirname "$0")/flags") "$@"')
    write(each.project / name, SHOWS_WORD)
    for word in ("one", "two", "one"):
        write(flags, f"-DWORD={word}")
        assert word_in(each, tool, name) == word
    assert each.last.how == "cached"
    (call,) = each.journal.events(Invocation)
    assert str(flags) in call.inputs
    assert not call.knows_inputs


@pytest.mark.parametrize(
    "change",
    [
        "cp -p new/word.h old/word.h",
        "ln -sfn new current",
        "mv old gone; mv new old",
        "cp -p new/word.h first/word.h",
    ],
    ids=["copied", "link moved", "folder swapped", "shadowed"],
)
def test_a_header_that_changes_during_the_compile_is_not_cached(launcher, change):
    each = launcher()
    (each.project / "first").mkdir()
    (each.project / "current").symlink_to("old")
    for word in ("old", "new"):
        write(each.project / word / "word.h", f"#define WORD {word}\n")
    write(each.project / "a.cpp", f"#include <word.h>\n{SHOWS_WORD}")
    once = f'case "$*" in *object.o*) mkdir done && {{ {change}; }};; esac 2>/dev/null'
    wrap_compiler(each, f'$real "$@" || exit\n{once}\ntrue')
    assert [word_in(each, "g++", "a.cpp", "-Ifirst", "-Icurrent") for _ in "12"] == ["old", "new"]


@pytest.mark.parametrize(
    ("tool", "variable", "value"),
    [
        ("g++", "CPATH", "{project}/{word}"),
        ("nvcc", "CPLUS_INCLUDE_PATH", "{project}/{word}"),
        ("nvcc", "NVCC_APPEND_FLAGS", "-I{project}/{word}"),
        ("nvcc", "NVCC_PREPEND_FLAGS", '-I"{project}/{word}"'),
    ],
)
def test_the_compilers_variables_count(launcher, tool, variable, value):
    each, name = launcher(), "k.cu" if tool == "nvcc" else "a.cpp"
    write(each.project / name, f"#include <word.h>\n{SHOWS_WORD}")
    for word in ("one", "two"):
        write(each.project / word / "word.h", f"#define WORD {word}\n")
        each.variables[variable] = value.format(project=each.project, word=word)
        assert word_in(each, tool, name) == word
        assert each.last.how != "plain"


@pytest.mark.parametrize(("tool", "name"), [("g++", "a.cpp"), ("nvcc", "k.cu")])
def test_a_plain_compiles_inputs_cover_a_header_that_comes_to_shadow(launcher, tool, name):
    each = launcher(fast=False, records_invocations=True)
    write(each.project / "first/deep/other.h", "")
    write(each.project / "second/deep/word.h", "#define WORD old\n")
    write(each.project / name, f"#include <deep/word.h>\n{SHOWS_WORD}")
    assert word_in(each, tool, name, "-Ifirst", "-Isecond", "-MMD", "-MF", "a.d") == "old"
    assert "second/deep/word.h" in (each.project / "a.d").read_text()
    (call,) = each.journal.events(Invocation)
    stamps = stamps_of(call.inputs)
    write(each.project / "first/deep/word.h", "")
    assert call.knows_inputs
    assert first_changed(stamps)


def test_one_switch_turns_it_all_off(launcher):
    each = launcher(fast=False)
    compile_kernel(each)
    assert each.steps_run == ["plain"]


def test_the_self_check_passes_equal_code_and_catches_other_code(launcher):
    each = launcher(self_check=True)
    compile_kernel(each)
    assert each.last.checked.startswith("1 kernels and ")

    library = write(each.project.parent / "library/lib.h", "int unused();")
    source = write(each.project / "a.cpp", f'#include "{library}"\nauto f() {{ return WORD; }}')
    each.settings = each.settings._replace(cxx=[str(_two_faced(each))])
    done = each.run("g++", "-c", source, status=1)
    assert "self-check: 1 of" in done.stderr


def _two_faced(each):
    """A compiler that preprocesses one way when asked to stop there, and hides that if asked."""
    script = f"""#!/bin/sh
    case "$*" in *-###*) exec {each.settings.ccbin} "$@";; *" -E "*) word=a;; *) word=b;; esac
    exec {each.settings.ccbin} "-DWORD=\\"$word\\"" "$@"
    """
    path = write(each.project.parent / "g++", script)
    path.chmod(0o755)
    return path
