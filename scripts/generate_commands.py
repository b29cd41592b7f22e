"""Write docs/reference/commands.md from the command line's own parser.

Run this after any change to a command or an option.
"""

import argparse
from collections.abc import Iterator
from pathlib import Path

from kernelwright import cli

PAGE = Path(__file__).resolve().parents[1] / "docs/reference/commands.md"

_HEADING = """# Commands

`scripts/generate_commands.py` writes this page from the parser, so it says what `--help` says.
The exit status is 0 when done, 1 if a build or check failed, 2 if the input is wrong, and 128 plus
the number of a signal that ended the command."""
#: Several commands take these groups of options, which are listed once.
_SHARED_GROUPS = ("settings", "matrix")


def commands_of(
    parser: argparse.ArgumentParser, prefix: str = ""
) -> Iterator[tuple[str, argparse.ArgumentParser]]:
    """Yield the name and the parser of each command, and of the commands below it."""
    for action in parser._actions:
        if isinstance(action, argparse._SubParsersAction):
            for name, command in action.choices.items():
                yield prefix + name, command
                yield from commands_of(command, f"{name} ")


def items_of(actions: list[argparse.Action]) -> list[str]:
    items = []
    for action in actions:
        is_listed = not isinstance(action, argparse._HelpAction | argparse._SubParsersAction)
        if is_listed and action.help != argparse.SUPPRESS:
            spelling = ", ".join(action.option_strings)
            if action.nargs != 0:
                spelling += f" {action.metavar or '|'.join(action.choices or [action.dest])}"
            items.append(f"- `{spelling.strip()}`: {action.help}")
    return items


def page_text() -> str:
    paragraphs = [_HEADING]
    shared = {}
    for name, command in commands_of(cli.parser()):
        items = []
        for group in command._action_groups:
            if group.title in _SHARED_GROUPS:
                shared[group.title] = items_of(group._group_actions)
                items.append(f"- the [{group.title} options](#{group.title}-options)")
            else:
                items += items_of(group._group_actions)
        paragraphs += [f"## {name}", command.description or "", "\n".join(items)]
    for title, items in shared.items():
        paragraphs += [f"## {title.capitalize()} options", "\n".join(items)]
    return "\n\n".join(filter(None, paragraphs)) + "\n"


if __name__ == "__main__":
    PAGE.write_text(page_text(), "utf-8")
