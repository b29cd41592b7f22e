"""Take out of a source's text what would change its IR, but not its PTX.

The result only serves to find the key of its kernels. It is never compiled to PTX.
"""

import re
from collections.abc import Callable

from kernelwright.files import digest
from kernelwright.launcher.prefix_map import marker_path
from kernelwright.launcher.trim.lexing import code_only

_MARKER = re.compile(rb'^#(?:line)? (\d+) "(.*)"([ \d]*)\n', re.MULTILINE)
_BLANK_LINES = re.compile(rb"\n\s*\n")
#: A line at which device code may begin. Missing one only makes the key change more often.
_STARTS_DEVICE_CODE = re.compile(
    rb"^(?=.*(?:\(\((?:device|global|constant)\)\)|\b(?:constexpr|struct|class|default)\b))",
    re.MULTILINE,
)
_ASKS_POSITION = re.compile(rb"\b__builtin_(LINE|COLUMN|FILE|FILE_NAME|source_location)\b")
_POSITION_TYPES = {
    b"LINE": b"int",
    b"COLUMN": b"int",
    b"FILE": b"const char*",
    b"FILE_NAME": b"const char*",
    b"source_location": b"const void*",
}
_LAUNCH = re.compile(rb"(\boperator\s*)?<<<(?!\s*\{)")
#: Goes before a launch's grid. No constexpr function can have a static variable.
_NOT_CONSTEXPR = (
    b"__extension__({ static char __launch __attribute__((unused)); 0 * sizeof __launch; })"
    b" ? dim3() : "
)
#: The front end numbers its temporaries through the whole source.
_NUMBERED_NAME = re.compile(rb"__T\d")
_HANDLE = re.compile(rb"__nv_cudaEntityRegisterCallback\(\s*void \*\*(__T\d+)\)")
_OPENING = re.compile(rb"inline namespace (__cxx(?:17|2\d))\b")
#: Of the same length as the real names, so that columns and mangled names keep their shape.
_NEUTRAL = b"__cxx00"


class Dialect:
    """The inline namespace, such as `__cxx17`, that CUB and libcu++ name after the C++ standard.

    Merely including them brings that name into the IR, though it hardly ever reaches the PTX.
    `name` is empty if a text has none, or no single one.
    """

    def __init__(self, text: bytes) -> None:
        names = set(_OPENING.findall(text))
        self.name: bytes = names.pop() if len(names) == 1 and _NEUTRAL not in text else b""

    def hidden_in(self, text: bytes) -> bytes:
        """The text with a neutral name for the namespace."""
        return _OPENING.sub(b"inline namespace " + _NEUTRAL, text) if self.name else text

    def restored_in(self, output: bytes) -> bytes:
        """What the compiler wrote about such a text, with the real name again."""
        return output.replace(_NEUTRAL, self.name) if self.name else output

    def shows_in(self, ptx: bytes) -> bool:
        """Whether a symbol has the name, or a string, which PTX spells as a list of numbers."""
        as_numbers = b", ".join(b"%d" % byte for byte in self.name)
        return bool(self.name) and (self.name in ptx or as_numbers in ptx)


def without_positions(text: bytes, is_system: Callable[[str], bool]) -> bytes:
    """The same code, in which each device function starts at line 1 of one file.

    The IR records positions, so it would otherwise change with every line that is added above.
    Each marker slows cicc down, so the toolchain's own headers, which never move, get none.

    Code that asks for its position calls a function that is named after the whole text instead.
    If a kernel does, its key then changes with any edit. If a constant does, there is no key.
    """
    prelude = b""
    unique = digest(text)[:32].encode()
    for asked in sorted(set(_ASKS_POSITION.findall(text))):
        declaration = b"__attribute__((host, device)) %s __position_%s_%s();\n"
        prelude += declaration % (_POSITION_TYPES[asked], asked, unique)
    opening, *rest = _MARKER.split(_ASKS_POSITION.sub(rb"__position_\1_" + unique, text))
    parts = [b'# 1 "source"\n', prelude, opening]
    fields = iter(rest)
    for line, file, flags, stretch in zip(fields, fields, fields, fields, strict=True):
        # The front end is more lenient with system headers, which flag 3 marks.
        lenient = b" 3" if b"3" in flags else b""
        if not stretch.strip():
            continue
        if is_system(marker_path(file)):
            parts.append(b'\n# %s "%s"%s\n%s' % (line, file, lenient, stretch))
        else:
            marker = b'# 1 "source"%s\n' % lenient
            code = _BLANK_LINES.sub(b"\n", _with_runtime_launches(stretch))
            parts += [b"\n", marker, _STARTS_DEVICE_CODE.sub(marker, code)]
    return b"".join(parts)


def _with_runtime_launches(stretch: bytes) -> bytes:
    """The same code, in which no lambda that launches a kernel is implicitly constexpr.

    The front end treats such a lambda as device code, and numbers its temporaries along with the
    kernels'. Whether it is one depends on host code, such as torch's C10_CUDA_CHECK.
    """
    if b"<<<" not in stretch:
        return stretch
    ends = [found.end() for found in _LAUNCH.finditer(code_only(stretch)) if not found[1]]
    pieces = zip([0, *ends], [*ends, len(stretch)], strict=True)
    return _NOT_CONSTEXPR.join(stretch[start:end] for start, end in pieces)


def has_numbered_names(ptx: bytes) -> bool:
    """Whether the PTX names a temporary, whose number the key's text may not share."""
    return bool(_NUMBERED_NAME.search(ptx))


def with_fixed_handle(stub: bytes) -> bytes:
    """The stubs with a fixed name for their one parameter that is numbered through the source."""
    handle = _HANDLE.search(stub)
    return re.sub(rb"\b%s\b" % handle[1], b"__fatbin_handle", stub) if handle else stub


def neutral_stub(stub: bytes) -> bytes:
    """The stubs without their positions."""
    return re.sub(rb"\s*\n\s*", b"\n", _MARKER.sub(b"", with_fixed_handle(stub)))
