"""A build or a GPU run replaces only files of its own."""

import json

import pytest

from kernelwright.builder.compile_commands import write_compile_commands
from kernelwright.gpu_testing.run_suites import record_results
from kernelwright.ownership import ForeignFilesError


@pytest.mark.parametrize(
    ("output", "is_kept"), [("CMakeFiles/k.dir/k.cu.o", True), ("/b/k.cu.0123abcd.o", False)]
)
def test_compile_commands_of_another_tool_are_kept(tmp_path, output, is_kept):
    file, before = tmp_path / "build/compile_commands.json", json.dumps([{"output": output}])
    file.parent.mkdir()
    file.write_text(before)
    write_compile_commands(tmp_path, "[]")
    assert file.read_text() == (before if is_kept else "[]")


@pytest.mark.parametrize("text", ["notes", '{"mine": 1}', '{"format": 2, "results": []}'])
def test_results_of_another_tool_are_kept(tmp_path, text):
    file = tmp_path / "gpu-tests.json"
    file.write_text(text)
    with pytest.raises(ForeignFilesError):
        record_results(file, [], set())
    assert file.read_text() == text
