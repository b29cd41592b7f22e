"""Cells' wheels from a few lines of C, and torches that are no more than a version."""

import dataclasses
import sys
import textwrap
import zipfile

import pytest

from kernelwright import process
from kernelwright.combine.joining import join
from kernelwright.compat import cuda_label
from kernelwright.provision.python_env import provision_wheel_tools
from kernelwright.record import BuildRecord
from kernelwright.versions import Release
from kernelwright.wheel.archive import Member, file_member, pack
from kernelwright.wheel.stamping import Guarding, stamp

TAG = "py3-none-manylinux_2_28_x86_64"


class Workshop:
    def __init__(self, folder, toolchain, environment):
        self.folder, self.toolchain, self.environment = folder, toolchain, environment
        self._count = 0
        self.patchelf = provision_wheel_tools(environment) / "patchelf"

    def new_folder(self):
        self._count += 1
        (self.folder / str(self._count)).mkdir()
        return self.folder / str(self._count)

    def library(self, source, *flags, name="library.so"):
        folder = self.new_folder()
        (folder / "source.c").write_text(textwrap.dedent(source))
        command = [*self.toolchain.host.cc, "-shared", "-fPIC", "-s", "source.c", *map(str, flags)]
        process.capture([*command, "-o", name], env=self.environment.variables, cwd=folder)
        return folder / name

    def cell(self, torch, cuda, files, *, guard=(), requires="torch", version="1.0", **facts):
        """A stamped wheel of these members, each of which is text or a file."""
        label = f"{cuda_label(cuda and Release.of(cuda))}.torch{Release.of(torch)}"
        built = (cuda or "13.0", "", "", torch, cuda or "13.0", "tied", "3.11")
        record = BuildRecord(label, label, *built, "9.0" if cuda else "", cxx11_abi=True)
        record = dataclasses.replace(record, backend="cuda" if cuda else "cpu", **facts)
        about = (
            f"Metadata-Version: 2.1\nName: demo\nVersion: {version}\nRequires-Dist: {requires}\n"
        )
        info = f"demo-{version}.dist-info"
        files = {
            **files,
            f"{info}/METADATA": about,
            f"{info}/WHEEL": f"Wheel-Version: 1.0\nTag: {TAG}\n",
        }
        members = {
            name: Member.of(each.encode()) if isinstance(each, str) else file_member(each)
            for name, each in files.items()
        }
        plain = pack(self.new_folder() / f"demo-{version}-{TAG}.whl", members, self.environment)
        return stamp(plain, self.new_folder(), record, self.environment, Guarding(guard))

    def join(self, wheels, choices=None):
        return join(
            wheels,
            self.new_folder(),
            name="combined",
            channel="combined",
            choices=choices or {},
            host=self.toolchain.host,
            env=self.environment,
        )

    def install(self, wheel):
        site = self.new_folder()
        with zipfile.ZipFile(wheel) as archive:
            archive.extractall(site)
        return site

    def run(self, site, code, torch=None, cuda=None, *, abi=True, hip=None, **variables):
        """Runs code beside an installed wheel and such a torch, and returns its output."""
        folder = self.new_folder()
        files = {
            "__init__.py": "from . import _C, version",
            "_C.py": f"_GLIBCXX_USE_CXX11_ABI = {abi}",
            "version.py": f"__version__ = {torch!r}\ncuda: str = {cuda!r}\nhip: str = {hip!r}\n",
            "share/cmake/Torch/TorchConfig.cmake": f"-D_GLIBCXX_USE_CXX11_ABI={int(abi)}",
        }
        for name, text in files.items() if torch else ():
            (folder / "torch" / name).parent.mkdir(parents=True, exist_ok=True)
            (folder / "torch" / name).write_text(text)
        command = [sys.executable, "-S", "-c", textwrap.dedent(code)]
        env = {"PYTHONPATH": f"{site}:{folder}", **variables}
        return process.capture(command, env=env, cwd=site, check=False).output.strip()


@pytest.fixture(scope="module")
def shop(tmp_path_factory, toolchain, environment):
    return Workshop(tmp_path_factory.mktemp("combine"), toolchain, environment)
