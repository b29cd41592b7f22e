import pytest

from kernelwright.config import load_config
from kernelwright.errors import ConfigError


def test_flags_are_kept_as_written(tmp_path):
    (tmp_path / "kernelwright.toml").write_text('drop-flags = ["-lineinfo", "-G"]')
    assert load_config(tmp_path).drop_flags == ("-lineinfo", "-G")


@pytest.mark.parametrize("value", ['"lineinfo"', '"-g -G"', '["-"]', "3"])
def test_anything_but_single_flags_is_refused(tmp_path, value, refused):
    (tmp_path / "kernelwright.toml").write_text(f"drop-flags = {value}")
    with refused(ConfigError, "bad-setting", "drop-flags"):
        load_config(tmp_path)
