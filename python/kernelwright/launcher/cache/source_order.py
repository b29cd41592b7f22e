"""Start the slowest sources first, so that the last one doesn't run alone beside idle cores."""

from kernelwright.files import digest
from kernelwright.launcher.cache.store import Store
from kernelwright.launcher.dependency_files import content_of
from kernelwright.launcher.prefix_map import PrefixMap, absolute
from kernelwright.launcher.settings import Settings

#: Guesses for a source that was never compiled, in seconds.
_PER_CUDA_BYTE, _PER_HOST_BYTE, _FOR_TORCH = 1e-3, 1e-4, 10.0


def remember_seconds(store: Store, source: str, seconds: float) -> None:
    """`source` has its fixed name."""
    store.put(digest("seconds", source), {"seconds": b"%f" % seconds})


def expected_seconds(source: str, settings: Settings) -> float:
    fixed = PrefixMap(settings.roots).fixed(absolute(source))
    if known := Store(settings.cache_dir).get(digest("seconds", fixed)):
        return float(known["seconds"])
    text = content_of(source)
    per_byte = _PER_CUDA_BYTE if source.endswith((".cu", ".hip")) else _PER_HOST_BYTE
    torch_parts = sum(sign in text for sign in (b"torch", b"PYBIND11_MODULE"))
    return per_byte * len(text) + _FOR_TORCH * torch_parts
