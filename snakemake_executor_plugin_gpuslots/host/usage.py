"""Whose the processes and the memory on a card are."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from ..policy.text import plain
from . import processes
from .ledger import user_name
from .nvml import GpuProcess, Reading

# These hold a compute context without doing anybody's work.
_BYSTANDERS = (
    "nvidia-cuda-mps",
    "Xorg",
    "Xwayland",
    "gnome-shell",
    "gnome-remote-de",
    "kwin_",
    "plasmashell",
)


@dataclass(frozen=True)
class Stranger:
    """A compute process that holds no lease on the card."""

    pid: int
    user: str
    name: str
    mib: int | None


@dataclass
class Usage:
    """Who uses a card's memory."""

    pids: dict[str, list[GpuProcess]] = field(default_factory=dict)  # by lease
    strangers: list[Stranger] = field(default_factory=list)
    display_mib: int = 0
    unlisted_mib: int = 0

    def of(self, lease_id: str) -> int | None:
        sizes = [process.mib for process in self.pids.get(lease_id, ()) if process.mib is not None]
        return sum(sizes) if sizes else None


def owner_among(pid: int, job_pids: Mapping[str, int | None]) -> str | None:
    """The lease whose job started a process. `job_pids` has each lease's first process."""
    if not job_pids:
        return None
    lineage = processes.lineage(pid)
    by_descent = next((lease for lease, job_pid in job_pids.items() if job_pid in lineage), None)
    inherited = by_descent or processes.lease_of(pid)
    return inherited if inherited in job_pids else None


def usage(reading: Reading, job_pids: Mapping[str, int | None]) -> Usage:
    result = Usage()
    sizes_known = True
    for process in reading.processes:
        if lease := owner_among(process.pid, job_pids):
            result.pids.setdefault(lease, []).append(process)
            continue
        name, uid = processes.name_and_uid(process.pid)
        if process.computes and not name.startswith(_BYSTANDERS):
            user = "unknown" if uid is None else user_name(uid)
            result.strangers.append(Stranger(process.pid, user, plain(name), process.mib))
        else:
            result.display_mib += process.mib or 0
            sizes_known &= process.mib is not None
    rest = max(0, (reading.used_mib or 0) - sum(process.mib or 0 for process in reading.processes))
    if sizes_known:
        result.unlisted_mib = rest
    else:
        result.display_mib += rest
    return result
