"""nox sessions for a project: `build`, `develop`, `test-gpu`, `test-wheels` and `release`.

Each runs the `kernelwright` command. This module itself needs nothing that nox doesn't bring.
"""

import atexit
import contextlib
import itertools
import sys
from collections.abc import Callable
from pathlib import Path

import nox

from kernelwright.cell import Cell
from kernelwright.devices import find_gpus
from kernelwright.environment import Environment
from kernelwright.errors import KernelwrightError
from kernelwright.pipeline.dist import Dist
from kernelwright.pipeline.summary import forget_row, summary
from kernelwright.project.planning import MatrixOverrides, Project, plan_matrix, require_cells
from kernelwright.reporting import to_stderr, to_stdout

__all__ = ["register"]

_Interpreter = Callable[[nox.Session], str] | None

# nox passes no SIGTERM on to what it runs, so the command watches for nox's end.
_START = (
    "import sys; sys.path[0] = sys.argv.pop(1); "
    "from kernelwright.process import end_with_parent; end_with_parent(); "
    "from kernelwright.cli import main; sys.exit(main())"
)


def register(interpreter: Callable[[nox.Session], str] | None = None) -> None:
    """Call this from the project's noxfile.

    `interpreter` gives a Python that has kernelwright's requirements. By default it is nox's own.
    """
    root = Path(sys._getframe(1).f_globals.get("__file__", "noxfile.py")).resolve().parent
    try:
        # Sessions are listed before nox reads its arguments, and this option adds some.
        overrides = MatrixOverrides(companions=_values_of("--companion", sys.argv))
        matrix = plan_matrix(Project.at(root), overrides, Environment.current())
        require_cells(matrix)
    except KernelwrightError as error:
        _register_failure(error)
    else:
        _register_build(root, matrix.cells, interpreter)
        for each in matrix.dropped:
            to_stderr(f"Dropped {each.what}: {each.reason}")

    @nox.session(venv_backend="none", default=False)
    def develop(session: nox.Session) -> None:
        """Install the project into the active environment, to be rebuilt on import after edits."""
        _run(session, interpreter, "install", "-e", root)

    @nox.session(name="test-gpu", venv_backend="none", default=False)
    def test_gpu(session: nox.Session) -> None:
        """Run the tests on a GPU, against each built wheel that fits it."""
        why_none = find_gpus(Environment.current()).why_none
        if why_none and "--require-gpu" not in session.posargs:
            session.skip(f"no GPU: {why_none}")
        provisions = not why_none and "--system" not in session.posargs
        _run(session, interpreter if provisions else None, "test-gpu", "--project", root)

    @nox.session(name="test-wheels", venv_backend="none", default=False)
    def test_wheels(session: nox.Session) -> None:
        """Run the tests against each built wheel, and skip those that need a GPU."""
        provisions = "--system" not in session.posargs
        _run(session, interpreter if provisions else None, "test-wheels", "--project", root)

    @nox.session(venv_backend="none", default=False)
    def release(session: nox.Session) -> None:
        """Build the sdist and every cell from it, and assemble a verified release."""
        _run(session, interpreter, "release", root)


def _register_build(root: Path, cells: list[Cell], interpreter: _Interpreter) -> None:
    built: list[str] = []

    @nox.session(venv_backend="none", allow_parallel=True)
    @nox.parametrize("cell", [nox.param(cell.id, id=cell.id, tags=_tags(cell)) for cell in cells])
    def build(session: nox.Session, cell: str) -> None:
        """Build, repair and verify this cell's wheel."""
        dist = Dist(root / ["dist", *_values_of("--out", session.posargs)][-1], root)
        if not built:
            atexit.register(_print_summary, dist, built)
        built.append(cell)
        forget_row(dist, cell)
        _run(session, interpreter, "build", root, "--cell", cell, "--no-summary")


def _print_summary(dist: Dist, cell_ids: list[str]) -> None:
    combined: list[str] = []
    with contextlib.suppress(KernelwrightError):  # The sessions have reported a damaged manifest.
        combined += dist.combined()
    to_stdout(f"\n{summary(dist, [*cell_ids, *combined])}")


def _register_failure(error: KernelwrightError) -> None:
    """Register a `build` that shows why planning failed, so that other sessions still work."""

    @nox.session(venv_backend="none")
    def build(session: nox.Session) -> None:
        """The matrix can't be planned. Run this to see why."""
        to_stderr(error.report())
        raise SystemExit(error.exit_status)


def _run(session: nox.Session, interpreter: _Interpreter, *words: str | Path) -> None:
    """Run the command with these words, and then the session's own arguments."""
    arguments = [*map(str, words), *session.posargs]
    python = interpreter(session) if interpreter else sys.executable
    session.log(" ".join(["kernelwright", *arguments]))
    here = str(Path(__file__).parents[1])
    session.run(python, "-c", _START, here, *arguments, external=True, log=False)


def _tags(cell: Cell) -> list[str]:
    return [f"cu{cell.cuda.major}", *cell.tags]


def _values_of(option: str, words: list[str]) -> list[str]:
    """Return each value that `option` has among these command-line words."""
    split = [
        part for word in words for part in (word.split("=", 1) if word.startswith("--") else [word])
    ]
    return [value for name, value in itertools.pairwise(split) if name == option]
