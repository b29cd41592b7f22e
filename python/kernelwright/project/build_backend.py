"""The one way to call a project's build backend. Its environment needs no frontend."""

import contextlib
import threading
import warnings
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from subprocess import CalledProcessError

import pyproject_hooks

from kernelwright import process
from kernelwright.errors import BuildError
from kernelwright.project.declared import build_system
from kernelwright.reporting import masked

#: All threads share Python's handling of warnings.
_WARNINGS_LOCK = threading.Lock()


def call_hook(
    hook: str,
    project: Path,
    out: Path,
    config_settings: Mapping[str, str | Sequence[str]],
    on_line: Callable[[str], object],
    python: Path,
    variables: Mapping[str, str],
) -> Path | None:
    """Call a hook such as "build_wheel". Return what it made in `out`, or None if it failed.

    `on_line` gets its output and then its warnings, with credentials masked.
    """

    def show(text: object, *details: object) -> None:
        for line in str(text).split("\n"):
            on_line(masked(line))

    def run(
        cmd: Sequence[str], cwd: str | None = None, extra_environ: Mapping[str, str] | None = None
    ) -> None:
        env = {**variables, **(extra_environ or {})}
        if status := process.stream(cmd, show, env=env, cwd=project):
            raise CalledProcessError(status, cmd)
        # pyproject_hooks now repeats the backend's warnings in this process.
        stack.enter_context(_WARNINGS_LOCK)
        stack.enter_context(warnings.catch_warnings())
        warnings.simplefilter("always")
        warnings.showwarning = show  # type: ignore[assignment]

    _, backend, folders = build_system(project)
    out.mkdir(exist_ok=True)
    hooks = pyproject_hooks.BuildBackendHookCaller(str(project), backend, folders, run, str(python))
    try:
        with contextlib.ExitStack() as stack:
            name: str = getattr(hooks, hook)(str(out), config_settings)
    except CalledProcessError:
        return None
    except pyproject_hooks.BackendUnavailable as error:
        raise BuildError(
            f"The build backend {backend} can't be imported: {error}",
            "Add its package to `requires` under [build-system], or to `build-requires`.",
            code="no-backend",
        ) from None
    except (pyproject_hooks.HookMissing, pyproject_hooks.UnsupportedOperation):
        message = f"The build backend {backend} does not support {hook} for this project."
        raise BuildError(message, code="no-backend") from None
    return out / name
