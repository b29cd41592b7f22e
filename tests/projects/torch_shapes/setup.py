from kernelwright import CppExtension, CUDAExtension, setup

setup(
    name="pair",
    version="1.0",
    packages=["pair"],
    ext_modules=[
        CppExtension("pair._device", ["csrc/answer.cpp", "csrc/kernel.cu"], stable_abi="2.10"),
        CUDAExtension("pair._host", "csrc/runtime.cpp", stable_abi="2.10"),
    ],
)
