"""Tables that go out of date. They serve planning; the installed tools are the authority."""

import functools
import json
from pathlib import Path
from typing import Any


@functools.cache
def table(name: str) -> Any:
    return json.loads(Path(__file__).with_name(f"{name}.json").read_bytes())
