"""The few lexical facts about preprocessed C++ that trimming rests on."""

import re

_STRING = rb"""
    "(?: (?: (?<=\bR") | (?<=\b[uUL]R") | (?<=\bu8R") ) ([^\s()\\]*) \( (?s:.*?) \) \1 "
       | [^"\\\n]* (?: \\. [^"\\\n]* )* " )
"""
_DIRECTIVE = rb"\#[^\n]*"
_CHARACTER = rb"'(?:[^'\\\n]|\\.)+'"
_SEPARATED_NUMBER = rb"\b\d[\w.]*(?:'[\w.]+)+"
_NOT_CODE = re.compile(b"|".join([_STRING, _DIRECTIVE, _CHARACTER, _SEPARATED_NUMBER]), re.VERBOSE)
#: The same for a text with no apostrophe, and several times faster.
_STRING_OR_DIRECTIVE = re.compile(b"|".join([_STRING, _DIRECTIVE]), re.VERBOSE)

PRAGMA = re.compile(rb"^#pragma[^\n]*", re.MULTILINE)
_ALL_BUT_MARKERS = re.compile(rb'^(?!# \d+ ").+', re.MULTILINE)
_NON_WORD_TO_SPACE = bytes(byte if re.match(rb"\w", bytes([byte])) else 32 for byte in range(256))
#: The preprocessor writes a null byte nowhere outside a literal.
_LINE_END_IN_STRING = b"\n\0"


def protect_raw_strings(text: bytes) -> bytes:
    """Mark the line ends within raw strings, so that no line of theirs can pass for a directive."""
    parts = []
    copied = scanned = 0
    while (candidate := text.find(b'R"', scanned)) >= 0:
        # Only reading its line from the start tells whether it opens a raw string.
        scanned = max(scanned, text.rfind(b"\n", 0, candidate))
        while scanned <= candidate:
            literal = _NOT_CODE.search(text, scanned)
            scanned = literal.end() if literal else len(text)
            if literal and b"\n" in literal[0]:
                parts.append(text[copied : literal.start()])
                parts.append(literal[0].replace(b"\n", _LINE_END_IN_STRING))
                copied = scanned
    return b"".join([*parts, text[copied:]])


def restore_raw_strings(text: bytes) -> bytes:
    return text.replace(_LINE_END_IN_STRING, b"\n")


def code_only(text: bytes) -> bytes:
    """Blank each directive, and each literal but for one quote. Every offset stays as it was."""
    pattern = _NOT_CODE if b"'" in text else _STRING_OR_DIRECTIVE
    return pattern.sub(_blank, text)


def _blank(found: re.Match[bytes]) -> bytes:
    trace = b" " if found[0].startswith(b"#") else b'"'
    return trace.ljust(len(found[0]))


def blanked(text: bytes) -> bytes:
    """Only the line ends and markers of `text`, so that what follows stays on its line."""
    return _ALL_BUT_MARKERS.sub(b"", text) if b"#" in text else b"\n" * text.count(b"\n")


def words(code: bytes) -> set[bytes]:
    return set(code.translate(_NON_WORD_TO_SPACE).split())


def with_pragmas(code: bytes, text: bytes) -> bytes:
    """All of `text` that can name something: its code, and pragmas such as `#pragma unroll N`."""
    if b"#pragma" not in text:
        return code
    return b" ".join([code, *PRAGMA.findall(text)])


def nested(opening: bytes, closing: bytes, depth: int) -> bytes:
    """A pattern for one bracketed group. Its branches never overlap, so it fails in linear time."""
    plain = b"[^%s%s]*" % (opening, closing)
    group = b"[%s]%s[%s]" % (opening, plain, closing)
    for _ in range(depth):
        group = b"[%s]%s(?:%s%s)*[%s]" % (opening, plain, group, plain, closing)
    return group


# Compiling these patterns costs time at every start, so they are no deeper than heads need.
PARENS = re.compile(nested(b"(", b")", 7))
BRACES = re.compile(nested(b"{", b"}", 7))

_DECORATION = re.compile(
    rb"\b(?:__attribute__|alignas|noexcept|__asm__|__asm)\s*%s|\[\[[^\]]*\]\]|\b__extension__\b"
    % PARENS.pattern
)
_TYPE_OF = re.compile(rb"\b(decltype|__typeof__)\s*%s" % PARENS.pattern)
_DECORATION_HINT = re.compile(rb"__a|__e|alignas|noexcept|\[\[")
_ANGLES = re.compile(rb"<[^<>]*>")
_COMPARISON = re.compile(rb"->|<=|(?<=\s)>=|(?<=\s)[<>](?=\s+\d)")


def undecorated(code: bytes) -> bytes:
    """`code` without attributes and the like, and with each decltype(...) as a single word."""
    if b"decltype" in code or b"__typeof__" in code:
        code = _TYPE_OF.sub(rb"\1 ", code)
    return _DECORATION.sub(b" ", code) if _DECORATION_HINT.search(code) else code


def outline_of(code: bytes) -> bytes:
    """`code` with its parentheses emptied, and each <...> replaced by @."""
    outline = PARENS.sub(b"()", code)
    if b">" not in outline:
        return outline
    outline, count = _COMPARISON.sub(b" ", outline), 1
    while count:
        outline, count = _ANGLES.subn(b"@", outline)
    return outline
