from kernelwright import setup

setup()
