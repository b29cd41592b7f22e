"""All that a build's launchers and its hook can write into the journal."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple


class Compile(NamedTuple):
    """One whole call of a shim. A link has no sources."""

    sources: Sequence[str]
    output: str
    status: int = 0
    #: What the compiler printed, if it failed.
    messages: str = ""
    #: The way that the output was made, and why no quicker way served.
    how: str = "plain"
    why: str = ""
    #: Whether the compiler saw the whole of the source's text.
    plain: bool = True
    #: What the self-check compared, if it ran.
    checked: str = ""


class Link(NamedTuple):
    """A file that the linker wrote."""

    name: str
    #: Where the journal keeps it, as projects move, strip and delete the original.
    copy: str
    #: The folders in which the linker looked for libraries.
    folders: Sequence[str]


class Invocation(NamedTuple):
    """All that is needed to call a shim again, and the files whose change would call for that."""

    tool: str
    words: list[str]
    folder: str
    #: Only those that compilers read, as others may hold passwords.
    variables: dict[str, str]
    output: str
    status: int
    started_ns: int
    inputs: Sequence[str]
    #: False if it may have read more than `inputs`.
    knows_inputs: bool
    #: Of the output, as proof that it is ours. It is empty if the call did not write that file.
    sha256: str = ""


class Step(NamedTuple):
    """One run of a program, such as cicc or ptxas, or the cache's answer in its place."""

    source: str
    step: str
    arch: str
    cached: bool
    start: float
    seconds: float
    peak_bytes: int


class Retry(NamedTuple):
    """A step that ran out of memory, and was run again alone."""

    source: str
    step: str
    arch: str


class Waiting(NamedTuple):
    """A step has waited long for cores or a cache entry that another build holds."""

    holder: str


class Note(NamedTuple):
    """A change to the project's build, of which the user is told."""

    text: str


class KeptArchFlags(NamedTuple):
    """A command kept arch flags of its own, which explains a wheel that lacks archs."""

    text: str


class SpecificArchs(NamedTuple):
    """Archs such as 9.0a that were built in the place of the plain ones that were asked for."""

    archs: str


class Planned(NamedTuple):
    """Sources that are about to be compiled."""

    sources: Sequence[str]


class Started(NamedTuple):
    """A shim was called. Build systems such as CMake announce nothing before that."""

    sources: Sequence[str]


class Cubins(NamedTuple):
    """The size of a source's device code, and of the line information in it."""

    source: str
    all_bytes: int
    line_info_bytes: int


class Shares(NamedTuple):
    """Idle cores were offered a source's kernels. If it stayed one share, `why` tells why."""

    source: str
    arch: str
    shares: int
    why: str = ""


class Unshared(NamedTuple):
    """Line information kept a source from reusing kernels that were already compiled."""

    source: str


class Declarations(NamedTuple):
    """What our own build_ext limited, switched on and found."""

    #: The `member`, `source`, `archs` and `object` of each source that has archs of its own.
    source_archs: Sequence[Mapping[str, str]]
    features: Mapping[str, bool]
    dependencies: Mapping[str, str]


class ScriptError(NamedTuple):
    """An error of ours that ended the project's build script."""

    message: str
    advice: str
    status: int
    code: str


class UnsetVariables(NamedTuple):
    """Variables that the build script asked for in vain."""

    names: Sequence[str]


class ScriptReads(NamedTuple):
    """What one Python process of an editable's build used and wrote."""

    #: How each file or folder looked before it was used, by its path.
    sightings: Mapping[str, Any]
    #: The files that it wrote, and the paths that the project's own code changed in any way.
    written: Sequence[str] = ()
    generated: Sequence[str] = ()
    #: The names of the variables that it asked for.
    variables: Sequence[str] = ()
    #: The files that are named by the commands and makefiles which it ran.
    named_files: Sequence[str] = ()
    asked_git: bool = False


class Untracked(NamedTuple):
    """A program ran whose inputs can't be known."""

    program: str
