"""--config and --set."""

import json
import random

import pytest

from kernelwright.cli import main
from kernelwright.config.loading import load_config, read_outside
from kernelwright.config.model import OutsideSettings
from kernelwright.errors import InputError
from kernelwright.files import write_atomically


@pytest.mark.parametrize(
    ("assignment", "table"),
    [
        ("cxx-std=20", {"cxx-std": 20}),
        ("strip=false", {"strip": False}),
        ("python=3.10", {"python": "3.10"}),
        ("archs=8.0 9.0", {"archs": "8.0 9.0"}),
        ('copy=["a", "b"]', {"copy": ["a", "b"]}),
        ("env.ON=true", {"env": {"ON": "true"}}),
        ("config-settings.cmake.args=-DA=1", {"config-settings": {"cmake.args": "-DA=1"}}),
        ("env.A=1\nB = 2", {"env": {"A": "1\nB = 2"}}),
    ],
)
def test_a_value_is_toml_or_else_text(assignment, table):
    assert read_outside(None, [assignment]).of() == table


@pytest.mark.parametrize(
    ("assignments", "value"),
    [
        (
            "config-settings.--opt=--a config-settings.x=1 config-settings.--opt=--b",
            {"--opt": ["--a", "--b"], "x": "1"},
        ),
        ('config-settings={k=["a","b"]} config-settings.k=c', {"k": ["a", "b", "c"]}),
        ('drop-flags=-G drop-flags=["-g"] drop-flags=-lineinfo', ["-G", "-g", "-lineinfo"]),
        ("python=3.10 python=3.12", ["3.10", "3.12"]),
        ("archs=8.0 archs=9.0a", ["8.0", "9.0a"]),
        ("archs.old=8.0 archs.new=9.0", {"old": "8.0", "new": "9.0"}),
        ("combine-files.a.py=omit combine-files.b=newest", {"a.py": "omit", "b": "newest"}),
        ("kernel-cache.specs=a kernel-cache.specs=b", {"specs": ["a", "b"]}),
        ('exclude={cuda="12.8"} exclude={python="3.12"}', [{"cuda": "12.8"}, {"python": "3.12"}]),
        (
            "targets.cuda=12.8 targets.torch=2.10 targets.cuda=13.0 targets.torch=2.11",
            [{"cuda": "12.8", "torch": "2.10"}, {"cuda": "13.0", "torch": "2.11"}],
        ),
        ("cxx-std=17 cxx-std=20", 20),
        ("env.A=x env.B=y env.A=z", {"A": "z", "B": "y"}),
    ],
)
def test_a_repeated_key_keeps_every_value_that_it_can_hold(assignments, value):
    assert list(read_outside(None, assignments.split()).of().values()) == [value]


def test_repeated_assignments_together_replace_the_projects_list(tmp_path):
    (tmp_path / "kernelwright.toml").write_text('copy = ["x"]\nconfig-settings = { k = "x" }')
    given = read_outside(
        None, ["copy=a", "config-settings.k=a", "copy=b", "config-settings.k=b"]
    ).of()
    config = load_config(tmp_path, OutsideSettings.of(tmp_path, given))
    assert (config.copy, config.config_settings) == (("a", "b"), {"k": ["a", "b"]})


def test_a_list_and_a_named_list_of_archs_are_not_mixed(refused):
    with refused(InputError, "conflicting-settings", "--set archs"):
        read_outside(None, ["archs=8.0", "archs.hopper=9.0a"])


@pytest.mark.parametrize(
    ("assignment", "code", "fact"),
    [
        ("strip", "bad-assignment", "'strip'"),
        ("stripp=1", "unknown-setting", "'strip'"),
        ("strip=maybe", "bad-setting", "--set strip"),
    ],
)
def test_a_wrong_assignment_is_named(assignment, code, fact, refused):
    with refused(InputError, code, fact):
        read_outside(None, [assignment])


def test_any_assignment_is_read_or_refused():
    chance, accepted = random.Random(1), 0
    for _ in range(500):
        key = chance.choice(["env", "env.A", "archs", "targets", "copy", "strip.a", ".", ""])
        value = "".join(chance.choices(["[", "]", "{", "}", '"', "=", "a", "1", ".", " "], k=3))
        try:
            accepted += bool(read_outside(None, [f"{key}={value}"]).of())
        except InputError as error:
            assert "--set" in str(error)
    assert accepted


def test_set_beats_the_file_which_beats_the_project_and_no_other(tmp_path):
    (tmp_path / "kernelwright.toml").write_text("cxx-std = 17\nfast = false\nenv = { A = 1 }")
    (tmp_path / "mine.toml").write_text("cxx-std = 20\nenv = { B = 2, C = 2 }")
    outside = OutsideSettings.of(tmp_path, read_outside(tmp_path / "mine.toml", ["env.C=3"]).of())
    config = load_config(tmp_path, outside)
    assert (config.cxx_std, config.fast) == (20, False)
    assert config.env == {"A": "1", "B": "2", "C": "3"}
    assert load_config(tmp_path / "other", outside).cxx_std is None


def test_plan_follows_them(tmp_path, capsys):
    (tmp_path / "setup.py").write_text("")
    assert main(["plan", str(tmp_path), "--set", "archs=8.6", "--json"]) == 0
    assert [cell["archs"] for cell in json.loads(capsys.readouterr().out)["cells"]] == ["8.6"]
    assert main(["plan", str(tmp_path), "--config", str(tmp_path / "absent.toml")]) == 2


def test_a_packages_own_table_lies_between_the_file_and_set(tmp_path, refused):
    file = tmp_path / "settings/mine.toml"
    own = '[package.Flash_Attn]\nenv = { B = 2, C = 2 }\npatches = ["fix.diff"]'
    write_atomically(file, f"env = {{ A = 1, B = 1 }}\n{own}")
    with refused(InputError, "bad-patch", "package.Flash_Attn.patches"):
        read_outside(file, [])
    write_atomically(patch := file.with_name("fix.diff"), "")
    given = read_outside(file, ["env.C=3"])
    assert given.of("flash.attn") == {"env": {"A": 1, "B": 2, "C": 3}, "patches": [str(patch)]}
    assert given.of("other") == {"env": {"A": 1, "B": 1, "C": 3}}
    assert given.of("other", with_common=False) == {}
    file.write_text("[package.one]\nstripp = true")
    with refused(InputError, "unknown-setting", "package.one"):
        read_outside(file, [])
