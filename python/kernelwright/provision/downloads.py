"""What a cell would have to download, found without network or writes."""

from __future__ import annotations

from kernelwright.cell import Cell
from kernelwright.environment import Environment
from kernelwright.provision.gcc import gcc_slot
from kernelwright.provision.interpreter import find_interpreter, interpreter_slot
from kernelwright.provision.toolchain import toolkit_slot
from kernelwright.provision.torch_env import torch_slot
from kernelwright.provision.wheel_tools import wheel_tools_slot


def missing_downloads(cell: Cell, env: Environment) -> list[str]:
    """Leaves out the project's own build requirements, which a cell doesn't know."""
    slots = []
    if not cell.system:
        torch = torch_slot(cell.python, cell.torch, env)
        slots += [toolkit_slot(cell.cuda, env), gcc_slot(env), torch]
        if torch.contents() is None and not find_interpreter(cell.python, env):
            slots.append(interpreter_slot(cell.python, env))
    slots.append(wheel_tools_slot(env))
    return [slot.description for slot in slots if slot.contents() is None]
