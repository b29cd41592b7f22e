"""The `cache` command, which shows and prunes all that we keep, and moves the compile cache."""

import argparse
import dataclasses
import datetime
import json
from pathlib import Path
from typing import Any

from kernelwright.cli.options import Commands, add_command
from kernelwright.develop import leftovers
from kernelwright.environment import Environment, parse_size
from kernelwright.launcher.cache import maintenance, transfer
from kernelwright.provision import home
from kernelwright.reporting import to_stdout
from kernelwright.text import size_text, table_text

_CACHE = """Compiled objects and JIT libraries are kept in the cache, and toolchains, environments
and downloads in the home. Without an action, this shows both."""
_PRUNE = """Builds prune the cache to KERNELWRIGHT_CACHE_SIZE by themselves. This also removes idle
work folders, and what belongs to editable installs that are gone."""
_IMPORT = "Whoever can write to the cache can change your wheels, so import only what you trust."


def add_commands(commands: Commands) -> None:
    summary, as_json = "Show, prune, export or import the cache.", "print one JSON object"
    parser = add_command(commands, "cache", show, summary, _CACHE)
    parser.add_argument("--json", action="store_true", help=as_json)
    actions = parser.add_subparsers(metavar="ACTION")
    shown = add_command(actions, "show", show, "List the cache, installs and downloads.")
    shown.add_argument("--json", action="store_true", default=argparse.SUPPRESS, help=as_json)
    pruned = add_command(actions, "prune", prune, "Drop what was least recently used.", _PRUNE)
    pruned.add_argument(
        "--max-size",
        metavar="SIZE",
        help="for the compile cache: such as 2G, or 0 (default: its cap)",
    )
    pruned.add_argument(
        "--home-size",
        metavar="SIZE",
        help=f"for toolchains, environments and downloads (default: {home.SIZE_VARIABLE}, if set)",
    )
    exported = add_command(actions, "export", export, "Write every entry to one file.")
    exported.add_argument("file", type=Path, metavar="FILE", help="the tar file to write")
    imported = add_command(actions, "import", import_, "Add the entries of an export.", _IMPORT)
    imported.add_argument("file", type=Path, metavar="FILE", help="a file that `export` wrote")


def show(options: argparse.Namespace, env: Environment) -> None:
    env = dataclasses.replace(env, read_only=True)
    installed = _home_facts(env)
    files, cap = maintenance.stored_files(env), maintenance.size_cap(env)
    size = sum(each.size for each in files)
    if options.json:
        facts = {
            "folder": str(env.cache_dir),
            "entries": len(files),
            "bytes": size,
            "cap_bytes": cap,
            "home": installed,
        }
        to_stdout(json.dumps(facts, indent=2))
    else:
        to_stdout(f"{env.cache_dir}: {len(files)} entries, {size_text(size)} of {size_text(cap)}")
        _print_home(installed)


def _home_facts(env: Environment) -> dict[str, Any]:
    parts, top = [], env.home.resolve()
    capped = [*home.installs(top), *home.download_folders(top)]
    for folder in (*capped, *leftovers.editable_folders(env)):
        if folder.exists():
            used = datetime.datetime.fromtimestamp(home.last_used(folder)).astimezone()
            name, size = str(folder.relative_to(top)), home.space_of([folder]).total
            parts.append({"name": name, "bytes": size, "used": used.isoformat(timespec="seconds")})
    space = home.home_space(env.home)
    return {
        "folder": str(env.home),
        "bytes": space.total,
        "shared_bytes": space.total - space.own,
        "cap_bytes": home.home_cap(env),
        "parts": parts,
    }


def _print_home(facts: dict[str, Any]) -> None:
    cap = "with no cap" if facts["cap_bytes"] is None else f"of {size_text(facts['cap_bytes'])}"
    to_stdout(f"{facts['folder']}: {size_text(facts['bytes'])} installed and downloaded, {cap}")
    rows = [[each["name"], size_text(each["bytes"]), each["used"][:10]] for each in facts["parts"]]
    if rows:
        to_stdout(f"\n{table_text(['folder', 'size', 'last used'], rows)}")
        to_stdout("\nFolders share files by hard links, so the total is less than their sum.")
    if facts["shared_bytes"]:
        shared = size_text(facts["shared_bytes"])
        to_stdout(f"{shared} is also linked from elsewhere, as from uv's own cache.")


def prune(options: argparse.Namespace, env: Environment) -> None:
    cap, home_cap = maintenance.size_cap(env), home.home_cap(env)
    if options.max_size:
        cap = parse_size(options.max_size, "--max-size")
    if options.home_size:
        home_cap = parse_size(options.home_size, "--home-size")
    freed = maintenance.prune(env, cap) + leftovers.remove_abandoned(env)
    if home_cap is not None:
        freed += home.prune_home(env.home, home_cap)
    to_stdout(f"Freed {size_text(freed)}.")


def export(options: argparse.Namespace, env: Environment) -> None:
    written, damaged = transfer.export_entries(env, options.file.absolute())
    to_stdout(f"Wrote {written} entries to {options.file}.")
    if damaged:
        to_stdout(f"Left out {damaged} that are damaged or too large. A build makes them again.")


def import_(options: argparse.Namespace, env: Environment) -> None:
    to_stdout(f"Imported {transfer.import_entries(env, options.file)} entries.")
