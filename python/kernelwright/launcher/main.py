"""The launcher's entry point. Every compile and link of a build starts here, by way of a shim."""

import gc
import os
import sys
from typing import NoReturn

from kernelwright import process
from kernelwright.errors import KernelwrightError
from kernelwright.launcher.command_line import CommandLine, read_gcc, read_nvcc
from kernelwright.launcher.events import Untracked
from kernelwright.launcher.journal import Journal
from kernelwright.launcher.settings import EXACT_ARCHS, INSIDE_NVCC, Settings, hold
from kernelwright.reporting import notify

_ONLY_READS = ("-E", "-S", "-M", "-MM", "-fsyntax-only", "-###", "--dryrun", "-dryrun", "-")


def main(settings_file: str, tool: str, *words: str) -> NoReturn:
    """Run one call of a shim, and exit with its status.

    `tool` is the field of the settings that names the real program, and `words` are its arguments.
    A call that makes no object or library is handed straight to that program.
    """
    gc.disable()  # trimming makes millions of objects and no cycles
    hold(settings_file)
    settings, env = Settings.read(settings_file), dict(os.environ)
    if EXACT_ARCHS in env:
        settings = settings._replace(arch_flags="exact")
    if tool == "hipcc":
        env["HIP_PLATFORM"] = "amd"  # else hipcc hands over to nvcc
    program: list[str] = [settings.nvcc] if tool == "nvcc" else getattr(settings, tool)
    line = read_nvcc(words) if tool == "nvcc" else read_gcc(words)
    try:
        if tool != "nvcc" and (line.has(*_ONLY_READS) or (INSIDE_NVCC in env and line.compiles)):
            reads_a_file = INSIDE_NVCC not in env and set(line.inputs) - {os.devnull}
            if settings.records_invocations and reads_a_file:
                # The output may become a source, and what went into it is not known.
                Journal(settings.folder).add(Untracked(program[0]))
            process.become([*program, *words], env=env)
        if not _has_inputs(line):
            process.become([*program, *words], env=env)
        if INSIDE_NVCC in env and tool != "nvcc":
            from kernelwright.launcher.linking import link_command

            process.become(link_command(program, line, settings), env=env)
        from kernelwright.launcher.job import Job

        status = Job(tool, program, line, settings, env).run()
    except (KernelwrightError, OSError) as error:
        notify(f"error: {error}")
        status = 1
    except KeyboardInterrupt:
        status = 130
    sys.stderr.flush()
    os._exit(status)  # freeing every object one by one would take longer than a cache hit


def _has_inputs(line: CommandLine) -> bool:
    """Whether the command names any file. Without one it is a question, such as --version."""
    return any(not each.name or each.name.startswith(("@", "-optf")) for each in line)
