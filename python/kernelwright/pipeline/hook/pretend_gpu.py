"""In a cell, torch and nvidia-smi describe the cell's archs and not this machine's GPU."""

import sys
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

from kernelwright.arch.sets import ArchSet
from kernelwright.launcher.journal import Journal
from kernelwright.launcher.settings import Settings

#: A usual card of each capability: its name, SMs, GiB, and each SM's threads and KiB to share.
_CARDS = {
    (7, 0): ("Tesla V100", 80, 16, 2048, 96),
    (7, 5): ("Tesla T4", 40, 16, 1024, 64),
    (8, 0): ("NVIDIA A100", 108, 40, 2048, 164),
    (8, 6): ("NVIDIA A10", 72, 24, 1536, 100),
    (8, 9): ("NVIDIA L4", 58, 24, 1536, 100),
    (9, 0): ("NVIDIA H100", 132, 80, 2048, 228),
    (10, 0): ("NVIDIA B200", 148, 180, 2048, 228),
    (12, 0): ("NVIDIA GeForce RTX 5090", 170, 32, 1536, 100),
}
#: The first driver of each CUDA major.
_DRIVERS = {"11": "450.80.02", "12": "525.60.13", "13": "580.65.06"}


def _devices(settings: Settings) -> list[SimpleNamespace]:
    """Return torch's properties of one device for each capability, the lowest first."""
    archs = ArchSet.from_canonical(settings.archs).archs
    devices = []
    for major, minor in sorted({arch.capability for arch in archs}):
        nearest = max((each for each in _CARDS if each <= (major, minor)), default=min(_CARDS))
        name, processors, gib, threads, shared_kib = _CARDS[nearest]
        reserved_kib = 1 if major >= 8 else 0
        device = SimpleNamespace(
            name=name if nearest == (major, minor) else f"NVIDIA sm_{major}{minor}",
            major=major,
            minor=minor,
            total_memory=gib << 30,
            multi_processor_count=processors,
            max_threads_per_multi_processor=threads,
            max_threads_per_block=1024,
            regs_per_multiprocessor=1 << 16,
            shared_memory_per_block=48 << 10,
            shared_memory_per_block_optin=(shared_kib - reserved_kib) << 10,
            shared_memory_per_multiprocessor=shared_kib << 10,
            warp_size=32,
            is_integrated=0,
            is_multi_gpu_board=0,
        )
        devices.append(device)
    return devices


def pretend(torch: Any, settings: Settings, journal: Journal) -> None:
    """Have torch.cuda answer for the cell's archs. In a CPU cell, no GPU is visible."""
    devices, archs = _devices(settings), ArchSet.from_canonical(settings.archs)
    codes = [f"sm_{arch.digits}" for arch in sorted(archs.sass)]
    codes += [f"compute_{arch.digits}" for arch in sorted(archs.ptx)]

    def chosen(device: Any = None) -> SimpleNamespace:
        index = device if isinstance(device, int) else str(device).partition(":")[2]
        return devices[int(index or 0)]

    def has_bf16(including_emulation: bool = True) -> bool:
        return including_emulation or bool(chosen().major >= 8)

    answers: dict[str, Callable[..., object]] = {
        "is_available": lambda: True,
        "device_count": lambda: len(devices),
        "current_device": lambda: 0,
        "get_device_capability": lambda device=None: (chosen(device).major, chosen(device).minor),
        "get_device_name": lambda device=None: chosen(device).name,
        "get_device_properties": chosen,
        "mem_get_info": lambda device=None: (chosen(device).total_memory,) * 2,
        # torch's own would see no device, and answer with False or nothing.
        "is_bf16_supported": has_bf16,
        "is_tf32_supported": lambda: has_bf16(False),
        "get_arch_list": codes.copy,
        **dict.fromkeys(("init", "set_device"), lambda device=None: None),
    }
    for function in answers.keys() & vars(torch.cuda).keys() if devices else ():
        real = getattr(torch.cuda, function)
        setattr(torch.cuda, function, _stand_in(real, answers[function], journal))


def _stand_in(
    real: Callable[..., object], answer: Callable[..., object], journal: Journal
) -> Callable[..., object]:
    def ask(*args: object, **kwargs: object) -> object:
        caller = sys._getframe(1).f_globals.get("__name__", "")
        if caller.partition(".")[0] == "torch":
            return real(*args, **kwargs)  # torch itself would go on to use the device
        result = answer(*args, **kwargs)
        shown = f"those of an {result.name}" if isinstance(result, SimpleNamespace) else result
        journal.note(f"torch.cuda.{real.__name__}() got the cell's answer, {shown}.")
        return result

    return ask


def _nvidia_smi_lines(arguments: list[str], settings: Settings) -> list[str]:
    """Return the lines that nvidia-smi prints: a query's, a list's, or else a short overview."""
    import argparse  # Every Python process of a cell imports this module.

    parser = argparse.ArgumentParser("nvidia-smi", allow_abbrev=False)
    parser.add_argument("--query-gpu")
    parser.add_argument("--format", default="")
    parser.add_argument("-i", "--id")
    parser.add_argument("-L", "--list-gpus", action="store_true")
    options, _ = parser.parse_known_args(arguments)
    cuda = settings.cuda_version.split(".")
    driver = _DRIVERS.get(cuda[0], _DRIVERS["13"])
    devices = list(enumerate(_devices(settings)))
    shown = [pair for pair in devices if not options.id or str(pair[0]) in options.id.split(",")]
    if not options.query_gpu:
        overview = (
            f"NVIDIA-SMI {driver}  Driver Version: {driver}  CUDA Version: {'.'.join(cuda[:2])}"
        )
        listed = [f"GPU {index}: {device.name}" for index, device in shown]
        return listed if options.list_gpus else [overview, *listed]

    fields = [each.strip() for each in options.query_gpu.split(",")]
    lines = [] if "noheader" in options.format else [", ".join(fields)]
    unit = "" if "nounits" in options.format else " MiB"
    for index, device in shown:
        known = {
            **dict.fromkeys(("name", "gpu_name"), device.name),
            **dict.fromkeys(("memory.total", "memory.free"), f"{device.total_memory >> 20}{unit}"),
            "compute_cap": f"{device.major}.{device.minor}",
            "index": index,
            "count": len(devices),
            "driver_version": driver,
        }
        lines.append(", ".join(str(known.get(field, "[N/A]")) for field in fields))
    return lines


def nvidia_smi() -> None:
    """Act as nvidia-smi. The launcher's settings file comes before its arguments."""
    settings = Settings.read(sys.argv[1])
    lines = _nvidia_smi_lines(sys.argv[2:], settings)
    Journal(settings.folder).note(f"nvidia-smi got the cell's answer: {'; '.join(lines)}.")
    sys.stdout.writelines(f"{line}\n" for line in lines)
