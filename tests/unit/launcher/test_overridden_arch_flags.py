"""What `arch-flags = "override"` keeps of a project's own flags, and that verifying agrees."""

import types

import pytest

from kernelwright.launcher.adjust import archs_in, with_archs
from kernelwright.launcher.command_line import read_nvcc
from kernelwright.launcher.events import SpecificArchs
from kernelwright.launcher.journal import Journal
from kernelwright.record import BuildRecord
from kernelwright.verify.device_code import RequiredTargets, recorded_targets
from kernelwright.verify.report import Expectations


def overridden(folder, command, archs):
    settings = types.SimpleNamespace(
        arch_flags="override", archs=archs, stand_in_archs="", folder=str(folder)
    )
    return with_archs(read_nvcc(command.split()), settings, print)


@pytest.mark.parametrize(
    ("own", "asked", "built", "specific"),
    [
        ("-arch=sm_90a", "8.0;9.0", "8.0;9.0a", ["9.0a"]),
        ("-gencode=arch=compute_90a,code=sm_90a", "9.0+PTX", "9.0a+PTX", ["9.0a+PTX"]),
        ("-gencode=arch=compute_100f,code=sm_100f", "10.3;12.0", "10.3f;12.0", ["10.3f"]),
        ("-arch=sm_90a", "8.6", "8.6", []),
        ("-arch=sm_90", "9.0a", "9.0a", []),
    ],
)
def test_a_specific_target_stays(tmp_path, own, asked, built, specific):
    assert str(archs_in(overridden(tmp_path, f"-c k.cu {own}", asked))) == built
    assert [each.archs for each in Journal(tmp_path).events(SpecificArchs)] == specific


def test_a_compile_spells_dlto_as_a_code_and_a_link_keeps_it(tmp_path):
    compiling = overridden(tmp_path, "-c k.cu -rdc=true -arch=sm_90 -dlto", "8.0").words
    assert "-dlto" not in compiling and "-gencode=arch=compute_80,code=lto_80" in compiling
    linking = overridden(tmp_path, "-dlink k.o -arch=sm_90 -dlto", "8.0").words
    assert "-dlto" in linking and "-gencode=arch=compute_80,code=sm_80" in linking


@pytest.mark.parametrize(("specific", "served"), [("10.0a", "8.0;10.0a"), ("", "8.0;10.0")])
def test_only_a_recorded_target_stands_in_for_a_plain_one(specific, served):
    facts = ("cell", "cu130", "13.0", "13.0.88", "GCC", "2.11.0", "13.0", "tied", "3.11")
    record = BuildRecord(*facts, archs="8.0;10.0", specific_archs=specific)
    required = RequiredTargets.of(Expectations(), record)
    lacking = required.lacking(("m.so", "kernel"), recorded_targets("8.0;10.0a"))
    assert bool(lacking) != bool(specific)
    assert record.archs_served == served
