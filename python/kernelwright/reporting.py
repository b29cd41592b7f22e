"""The one place through which all output passes, so that no credential is ever shown or logged.

Code that has something to tell calls `say`. Whoever starts the work decides where that goes, with
`reporting_to`: a cell's log, the standard error of someone else's program, or nowhere.
"""

import contextlib
import contextvars
import os
import re
import sys
from collections.abc import Callable, Iterator
from typing import IO, ParamSpec, TypeVar

P = ParamSpec("P")
T = TypeVar("T")

Reporter = Callable[[str], object]

_HIDDEN = "***"
_HOST = r"(?:localhost|\d{1,3}(?:\.\d{1,3}){3}|[\w-]{1,63}(?:\.[\w-]{1,63}){0,8}\.[a-zA-Z]{2,20})"
#: The first group of each stays, and the rest is hidden. `re` compiles them on first use.
_CREDENTIALS = (
    # A login whose password may hold any character. A host with a port starts no login.
    rf"(://)(?!{_HOST}:\d+/(?!\S{{0,300}}@{_HOST}[:/]))[^\s:/]{{0,200}}:\S{{0,2000}}?"
    rf"(?=@(?:{_HOST}|\[[\da-f:]+\])(?![\w.-]*@)|@[\w-]+(?![^\s/]*@)(?!\S{{0,300}}@{_HOST}[:/]))",
    # A token in the place of a user's name.
    r"(://)(?!git@)[^\s/]{1,2000}(?=@)",
    # A login in an address whose scheme is mistyped or absent.
    rf"([\w%]:)(?![:/])[^\s:]{{1,300}}(?=@{_HOST}(?![\w.@-]))",
    # A conda channel's token.
    r"(://[^\s/]{1,300}(?:/conda)?/t/)[^\s/]+",
    r"((?i:authorization: +(?:basic|bearer|token) +))[\w.~+/=-]+",
)
#: Servers name their tokens as they please, so every value in a query is hidden.
_QUERY = r"(://[^\s?\"'<>]{0,2000}\?)([^\s#\"'<>`]*[^\s#\"'<>`.,:;)])"
_SECRET_NAME_ENDINGS = ("TOKEN", "PASSWORD", "PASSWD", "_PASS", "_PAT", "SECRET", "KEY", "WEBHOOK")
#: Hiding every occurrence of a shorter value would garble the text, and so give it away.
_SHORTEST_SECRET = 8


def masked(text: str) -> str:
    """Return the text with *** in the place of each credential."""
    if "@" in text or "://" in text or "uthorization" in text:
        for pattern in _CREDENTIALS:
            text = re.sub(pattern, rf"\1{_HIDDEN}", text)
        text = re.sub(_QUERY, _with_hidden_values, text)
    for secret in _SECRETS:
        text = text.replace(secret, _HIDDEN)
    return text


def _with_hidden_values(address: re.Match[str]) -> str:
    parts = [part.partition("=") for part in address[2].split("&")]
    return address[1] + "&".join(f"{name}={_HIDDEN}" if has else _HIDDEN for name, has, _ in parts)


def _secrets_in_variables() -> list[str]:
    """Return the values of variables such as GH_TOKEN, which a build script may print."""
    values = []
    for name, value in os.environ.items():
        could_be_secret = len(value) >= _SHORTEST_SECRET and not value.startswith("/")
        if could_be_secret and name.upper().endswith(_SECRET_NAME_ENDINGS):
            values.append(value)
    return sorted(values, key=len, reverse=True)


_SECRETS = _secrets_in_variables()


def write_line(text: str, stream: IO[str]) -> None:
    """Write a line at once and in one piece, as threads share streams."""
    stream.write(masked(text).encode(errors="backslashreplace").decode() + "\n")
    stream.flush()


def to_stdout(text: str) -> None:
    write_line(text, sys.stdout)


def to_stderr(text: str) -> None:
    write_line(text, sys.stderr)


def notify(text: str) -> None:
    """Write a line from inside someone else's program, where it has to name us."""
    to_stderr(f"kernelwright: {text}")


def to_nowhere(text: str) -> None:
    """Drop a line."""


_reporter: contextvars.ContextVar[Reporter] = contextvars.ContextVar("reporter", default=to_stdout)


def say(text: str) -> None:
    """Tell the user something, by way of the present reporter."""
    _reporter.get()(masked(text))


@contextlib.contextmanager
def reporting_to(reporter: Reporter) -> Iterator[None]:
    """Send what this thread says in the block to `reporter`."""
    token = _reporter.set(reporter)
    try:
        yield
    finally:
        _reporter.reset(token)


def reporting_here(function: Callable[P, T]) -> Callable[P, T]:
    """Return `function` for another thread, in which it then has this thread's reporter."""
    reporter = _reporter.get()

    def with_reporter(*arguments: P.args, **keywords: P.kwargs) -> T:
        with reporting_to(reporter):
            return function(*arguments, **keywords)

    return with_reporter
