"""The cache and the compile, with the real compiler and no torch."""

import os
import shutil
import signal
import time

import pytest

from kernelwright.binary.fatbin import read_fatbins

#: A driver with an 8.0 card and an 8.9 card, of which CUDA_VISIBLE_DEVICES picks one.
TWO_CARDS = """
#include <stdlib.h>
int cuInit(int flags) { return 0; }
int cuDriverGetVersion(int* out) { *out = 13000; return 0; }
int cuDeviceGetCount(int* out) { *out = 1; return 0; }
int cuDeviceGet(int* out, int index) { *out = atoi(getenv("CUDA_VISIBLE_DEVICES")); return 0; }
int cuDeviceGetName(char* out, int size, int card) { *out = 0; return 0; }
int cuDeviceGetAttribute(int* out, int key, int card) { *out = key == 75 ? 8 : 9 * card; return 0; }
int cuDeviceTotalMem_v2(size_t* out, int card) { *out = 1; return 0; }
"""


def archs_in(library):
    return sorted(
        {
            str(each.archs)
            for each in read_fatbins(library)
            if any(image.kernels() for image in each.images)
        }
    )


def test_compiles_once_and_follows_content_alone(user, tmp_path):
    assert user.load() == "42 compile"
    assert archs_in(*user.libraries) == ["9.0"]
    assert user.load(hit=True) == "42 cache"

    (user.root / "demo/csrc/fill.cu").touch()
    (tmp_path / "linked").symlink_to(user.variables["CUDA_HOME"])
    moved = shutil.copytree(user.root, tmp_path / "else where")
    assert user.load(hit=True, cwd=moved, CUDA_HOME=tmp_path / "linked") == "42 cache"

    user.write("demo/csrc/answer.h", "#define ANSWER 43\n")
    assert user.load() == "43 compile"
    assert user.load(hit=True, cwd=moved) == "42 cache"
    assert not list(user.cache.glob("builds/*"))


def test_a_header_that_only_the_compiler_finds_is_followed(user, tmp_path):
    user.write("../far/far.h", "#define FAR 1\n")
    user.write("demo/csrc/width.cpp", '#include <far.h>\nextern "C" int answer() { return FAR; }')
    kernel, found = "width(T='int')", {"CPATH": tmp_path / "far"}
    assert user.load(kernel, **found) == "1 compile"
    assert user.load(kernel, hit=True, **found) == "1 cache"
    user.write("../far/far.h", "#define FAR 2\n")
    assert user.load(kernel, **found) == "2 compile"


def test_one_switch_forbids_compiling(user):
    error = user.refusal("compiling-forbidden", KERNELWRIGHT_NO_COMPILE=1)
    assert "KERNELWRIGHT_NO_COMPILE" in error and "demo_kernel_cache" in error
    assert not user.libraries


def test_a_compiler_that_nvcc_refuses_is_blamed_with_its_cure(user):
    user.write("new/g++", f'#!/bin/sh\nexec {user.variables["CXX"]} -U__GNUC__ -D__GNUC__=99 "$@"')
    (user.root / "new/g++").chmod(0o755)
    error = user.refusal("toolchain-broken", CXX=user.root / "new/g++")
    assert "The host compiler is too new for this nvcc" in error
    assert not user.libraries


def test_workers_of_two_cuda_majors_or_torches_are_kept_apart(user, toolchain_12):
    assert user.load() == "42 compile"
    older = {"CUDA_HOME": toolchain_12.toolkit.root}
    assert "built with CUDA 13.0, and CUDA_HOME has CUDA 12" in user.explain(**older)
    assert user.load(**older) == "42 compile"
    assert user.explain(**older).splitlines()[0] != user.explain().splitlines()[0]
    assert "demo.fill: compile" in user.explain(PYTHONPATH=user.torch_that_says("2.10.0", "12.8"))


def test_the_arch_is_that_of_the_visible_card(user):
    driver = user.shared_library("libcuda.so.1", TWO_CARDS)
    here = {"LD_LIBRARY_PATH": driver.parent, "TORCH_CUDA_ARCH_LIST": ""}
    assert user.load(**here, CUDA_VISIBLE_DEVICES=1) == "42 compile"
    assert archs_in(*user.libraries) == ["8.9"]
    first_card = user.explain(**here, CUDA_VISIBLE_DEVICES=0)
    assert "it has code for 8.9, and the GPU in use is 8.0" in first_card


def test_every_visible_card_is_served_if_the_sources_allow(user):
    both = TWO_CARDS.replace("*out = 1;", "*out = 2;", 1)
    both = both.replace('atoi(getenv("CUDA_VISIBLE_DEVICES"))', "1 - index")
    driver = user.shared_library("libcuda.so.1", both)
    here = {"LD_LIBRARY_PATH": driver.parent, "TORCH_CUDA_ARCH_LIST": ""}
    assert user.load(**here, CUDA_VISIBLE_DEVICES="0,1") == "42 compile"
    assert archs_in(*user.libraries) == ["8.0;8.9"]
    earlier = set(user.libraries)
    only_ada = "#if __CUDA_ARCH__ == 800\n#error too old\n#endif\n#define ANSWER 43\n"
    user.write("demo/csrc/answer.h", only_ada)
    assert user.load(**here, CUDA_VISIBLE_DEVICES="0,1") == "43 compile"
    assert archs_in(*set(user.libraries) - earlier) == ["8.9"]


def test_a_source_limited_to_one_chip_is_built_only_for_it(user):
    user.write(
        "demo/csrc/hopper.cu", '__global__ void wait() { asm("wgmma.fence.sync.aligned;"); }'
    )
    user.declare("""
        limits = {"csrc/hopper.cu": "9.0a"}
        both = kernels.add("both", "csrc/*.cu", binding="c", source_archs=limits)
        only = kernels.add("only", "csrc/hopper.cu", binding="c", archs="9.0a")
    """)
    assert user.load("both", TORCH_CUDA_ARCH_LIST="8.0 9.0") == "42 compile"
    assert archs_in(*user.libraries) == ["8.0;9.0a", "9.0a"]
    error = user.refusal("kernel-not-for-gpu", "only", TORCH_CUDA_ARCH_LIST="8.0")
    assert all(fact in error for fact in ("demo.only", "9.0a", "8.0"))


def race(user, kernel, **variables):
    children = [user.start("-c", user.loading(kernel), **variables) for _ in range(16)]
    outputs = [child.communicate(timeout=900) for child in children]
    assert [child.returncode for child in children] == [0] * 16, outputs
    return sorted(stdout.strip() for stdout, _ in outputs)


def test_sixteen_processes_cause_one_compile(user):
    assert race(user, "fill") == ["42 cache"] * 15 + ["42 compile"]
    assert len(user.libraries) == 1


def test_sixteen_processes_succeed_where_locks_do_nothing(user):
    no_locks = user.shared_library("no_locks.so", "int flock(int file, int how) { return 0; }")
    results = race(user, "width(T='int')", LD_PRELOAD=no_locks)
    assert set(results) <= {"4 compile", "4 cache"}
    assert results.count("4 compile") > 1
    assert user.load("width(T='int')", hit=True) == "4 cache"


def stalled_at_the_link(user):
    """A load whose linker has written half a file, and goes on once `go` exists."""
    user.write(
        "slow/g++",
        f"""\
        #!/bin/sh
        case "$*" in *library.so*)
          for word; do case $word in *library.so) echo half > $word;; esac; done
          touch {user.root}/linking
          while [ ! -e {user.root}/go ]; do sleep 0.05; done;;
        esac
        exec {user.variables["CXX"]} "$@"
        """,
    )
    (user.root / "slow/g++").chmod(0o755)
    child = user.start("-c", user.loading("width(T='int')"), CXX=user.root / "slow/g++")
    while not (user.root / "linking").exists():
        assert child.poll() is None, child.communicate()
        time.sleep(0.02)
    return child


def test_a_killed_build_leaves_nothing_that_hangs_or_loads(user):
    child = stalled_at_the_link(user)
    try:
        os.kill(child.pid, signal.SIGKILL)  # its compilers live on
        child.wait()
        assert not user.libraries
        assert user.load("width(T='int')", MAX_JOBS=4) == "4 compile"
    finally:
        (user.root / "go").touch()
        child.communicate()
    assert user.load("width(T='int')", hit=True) == "4 cache"


def test_a_source_edited_during_the_build_is_not_kept_under_its_old_name(user):
    original = (user.root / "demo/csrc/width.cpp").read_text()
    child = stalled_at_the_link(user)
    user.write("demo/csrc/width.cpp", 'extern "C" int answer() { return 7; }')
    (user.root / "go").touch()
    assert child.communicate()[0] == "7 compile\n"
    user.write("demo/csrc/width.cpp", original)
    assert "width_int: compile" in user.explain("width(T='int')")


def test_a_damaged_entry_is_replaced(user):
    user.load("width(T='char')")
    (library,) = user.libraries
    content = bytearray(library.read_bytes())
    content[len(content) // 3] ^= 1
    library.write_bytes(content)
    assert "is damaged" in user.explain("width(T='char')")
    assert user.load("width(T='char')") == "1 compile"
    assert user.load("width(T='char')", hit=True) == "1 cache"


def test_awkward_paths_and_a_cache_too_small_for_the_kernel(user, tmp_path):
    moved = shutil.copytree(user.root, tmp_path / "a b$c:'核")
    hostile = {"KERNELWRIGHT_CACHE_DIR": tmp_path / "ca che,$核", "KERNELWRIGHT_CACHE_SIZE": "1"}
    assert user.load(cwd=moved, LC_ALL="C", **hostile) == "42 compile"


def test_with_no_compiler_it_says_how_to_get_one_or_provisions_it(user):
    bare = {"CC": "", "CXX": "", "CUDA_HOME": "", "PATH": user.root}
    assert "KERNELWRIGHT_PROVISION=1" in user.refusal("no-compiler", **bare)
    assert user.load(**bare, KERNELWRIGHT_PROVISION=1) == "42 compile"


def test_warm_serves_later_loads_and_shows_a_failure(user):
    user.write("demo/csrc/broken.cpp", "int broken() { return no_such_name; }")
    user.declare("""
        kernels.add("broken", "csrc/broken.cpp", binding="c")
        kernels.add("new", "csrc/fill.cu", binding="c", archs=">=10.0")
    """)
    done = user.warm("demo", "--archs", "8.0", status=1)
    assert "return no_such_name;" in done.stderr
    results = dict(line.split()[:2] for line in done.stdout.splitlines()[2:])
    assert results == {
        **dict.fromkeys(("demo.fill", "demo.width_char", "demo.width_int"), "compiled"),
        "demo.broken": "FAILED",
        "demo.new": "skipped",
    }
    assert user.load(hit=True, TORCH_CUDA_ARCH_LIST="8.0") == "42 cache"
    assert "it lacks 9.0" in user.warm("--only", "fill", "--explain").stdout
    again = user.warm(
        "--only", "width", "--only", "f*", "--archs", "8.0", KERNELWRIGHT_NO_COMPILE=1
    )
    assert again.stdout.count(" cache ") == 3
    error = user.warm("--only", "widht", status=2).stderr
    assert "Error code: no-kernels" in error and "'width'" in error
    error = user.warm("--archs", "9.x", status=2).stderr
    assert "Error code: bad-archs" in error and "--archs: '9.x'" in error


def test_tvm_ffi(user):
    user.write(
        "demo/csrc/ffi.cpp",
        """
        #include <tvm/ffi/function.h>
        static int answer() { return 5; }
        TVM_FFI_DLL_EXPORT_TYPED_FUNC(answer, answer);
        """,
    )
    user.declare('ffi = kernels.add("ffi", "csrc/ffi.cpp", binding="tvm-ffi")')
    assert user.load("ffi") == "5 compile"
    assert user.load("ffi", KERNELWRIGHT_NO_COMPILE=1) == "5 cache"


@pytest.mark.slow
def test_pybind11_without_torch(user):
    user.declare("""
        TEXT = '''#include <pybind11/pybind11.h>
        PYBIND11_MODULE(TORCH_EXTENSION_NAME, m) { m.def("answer", [] { return 6; }); }'''
        bound = kernels.add(
            "bound", texts={"m.cpp": TEXT}, binding="pybind11", torch=False, cxx_flags=["-O0"]
        )
    """)
    assert user.load("bound") == "6 compile"
    assert user.load("bound", hit=True) == "6 cache"
