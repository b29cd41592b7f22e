"""Well-known packages that the public index lacks, or whose name means something else there."""

import shlex
from typing import Any

from kernelwright.data import table

_ON_PYPI = {
    "unrelated": "On PyPI, that name belongs to another project. ",
    "outdated": "PyPI has only an old release of it. ",
    "incomplete": "Its sdist on PyPI lacks sources. ",
}


def where_it_lives(name: str) -> str:
    """Return advice that gives the command for the well-known package of this name, or nothing."""
    known = _facts_of(name)
    if not known:
        return ""
    command = f"kernelwright install {shlex.quote(known['source'])}"
    return f"{_ON_PYPI.get(known.get('on_pypi'), '')}For {name} itself, run: {command}"


def is_taken_by_another(name: str) -> bool:
    return bool(_facts_of(name).get("on_pypi") == "unrelated")


def _facts_of(name: str) -> Any:
    return table("packages")["repositories"].get(name, {})
