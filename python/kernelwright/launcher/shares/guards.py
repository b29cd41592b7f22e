"""Put each kernel's body under a condition, so that cicc compiles only the chosen ones.

A kernel is known by a hash of its `__PRETTY_FUNCTION__`, which tells a template's instantiations
apart. One that is left out keeps its name and parameters, and holds only a note with that hash.
All code stays on its line and in its column, as line information records both.
"""

import re
from collections.abc import Collection, Iterator

from kernelwright.launcher.trim.lexing import code_only

LEFT_OUT = re.compile(rb"// kernelwright left out (\d+)")

_KERNEL = re.compile(rb"__attribute__\s*\(\(\s*global\s*\)\)")
_BRACKET = re.compile(rb"[(){};]")
_MARKER = re.compile(rb"#(?:line)? (\d+)")
_PRELUDE = b"""
__attribute__((host, device)) constexpr long long __kernelwright_id(const char* name) {
  unsigned long long hash = 14695981039346656037ull;
  for (; *name; ++name) hash = (hash ^ static_cast<unsigned char>(*name)) * 1099511628211ull;
  return static_cast<long long>(hash >> 8);
}
template <long long id> struct __kernelwright_kernel {
  static constexpr long long number = id;
  static constexpr bool is_chosen = %s;
};
"""
_THIS_KERNEL = b"::__kernelwright_kernel<::__kernelwright_id(__PRETTY_FUNCTION__)>"
_OPENING = b"if constexpr (%s::is_chosen) {" % _THIS_KERNEL
_OTHERWISE = b'else asm volatile("trap; // kernelwright left out %%0" :: "n"(%s::number));' % (
    _THIS_KERNEL
)


class GuardedText:
    """A device pass's text, of which any choice of kernels can be compiled."""

    def __init__(self, text: bytes) -> None:
        parts, done = [], 0
        for start, end in _bodies_in(code_only(text)):
            parts += [text[done:start], _inserted(_OPENING, text, start), text[start : end + 1]]
            parts.append(_inserted(_OTHERWISE, text, end))
            done = end
        self.has_kernels = bool(parts)
        self._text = b"".join([*parts, text[done:]])

    def with_only(self, kernels: Collection[int]) -> bytes:
        return self._choosing(b" || ".join([b"false", *(b"id == %d" % each for each in kernels)]))

    def with_all(self) -> bytes:
        return self._choosing(b"true")

    def with_one_in(self, count: int) -> bytes:
        """The text with a sample of its kernels, which need not be known yet."""
        return self._choosing(b"id %% %d == 0" % count)

    def _choosing(self, condition: bytes) -> bytes:
        first_marker, _, rest = self._text.partition(b"\n")
        return b"\n".join([first_marker, _PRELUDE % condition, first_marker, rest])


def _bodies_in(code: bytes) -> Iterator[tuple[int, int]]:
    """Yield the offsets of what lies between the braces of each kernel."""
    position = 0
    while kernel := _KERNEL.search(code, position):
        depth, start, position = 0, None, len(code)
        for found in _BRACKET.finditer(code, kernel.end()):
            if found[0] == b"{" and depth == 0:
                start = found.end()
            depth += (found[0] in b"({") - (found[0] in b")}")
            if depth < 0 or (depth == 0 and found[0] in b";}"):
                if start is not None:
                    yield start, found.start()
                position = found.end()
                break


def _inserted(code: bytes, text: bytes, offset: int) -> bytes:
    """The code on a line of its own, after which the text goes on where it was at `offset`."""
    marker_start = offset
    while True:
        marker_start = text.rfind(b"\n#", 0, marker_start)
        if marker := _MARKER.match(text, marker_start + 1):
            break
    line = int(marker[1]) + text.count(b"\n", marker.end(), offset) - 1
    before = text[text.rfind(b"\n", 0, offset) + 1 : offset].decode(errors="replace")
    return b"\n%s\n#line %d\n%s" % (code, line, b" " * len(before))
