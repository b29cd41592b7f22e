import os

from setuptools import Extension, setup

macros = [("LIMIT", os.environ.get("TINY_LIMIT", "1"))]
library = Extension("tiny.number", ["number.c"], define_macros=macros)
setup(name="tiny", version="1", packages=["tiny"], ext_modules=[library])
