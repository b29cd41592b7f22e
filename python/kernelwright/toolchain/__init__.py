"""Probes for what is installed: CUDA toolkits, host compilers and torch."""
