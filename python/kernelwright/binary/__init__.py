"""Readers for ELF files and the device code in them. They run nothing."""
