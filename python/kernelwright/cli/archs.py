"""The `archs` command, which shows what an arch list means."""

from __future__ import annotations

import argparse
from pathlib import Path

from kernelwright.arch.lists import ArchSupport
from kernelwright.cli.options import Commands, add_command
from kernelwright.config import load_config, values
from kernelwright.devices import device_finder
from kernelwright.environment import Environment
from kernelwright.reporting import to_stderr, to_stdout


def add_commands(commands: Commands) -> None:
    parser = add_command(commands, "archs", archs, "Print an arch list in canonical form.")
    parser.add_argument("list", nargs="+", metavar="LIST")
    parser.add_argument("--cuda", metavar="V", help="fit the list to this toolkit")


def archs(options: argparse.Namespace, env: Environment) -> None:
    cuda = values.cuda(options.cuda, "--cuda") if options.cuda is not None else None
    text = " ".join(options.list)
    request = load_config(Path()).arch_request(text, "The arch list", device_finder(env))
    to_stdout(str(request.resolve(ArchSupport(cuda), to_stderr)))
