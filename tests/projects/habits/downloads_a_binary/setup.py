import os
import shutil

from setuptools import Distribution, setup

if os.getenv("PKG_FORCE_BUILD", "FALSE") == "TRUE":
    os.system("nvcc -shared -Xcompiler -fPIC kernel.cu -o pkg/libkernel.so")
else:
    shutil.copy(os.environ["PKG_RELEASE"], "pkg/libkernel.so")


class Binary(Distribution):
    def has_ext_modules(self):
        return True


setup(name="pkg", packages=["pkg"], package_data={"pkg": ["*.so"]}, distclass=Binary)
