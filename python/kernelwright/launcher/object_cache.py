"""One source to one object: from the cache, or else by the lightest way that works.

The lookup needs no preprocessor. The command gives a key, under which a few earlier results are
listed. Each holds the files that it was made from, and one is served if all of those are unchanged.
"""

import json
import os
import re
import time
from typing import NamedTuple

from kernelwright.files import digest
from kernelwright.launcher.cache.compile_inputs import Inputs
from kernelwright.launcher.cache.source_order import remember_seconds
from kernelwright.launcher.command_line import FOLDER_OPTIONS, CommandLine
from kernelwright.launcher.compiler_identity import CannotSplit, own_digest
from kernelwright.launcher.dependency_files import content_of
from kernelwright.launcher.gcc.host_recipe import Made, Recipe
from kernelwright.launcher.gcc.host_warnings import points_elsewhere
from kernelwright.launcher.gcc.preprocess import NotTrimmed, Trim
from kernelwright.launcher.prefix_map import PrefixMap
from kernelwright.launcher.steps import Runner, StepFailed

_VARIANTS_KEPT = 12
_CURED_BY_LOOSE = re.compile(r"incomplete|undefined|not declared|no member|no instance|no match")
#: As GCC and nvcc's front end write it.
_ERROR = re.compile(r"^(.+?)(?::\d+:\d+|\(\d+\)): error: (.*)", re.MULTILINE)
_MISSING_PUNCTUATION = re.compile(r"""expected (?:a )?['‘"][,;)\]}]['’"]""")
#: For a member's name GCC may suggest another, which it has to find in the whole class.
_UNKNOWN_NAME = re.compile(
    r"""['‘](\w+)['’] was not declared in this scope|identifier "(\w+)" is undefined"""
    r"""|.* has no member "(\w+)"$"""
)


class Result(NamedTuple):
    made: Made
    #: "cached", or how it was compiled.
    how: str
    #: Why the cache could not serve it.
    why: str
    files_read: list[str]
    #: The files and folders whose change would call for another compile.
    watched: list[str]


class CachedCompile:
    """Looks one compile up in the cache, and on a miss has its recipe make the object."""

    def __init__(self, recipe: Recipe, line: CommandLine, runner: Runner, names: PrefixMap) -> None:
        self._recipe, self._line, self._runner, self._names = recipe, line, runner, names
        self._store = runner.store
        # Relative paths start from the working folder, and -g records it.
        paths = line.values("", *FOLDER_OPTIONS, "-include", "-imacros") + recipe.gcc.search_path
        sees_folder = not all(map(os.path.isabs, paths)) or recipe.gcc.added is not None
        sees_folder |= recipe.reads_own_file and line.has_debug_info
        self._description = recipe.description | {
            "meaning of the flags": recipe.gcc.code_flags,
            "include path": [names.fixed(folder) for folder in recipe.gcc.search_path],
            "working folder": [names.fixed(os.getcwd())] if sees_folder else [],
            "version of kernelwright": [own_digest()],
            "trimmed libraries": [names.fixed(each) for each in runner.settings.libraries],
        }
        self._key = digest("whole", json.dumps(self._description))

    def result(self) -> Result:
        """The object. Of equal compiles that start together, one works and the others wait."""
        with self._store.making(self._twins_key()):
            found, why = self._look_up()
            if found:
                return found
            started = time.time_ns()
            made, how = self._make()
            remember_seconds(self._store, self._runner.source, self._runner.seconds_of_work)
            files = sorted(self._recipe.preprocessor.files_read)
            description = json.dumps(self._description).encode()
            self._store.put(digest("last", self._runner.source), {"description": description})
            search_path, names = self._recipe.gcc.search_path, self._names
            inputs, is_repeatable = Inputs.of(files, search_path, self._line, names, started)
            embedded = sorted(self._recipe.embedded)
            if is_repeatable and not embedded:
                self._remember(made, inputs)
            files += filter(os.path.isfile, embedded)
            return Result(made, how, why, files, [*inputs.paths(names), *embedded])

    def _twins_key(self) -> str:
        """A key that is equal for compiles which can expect one result.

        A C++ source's compiles for two arch sets are such twins.
        """
        source = content_of(self._line.inputs[0])
        return digest("twins", self._key, source, *self._runner.settings.libraries[:1])

    def _look_up(self) -> tuple[Result | None, str]:
        """The stored result that still holds, or else None and the reason for the miss."""
        reasons = []
        for variant in self._variants():
            known = self._store.get(variant)
            if known is None:
                continue
            inputs = Inputs(*json.loads(known["inputs"]))
            if reason := inputs.difference(self._names):
                reasons.append(reason)
                continue
            made = Made(known["object"], known["messages"].decode(), "plain" in known)
            files = [self._names.real(path) for path in inputs.files]
            return Result(made, "cached", "", files, inputs.paths(self._names)), ""
        # Results for other Pythons differ in outside headers, whose paths are absolute.
        reasons.sort(key=lambda reason: reason.startswith("/"))
        return None, reasons[0] if reasons else self._why_new()

    def _why_new(self) -> str:
        """How this command differs from the last one for the same source."""
        last = self._store.get(digest("last", self._runner.source))
        if last is None:
            return "it was not compiled before"
        for aspect, before in json.loads(last["description"]).items():
            now = self._description.get(aspect, [])
            if now != before:
                changed = [word for word in dict.fromkeys(now) if word not in before][:3]
                changed = changed or [word for word in dict.fromkeys(before) if word not in now][:3]
                detail = f": {' '.join(changed)}" if aspect in ("flags", "include path") else ""
                return f"the {aspect} changed{detail}"
        return "its last result could not be kept, or was pruned"

    def _make(self) -> tuple[Made, str]:
        """Returns the result and how it came about. Only the last attempt's errors are raised."""
        recipe, detour, may_loosen = self._recipe, "", True
        for trim in recipe.trims[:-1]:
            if trim is Trim.LOOSE and not may_loosen:
                continue
            try:
                return self._attempt(trim, detour)
            except StepFailed as error:
                if not recipe.preprocessor.met_library and not recipe.reads_own_file:
                    raise  # Nothing was trimmed, so these are the errors of nvcc's own steps.
                if _is_typo(self._names.real(error.output), recipe):
                    raise
                detour = detour or _first_error(error.output)
                may_loosen = bool(_CURED_BY_LOOSE.search(error.output))
            except (NotTrimmed, CannotSplit) as reason:
                if isinstance(reason, CannotSplit) and not recipe.reads_own_file:
                    raise
                detour = str(reason)
                break
        return self._attempt(Trim.NONE, detour)

    def _attempt(self, trim: Trim, detour: str) -> tuple[Made, str]:
        made = self._recipe.make(trim)
        how = trim.value if self._recipe.preprocessor.met_library else Trim.NONE.value
        if made.is_plain:
            how = "own file"
        messages = self._names.fixed(made.messages).encode(errors="replace").decode()
        return made._replace(messages=messages), how + (f", after: {detour}" if detour else "")

    def _remember(self, made: Made, inputs: Inputs) -> None:
        """Store the object, and list it first among this command's results."""
        listed = json.dumps(inputs).encode()
        variant = digest(self._key, listed)
        entry = {"inputs": listed, "object": made.object_code, "messages": made.messages.encode()}
        if made.is_plain:
            entry["plain"] = b""
        self._store.put(variant, entry)
        with self._store.making(self._key):
            variants = list(dict.fromkeys([variant, *self._variants()]))[:_VARIANTS_KEPT]
            self._store.put(self._key, {"variants": " ".join(variants).encode()})

    def _variants(self) -> list[str]:
        """The keys of this command's results, each for other file contents. Newest first."""
        known = self._store.get(self._key)
        return known["variants"].decode().split() if known else []


def _is_typo(messages: str, recipe: Recipe) -> bool:
    """Tell whether the user's own lines lack punctuation, or use a name that no library has.

    Trimming can't have caused that, so the messages can be shown without another try.
    """
    errors, names = _ERROR.findall(messages), []
    for _, text in errors:
        if unknown := _UNKNOWN_NAME.match(text):
            names.append(re.compile(rb"\b%s\b" % unknown[unknown.lastindex or 0].encode()))
        elif not _MISSING_PUNCTUATION.match(text):
            return False
    if not errors:
        return False
    whole = recipe.preprocessor.whole_text()
    lines = recipe.preprocessor.own_lines(whole)
    if any(path not in lines for path, _ in errors):
        return False
    if recipe.reads_own_file and points_elsewhere(messages, lines):
        return False
    own = b"\n".join(line for of_file in lines.values() for line in of_file.values())
    return all(len(name.findall(whole)) == len(name.findall(own)) for name in names)


def _first_error(output: str) -> str:
    lines = output.strip().splitlines() or ["a step failed"]
    return next((line for line in lines if "error" in line), lines[0])[:300]
