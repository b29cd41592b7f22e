"""Turn a toolchain, a project's settings and the machine's limits into the launcher's settings."""

import math
import os
from collections.abc import Iterator
from pathlib import Path

from kernelwright.builder.context import BuildContext
from kernelwright.config import Config
from kernelwright.config.switches import Switches
from kernelwright.environment import Environment
from kernelwright.files import plain_alias
from kernelwright.launcher.budget import Claim
from kernelwright.launcher.cache.sccache import with_sccache
from kernelwright.launcher.settings import Settings

#: Thousands of C declarations each, which torch's CUDA headers bring into every source.
_CUDA_LIBRARY_HEADERS = ("cublas", "cusparse", "cusolver", "cudss")
#: Left for setup.py with its torch, ninja and the launchers.
_RESERVED_SHARE, _RESERVED_BYTES = 0.1, 600 << 20


def launcher_settings(context: BuildContext, config: Config, env: Environment) -> Settings:
    """Return what the launcher is told for one build.

    Cells, pip builds, kernel-cache wheels and JIT kernels all come through here. A setting that
    concerns the launcher is added here and nowhere else.
    """
    env = Switches(env, config.env_prefix).with_max_jobs()
    host, toolkit, view, torch, python_include, rocm = context.compilers
    roots = {
        "project": context.project,
        "work": context.launcher_folder,
        "python": python_include,
        "site-packages": torch and torch.site_dir,
        "gcc": host.bin_dir and host.bin_dir.parent,
        "cuda": toolkit and toolkit.root,
        "cuda-home": view and view.root,
    }
    libraries = [f"{each}/" for each in (python_include, *(torch.own_header_dirs if torch else ()))]
    if view:
        libraries += [f"{view.include_dirs[0]}/{name}" for name in _CUDA_LIBRARY_HEADERS]
    limits, switch = machine_limits(env), env.switch("KERNELWRIGHT_FAST")
    nvcc = toolkit and plain_alias(toolkit.nvcc.parents[1]) / Path(*toolkit.nvcc.parts[-2:])
    settings = Settings(
        nvcc=str(nvcc or ""),
        cc=list(host.cc),
        cxx=list(host.cxx),
        ccbin=str(host.ccbin),
        link_flags=list(host.link_flags),
        folder=str(context.launcher_folder),
        cache_dir=str(env.cache_dir),
        cores=limits.cores,
        memory_bytes=limits.memory_bytes,
        roots={name: str(path) for name, path in roots.items() if path and path != Path("/usr")},
        libraries=libraries,
        hipcc=[str(plain_alias(rocm.root) / "bin/hipcc")] if rocm else [],
        cuda_home=str(view.root) if view else "",
        cuda_version=toolkit.version if toolkit else "",
        archs=str(context.archs),
        arch_flags=config.arch_flags,
        cxx_std=config.cxx_std,
        drop_flags=list(config.drop_flags),
        include_first=list(config.include_first),
        fast=config.fast if switch is None else switch,
        self_check=bool(env.switch("KERNELWRIGHT_SELF_CHECK")),
        verbose=bool(env.switch("KERNELWRIGHT_VERBOSE")),
        **context.duties._asdict(),
    )
    return with_sccache(settings, env)


def jobs_at_once(settings: Settings) -> int:
    """Return how many launchers to start. Each holds its source's text in memory while it waits."""
    cores = settings.cores + (settings.farm_cores or 0)
    return max(1, min(cores + 1, settings.memory_bytes // (700 << 20)))


def machine_limits(env: Environment, root: Path = Path("/")) -> Claim:
    """Return the cores and bytes that all compilers together may use."""
    cores = [len(os.sched_getaffinity(0))]
    memory = [os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")]
    for group in _cgroups(root):
        memory += _numbers(group, "memory.max") + _numbers(group, "memory.high")
        memory += _numbers(group, "memory.limit_in_bytes")
        quota = _numbers(group, "cpu.max") or _numbers(
            group, "cpu.cfs_quota_us", "cpu.cfs_period_us"
        )
        if len(quota) == 2:
            cores.append(math.ceil(quota[0] / quota[1]))
    usable = int(min(memory) * (1 - _RESERVED_SHARE)) - _RESERVED_BYTES
    stated = env.size("KERNELWRIGHT_MAX_MEMORY")
    return Claim(env.max_jobs or min(cores), stated or max(usable, 1))


def _cgroups(root: Path) -> Iterator[Path]:
    """Yield the folders of this process's cgroups and their ancestors, for cgroup v1 and v2."""
    try:
        lines = (root / "proc/self/cgroup").read_text().splitlines()
    except OSError:
        return
    for line in lines:
        _, controllers, path = line.split(":", 2)
        group = Path(path.lstrip("/"))
        for each in (group, *group.parents):
            yield root / "sys/fs/cgroup" / controllers / each


def _numbers(group: Path, *names: str) -> list[int]:
    """Return the numbers in a cgroup's files. "max" and -1 mean no limit, and are left out."""
    try:
        words = [word for name in names for word in (group / name).read_text().split()]
    except OSError:
        return []
    return [int(word) for word in words if word.isdigit()]
