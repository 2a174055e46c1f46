"""How much of the host's memory this process takes, and may take."""

import math
import os
import resource
import sys
from collections.abc import Iterator
from pathlib import Path

import psutil

MEMBERSHIPS, CGROUPS = Path("/proc/self/cgroup"), Path("/sys/fs/cgroup")


def held() -> int:
    """In bytes, as all figures here are."""
    return psutil.Process().memory_info().rss


def peak() -> int:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 2**10)


def can_double() -> bool:
    """Whether this process could hold twice what it does, also within a container's or a SLURM job's limit."""
    return held() < min(psutil.virtual_memory().available, limit() - held())


def limit() -> float:
    """psutil sees the host alone."""
    return min([*_cgroup_limits(), *_slurm_limits()], default=math.inf)


def _cgroup_limits() -> Iterator[int]:
    """Of this process's group and of each group above it, in version 2 of cgroups or in version 1."""
    for line in MEMBERSHIPS.read_text().splitlines() if MEMBERSHIPS.exists() else ():
        _, controllers, group = line.split(":", 2)
        if controllers and "memory" not in controllers.split(","):
            continue
        root, name = (CGROUPS / controllers, "memory.limit_in_bytes") if controllers else (CGROUPS, "memory.max")
        own = Path(group.lstrip("/"))
        for file in (root / folder / name for folder in (own, *own.parents)):
            if os.access(file, os.R_OK) and (text := file.read_text().strip()).isdigit():
                yield int(text)


def _slurm_limits() -> Iterator[int]:
    """SLURM counts in mebibytes, and 0 means all of the node."""

    def number(name: str) -> int:
        return int(text) if (text := os.environ.get(name, "")).isdigit() else 0

    per_cpus = number("SLURM_MEM_PER_CPU") * (number("SLURM_CPUS_ON_NODE") or 1)
    if mebibytes := number("SLURM_MEM_PER_NODE") or per_cpus:
        yield mebibytes * 2**20
