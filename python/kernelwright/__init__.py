"""Build PyTorch CUDA extensions into wheels that are known to run."""

__version__ = "0.1.0"
