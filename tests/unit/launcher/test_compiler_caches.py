import subprocess

from kernelwright.files import write_atomically
from kernelwright.launcher.shims import bypassing_caches


def test_a_cache_on_path_answers_questions_and_gets_no_compile(tmp_path):
    theirs, ours = tmp_path / "it's a bin", tmp_path / "caches"
    assert bypassing_caches([theirs], ours) == [theirs]

    write_atomically(theirs / "sccache", '#!/bin/sh\necho cache "$@"\n', executable=True)
    assert bypassing_caches([theirs], ours) == [ours, theirs]
    assert subprocess.check_output([ours / "sccache", "--version"]) == b"cache --version\n"
    assert subprocess.check_output([ours / "sccache", "/bin/echo", "a  b"]) == b"a  b\n"
