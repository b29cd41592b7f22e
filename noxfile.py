"""`build` and `test-gpu` as any project gets them, and this repository's own checks."""

import importlib.util
import os
import sys
from pathlib import Path

import nox

ROOT = Path(__file__).resolve().parent
sys.path.insert(0, str(ROOT / "python"))

import kernelwright.sessions  # noqa: E402
from kernelwright.files import digest, locked  # noqa: E402

PROJECT = nox.project.load_toml(ROOT / "pyproject.toml")
REQUIREMENTS: list[str] = PROJECT["project"]["dependencies"]

nox.needs_version = ">=2026.10"
nox.options.default_venv_backend = "uv|virtualenv"
nox.options.reuse_venv = "yes"


def python_with_requirements(session: nox.Session) -> str:
    """Returns a Python that has kernelwright's requirements, which a bare checkout lacks."""
    venv = ROOT / ".nox" / f"tool-{digest(sys.version, str(ROOT), *REQUIREMENTS)[:8]}"
    python = str(venv / "bin/python")
    with locked(venv.with_suffix(".lock")):
        if not (venv / "complete").exists():
            if importlib.util.find_spec("uv"):
                create = [
                    sys.executable,
                    "-m",
                    "uv",
                    "venv",
                    "--no-project",
                    "--python",
                    sys.executable,
                ]
                install = [sys.executable, "-m", "uv", "pip", "install", "--python", python]
            else:
                create = [sys.executable, "-m", "virtualenv"]
                install = [python, "-m", "pip", "install", "--disable-pip-version-check"]
            session.run(*create, "--clear", str(venv), silent=True, external=True)
            session.run(*install, *REQUIREMENTS, silent=True, external=True)
            (venv / "complete").touch()
    return python


kernelwright.sessions.register(python_with_requirements)


def install(session: nox.Session, *groups: str) -> None:
    session.install("-e", ".", *nox.project.dependency_groups(PROJECT, *groups))


@nox.session
def test(session: nox.Session, *options: str) -> None:
    """Every test that needs no GPU, but for the slow ones."""
    install(session, "test")
    tools = Path(session.virtualenv.location, "conda")
    if not (tools / "bin/actionlint").exists():
        session.run_install("python", "scripts/install_actionlint.py", str(tools))
    session.env["PATH"] = os.pathsep.join([os.environ["PATH"], str(tools / "bin")])
    usual = ["-n", "auto", "--durations=10", "-m", "not slow"]
    session.run("pytest", *usual, *options, *session.posargs)


@nox.session(name="test-slow", default=False)
def test_slow(session: nox.Session) -> None:
    """The tests that take minutes each."""
    install(session, "test")
    session.run("pytest", "-m", "slow", *session.posargs)


@nox.session(default=False)
def coverage(session: nox.Session) -> None:
    """The tests of `test`, and then the share of each module that they ran."""
    test(session, "--cov", "--cov-report=term-missing")


@nox.session
def lint(session: nox.Session) -> None:
    """ruff on all code, mypy on the source, and the order of imports."""
    install(session, "test", "lint")
    session.run("ruff", "check", ".")
    session.run("ruff", "format", "--check", ".")
    session.run("mypy")
    session.run("lint-imports")
    session.run("zizmor", "--offline", ".github")


@nox.session(default=False)
def bench(session: nox.Session) -> None:
    """Build times, beside torch's own builder with and without sccache."""
    install(session, "bench")
    session.run("python", "scripts/bench_build.py", *session.posargs)
