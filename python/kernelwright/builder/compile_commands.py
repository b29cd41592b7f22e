"""The compile_commands.json in a project's build folder, which another tool may own."""

import re
from pathlib import Path

from kernelwright.files import read_json, write_if_changed
from kernelwright.reporting import say

#: Marks the commands that are written for clang, which never run.
EDITOR_MACRO = "-DKERNELWRIGHT_EDITOR"
#: How the names that `object_of` gives end.
_OUR_OBJECT = re.compile(r"\.[0-9a-f]{8}\.o$")


def write_compile_commands(project: Path, text: str) -> bool:
    """Write the file for editors, and return whether it was ours to write."""
    file = project / "build/compile_commands.json"
    if file.is_symlink() or (file.exists() and not _are_ours(read_json(file))):
        say(f"{file} is not kernelwright's, so it is left as it is.")
        return False
    write_if_changed(file, text)
    return True


def _are_ours(entries: object) -> bool:
    return isinstance(entries, list) and all(map(_is_ours, entries))


def _is_ours(entry: object) -> bool:
    if not isinstance(entry, dict):
        return False
    is_for_clang = EDITOR_MACRO in str(entry.get("arguments"))
    return is_for_clang or bool(_OUR_OBJECT.search(str(entry.get("output"))))
