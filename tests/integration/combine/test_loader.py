"""A combined wheel's libraries load as the cell's did, in every way that projects load them."""

import os
import sysconfig

import pytest

from kernelwright.combine.layout import build_for, read_layout
from kernelwright.wheel.archive import open_wheel

MODULE = """
    #include <Python.h>
    int core_number(void);
    extern __thread int core_calls;
    int variable = NUMBER;
    int number(void) { core_calls++; return core_number(); }
    #if NUMBER != 3
    int only_for_gpus(void) { return 1; }
    #endif
    static PyModuleDef definition = {PyModuleDef_HEAD_INIT, "_C"};
    PyMODINIT_FUNC PyInit__C(void) {
        PyObject *module = PyModule_Create(&definition);
        PyModule_AddIntConstant(module, "number", number());
        return module;
    }
"""
CORE = """
    __thread int core_calls;
    int bundled(int);
    int core_number(void) { return bundled(NUMBER); }
"""
IMPORTER = """
    #include <dlfcn.h>
    long enter(void) {
        long (*hook)(void) = dlsym(dlopen("./_C.so", RTLD_NOW), "PyModExport__C");
        return hook();
    }
"""
LEANING = "int core_number(void); int twice(void) { return 2 * core_number(); }"
BUILDS = [("2.10.0", "12.6"), ("2.10.0", "12.8"), ("2.11.0", "13.0"), ("2.11.0", None)]


def linking(library, run_path):
    return [f"-L{library.parent}", f"-l:{library.name}", f"-Wl,-rpath,{run_path}"]


@pytest.fixture(scope="module")
def wheel(shop):
    bundled = shop.library("int bundled(int x) { return x; }", name="libbundled.so")
    leaning, include, cells = shop.library(LEANING), sysconfig.get_path("include"), []
    for number, (torch, cuda) in enumerate(BUILDS):
        define = f"-DNUMBER={number}"
        core = shop.library(
            CORE, define, *linking(bundled, "$ORIGIN/../demo.libs"), name="libcore.so"
        )
        inner = shop.library(MODULE, define, f"-I{include}", *linking(core, "$ORIGIN"))
        top = shop.library(MODULE, define, f"-I{include}", *linking(core, "$ORIGIN/demo"))
        files = {"demo/__init__.py": "", "demo/_C.so": inner, "_C.so": top, "demo/libcore.so": core}
        files |= {"demo.libs/libbundled.so": bundled, "demo/libleaning.so": leaning}
        files |= {"guarded/__init__.py": ""}
        cells.append(shop.cell(torch, cuda, files, guard=["guarded"]))
    return shop.join(cells)


@pytest.fixture(scope="module")
def site(shop, wheel):
    return shop.install(wheel)


@pytest.mark.parametrize("first", ["import torch", "pass"])
@pytest.mark.parametrize(
    ("torch", "cuda", "abi", "number"),
    [
        ("2.10.0+cu126", "12.6", True, 0),
        ("2.10.1+cu128", "12.8", True, 1),
        ("2.10.0+cu129", "12.9", True, 0),
        ("2.11.0+cu130", "13.0", True, 2),
        ("2.11.0.post1", "13.2", True, 2),
        ("2.11.0+cpu", None, True, 3),
        ("2.11.0+cu128", "12.8", True, 3),
        ("2.10.0+cu130", "13.0", True, None),
        ("2.10.0+cpu", None, True, None),
        ("2.10.0", "12.8", False, None),
        ("2.11.0a0+nv26.1", "13.0", True, None),
        ("2.1.0", "12.1", True, None),
        ("2.12.0+cu130", "13.0", True, None),
    ],
)
def test_loader_guard_and_verify_choose_alike(shop, wheel, site, first, torch, cuda, abi, number):
    with open_wheel(wheel) as archive:
        chosen = build_for(read_layout(archive).records, torch, cuda, abi)
    code = f"{first}\nimport demo._C\nprint(demo._C.number)"
    imported = shop.run(site, code, torch, cuda, abi=abi)
    code = f"{first}\nimport guarded\nprint(guarded._kernelwright_guard._this()['cuda'])"
    guarded = shop.run(site, code, torch, cuda, abi=abi, CUDA_VISIBLE_DEVICES="")
    if number is None:
        assert chosen is None
        for output in (imported, guarded):
            assert f"ImportError: demo 1.0 has no build for the installed torch {torch} " in output
            assert "It serves torch 2.10 for CUDA 12; 2.11 on the CPU; 2.11 for CUDA 13." in output
            assert "pip install --no-binary demo" in output
    else:
        assert (chosen.torch, chosen.cuda if chosen.archs else None) == BUILDS[number]
        assert imported.split("\n").count(str(number)) == 1
        assert ("uses its CPU build" in imported) == (number == 3 and cuda is not None)
        assert guarded == chosen.cuda


def test_the_cpu_build_can_be_asked_for(shop, site):
    code = "import demo._C; print(demo._C.number)"
    assert shop.run(site, code, "2.11.0", "13.0", KERNELWRIGHT_CPU_BUILD="1") == "3"


def test_modules_keep_their_names_and_files(shop, site):
    code = "import _C, demo._C as m; print(_C.number, m.__name__, m.__spec__.origin)"
    assert shop.run(site, code, "2.11.0", "13.0") == f"2 demo._C {site}/demo/_C.so"


@pytest.mark.parametrize(("cuda", "expected"), [("13.0", "2 2 2 True"), (None, "3 3 3 False")])
def test_ctypes_finds_functions_and_variables(shop, site, cuda, expected):
    code = """
        import ctypes
        library = ctypes.CDLL("demo/_C.so")
        variable = ctypes.c_int.in_dll(library, "variable").value
        print(library.number(), variable, library.core_number(), hasattr(library, "only_for_gpus"))
    """
    assert shop.run(site, code, "2.11.0", cuda) == expected


def test_only_a_global_load_lends_symbols_to_others(shop, site):
    code = """
        import ctypes
        ctypes.CDLL("demo/libcore.so", ctypes.{})
        print(ctypes.CDLL("demo/libleaning.so").twice())
    """
    assert shop.run(site, code.format("RTLD_GLOBAL"), "2.11.0", "13.0") == "4"
    assert "undefined symbol" in shop.run(site, code.format("RTLD_LOCAL"), "2.11.0", "13.0")


def test_globs_find_each_library_once(site):
    for pattern in ("*.so", "*.so*", "_C*", "lib*"):
        found = {path.name for path in (site / "demo").glob(pattern)}
        assert found <= {"_C.so", "libcore.so", "libleaning.so"}
    assert os.listdir(site / "demo.libs") == ["libbundled.so"]


def test_ctypes_fails_each_time_under_another_torch(shop, site):
    code = """
        import ctypes
        for attempt in range(2):
            try:
                ctypes.CDLL("demo/_C.so")
            except ImportError as error:
                print(str(error).split("\\n")[0])
    """
    refusal = "demo 1.0 has no build for the installed torch 2.9.1 for CUDA 12.8."
    assert shop.run(site, code, "2.9.1", "12.8").split("\n") == [refusal, refusal]


def test_it_fails_in_another_thread_too(shop, site):
    code = (
        "import ctypes, threading; threading.Thread(target=ctypes.CDLL, args=['./_C.so']).start()"
    )
    assert "ImportError: demo 1.0 has no build for" in shop.run(site, code, "2.9.1", "12.8")


def test_a_refused_import_leaves_no_error_behind(shop, site):
    code = """
        try:
            import demo._C
        except ImportError as error:
            print(str(error).split("\\n")[0], sum(abs(each) for each in range(1000)))
    """
    assert shop.run(site, code) == "demo 1.0 needs torch, and none is installed. 499500"


def test_the_export_hook_of_python_3_15_raises_under_another_torch(shop):
    cells = []
    for number, torch in enumerate(("2.10.0", "2.11.0"), 1):
        library = shop.library(f"long PyModExport__C(void) {{ return {number}; }}")
        cells.append(shop.cell(torch, "13.0", {"_C.so": library}))
    site = shop.install(shop.join(cells))
    # Python calls the hook straight after dlopen, and before it runs any pending call.
    importer = shop.library(IMPORTER, "-ldl")
    code = f"import ctypes; print(ctypes.PyDLL({str(importer)!r}).enter())"
    assert shop.run(site, code, "2.11.0", "13.0") == "2"
    assert "ImportError: demo 1.0 has no build for" in shop.run(site, code, "2.12.0", "13.0")
