"""The one watcher: it runs inside an editable's build, and notes what decides what that build does.

Those are the files that the script runs or reads, the folders that it lists, the paths and the
variables that it asks for, and the programs that it starts. It uses only the standard library.
"""

import atexit
import contextlib
import functools
import glob
import os
import pathlib
import re
import shlex
import shutil
import sys
import tempfile
import threading
from collections.abc import Callable, Iterator, Mapping
from types import FrameType
from typing import Any

from kernelwright import process
from kernelwright.develop.sightings import Sighting, is_in_package, look_at
from kernelwright.environment import Environment
from kernelwright.launcher.events import ScriptReads, Untracked
from kernelwright.launcher.journal import Journal
from kernelwright.launcher.settings import CELL_VARIABLE, Settings
from kernelwright.stamps import settled_stamp

#: What these read is noted in another way, but for the files that the metadata is made from.
_PACKAGING = ("setuptools", "distutils", "_distutils_hack", "pkg_resources", "wheel")
_READS_METADATA = "setuptools.config.expand"
_LISTS_FILES_TO_SHIP = "setuptools.command.egg_info"
_IMPORT_SYSTEM = ("importlib", "_frozen_importlib", "_frozen_importlib_external", "zipimport")
#: The files of the program that calls the backend, and of what we add to it.
_FRONTEND = re.compile(r"/pyproject_hooks/|/kernelwright/(pipeline|develop|stamps)\b")
#: These act for whoever called them.
_GO_BETWEENS = (__name__, process.__name__, "os", "collections.abc", "subprocess", "contextlib")
#: How the names of setuptools' two temporary folders for an editable build end.
_BUILD_FOLDER_SUFFIXES = (".build-temp", ".build-lib")

#: An audit event ends in one of these unless its path starts from an open folder.
_NO_FD = (None, -1)

#: These programs only describe the machine.
_DESCRIBING = ("which", "uname", "ldconfig", "lsb_release")
_VERSION_QUESTIONS = (["--version"], ["-V"])
#: With these, git brings in more than the checkout.
_GIT_DOWNLOADS = frozenset(("clone", "fetch", "pull", "ls-remote", "--remote"))
#: Their ninja files run nothing but the shims.
_NINJA_WRITERS = ("torch.utils.cpp_extension", "kernelwright.builder.", "kernelwright.extension.")
_SHELL_SYNTAX = re.compile(r"[|&;<>()$`*?\[\n]")
_DISCARDED_ERRORS = re.compile(r"\s2>\s*(&1|/dev/null)")
#: With one of these options, Python does not load our `sitecustomize`.
_ISOLATING_OPTION = re.compile(r"-[a-zA-Z]*[IES][a-zA-Z]*")
#: The variables before a script could change them, and those that made it load the watcher.
_VARIABLES = dict(os.environ)
_WATCHER_VARIABLES = {name: _VARIABLES.get(name) for name in ("PYTHONPATH", CELL_VARIABLE)}
#: The files from which a build system takes its orders, by their names or suffixes.
_MAKEFILES = ("Makefile", "makefile", "GNUmakefile", "CMakeLists.txt", "meson.build")
_SCRIPT_SUFFIXES = (*_MAKEFILES, ".mk", ".cmake", ".sh")
#: How shells, awk, Perl and others ask for a variable.
_VARIABLE_USE = re.compile(r"(?:\$ENV|\$|(?i:env|environ))\W{0,3}(\w+)")
_LONGEST_SCRIPT = 1 << 16


def install() -> None:
    if CELL_VARIABLE not in os.environ:
        return
    settings = Settings.read(os.environ[CELL_VARIABLE])
    _keep_build_folders(settings.folder)
    watch = _Watch(settings)
    watch.variables()
    watch.questions()
    sys.addaudithook(watch.on_event)
    atexit.register(watch.report)


def _keep_build_folders(launcher_folder: str) -> None:
    """Have setuptools build in folders that last, so that one object can be replaced later."""

    class KeptIfForBuild(tempfile.TemporaryDirectory):  # type: ignore[type-arg]
        def __new__(cls, suffix: str | None = None, *args: Any, **kwargs: Any) -> Any:
            if suffix not in _BUILD_FOLDER_SUFFIXES:
                return super().__new__(cls)
            folder = os.path.join(launcher_folder, suffix.lstrip("."))
            os.makedirs(folder, exist_ok=True)
            return contextlib.nullcontext(folder)

    tempfile.TemporaryDirectory = KeptIfForBuild  # type: ignore[assignment, misc]


class _Watch:
    """The notes of one Python process. Each sighting is from the first use of its path."""

    def __init__(self, settings: Settings) -> None:
        self._settings, self._journal = settings, Journal(settings.folder)
        ours = (os.path.dirname(settings.folder), settings.cache_dir, sys.prefix)
        others = (os.path.dirname(os.__file__), "/proc", "/sys", "/dev")
        self._left_out = tuple(f"{each}/" for each in (*ours, *others) if each)
        self._seen: dict[str, Sighting] = {}
        self._written: set[str] = set()
        self._generated: set[str] = set()
        self._asked: set[str] = set()
        self._named_files: set[str] = set()
        #: The project's modules that went through all variables, as to copy them.
        self._listers: set[str] = set()
        self._asked_git = False
        #: Taking a note raises events too.
        self._thread = threading.local()

    def variables(self) -> None:
        """Note the variables that are asked for by name. A copy of them all asks for none."""
        kind: Any = type(os.environ)
        get, names, get_from_copy = kind.__getitem__, kind.__iter__, Environment.get
        listed: dict[int, object] = {}

        def noting_names(environ: object) -> Iterator[object]:
            if file := self._calling_project_file():
                self._listers.add(file)
            for name in names(environ):
                # Each is a new string, so a look-up with this very one is part of a listing.
                listed[id(name)] = name
                yield name

        def noting(look_up: Callable[[Any, str], Any]) -> Callable[[Any, str], Any]:
            def note_and_look_up(owner: object, name: str) -> Any:
                if isinstance(name, str | bytes) and (
                    isinstance(owner, Environment) or id(name) not in listed
                ):
                    self._asked.add(os.fsdecode(name))
                return look_up(owner, name)

            return note_and_look_up

        kind.__iter__, kind.__getitem__ = noting_names, noting(get)
        Environment.get = noting(get_from_copy)  # type: ignore[assignment]

    def questions(self) -> None:
        """Note the questions about paths that raise no audit event."""
        for owner, names, look in (
            (os.path, ("exists", "lexists", "isfile", "isdir", "islink"), os.path.exists),
            (pathlib.Path, ("exists", "is_file", "is_dir"), os.path.exists),
            (os, ("access",), os.path.exists),
            (os, ("stat",), _stamp_or_existence),
            (os, ("readlink",), _before_use),
        ):
            for name in names:
                setattr(owner, name, self._noting_question(getattr(owner, name), look))

    def on_event(self, event: str, arguments: tuple[Any, ...]) -> None:
        if event == "exec":
            file = getattr(arguments[0], "co_filename", "<")
            if not file.startswith("<"):
                self._note(file, _before_use, whoever_asks=True)
        elif event == "import":
            self._note_import(arguments[0])
        elif event == "open" and arguments[2] & (os.O_WRONLY | os.O_RDWR):
            self._note_change(arguments[0], is_written=True)
        elif event in ("os.rename", "os.link"):
            self._note_change(arguments[1], is_written=True)
        elif event in ("os.chmod", "os.utime", "os.remove", "os.mkdir") and arguments[-1] in _NO_FD:
            self._note_change(arguments[0], is_written=False)
        elif event in ("open", "os.listdir", "os.scandir"):
            self._note(arguments[0] or ".", _before_use)
        elif event == "os.system":
            self._note_program(["/bin/sh", "-c", arguments[0]], None, None)
        elif event in ("subprocess.Popen", "os.exec", "os.posix_spawn"):
            folder = arguments[2] if event == "subprocess.Popen" else None
            self._note_program([arguments[0], *arguments[1][1:]], folder, arguments[-1])

    def report(self) -> None:
        self._thread.is_looking = True
        if self._listers:  # What is taken from a copy can't be seen, but its name can.
            modules = [path for path in self._seen if path.endswith(".py") and self._counts(path)]
            for file in {*self._listers, *modules}:
                self._note_variables_in(_text_of(file))
        for compiler in (*self._settings.cc, *self._settings.cxx, self._settings.nvcc):
            self._follow(compiler, os.getcwd())  # It may be a script that reads further flags.
        groups = (self._written, self._generated, self._asked, self._named_files)
        written, generated, asked, named = map(sorted, groups)
        event = ScriptReads(self._seen, written, generated, asked, named, self._asked_git)
        self._journal.add(event)

    def _counts(self, path: str) -> bool:
        """Tell whether a path is the user's, and not part of Python, a package or our folders."""
        return not (f"{path}/".startswith(self._left_out) or is_in_package(path))

    @contextlib.contextmanager
    def _unobserved(self) -> Iterator[bool]:
        """Take no notes of the block. Yield whether notes were being taken before."""
        was_observed = not getattr(self._thread, "is_looking", False)
        self._thread.is_looking = True
        try:
            yield was_observed
        finally:
            self._thread.is_looking = not was_observed

    def _noting_question(self, ask: Any, look: Callable[[str], Sighting]) -> Any:
        @functools.wraps(ask)
        def note_and_ask(path: Any, *args: Any, **kwargs: Any) -> Any:
            if kwargs.get("dir_fd") is None:
                self._note(path, look)
            with self._unobserved():  # `exists` calls `stat`, but tells less.
                return ask(path, *args, **kwargs)

        for able in (os.supports_fd, os.supports_dir_fd, os.supports_follow_symlinks):
            if ask in able:
                able.add(note_and_ask)
        return note_and_ask

    def _note(
        self, name: Any, look: Callable[[str], Sighting], *, whoever_asks: bool = False
    ) -> None:
        if not isinstance(name, str | bytes | os.PathLike):
            return
        path = _absolute(name)
        is_known = not isinstance(self._seen.get(path, False), bool)
        if not is_known and self._counts(path) and (whoever_asks or _is_the_projects_doing()):
            # No file can have a name that raises a ValueError.
            with self._unobserved() as is_observed, contextlib.suppress(ValueError):
                if is_observed:
                    self._seen[path] = look(path)

    def _note_change(self, name: Any, *, is_written: bool) -> None:
        if isinstance(name, int) or not self._counts(path := os.path.normpath(_absolute(name))):
            return
        if _is_the_projects_doing():
            self._generated.add(path)
        elif is_written and path.endswith(".so"):
            # A wheel's build makes the folder of an extension, but a build in place would fail.
            with self._unobserved():
                os.makedirs(os.path.dirname(path), exist_ok=True)
        if is_written:
            self._written.add(path)

    def _note_import(self, module: str) -> None:
        """Note each place where a module that the project imports is, or could come to be."""
        if module.partition(".")[0] in sys.stdlib_module_names or not self._calling_project_file():
            return
        with self._unobserved():
            for folder in map(_absolute, sys.path):
                stem = os.path.join(folder, *module.split("."))
                if not stem.startswith(self._left_out):
                    for path in (f"{stem}.py", f"{stem}/__init__.py"):
                        self._seen.setdefault(path, settled_stamp(path))

    def _note_program(self, words: list[Any], folder: Any, given: Mapping[Any, Any] | None) -> None:
        """Note a program whose inputs can't be known. The whole checkout is then watched."""
        program, *arguments = command = _without_shell([os.fsdecode(word) for word in words])
        name = os.path.basename(program)
        if name in _DESCRIBING or arguments in _VERSION_QUESTIONS:
            return
        here = _absolute(folder) if folder else os.getcwd()
        if name == "git" and _GIT_DOWNLOADS.isdisjoint(arguments):
            self._asked_git |= _LISTS_FILES_TO_SHIP not in map(_module_of, _callers())
            with self._unobserved():  # It may be given a patch.
                files = filter(os.path.isfile, (os.path.join(here, word) for word in arguments))
                self._named_files.update(filter(self._counts, files))
            return
        if name == "ninja" and _module_of(_true_caller()).startswith(_NINJA_WRITERS):
            return
        passed = (
            os.environ if given is None else {os.fsdecode(k): os.fsdecode(given[k]) for k in given}
        )
        with self._unobserved():
            found = shutil.which(program, path=passed.get("PATH")) or program
            real = os.path.realpath(found)
            is_watched = all(passed.get(key) == value for key, value in _WATCHER_VARIABLES.items())
            is_isolated = any(map(_ISOLATING_OPTION.fullmatch, arguments))
            if real == os.path.realpath(sys.executable) and is_watched and not is_isolated:
                return
            shims = (f"{self._settings.folder}/bin", f"{self._settings.cuda_home}/bin/nvcc")
            if {real, os.path.dirname(real)} & set(map(os.path.realpath, shims)):
                return  # A shim notes what its compiler reads.
            self._journal.add(Untracked(name))
            self._note_variables_in(" ".join(command))
            for word in (found, ".", *arguments, *_paths_in(" ".join(arguments))):
                self._follow(os.path.join(here, word), here, is_given=True)

    def _follow(self, path: str, here: str, *, is_given: bool = False) -> None:
        """Note a file that a program may read. In a script or makefile, note all that it names.

        Any text that the program `is_given` may be its script, as with `awk -f`.
        """
        path = os.path.normpath(path)
        if path in self._named_files or not self._counts(path):
            return
        if "*" in path:
            for match in glob.glob(path):
                self._named_files.update(filter(self._counts, (match, os.path.dirname(match))))
        if os.path.isdir(path):
            for name in _MAKEFILES:
                self._follow(os.path.join(path, name), path)
        elif os.path.isfile(path):
            self._named_files.add(path)
            is_script = path.endswith(_SCRIPT_SUFFIXES) or _text_of(path, 2) == "#!"
            if is_script or (is_given and "\0" not in _text_of(path, _LONGEST_SCRIPT)):
                text = _text_of(path, -1 if is_script else _LONGEST_SCRIPT)
                self._note_variables_in(
                    text if is_script else " ".join(_VARIABLE_USE.findall(text))
                )
                for word in _paths_in(text):
                    # A slash at the start may have followed a variable, as in $(TOP)/flags.mk.
                    for name in (word, word.lstrip("/")):
                        self._follow(os.path.join(here, name), here)
                        self._follow(os.path.join(os.path.dirname(path), name), here)

    def _note_variables_in(self, text: str) -> None:
        """Note each variable that a script names, in full or by a prefix such as "MYPKG_"."""
        words = set(re.findall(r"\w+", text))
        prefixes = tuple(re.findall(r"""["'](\w\w+_)["']""", text))
        for name in _VARIABLES:
            if name in words or name.startswith(prefixes):
                self._asked.add(name)

    def _calling_project_file(self) -> str | None:
        # setuptools runs setup.py from a string, so only its globals have the file's name.
        file = _true_caller().f_globals.get("__file__")
        return _absolute(file) if isinstance(file, str) and self._counts(_absolute(file)) else None


def _absolute(name: Any) -> str:
    return os.path.join(os.getcwd(), os.fsdecode(name))


def _before_use(path: str) -> Sighting:
    return look_at(path) if os.path.isdir(path) else settled_stamp(path)


def _stamp_or_existence(path: str) -> Sighting:
    return settled_stamp(path) if os.path.isfile(path) else os.path.exists(path)


def _text_of(path: str, most: int = -1) -> str:
    with contextlib.suppress(OSError), open(path, "rb") as file:
        return os.fsdecode(file.read(most))
    return ""


def _paths_in(text: str) -> set[str]:
    """Return the words that may be paths, also behind a variable, and patterns that lead out."""
    shell = re.sub(r"(?<!\w)~/", "$HOME/", text)
    expanded = re.sub(r"\$[({]?(\w+)[)}]?", lambda found: _VARIABLES.get(found[1], " "), shell)
    patterns = re.findall(r"(?:\.\./)+\w[\w./+-]*\*[\w.*+-]*", text)
    return {*re.findall(r"[\w./+-]+", f"{text} {expanded}"), *patterns}


def _without_shell(command: list[str]) -> list[str]:
    """Return the command inside `sh -c`, if it is a single plain one."""
    if len(command) != 3 or command[:2] != ["/bin/sh", "-c"]:
        return command
    script = _DISCARDED_ERRORS.sub("", command[2])
    try:
        words = shlex.split(script)
    except ValueError:
        return command
    return words if words and not _SHELL_SYNTAX.search(script) else command


def _callers() -> list[FrameType]:
    frames = [sys._getframe()]
    while caller := frames[-1].f_back:
        frames.append(caller)
    return frames


def _module_of(frame: FrameType) -> str:
    return str(frame.f_globals.get("__name__"))


def _true_caller() -> FrameType:
    frames = _callers()
    return next((each for each in frames if _module_of(each) not in _GO_BETWEENS), frames[-1])


def _is_the_projects_doing() -> bool:
    """Tell whether the present call serves the project's script, and not imports or packaging."""
    frames = [each for each in _callers() if not _FRONTEND.search(each.f_code.co_filename)]
    callers = list(map(_module_of, frames))
    if _LISTS_FILES_TO_SHIP in callers:
        return False
    for module in callers:
        package = module.partition(".")[0]
        if module == _READS_METADATA:
            return True
        if package in _PACKAGING or package in _IMPORT_SYSTEM:
            return False
        if package not in sys.stdlib_module_names:
            return True
    return False
