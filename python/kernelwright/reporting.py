"""The one place through which all output passes, so that no credential is ever shown or logged.

Code that has something to tell calls `say`. Whoever starts the work decides where that goes, with
`reporting_to`: a cell's log, the standard error of someone else's program, or nowhere.
"""

import contextlib
import contextvars
import os
import re
import sys
from collections.abc import Callable, Iterator, Mapping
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
#: HTTP libraries often name only the path. In JSON, a backslash belongs to what follows.
_QUERY = (
    r"((?:://[^\s?\"'<>]{0,2000}|/[^\s?\"'<>/]{0,300}(?=\?[\w.-]+=))\?)"
    r"([^\s#\"'<>`\\]*[^\s#\"'<>`\\.,:;)])"
)
#: A secret's name has one of these, once it is put between an underscore and "_=".
_SIGNS_OF_SECRET = (
    *("TOKEN_", "PASSWORD", "PASSWD", "PASSPHRASE", "SECRET", "WEBHOOK", "CREDENTIAL"),
    *("KEY_=", "_PASS_=", "_PAT_", "_PWD_=", "_AUTH_="),
)
#: Hiding every occurrence of a shorter value would garble the text, and so give it away.
_SHORTEST_SECRET = 8


def masked(text: str) -> str:
    """Return the text with *** in the place of each credential."""
    if "@" in text or "://" in text or "uthorization" in text:
        for pattern in _CREDENTIALS:
            text = re.sub(pattern, rf"\1{_HIDDEN}", text)
    if "?" in text:
        text = re.sub(_QUERY, _with_hidden_values, text)
    for secret in _SECRETS:
        text = text.replace(secret, _HIDDEN)
    return text


def _with_hidden_values(address: re.Match[str]) -> str:
    parts = [part.partition("=") for part in address[2].split("&")]
    return address[1] + "&".join(f"{name}={_HIDDEN}" if has else _HIDDEN for name, has, _ in parts)


def hide_secrets_in(variables: Mapping[str, str]) -> None:
    """From now on, mask the values of those such as GH_TOKEN, which a build script may print."""
    for name, value in variables.items():
        if not value.startswith("/") and any(it in f"_{name.upper()}_=" for it in _SIGNS_OF_SECRET):
            # Output is masked a line at a time.
            _SECRETS.extend(line for line in value.splitlines() if len(line) >= _SHORTEST_SECRET)
    _SECRETS.sort(key=len, reverse=True)


_SECRETS: list[str] = []
hide_secrets_in(os.environ)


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
