"""The schema and the reference page follow the model, and the schema agrees with the reader."""

import runpy
from pathlib import Path

import jsonschema
import pytest
from validate_pyproject import api, errors

from kernelwright.config.loading import json_schema, read_toml
from kernelwright.config.model import Config, keys_of, read_fields
from kernelwright.errors import InputError

ROOT = Path(__file__).parents[3]
GENERATOR = runpy.run_path(str(ROOT / "scripts/generate_settings.py"))
VALIDATOR = jsonschema.Draft7Validator(json_schema())
SCALARS = [True, 17, 12.8, "3.12", "2.11.0", "13.0", "9.0a", "100M", "-G", "c++20", "MYPKG"]
SCALARS += [
    "tied",
    "none",
    "abi3",
    "highest",
    "cpu",
    "aarch64",
    "opt-in",
    "override",
    "https://a.org",
    "nonsense",
]
TABLES = [{}, {"cuda": "13.0"}, {"cuda": True}, {"python": "3.12"}, {"other": "9.0"}, {"other": 1}]
VALUES = [*SCALARS, *TABLES, [], [[]], *([each] for each in SCALARS + TABLES)]
#: Only the reader knows what a well-formed version, size or name of an arch set is.
BEYOND_THE_SCHEMA = ("version", "is not a size", "can't name")


def refusal(settings):
    try:
        read_fields(Config, settings, "settings")
    except InputError as error:
        return error
    return None


def test_the_generated_files_are_up_to_date():
    cure = "Run scripts/generate_settings.py."
    assert GENERATOR["SCHEMA"].read_text() == GENERATOR["schema_text"](), cure
    assert GENERATOR["PAGE"].read_text() == GENERATOR["page_text"](), cure
    jsonschema.Draft7Validator.check_schema(json_schema())


@pytest.mark.parametrize("key", keys_of(Config))
def test_each_key_has_a_row(key):
    assert f"\n- `{key}`: " in GENERATOR["PAGE"].read_text()


@pytest.mark.parametrize("key", keys_of(Config))
def test_schema_and_reader_agree(key):
    accepted = []
    for value in VALUES:
        error = refusal({key: value})
        if error is None:
            accepted.append(value)
            VALIDATOR.validate({key: value})
        elif VALIDATOR.is_valid({key: value}):
            assert any(words in error.message for words in BEYOND_THE_SCHEMA), error
    assert accepted


def test_both_refuse_an_unknown_key():
    assert refusal({"pyhton": "3.12"}) and not VALIDATOR.is_valid({"pyhton": "3.12"})


def test_validate_pyproject_finds_the_schema():
    validate, document = api.Validator(), read_toml(ROOT / "pyproject.toml")
    validate({"tool": {"kernelwright": document["tool"]["kernelwright"]}})
    with pytest.raises(errors.ValidationError, match="fast"):
        validate({"tool": {"kernelwright": {"fast": "no"}}})
