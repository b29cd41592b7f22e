"""A project's settings, from [tool.kernelwright] in pyproject.toml or from kernelwright.toml."""

from kernelwright.config.loading import load_config, read_toml
from kernelwright.config.model import Config, Selector, Target

__all__ = ["Config", "Selector", "Target", "load_config", "read_toml"]
