"""C++ names as people write them, where this machine has a libstdc++ to ask."""

from __future__ import annotations

import ctypes
import re

_MANGLED = re.compile(r"\b_Z\w{1,1000}\b", re.ASCII)


def demangle(text: str) -> str:
    """`text` with every mangled name in it spelled out."""
    return _MANGLED.sub(lambda found: _spell(found[0]), text)


def _spell(name: str) -> str:
    try:
        library = ctypes.CDLL("libstdc++.so.6")
    except OSError:
        return name
    function = library["__cxa_demangle"]
    function.restype = ctypes.c_void_p
    address = function(name.encode(), None, None, None)
    if not address:
        return name
    spelled = ctypes.string_at(address).decode(errors="replace")
    ctypes.CDLL(None).free(ctypes.c_void_p(address))
    return spelled
