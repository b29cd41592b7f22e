"""Every name, argument, command, flag and variable that 0.1.0 made public is still there.

Run as a script, this file prints the surface of the kernelwright on the import path. That is how
tests/data/0.1.0/surface.json was made.
"""

import argparse
import ast
import importlib
import inspect
import json
import re
import subprocess
import sys
from pathlib import Path
from unittest import mock

import pytest

import kernelwright
from kernelwright import cli

RELEASED = Path(__file__).parents[1] / "data/0.1.0"
PACKAGE = Path(kernelwright.__file__).parent
PUBLIC_MODULES = ["", ".jit", ".sessions", ".backend", ".companion"]
VARIABLE = re.compile(r"\b(?:KERNELWRIGHT_[A-Z_]*[A-Z]|MAX_JOBS|\w+_(?:ARCH_LIST|ARCH|HOME))\b")


def signature_of(value):
    """Returns the parameters as text without annotations, or None for a plain value."""
    if not (inspect.isroutine(value) or inspect.isclass(value)):
        return None
    parameters = []
    for each in inspect.signature(value).parameters.values():
        default = "" if each.default is each.empty else f"={each.default!r}"
        parameters.append(f"{each.kind.name} {each.name}{default}")
    return parameters


def python_names():
    """Returns each public name, and each public member of a class, with its signature."""
    found = {}
    for suffix in PUBLIC_MODULES:
        module = importlib.import_module(f"kernelwright{suffix}")
        for name in module.__all__:
            value, full_name = getattr(module, name), f"{module.__name__}.{name}"
            # The signatures of the hooks that setuptools supplies change with its version.
            is_ours = getattr(value, "__module__", "").startswith("kernelwright")
            found[full_name] = signature_of(value) if is_ours else None
            for base in getattr(value, "__mro__", ()):
                if base.__module__.startswith("kernelwright"):
                    for member in vars(base):
                        if not member.startswith("_") or member == "__call__":
                            found[f"{full_name}.{member}"] = signature_of(getattr(value, member))
    return dict(sorted(found.items()))


def reference_ops():
    """Returns the parameters of the reference kernels, which can't be imported without torch."""
    module = ast.parse((PACKAGE.with_name("kernelwright_ops") / "__init__.py").read_text())
    return {
        node.name: [each.arg for each in node.args.args + node.args.kwonlyargs]
        for node in module.body
        if isinstance(node, ast.FunctionDef) and not node.name.startswith("_")
    }


def command_lines():
    """Returns a line for each command, flag and choice, such as `release --step VALUE`."""
    parsing = mock.patch.object(
        argparse.ArgumentParser, "parse_known_args", autospec=True, side_effect=SystemExit
    )
    with parsing as parse, pytest.raises(SystemExit):
        cli.main(["--version"])
    return sorted(lines_of(parse.call_args.args[0], "kernelwright"))


def lines_of(parser, command):
    yield command
    positionals = 0
    for action in parser._actions:
        if isinstance(action, argparse._SubParsersAction):
            for name, subparser in action.choices.items():
                yield from lines_of(subparser, f"{command} {name}")
        elif not action.option_strings:
            positionals += 1
            yield command + " ARGUMENT" * positionals
        for flag in action.option_strings:
            if action.nargs == 0:
                yield f"{command} {flag}"
            else:
                yield from (f"{command} {flag} {value}" for value in action.choices or ["VALUE"])


def pytest_flags():
    """Returns the flags that pytest's help lists under our heading."""
    text = subprocess.check_output([sys.executable, "-m", "pytest", "--help"], text=True)
    ours = text.partition("\nGPU tests:\n")[2].partition("\n\n")[0]
    return sorted(re.findall(r"^  (--[\w-]+)", ours, re.MULTILINE))


def variables_in(files):
    return sorted({name for file in files for name in VARIABLE.findall(file.read_text())})


def documented_variables():
    return variables_in(PACKAGE.parents[1].glob("docs/**/*.md"))


def variables_that_the_code_names():
    """Returns those of the documented variables whose names are not put together from parts."""
    return sorted(set(documented_variables()) & set(variables_in(PACKAGE.rglob("*.py"))))


LISTS = [command_lines, pytest_flags, documented_variables, variables_that_the_code_names]


def released(part):
    return json.loads((RELEASED / "surface.json").read_text())[part.__name__]


def positional(parameters):
    return [each for each in parameters if each.startswith("POSITIONAL")]


@pytest.mark.parametrize("part", LISTS)
def test_nothing_is_gone(part):
    assert released(part)
    assert set(released(part)) - set(part()) == set()


def test_every_call_that_was_valid_still_is():
    today = python_names()
    assert released(python_names).keys() - today.keys() == set()
    for name, old in released(python_names).items():
        if old is None:
            continue
        new = today[name]
        assert set(old) <= set(new), name
        assert positional(new)[: len(positional(old))] == positional(old), name
        for added in set(new) - set(old):
            assert "=" in added or added.startswith("VAR_"), f"{name} now demands {added}"


def test_the_reference_kernels_keep_their_parameters():
    today = reference_ops()
    for name, old in released(reference_ops).items():
        assert today[name][: len(old)] == old


if __name__ == "__main__":
    parts = [python_names, reference_ops, *LISTS]
    print(json.dumps({part.__name__: part() for part in parts}, indent=1))
