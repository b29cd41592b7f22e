"""The running process as a kernel has to fit it. Asking never imports torch or initialises CUDA."""

from __future__ import annotations

import hashlib
import os
import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Mapping

    from kernelwright.arch.sets import Capability

PYTHON = str(sys.implementation.cache_tag) + sys.abiflags

_NOTES_FORMAT = 1
_DEVICE_VARIABLES = ("CUDA_VISIBLE_DEVICES", "CUDA_DEVICE_ORDER", "LD_LIBRARY_PATH")
_DEVICE_FILES = (
    "/proc/sys/kernel/random/boot_id",
    "/proc/self/cgroup",
    "/proc/driver/nvidia/version",
)


class Machine:
    """The torch, Python, CUDA and GPUs that a kernel must fit in this process."""

    def __init__(self, variables: Mapping[str, str]) -> None:
        self.variables = variables
        torch = _version_file("torch", "version.py")
        #: torch's version, and the CUDA release that it was built for. Empty where there is none.
        self.torch, self.torch_cuda = torch.get("__version__", ""), torch.get("cuda", "")
        self._probed: list[tuple[int, int]] | None = None

    def get(self, name: str) -> str:
        return self.variables.get(name, "").strip()

    @property
    def cuda_major(self) -> str:
        """The CUDA major of torch, or else of the toolkit in CUDA_HOME. Empty with neither."""
        home = self.get("CUDA_HOME") or self.get("CUDA_PATH")
        if self.torch_cuda or not home:
            return self.torch_cuda.partition(".")[0]
        machine = os.uname().machine.replace("aarch64", "sbsa")
        for folder in ("include", f"targets/{machine}-linux/include"):
            text = text_of(f"{home}/{folder}/cuda_runtime_api.h", 1 << 15)
            if words := text.partition("#define CUDART_VERSION")[2].split(None, 1):
                return words[0][:-3]
        return ""

    @property
    def cache_dir(self) -> str:
        """The folder of `Environment.cache_dir`, whose module is slow to import."""
        caches = self.get("XDG_CACHE_HOME") or os.path.join(self.get("HOME") or "~", ".cache")
        home = self.get("KERNELWRIGHT_HOME") or os.path.join(caches, "kernelwright")
        folder = self.get("KERNELWRIGHT_CACHE_DIR") or os.path.join(home, "cache")
        return os.path.abspath(os.path.expanduser(folder))

    @property
    def device(self) -> Capability | None:
        """The GPU in use: torch's current one once it has one, and else the first visible one."""
        cuda = sys.modules.get("torch.cuda")
        if cuda and cuda.is_initialized():
            major, minor = cuda.get_device_capability()
            return major, minor
        return next(iter(self.devices), None)

    @property
    def devices(self) -> list[Capability]:
        return self._driver_and_devices()[1:]

    @property
    def driver(self) -> tuple[int, int] | None:
        """The newest CUDA release that the driver supports."""
        return next(iter(self._driver_and_devices()), None)

    def _driver_and_devices(self) -> list[tuple[int, int]]:
        if self._probed is None:
            hidden = self.variables.get("CUDA_VISIBLE_DEVICES") == ""
            self._probed = [] if hidden else [release_of(each) for each in self._probe().split()]
        return self._probed

    def _probe(self) -> str:
        """Ask the driver for its CUDA release and its GPUs' capabilities, as one line of text.

        Waking the driver takes a while, so its answer is kept until the hardware may differ.
        """
        facts = [self.variables.get(name) for name in _DEVICE_VARIABLES]
        facts += map(text_of, _DEVICE_FILES)
        facts += sorted(name for name in os.listdir("/dev") if name.startswith(("nvidia", "dxg")))
        key = "devices-" + hashlib.sha256(ascii(facts).encode()).hexdigest()
        if (known := recall(key)) is not None:
            return known
        from kernelwright.devices import find_gpus
        from kernelwright.environment import Environment

        devices, driver, why_none = find_gpus(Environment(self.variables))
        found = [driver.cuda, *(each.capability for each in devices)] if driver and devices else []
        answer = " ".join(f"{major}.{minor}" for major, minor in found)
        if devices or "could be loaded" in str(why_none):  # any other failure may pass
            remember(key, answer)
        return answer


def tvm_ffi_version() -> str:
    return _version_file("tvm_ffi", "_version.py").get("__version__", "")


def release_of(version: str) -> tuple[int, int]:
    major, minor = version.partition("+")[0].split(".")[:2]
    digits = len(minor) - len(minor.lstrip("0123456789"))
    return int(major), int(minor[:digits] or 0)


def package_folder(name: str) -> str | None:
    """Return the folder of a top-level package, without importing it."""
    if file := getattr(sys.modules.get(name), "__file__", None):
        return str(os.path.dirname(file))
    for finder in sys.meta_path:
        found = finder.find_spec(name, None) if hasattr(finder, "find_spec") else None
        if found and found.submodule_search_locations:
            return str(next(iter(found.submodule_search_locations)))
    return None


def recall(key: str) -> str | None:
    """Return a note that `remember` left. Notes are kept apart from the shared cache."""
    try:
        with open(f"/tmp/kernelwright-{os.getuid()}/notes-{_NOTES_FORMAT}/{key}", "rb") as file:
            is_ours = os.fstat(file.fileno()).st_uid == os.getuid()
            return os.fsdecode(file.read()) if is_ours else None
    except OSError:
        return None


def remember(key: str, text: str) -> None:
    """Leave a note that saves a later process time. A failure to write it is ignored."""
    import contextlib

    from kernelwright.errors import InputError
    from kernelwright.files import private_temp_folder, write_atomically

    with contextlib.suppress(OSError, InputError):
        write_atomically(private_temp_folder() / f"notes-{_NOTES_FORMAT}" / key, os.fsencode(text))


def _version_file(package: str, name: str) -> dict[str, str]:
    """Return the strings that a package's generated version module assigns, by name."""
    folder, found = package_folder(package), {}
    for line in text_of(f"{folder}/{name}").splitlines() if folder else ():
        value = line.rpartition("=")[2].strip()
        if "=" in line and value[:1] in ("'", '"'):
            found[line.partition("=")[0].partition(":")[0].strip()] = value.strip("'\"")
    return found


def text_of(path: str, most: int = -1) -> str:
    try:
        with open(path, "rb") as file:
            return os.fsdecode(file.read(most))
    except OSError:
        return ""
