"""A combined wheel from `build --combine`, and one that a released version wrote."""

from pathlib import Path

from kernelwright import process
from kernelwright.verify.judge import verify
from kernelwright.wheel.description import describe_wheel

FILES = {
    "kernelwright.toml": """
        targets = [{ cuda = "13.0", torch = "2.11.0" }]
        backends = ["cuda", "cpu"]
        archs = "9.0"
        torch-pin = "override"
        """,
    "setup.py": """
        from kernelwright import CUDAExtension, setup

        setup(name="light", version="1.0", packages=["light"], install_requires=["torch==2.4.0"],
              ext_modules=[CUDAExtension("light._C", ["kernel.cu", "ops.cpp"])])
        """,
    "light/__init__.py": "",
    "kernel.cu": "__global__ void step(float* x) { x[threadIdx.x] += 1; }",
    # One of torch's C++ functions, declared here as its headers take long to compile.
    "ops.cpp": """
        namespace c10 { void* GetCPUAllocator(); }
        #ifdef KERNELWRIGHT_BACKEND_CPU
        extern "C" int number() { return c10::GetCPUAllocator() ? 1 : 0; }
        #else
        extern "C" int number() { return c10::GetCPUAllocator() ? 2 : 0; }
        #endif
        """,
}
CALL = "import ctypes, light._C as m; print(ctypes.CDLL(m.__file__).number())"
RELEASED = Path(__file__).parents[2] / "data/0.1.0/combined"


def test_the_command_builds_one_that_imports(project, cli, shop, torch_env):
    root = project(files=FILES)
    assert "torch==2.4.0. That was dropped" in cli("build", root, "--combine").output
    (wheel,) = (root / "dist/combined").iterdir()
    assert [str(each) for each in describe_wheel(wheel).requirements] == ["torch==2.11.*"]
    site = shop.install(wheel)
    for wants_cpu, number in (("0", "2\n"), ("1", "1\n")):
        env = {"KERNELWRIGHT_CPU_BUILD": wants_cpu}
        assert process.capture([torch_env.python, "-c", CALL], env=env, cwd=site).stdout == number
    assert "ImportError: light 1.0 has no build" in shop.run(site, CALL, "2.12.0", "13.0")


def test_one_that_a_release_wrote_verifies_and_loads(shop):
    (wheel,) = RELEASED.glob("*.whl")
    report = verify(wheel)
    assert (report.ok, str(report.archs)) == (True, "9.0"), report.failures
    site, code = (
        shop.install(wheel),
        "import demo, ctypes; print(ctypes.CDLL('demo/ops.so').number())",
    )
    outputs = [shop.run(site, code, torch, "13.0") for torch in ("2.11.0", "2.12.0", "2.13.0")]
    assert outputs[:2] == ["11", "12"]
    assert "ImportError: demo 1.0 has no build for" in outputs[2]
