"""Check that this wheel suits this machine, before its binaries are loaded.

kernelwright copies this file into a wheel, with BUILD filled in. It uses only the standard library.
KERNELWRIGHT_GUARD=0 turns it off.
"""

import functools
import importlib.machinery
import importlib.util
import os
import re
import runpy
import sys
import warnings
from typing import Any

#: The project's name, `this` wheel's build, and `others` of the same version. `binaries` has what
#: each binary that uses torch needs, by its path from `site`, which is the way from this file's
#: folder to site-packages. A combined wheel also has its `builds`, the oldest torch first, and
#: `advice` for a torch that none suits.
BUILD: dict[str, Any] = {}

_PRE_RELEASE = re.compile(r"[\d.]+(a|b|rc|dev)")
_PLATFORM_LABEL = re.compile(r"\+(cpu|cu\d+|rocm[\d.]+)$")
_TEGRA = {(5, 3), (6, 2), (7, 2), (8, 7), (10, 1), (11, 0)}


def check() -> None:
    """Check the machine at import. A wrong torch raises, and an unusable GPU warns."""
    check_torch()
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    if _is_off() or not _this()["archs"] or visible in ("", "-1"):
        return
    gpus = _installed_gpus()
    problems = [_gpu_problem(name, capability) for name, capability in gpus]
    # NVML numbers GPUs in another order than CUDA, so it can't tell which ones were chosen.
    if any(problems) and (visible is None or all(problems)):
        warnings.warn(next(filter(None, problems)), RuntimeWarning, stacklevel=2)


def check_torch() -> None:
    """Raise ImportError unless the binaries load under the installed torch."""
    _require(BUILD["this"])


def check_on_load() -> None:
    """Make each binary raise ImportError when it is loaded under a torch that it can't use.

    The package itself still imports, so one that can do without its binaries goes on. An audit hook
    is called before the dynamic linker, and so before any undefined symbol. It would slow all of
    Python a little, so there is none while the torch fits.
    """
    needs = [_this()] if "builds" in BUILD else BUILD["binaries"].values()
    if _is_off() or all(map(_suits_torch, needs)):
        return
    site = os.path.join(os.path.dirname(__file__), BUILD["site"])
    builds = {
        os.path.realpath(os.path.join(site, path)): build
        for path, build in BUILD["binaries"].items()
    }
    is_wrapped = False

    def refuse(file: Any) -> None:
        build = builds.get(os.path.realpath(os.fsdecode(file))) if file else None
        if build:
            _require(build)

    def wrap_load_library() -> None:
        """Check before torch.ops.load_library, which would put an OSError in the place of ours."""
        nonlocal is_wrapped
        ops: Any = getattr(sys.modules.get("torch"), "__dict__", {}).get("ops")
        if is_wrapped or not hasattr(ops, "load_library"):
            return
        is_wrapped, load = True, ops.load_library

        def load_library(path: Any) -> Any:
            refuse(path)
            return load(path)

        ops.load_library = load_library

    def on_event(event: str, arguments: tuple[Any, ...]) -> None:
        if event == "import":
            wrap_load_library()
            refuse(arguments[1])
        elif event == "ctypes.dlopen":
            refuse(arguments[0])

    wrap_load_library()
    sys.addaudithook(on_event)


def _require(build: dict[str, Any]) -> None:
    """Raise ImportError, with both versions and the cure, unless a build suits the torch."""
    build = _this() if "builds" in BUILD else build
    problem = None if _is_off() else _torch_problem(build)
    if not problem:
        return
    if "builds" in BUILD:
        version, cuda = _torch()
        found = f"has no build for the installed {_torch_name(version, cuda)}"
        found += "" if _torch_has_cxx11_abi() else ", with the old C++ string ABI"
        problem = found if version else "needs torch, and none is installed"
        raise ImportError(f"{_name(build)} {problem}.\n{BUILD['advice']}")
    advice = _other_wheel([each for each in BUILD["others"] if _suits_torch(each)]) or (
        f"Install {_needed(build)}, or reinstall {BUILD['name']} for this torch: from a wheel that "
        "is made for it, with `kernelwright install`, or from source with `pip install "
        "--no-cache-dir --no-build-isolation --force-reinstall --no-deps`."
    )
    built = f"It was built with torch {build['built_with']}."
    raise ImportError(f"{_name(build)} {problem}\n{built} {advice}")


def check_device(device: Any = None) -> None:
    """Raise RuntimeError for an unusable GPU. It initialises CUDA, so call it at first use."""
    if _is_off() or not _this()["archs"]:
        return
    torch: Any = importlib.import_module("torch")
    index = torch.device(device).index if isinstance(device, str) else device
    index = getattr(index, "index", index)
    _check_index(torch.cuda.current_device() if index is None else index)


@functools.lru_cache(maxsize=None)  # noqa: UP033 - the wheel may be for an older Python
def _check_index(index: int) -> None:
    cuda = sys.modules["torch"].cuda
    problem = _gpu_problem(cuda.get_device_name(index), cuda.get_device_capability(index))
    if problem:
        raise RuntimeError(problem)


def _this() -> Any:
    """This wheel's build. For a combined wheel, the one that its loaders take."""
    suitable = [each for each in BUILD.get("builds", ()) if _suits_torch(each)]
    for_gpu = [each for each in suitable if each["needs"]]
    for_cpu = [each for each in suitable if not each["needs"]]
    exact = [each for each in for_gpu if each["cuda"] == _torch()[1]]
    asked_for = for_cpu if os.environ.get("KERNELWRIGHT_CPU_BUILD") == "1" else []
    return next(iter(asked_for + exact + for_gpu + for_cpu), BUILD["this"])


def _is_off() -> bool:
    return os.environ.get("KERNELWRIGHT_GUARD", "").lower() in ("0", "false", "no", "off")


def _name(build: dict[str, Any]) -> str:
    return f"{BUILD['name']} {build['version']}"


def _release(version: str) -> tuple[int, ...]:
    return tuple(int(number) for number in re.findall(r"\d+", version)[:2])


def _torch_file(path: str) -> str | None:
    """Return the path of a file in the installed torch, or None if there is none."""
    origin = getattr(sys.modules.get("torch"), "__file__", None)
    if "torch" not in sys.modules:
        # The other finders are asked last, as that of a wheel like this one takes it for an import.
        spec = importlib.machinery.PathFinder.find_spec("torch")
        spec = spec if spec and spec.origin else importlib.util.find_spec("torch")
        origin = spec.origin if spec else None
    file = os.path.join(os.path.dirname(origin), path) if origin else ""
    return file if os.path.isfile(file) else None


def _torch() -> tuple[str | None, str | None]:
    """Return torch's version and its CUDA's.

    torch isn't imported, as the package may want to prepare for that first.
    """
    facts = getattr(sys.modules.get("torch.version"), "__dict__", {})
    if "__version__" not in facts:
        file = _torch_file("version.py")
        facts = runpy.run_path(file) if file else {}
    return facts.get("__version__"), facts.get("cuda")


def _torch_name(version: str | None, cuda: str | None) -> str:
    return f"torch {version} " + (f"for CUDA {cuda}" if cuda else "without CUDA")


def _torch_has_cxx11_abi() -> bool:
    setting = getattr(sys.modules.get("torch._C"), "_GLIBCXX_USE_CXX11_ABI", None)
    if setting is not None:
        return bool(setting)
    config = _torch_file("share/cmake/Torch/TorchConfig.cmake")
    if config is None:
        return True
    with open(config, "rb") as file:
        return b"_GLIBCXX_USE_CXX11_ABI=0" not in file.read()


def _suits_torch(build: dict[str, Any]) -> bool:
    return _torch_problem(build) is None


def _needed(build: dict[str, Any]) -> str:
    """Spell out what a build needs, such as: torch==2.11.* for CUDA 13."""
    return f"torch{build['torch']}" + (f" for {build['needs']}" if build["needs"] else "")


def _torch_problem(build: dict[str, Any]) -> str | None:
    """Say how the installed torch differs from what a build needs, or None if it fits."""
    if not build["torch"]:
        return None
    version, cuda = _torch()
    if not version:
        return f"needs {_needed(build)}, but no torch is installed."
    found = _torch_name(version, cuda)
    mismatch = f"needs {_needed(build)}, but {found} is installed."
    offers = ("", "CUDA", f"CUDA {_release(cuda)[0]}") if cuda else ("",)
    if build["needs"] not in offers or not _has_release(build["torch"], version):
        return mismatch
    if difference := _snapshot_difference(build, version):
        return f"{mismatch} {difference}"
    if build["cxx11_abi"] not in (None, _torch_has_cxx11_abi()):
        ours = int(build["cxx11_abi"])
        return (
            f"needs a torch with _GLIBCXX_USE_CXX11_ABI={ours}, but {found} has {1 - ours}, "
            "which is the other C++ string ABI."
        )
    return None


def _has_release(wanted: str, version: str) -> bool:
    if wanted.startswith(">="):
        return _release(version) >= _release(wanted)
    if wanted.endswith(".*"):
        return _release(version) == _release(wanted)
    return version.partition("+")[0] == wanted[2:]


def _snapshot_difference(build: dict[str, Any], version: str) -> str | None:
    """Say how a nightly or a vendor's snapshot differs from the torch that a build needs.

    These carry a release's number, but not its symbols.
    """
    wanted = build["torch"]
    if not _PRE_RELEASE.match(version) or _release(version) != _release(wanted):
        return None
    if not _PRE_RELEASE.match(wanted[2:]):
        return "That is a pre-release, whose symbols are not those of the release."
    built = build["built_with"]
    is_exact = wanted.startswith("==")
    if is_exact and _PLATFORM_LABEL.sub("", built) != _PLATFORM_LABEL.sub("", version):
        return f"That is another snapshot than {built}, which it was built with."
    return None


def _gpu_problem(name: str, capability: tuple[int, int]) -> str | None:
    this, driver = _this(), _driver()
    reason = _why_not(this, capability, driver)
    if not reason:
        return None
    others = [each for each in BUILD["others"] if _suits_torch(each)]
    advice = _other_wheel([each for each in others if not _why_not(each, capability, driver)])
    gpu = "{}.{}".format(*capability)
    remedy = f"build {BUILD['name']} from source with TORCH_CUDA_ARCH_LIST={gpu}."
    has_code = _why_not(this, capability, None) is None
    fallback = f"Update the driver, or {remedy}" if has_code else f"To use it, {remedy}"
    return f"{_name(this)} can't run on {name} (capability {gpu}): {reason}.\n{advice or fallback}"


def _why_not(
    build: dict[str, Any], device: tuple[int, int], driver: tuple[int, int] | None
) -> str | None:
    native = ptx = False
    for major, minor, suffix, form in re.findall(r"(\d+)\.(\d)([af]?)([-+]?)", build["archs"]):
        arch = (int(major), int(minor))
        fits = device[0] == arch[0] and device >= arch
        if suffix == "a" or device in _TEGRA or arch in _TEGRA:
            fits = device == arch
        native = native or (fits and form != "-")
        ptx = ptx or (bool(form) and (fits if suffix else device >= arch))
    if not native and not ptx:
        return f"it has code for {build['archs'] or 'no GPU'}"
    toolkit = _release(build["cuda"])
    if driver and driver < (toolkit[:1] if native else toolkit):
        code = "it" if native else "only its PTX suits this GPU, and that"
        needed = toolkit[0] if native else build["cuda"]
        return "{} needs a driver for CUDA {}, but this one stops at {}.{}".format(
            code, needed, *driver
        )
    return None


def _other_wheel(builds: list[dict[str, Any]]) -> str:
    """Return advice to install the closest of these builds: best one with the same archs."""
    if not builds:
        return ""
    best = max(builds, key=lambda b: (b["archs"] == BUILD["this"]["archs"], bool(b["archs"])))
    if not best["channel_url"]:
        return f"Install {_name(best)} instead, from where you got this build."
    import shlex  # Only a failed check needs it.

    command = f'pip install "{BUILD["name"]}=={best["version"]}"'
    channel = shlex.quote(best["channel_url"])
    return f"Install this build instead: {command} --extra-index-url {channel}"


def _driver() -> tuple[int, int] | None:
    """Return the newest CUDA that the driver supports, without initialising CUDA."""
    import ctypes  # This module may be imported in the midst of that one's import.

    number = ctypes.c_int()
    try:
        ctypes.CDLL("libcuda.so.1").cuDriverGetVersion(ctypes.byref(number))
    except (OSError, AttributeError):
        return None
    return (number.value // 1000, number.value % 1000 // 10) if number.value else None


def _installed_gpus() -> list[tuple[str, tuple[int, int]]]:
    """List the GPUs through NVML, which leaves CUDA alone, so that the process can still fork."""
    import ctypes

    found = []
    try:
        nvml = ctypes.CDLL("libnvidia-ml.so.1")
        if nvml.nvmlInit_v2():
            return []
        count, handle = ctypes.c_uint(), ctypes.c_void_p()
        major, minor = ctypes.c_int(), ctypes.c_int()
        name, at = ctypes.create_string_buffer(96), ctypes.byref
        nvml.nvmlDeviceGetCount_v2(at(count))
        for index in range(count.value):
            if not (
                nvml.nvmlDeviceGetHandleByIndex_v2(index, at(handle))
                or nvml.nvmlDeviceGetName(handle, name, len(name))
                or nvml.nvmlDeviceGetCudaComputeCapability(handle, at(major), at(minor))
            ):
                found.append((name.value.decode(errors="replace"), (major.value, minor.value)))
        nvml.nvmlShutdown()
    except (OSError, AttributeError):
        return []
    return found
