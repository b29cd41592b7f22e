from kernelwright import (
    Dependency,
    Feature,
    MakeLibrary,
    Pybind11Extension,
    SharedLibrary,
    Sources,
    setup,
)

UNIT = Dependency("unit", "unit.h", "vendor/unit", defines="UNIT=7")
SCALE = Dependency(
    "scale",
    "include/scale.h",
    ["third_party/scale", "vendor/scale"],
    include_dirs="include",
    sources="src/*.cpp",
    needs=[UNIT],
)
ABSENT = Dependency("absent", "absent.h", "vendor/absent")

setup(
    ext_modules=[
        SharedLibrary(
            "toolbox.libcore",
            [
                "csrc/facts.cpp",
                "csrc/k.*",
                "csrc/*/k.cu",
                Sources("csrc/fallback.c", backends="cpu", flags=["-DFALLBACK=3"]),
                Sources("csrc/ampere.cu", archs=">=8.0 <9.0", defines="HAS_AMPERE"),
                Feature("wgmma", "csrc/wgmma.cu", adds_archs="9.0a"),
                Feature("extras", dependencies=[ABSENT]),
            ],
            include_dirs=["include"],
            dependencies=[SCALE],
            extra_compile_args={"nvcc": ["--use_fast_math"], "cxx:cpu": ["-DONLY_ON_CPU=1"]},
            define_macros=[("GREETING", r'"a, $b `c` \"d\""')],
            abi_version=3,
            cxx_std=20,
        ),
        SharedLibrary("toolbox.libplain", "csrc/facts.cpp", define_macros=[("GREETING", '"hi"')]),
        SharedLibrary("toolbox.librdc", "csrc/rdc_*.cu", rdc=True, backends="cuda"),
        SharedLibrary(
            "toolbox.libhost", "csrc/host.cpp", libraries=["cuda", "cublas"], backends="cuda"
        ),
        SharedLibrary("toolbox.libmac", "csrc/facts.cpp", platforms="darwin"),
        MakeLibrary("toolbox.libmade", "native", inputs=["include"], backends="cuda"),
        Pybind11Extension("toolbox._bind", ["csrc/bind.cpp", "csrc/b/k.cu"]),
    ],
)
