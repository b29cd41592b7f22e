"""A PEP 517 backend: setuptools', which also asks for torch and ninja, but only to compile."""

from pathlib import Path
from typing import Any

from setuptools.build_meta import (
    build_editable,
    build_sdist,
    build_wheel,
    get_requires_for_build_sdist,
    prepare_metadata_for_build_editable,
    prepare_metadata_for_build_wheel,
)

from kernelwright.config import load_config
from kernelwright.environment import Environment
from kernelwright.errors import reported
from kernelwright.extension.distribution import builds_native
from kernelwright.project.declared import packages_to_compile_with

__all__ = [
    "build_editable",
    "build_sdist",
    "build_wheel",
    "get_requires_for_build_editable",
    "get_requires_for_build_sdist",
    "get_requires_for_build_wheel",
    "prepare_metadata_for_build_editable",
    "prepare_metadata_for_build_wheel",
]


def get_requires_for_build_wheel(config_settings: Any = None) -> list[str]:
    with reported():
        config = load_config(Path.cwd())
        if not builds_native(config, Environment.current()):
            return []
        return ["ninja>=1.11", *packages_to_compile_with(Path.cwd(), config)]


get_requires_for_build_editable = get_requires_for_build_wheel
