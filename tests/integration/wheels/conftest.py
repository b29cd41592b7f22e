"""A workshop that compiles tiny libraries and packs them into wheels."""

import dataclasses
import sys
import sysconfig
from pathlib import Path

import pytest

from kernelwright import process
from kernelwright.arch.sets import ArchSet
from kernelwright.provision.python_env import provision_wheel_tools
from kernelwright.record import BuildRecord
from kernelwright.verify.judge import Expectations, verify
from kernelwright.verify.trial_load import trial_load
from kernelwright.wheel.archive import Member, file_member, pack
from kernelwright.wheel.repair import repair
from kernelwright.wheel.stamping import stamp

MACHINE = sysconfig.get_platform().removeprefix("linux-")
PLATFORM = f"manylinux_2_28_{MACHINE}"
RECORD = BuildRecord(
    "cell", "cu130", "13.0", "13.0.88", "gcc 12", "2.11.0", "13.0", "none", "3.11", "8.0;9.0+PTX"
)
KERNEL = "__global__ void {0}(float* x) {{ *x += 1; }} void run_{0}() {{ {0}<<<1, 1>>>(0); }}"
PLAIN = "int answer() { return 42; }"
archs = ArchSet.from_canonical


class Workshop:
    """Compiles tiny libraries, and packs them as a careless setup.py would."""

    platform, record = PLATFORM, RECORD

    def __init__(self, folder, toolchain, env):
        self.folder, self.toolchain, self.env = folder, toolchain, env
        self.variables = {**env.variables, "PATH": f"{toolchain.host.bin_dir}:{env.get('PATH')}"}
        self.count = 0

    def with_toolchain(self, toolchain):
        return Workshop(self.path("shop").parent, toolchain, self.env)

    def kernel(self, name):
        return KERNEL.format(name)

    def path(self, name):
        self.count += 1
        (self.folder / str(self.count)).mkdir()
        return self.folder / str(self.count) / name

    def run(self, *command):
        return process.capture(command, env=self.variables).stdout

    def nvcc(self, *arguments):
        nvcc, ccbin = self.toolchain.toolkit.nvcc, self.toolchain.host.ccbin
        self.run(nvcc, "-ccbin", ccbin, "-Xcompiler=-fPIC", *arguments)

    def cuda(self, code, wanted, *flags):
        source = self.path("k.cu")
        source.write_text(code)
        self.nvcc("-c", source, "-o", source.with_suffix(".o"), *archs(wanted).nvcc_flags(), *flags)
        return source.with_suffix(".o")

    def library(self, code="", *inputs, name="libk.so"):
        target = self.path(name)
        source = target.with_name("source.cpp")
        source.write_text(code)
        host = self.toolchain.host
        searched = [f"-L{each}" for each in self.toolchain.toolkit.library_dirs]
        options = ["-shared", "-fPIC", f"-Wl,-soname,{name}", "-Wl,--no-as-needed", "-o", target]
        self.run(*host.cxx, source, *options, *inputs, *searched, *host.link_flags)
        return target

    def cuda_library(self, *objects):
        return self.library("", *objects, "-lcudart_static", "-ldl", "-lrt", "-lpthread")

    def wheel(self, files, tag=f"py3-none-linux_{MACHINE}", requires=(), name="pkg", version="0.1"):
        fields = ["Metadata-Version: 2.4", f"Name: {name}", f"Version: {version}"]
        fields += [f"Requires-Dist: {each}" for each in requires]
        members = {
            member: Member.of(source.encode()) if isinstance(source, str) else file_member(source)
            for member, source in files.items()
        }
        stem = f"{name}-{version}"
        members[f"{stem}.dist-info/METADATA"] = Member.of("\n".join(fields).encode() + b"\n")
        members[f"{stem}.dist-info/WHEEL"] = Member.of(f"Wheel-Version: 1.0\nTag: {tag}\n".encode())
        return pack(self.path(f"{stem}-{tag}.whl"), members, self.env, compress=False)

    def repair(self, wheel, **changes):
        options = {
            "tools": provision_wheel_tools(self.env),
            "strip": next(self.toolchain.host.bin_dir.glob("*strip")),
            "platform": PLATFORM,
            "library_dirs": self.toolchain.toolkit.library_dirs,
            "required": {},
        }
        self.out_dir = self.path("out")
        return repair(wheel, self.out_dir, **options | changes, env=self.env)

    def stamp(self, wheel, guarding=None, **changes):
        record = dataclasses.replace(RECORD, **changes)
        return stamp(wheel, self.path("out"), record, self.env, guarding)

    def load(self, wheel, python=sys.executable, **options):
        findings = trial_load(wheel, Path(python), self.env, **options)
        return {finding.member: finding for finding in findings}


@pytest.fixture(scope="session")
def shop(tmp_path_factory, toolchain, environment):
    return Workshop(tmp_path_factory.mktemp("shop"), toolchain, environment)


@pytest.fixture(scope="session")
def full_object(shop):
    return shop.cuda(KERNEL.format("whole"), RECORD.archs)


@pytest.fixture(scope="session")
def cuda_library(shop, full_object):
    return shop.cuda_library(full_object, shop.cuda("int no_kernels;", "7.5"))


@pytest.fixture(scope="session")
def plain(shop):
    return shop.library(PLAIN)


@pytest.fixture(scope="session")
def said():
    """The findings of one check and status, as text. With `naming`, those that have each fact."""

    def findings(wheel, check, status="failed", *, naming=(), **expect):
        found = verify(wheel, Expectations(**expect)).with_status(status)
        texts = [str(finding) for finding in found if finding.check == check]
        print(*texts, sep="\n")  # A failed test shows what `naming` left out.
        return "\n".join(text for text in texts if all(fact in text for fact in naming))

    return findings
