"""How each package was installed, kept in its .dist-info, so that `--rebuild` can do it again."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from packaging.specifiers import SpecifierSet

from kernelwright.errors import InputError
from kernelwright.files import read_json
from kernelwright.install.choices import Choice
from kernelwright.install.sources.fetching import without_login
from kernelwright.install.sources.order import EVERY_PACKAGE, Order, Wanted, local_path
from kernelwright.install.target.description import TargetEnvironment
from kernelwright.install.target.packages import is_for_another_torch, packages_in
from kernelwright.reporting import masked, say

RECEIPT_NAME = "kernelwright-source.json"
_FORMAT = 1


def receipt_of(choice: Choice, order: Order, settings: Mapping[str, Any]) -> dict[str, Any]:
    """Return what it takes to get the same sources again. It holds no credential."""
    origin, location = choice.origin or {}, ""
    if choice.source and origin:
        commit = origin.get("vcs_info", {}).get("commit_id")
        location = f"git+{origin['url']}@{commit}" if commit else origin["url"]
        location += f"#subdirectory={origin['subdirectory']}" if "subdirectory" in origin else ""
    return {
        "format": _FORMAT,
        "location": location,
        "indexes": list(map(without_login, order.indexes)),
        "links": list(map(without_login, order.links)),
        "no_binary": bool(order.no_binary & {choice.name, EVERY_PACKAGE}),
        "settings": _without_secrets(dict(settings)),
    }


def _without_secrets(value: Any) -> Any:
    def is_open(item: object) -> bool:
        return not isinstance(item, str) or masked(item) == item

    if isinstance(value, dict):
        return {key: _without_secrets(item) for key, item in value.items() if is_open(item)}
    if isinstance(value, list):
        return [_without_secrets(item) for item in value if is_open(item)]
    return value


def _still_there(places: list[str]) -> list[str]:
    return [url for url in places if (local_path(url) or Path()).exists()]


def add_installed(order: Order, target: TargetEnvironment) -> dict[str, dict[str, Any]]:
    """Add each package that has a receipt to the order, and return the settings of each."""
    settings, named = {}, {each.name for each in order.wanted}
    for package in packages_in(target.site_dir):
        receipt = read_json(package.info / RECEIPT_NAME) if package.info else None
        if package.name in named:
            continue
        if not isinstance(receipt, dict):
            if is_for_another_torch(package, target.torch.version):
                say(f"{package.pin} is for another torch, but its source is not known. Name it.")
            continue
        if receipt["format"] > _FORMAT:
            message = f"A newer kernelwright installed {package.name}."
            raise InputError(message, "Upgrade this one.", code="newer-format")
        version = "" if receipt["location"] else f"=={package.version.public}"
        order.wanted.append(Wanted(package.name, SpecifierSet(version), receipt["location"]))
        order.add_places(_still_there(receipt["indexes"]), _still_there(receipt["links"]))
        order.no_binary.update([package.name] * receipt["no_binary"])
        settings[package.name] = receipt["settings"]
    return settings
