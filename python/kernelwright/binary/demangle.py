"""Turn mangled C++ names into readable ones, with the help of the machine's libstdc++."""

import ctypes
import re

_MANGLED = re.compile(r"\b_Z\w+", re.ASCII)
# Back references and pack expansions let a short name spell out to any length.
_BACK_REFERENCE = re.compile(r"[ST][0-9A-Z]{0,2}_")
_MOST_BACK_REFERENCES, _MOST_EXPANSIONS, _LONGEST = 24, 2, 1000


def demangle(text: str) -> str:
    """Return `text` with every mangled name in it spelled out."""
    return _MANGLED.sub(lambda found: _demangle_name(found[0]), text)


def _demangle_name(name: str) -> str:
    """Demangle one name. A name that could expand without bounds is only abbreviated."""
    references, expansions = len(_BACK_REFERENCE.findall(name)), len(re.findall("Dp|sp", name))
    growth = references + 8 * max(expansions - _MOST_EXPANSIONS, 0)
    if growth > _MOST_BACK_REFERENCES or len(name) > _LONGEST:
        return _without_arguments(name)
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


def _without_arguments(name: str) -> str:
    """Return a mangled name's scopes and function without its arguments: at::scale<...>."""
    parts, rest = [], re.sub(r"^_ZN?[KL]?", "", name[:_LONGEST])
    while length := re.match(r"[1-9]\d{0,2}", rest):
        end = length.end() + int(length[0])
        parts.append(rest[length.end() : end])
        rest = rest[end:]
        if not name.startswith("_ZN"):
            break
    return "::".join(parts) + ("<...>" if rest[:1] == "I" else "(...)") if parts else name
