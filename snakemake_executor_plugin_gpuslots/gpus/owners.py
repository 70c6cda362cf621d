"""Whose the processes and the memory on a GPU are."""

from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass

import psutil

from ..model.lease import Lease
from ..model.text import plain
from .backend import GpuProcess, Reading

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
_UNREADABLE = (psutil.Error, OverflowError)


@dataclass(frozen=True)
class Outsider:
    """A process that computes on a GPU without a lease on it."""

    pid: int
    mib: int | None
    name: str = "unknown"
    user: str = "unknown"


class Usage:
    """Who uses a GPU's memory."""

    def __init__(self, reading: Reading, leases: Iterable[Lease]) -> None:
        self.processes: dict[str, list[GpuProcess]] = {}  # by lease
        self.outsiders: list[Outsider] = []
        job_pids = {lease.id: lease.job_pid for lease in leases}
        displays = []
        for process in reading.processes:
            if lease := owner_among(process.pid, job_pids):
                self.processes.setdefault(lease, []).append(process)
            elif process.computes and not (found := _outsider(process)).name.startswith(_BYSTANDERS):
                self.outsiders.append(found)
            else:
                displays.append(process.mib)
        self.mib = {
            lease: sum(sizes)
            for lease, own in self.processes.items()
            if (sizes := [process.mib for process in own if process.mib is not None])
        }
        rest = max(0, (reading.used_mib or 0) - sum(process.mib or 0 for process in reading.processes))
        self.unlisted_mib = 0 if None in displays else rest
        self.display_mib = sum(filter(None, displays)) + rest - self.unlisted_mib


def owner_among(pid: int, job_pids: Mapping[str, int | None]) -> str | None:
    """The lease whose job started a process. `job_pids` has each lease's first process."""
    if job_pids:
        with suppress(*_UNREADABLE):
            process = psutil.Process(pid)
            lineage = {pid, *(parent.pid for parent in process.parents())}
            by_descent = next((lease for lease, job_pid in job_pids.items() if job_pid in lineage), None)
            inherited = by_descent or process.environ().get("GPUSLOTS_LEASE")
            return inherited if inherited in job_pids else None
    return None


def state_of(pid: int) -> str:
    """One of psutil's words, where a process that is gone is a zombie too."""
    with suppress(*_UNREADABLE):
        return psutil.Process(pid).status()
    return psutil.STATUS_ZOMBIE


def _outsider(found: GpuProcess) -> Outsider:
    with suppress(*_UNREADABLE):
        process = psutil.Process(found.pid)
        return Outsider(found.pid, found.mib, plain(process.name()), process.username())
    return Outsider(found.pid, found.mib)
