import json


def examined(cli, toolchain, compiler, status):
    done = cli("doctor", "--json", status=status, CUDA_HOME=toolchain.toolkit.root, CXX=compiler)
    return json.loads(done.stdout)


def test_a_working_toolkit_is_chosen_and_probed(cli, toolchain):
    found = examined(cli, toolchain, toolchain.host.ccbin, 0)
    assert "13.0" in found["chosen_toolkit"]
    assert "CUDA_HOME" in found["chosen_because"]
    assert (found["probe_compile"], found["conflicts"]) == ("passed", [])


def test_a_compiler_that_is_too_new_comes_with_its_fix(cli, toolchain, tmp_path):
    from_the_future = tmp_path / "g++"
    from_the_future.write_text(f'#!/bin/sh\nexec {toolchain.host.ccbin} -D__GNUC__=99 "$@"\n')
    from_the_future.chmod(0o755)
    found = examined(cli, toolchain, from_the_future, 1)
    assert found["probe_compile"] == "failed"
    assert "CXX" in found["conflicts"][0]["fix"]
