import sys

from kernelwright import process

NOXFILE = "import kernelwright.sessions\nkernelwright.sessions.register()\n"


def test_the_session_is_an_editable_install_with_the_users_options(project, environment):
    root = project("tiny", {"noxfile.py": NOXFILE})
    command = [sys.executable, "-m", "nox", "-s", "develop", "--", "--debug", "--into", "nowhere"]
    done = process.capture(command, env=environment.variables, cwd=root, check=False)
    assert f"kernelwright install -e {root} --debug --into nowhere" in done.output
    assert "Error code: no-environment" in done.output and "/nowhere " in done.output
    assert done.status
