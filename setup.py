from kernelwright import CUTLASS, CUDAExtension, Feature, Sources, setup

setup(
    ext_modules=[
        CUDAExtension(
            "kernelwright_ops._C",
            [
                "csrc/cpu/*.cpp",
                Sources(["csrc/*.cu", "csrc/*.cpp"], backends=["cuda"]),
                # Off unless asked for: CUTLASS takes longer to compile than all the rest.
                Feature(
                    "int8_matmul",
                    [
                        "csrc/int8_matmul/op.cpp",
                        Sources("csrc/int8_matmul/sm80.cu", archs=">=8.0", flags=["-DNDEBUG"]),
                        Feature(
                            "int8_matmul_sm90a",
                            "csrc/int8_matmul/sm90a.cu",
                            adds_archs="9.0a",
                            flags=["-DNDEBUG"],  # an assert would serialize its wgmma
                        ),
                    ],
                    dependencies=[CUTLASS],
                    backends=["cuda"],
                    default=False,
                ),
            ],
            stable_abi="2.10",
        ),
    ],
)
