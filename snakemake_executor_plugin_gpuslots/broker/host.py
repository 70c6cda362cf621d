"""How much RAM and how many cores this process may use."""

import math
import os
from collections.abc import Iterator
from contextlib import suppress
from functools import cache
from operator import attrgetter
from pathlib import Path

from ..model.lease import RamBound
from ..model.text import MIB
from ..processes import procfs

_CGROUPS = Path("/sys/fs/cgroup")
# Linux, its caches and the users' shells keep this part of the RAM, within these bounds.
_RESERVE = 0.05
_LEAST_RESERVE_MIB = 512
_MOST_RESERVE_MIB = 8192


@cache
def machine_mib() -> int:
    """Return the machine's RAM, less the reserve."""
    return _meminfo("MemTotal:") - _reserve_mib()


def available_mib() -> int:
    """Return the RAM that nobody holds just now, less the reserve. ZFS gives its cache back when it must."""
    zfs_bytes = procfs.read("spl/kstat/zfs/arcstats").partition(b"\nsize ")[2].split()[1:2]
    return _meminfo("MemAvailable:") + sum(map(int, zfs_bytes)) // MIB - _reserve_mib()


@cache
def own_bound() -> RamBound | None:
    """Return the limit of our cgroup or our Slurm allocation, if that is below the machine's RAM."""
    limits = _cgroup_values("memory", ("memory.max", "memory.high", "memory.limit_in_bytes"))
    bounds = [
        # Each container sees its cgroup under the same path, but the folder's inode tells them apart.
        RamBound(int(words[0]) // MIB, f"cgroup {folder.stat().st_ino}")
        for folder, words in limits
        if words[0].isdecimal()
    ]
    bounds += [RamBound(mib, f"Slurm job {os.getenv('SLURM_JOB_ID', '')}".strip()) for mib in _slurm_mib()]
    return min((own for own in bounds if own.mib < machine_mib()), key=attrgetter("mib"), default=None)


@cache
def cores() -> int:
    quotas = _cgroup_values("cpu", ("cpu.max",))
    allowed = [math.ceil(int(quota) / int(period)) for _, (quota, period) in quotas if quota.isdecimal()]
    return min([len(os.sched_getaffinity(0)), *allowed])


def _reserve_mib() -> int:
    return min(_MOST_RESERVE_MIB, max(_LEAST_RESERVE_MIB, int(_RESERVE * _meminfo("MemTotal:"))))


def _meminfo(field: str) -> int:
    return (procfs.number_in("meminfo", field) or 0) // 1024


def _cgroup_values(controller: str, names: tuple[str, ...]) -> Iterator[tuple[Path, list[str]]]:
    """Yield the folder and the words of each of these files, in our cgroup and in all above it."""
    entries = [line.split(":", 2) for line in os.fsdecode(procfs.read("self/cgroup")).splitlines()]
    # A machine may have both versions of cgroups. A controller that the first lists is not in the second.
    paths = [(_CGROUPS / controller, path) for _, listed, path in entries if controller in listed.split(",")]
    paths += [(_CGROUPS, path) for _, listed, path in entries if not listed]
    for root, path in paths[:1]:
        own = Path(path.lstrip("/"))
        for file in (root / folder / name for folder in (own, *own.parents) for name in names):
            with suppress(OSError):
                yield file.parent, file.read_text().split()


def _slurm_mib() -> Iterator[int]:
    """Slurm tells the RAM in the way in which it was asked for."""
    counts = {
        "NODE": "1",
        "CPU": os.getenv("SLURM_CPUS_ON_NODE", ""),
        "GPU": os.getenv("SLURM_GPUS_ON_NODE", ""),
    }
    for unit, count in counts.items():
        each = os.getenv(f"SLURM_MEM_PER_{unit}", "")
        if each.isdecimal() and count.isdecimal() and int(each) * int(count):
            yield int(each) * int(count)
