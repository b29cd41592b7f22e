"""What was tested where, as gpu-tests.json records it."""

from __future__ import annotations

from pathlib import Path
from typing import Any

from kernelwright.files import read_json, write_json
from kernelwright.ownership import ForeignFilesError

RESULTS_NAME = "gpu-tests.json"
RESULTS_FORMAT = 1

Result = dict[str, Any]


def record_results(path: Path, results: list[Result], wheel_digests: set[str]) -> None:
    """Add results to the file. Those for another GPU or torch stay if their wheel is unchanged."""
    replaced = [_setting(entry) for entry in results]
    kept = [
        entry
        for entry in _stored(path)
        if str(entry.get("sha256")) in wheel_digests and _setting(entry) not in replaced
    ]
    write_json(path, {"format": RESULTS_FORMAT, "results": kept + results})


def _stored(path: Path) -> list[Result]:
    match read_json(path):
        case {"format": version, "results": [*entries]} if version == RESULTS_FORMAT:
            return [entry for entry in entries if isinstance(entry, dict)]
    if path.exists():
        raise ForeignFilesError("it holds something other than this kernelwright's results")
    return []


def _setting(entry: Result) -> list[object]:
    return [entry.get(key) for key in ("sha256", "gpu", "torch")]
