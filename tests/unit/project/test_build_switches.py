"""Which variables `init` finds that a setup.py waits for before it compiles."""

import random

import pytest

from kernelwright.config import Config
from kernelwright.project.build_switches import switches_in
from kernelwright.project.needed_settings import needed_settings
from kernelwright.project.setup_script import read_setup_script

BUILD = "modules = [CUDAExtension('m', ['k.cu'])]"
FOUND = [
    (f"if os.getenv('X_BUILD_CUDA', '0') == '1': {BUILD}", {"X_BUILD_CUDA": "1"}),
    (f"KEEP = os.getenv('X_KEEP', 'FALSE') == 'TRUE'\nif KEEP: {BUILD}", {"X_KEEP": "TRUE"}),
    (f"if int(os.environ.get('X_OPS', 0)): {BUILD}", {"X_OPS": "1"}),
    (f"if os.getenv('X_OPS', '').lower() in ('yes', 'on'): {BUILD}", {"X_OPS": "yes"}),
    (f"if os.getenv('X_OPS') is not None: {BUILD}", {"X_OPS": "1"}),
    (f"if 'X_OPS' in os.environ: {BUILD}", {"X_OPS": "1"}),
    (f"if env_flag('X_OPS', default=False): {BUILD}", {"X_OPS": "1"}),
    (f"if os.getenv('X_OPS', '0') == '0': pass\nelse: {BUILD}", {"X_OPS": "1"}),
    (f"def f():\n if os.getenv('X_OPS', '0') != '1': return []\n {BUILD}", {"X_OPS": "1"}),
    (f"def f(): {BUILD}\nsetup(ext_modules=f() if getenv('X_OPS') else [])", {"X_OPS": "1"}),
    (f"def on(): return getenv('X_OPS') == 'ON'\nif on(): {BUILD}", {"X_OPS": "ON"}),
    (f"if getenv('USE_CUDA') or getenv('USE_ROCM'): {BUILD}", {"USE_CUDA": "1"}),
    ("if os.getenv('WITH_CUDA', '0') == '1': sources += ['k.cu']", {"WITH_CUDA": "1"}),
]
NOT_SWITCHES = [
    f"if not os.getenv('X_PURE', '0') == '1': {BUILD}",
    f"if os.getenv('X_OPS', '1') == '1': {BUILD}",
    f"{BUILD}\nif os.getenv('X_EXTRAS'): more = CUDAExtension('e', ['e.cu'])",
    f"if os.getenv('X_FAST'): flags = ['-O3']\n{BUILD}",
    f"if os.getenv('SKIP_BUILD_CUDA'): exit()\n{BUILD}",
    f"if os.getenv('CUDA_HOME'): {BUILD}",
    f"a = b\nb = a\nif a: {BUILD}",
]


def switches_of(tmp_path, script):
    (tmp_path / "setup.py").write_text(script)
    return switches_in(read_setup_script(tmp_path / "setup.py"))


@pytest.mark.parametrize(("script", "expected"), FOUND)
def test_a_variable_that_guards_every_extension_is_a_switch(tmp_path, script, expected):
    assert switches_of(tmp_path, script) == expected


@pytest.mark.parametrize("script", NOT_SWITCHES)
def test_other_variables_are_left_alone(tmp_path, script):
    assert switches_of(tmp_path, script) == {}


def test_any_mix_of_scripts_gives_only_names_that_it_holds(tmp_path):
    pieces, chance = [script for script, _ in FOUND] + NOT_SWITCHES, random.Random(1)
    for _ in range(100):
        script = "\n".join(chance.sample(pieces, 4))
        assert all(f"'{name}'" in script for name in switches_of(tmp_path, script))


@pytest.mark.parametrize(("archs", "is_own"), [('"70;75"', True), ("native", False)])
def test_archs_that_cmake_hard_codes_count(tmp_path, archs, is_own):
    (tmp_path / "CMakeLists.txt").write_text(f"set(CMAKE_CUDA_ARCHITECTURES {archs})")
    assert [each.key for each in needed_settings(tmp_path, Config())] == ["arch-flags"] * is_own
