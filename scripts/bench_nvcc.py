"""Stands in for the peers' nvcc, so that they build the same archs with the same flags as we do.

Arguments: the launcher's settings, the real command, `--`, and nvcc's own arguments.
"""

import os
import sys

from kernelwright.launcher import adjust
from kernelwright.launcher.command_line import read_nvcc
from kernelwright.launcher.settings import Settings


def main(settings_file: str, *words: str) -> None:
    settings, end = Settings.read(settings_file), words.index("--")
    command, line = words[:end], read_nvcc(words[end + 1 :])
    if line.sources:
        for change in (adjust.without_dropped_flags, adjust.with_cxx_std, adjust.with_archs):
            line = change(line, settings, lambda note: None)
    os.execv(command[0], [*command, *line.words])


if __name__ == "__main__":
    main(*sys.argv[1:])
