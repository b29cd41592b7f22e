import os
import subprocess

from setuptools import Distribution, setup

version = subprocess.check_output([f"{os.environ['CUDA_HOME']}/bin/nvcc", "-V"], text=True)
assert "release 13.0" in version
subprocess.check_call(["make"])


class Binary(Distribution):
    def has_ext_modules(self):
        return True


setup(name="pkg", packages=["pkg"], package_data={"pkg": ["*.so"]}, distclass=Binary)
