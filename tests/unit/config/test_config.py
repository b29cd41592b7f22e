import dataclasses
import json
import random

import pytest

from kernelwright.config import Config, Target, load_config
from kernelwright.config.switches import Switches
from kernelwright.environment import Environment
from kernelwright.errors import InputError
from kernelwright.versions import Release

SAMPLE = """\
python = ["3.10", "3.12"]
targets = [{ cuda = "12.8", torch = "2.10.0" }, { cuda = "13.0" }]
max-wheel-size = "1.5M"

[archs]
default = "8.0 9.0+PTX"
"""
KEYS = [each.name.replace("_", "-") for each in dataclasses.fields(Config) if each.metadata]


@pytest.fixture
def read(tmp_path):
    def load(content, name="kernelwright.toml"):
        (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
        return dataclasses.replace(load_config(tmp_path), origin="")

    return load


def test_the_sample_is_read(read):
    assert read(SAMPLE) == Config(
        python=(Release(3, 10), Release(3, 12)),
        targets=(Target(Release(12, 8), "2.10.0"), Target(Release(13, 0))),
        max_wheel_size=3 << 19,
        archs={"default": "8.0 9.0+PTX"},
    )


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
def test_it_reads_the_same_however_an_editor_saved_it(read, encoding, newline):
    assert read(SAMPLE.replace("\n", newline).encode(encoding)) == read(SAMPLE)


@pytest.mark.parametrize("name", ["pyproject.toml", "kernelwright.toml"])
def test_the_table_of_a_pyproject_works_in_either_file(read, name):
    table = "[tool.kernelwright]\n" + SAMPLE.replace("[archs]", "[tool.kernelwright.archs]")
    assert read(table, name).archs == {"default": "8.0 9.0+PTX"}


@pytest.mark.parametrize(
    ("name", "text"),
    [
        *((name, "") for name in ("Kernelwright.toml", "KERNELWRIGHT.TOML", ".kernelwright.toml")),
        *((name, "") for name in ("kernel-wright.toml", "kernelwright.toml.txt")),
        *(("pyproject.toml", f"[{table}.kernelwright]") for table in ("tools", "Tool")),
        *(("pyproject.toml", text) for text in ("[kernelwright]", "[tool.Kernel_Wright]")),
    ],
)
def test_settings_under_another_spelling_are_named(read, name, text):
    with pytest.raises(InputError) as refusal:
        read(text, name)
    assert refusal.value.code == "misnamed-settings"
    assert name in refusal.value.message


@pytest.mark.parametrize(
    ("text", "code"),
    [("pyhton = 1", "unknown-setting"), ("python = ", "bad-toml"), ("fast = 1", "bad-setting")],
)
def test_each_kind_of_mistake_has_its_code(read, text, code):
    with pytest.raises(InputError) as refusal:
        read(text)
    assert refusal.value.code == code


def test_settings_in_both_files_are_refused(read, refused):
    read(SAMPLE)
    with refused(InputError, "conflicting-settings", "kernelwright.toml", "pyproject.toml"):
        read("[tool.kernelwright]", "pyproject.toml")


@pytest.mark.parametrize(
    ("text", "key", "value"),
    [
        ('python = "cp312"', "python", (Release(3, 12),)),
        ("targets = { cuda = 13 }", "targets", (Target(Release(13, 0)),)),
        ('targets = [{ torch = "==2.11" }]', "targets", (Target(torch="2.11"),)),
        ('archs = [8.0, "9.0a", 120]', "archs", {"": "8.0 9.0a 120"}),
        ('backends = ["CUDA", " cpu"]', "backends", ("cuda", "cpu")),
        ('env-prefix = "mypkg_"', "env_prefix", "MYPKG"),
        ('cxx-std = "C++20"', "cxx_std", 20),
        ("env = { FORCE_CUDA = 1 }", "env", {"FORCE_CUDA": "1"}),
    ],
)
def test_usual_spellings_are_understood(read, text, key, value):
    assert getattr(read(text), key) == value


@pytest.mark.parametrize(
    ("text", "code", "facts"),
    [
        ("python = [3.10]", "bad-setting", ["python[0]", "3.10"]),
        ('python = ["3.8"]', "unsupported-python", ["3.8"]),
        ("python = []", "empty-setting", ["python"]),
        ('build_requires = ["x"]', "unknown-setting", ["'build-requires'"]),
        ("targets = [{}]", "empty-setting", ["targets[0]"]),
        ('targets = [{ cuda = "13.0", torhc = "2.11" }]', "unknown-setting", ["'torch'"]),
        (
            'targets = [{ torch-index = "a", torch-wheel = "b" }]',
            "conflicting-settings",
            ["torch-index", "torch-wheel"],
        ),
        ('system = "true"', "bad-setting", ["system", "'true'", "quotes"]),
        ('backends = ["rocm"]', "no-rocm-cells", ["backends"]),
        ('env-prefix = "my-pkg"', "bad-setting", ["env-prefix", "MYPKG"]),
        ('env = { CUDA_HOME = "/x" }', "reserved-variable", ["CUDA_HOME"]),
        ('[archs]\n"My Set" = "8.0"', "bad-set-name", ["'My Set'"]),
        ('[archs]\ndefault = "8.0"\npython = ["3.12"]', "misplaced-setting", ["'python'"]),
        ("python = ", "bad-toml", ["TOML"]),
        (b"# \xe9", "bad-toml", ["UTF-8"]),
    ],
)
def test_a_wrong_setting_is_named_with_its_file(read, text, code, facts, refused):
    with refused(InputError, code, *facts) as refusal:
        read(text)
    assert "kernelwright.toml" in refusal.value.message


def random_value(rng, depth=0):
    words = [
        "",
        " ",
        "3.12",
        "13.0",
        "2.11.0",
        "8.0 9.0",
        "cpu",
        "1G",
        "\0",
        "²",
        "1e999",
        "9" * 400,
    ]
    kind = rng.randrange(5 if depth < 2 else 3)
    if kind == 0:
        return json.dumps(rng.choice(words))
    if kind in (1, 2):
        return rng.choice(["true", "0", "-1", "13", "3.1", "inf", "nan", "1979-05-27", "9" * 400])
    items = [random_value(rng, depth + 1) for _ in range(rng.randrange(3))]
    if kind == 3:
        return f"[{', '.join(items)}]"
    names = rng.sample(["cuda", "torch", "python", "archs", "default", "torch-wheel"], len(items))
    return (
        "{" + ", ".join(f"{name} = {item}" for name, item in zip(names, items, strict=True)) + "}"
    )


@pytest.mark.parametrize("key", KEYS)
def test_any_value_is_read_or_refused_by_its_key(read, key):
    rng = random.Random(key)
    for _ in range(60):
        try:
            assert isinstance(read(f"{key} = {random_value(rng)}"), Config)
        except InputError as error:
            assert f"kernelwright.toml: {key}" in error.message


def test_a_damaged_file_is_read_or_refused(read):
    rng = random.Random(1)
    for _ in range(400):
        data = bytearray(SAMPLE.encode())
        start = rng.randrange(len(data))
        data[start : start + rng.randrange(4)] = rng.randbytes(rng.randrange(3))
        try:
            assert isinstance(read(bytes(data)), Config)
        except InputError as error:
            assert "kernelwright.toml" in error.message


@pytest.mark.parametrize(
    ("variables", "jobs"),
    [
        ({}, None),
        ({"MYPKG_MAX_JOBS": "3"}, 3),
        ({"MYPKG_MAX_JOBS": "3", "MAX_JOBS": "5"}, 5),
        ({"MYPKG_MAX_JOBS": "3", "KERNELWRIGHT_MAX_JOBS": "4"}, 3),
        ({"KERNELWRIGHT_MAX_JOBS": "4"}, 4),
    ],
)
def test_torchs_variable_beats_the_projects_which_beats_ours(variables, jobs):
    assert Switches(Environment(variables), "MYPKG").with_max_jobs().max_jobs == jobs
