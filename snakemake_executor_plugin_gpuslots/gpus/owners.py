"""Whose the processes and the memory on a GPU are."""

from collections.abc import Collection, Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass

import psutil

from ..model.lease import Lease
from ..model.text import plain
from .backend import GpuProcess, Reading, Unlisted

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
SUPERVISOR = "gpu-supervisor"  # what `ps` calls one
_DESKTOP_MIB = 512
_MAX_ANCESTORS = 100
_UNREADABLE = (psutil.Error, OverflowError)


@dataclass(frozen=True)
class Outsider:
    """A process that computes on a GPU without a lease on it."""

    pid: int
    mib: int | None
    name: str = "unknown"
    user: str = "unknown"
    lease: str | None = None  # of the job that started it, which may have ended
    job: str | None = None


class Attribution:
    """Who uses a GPU's memory."""

    def __init__(self, reading: Reading, leases: Iterable[Lease], here: Collection[Lease]) -> None:
        """A process that we cannot see is put down to those of `here` that have none which we can.

        That is how another user's job looks under `hidepid`, and any job from inside a container.
        """
        self.processes: dict[str, list[GpuProcess]] = {}  # by lease
        self.outsiders: list[Outsider] = []
        self.displays: list[GpuProcess] = []
        job_pids = {lease.id: lease.job_pid for lease in leases}
        others = []
        for process in reading.processes:
            if lease := owner_among(process.pid, job_pids):
                self.processes.setdefault(lease, []).append(process)
            else:
                others.append(process)
        unaccounted = [lease.id for lease in here if lease.job_pid and lease.id not in self.processes]
        self.guessed = False
        unseen_mib = 0
        for process in others:
            outsider = _outsider(process)
            if _only_draws(process, outsider.name if outsider else ""):
                self.displays.append(process)
            elif outsider or not unaccounted:
                self.outsiders.append(outsider or Outsider(process.pid, process.mib))
            elif unaccounted[1:]:
                unseen_mib += process.mib or 0
            else:
                self.processes.setdefault(unaccounted[0], []).append(process)
                self.guessed = True
        self.mib = {
            lease: sum(sizes)
            for lease, own in self.processes.items()
            if (sizes := [process.mib for process in own if process.mib is not None])
        }
        sizes = [process.mib for process in self.displays if process.mib is not None]
        rest = max(0, (reading.used_mib or 0) - sum(process.mib or 0 for process in reading.processes))
        if reading.unlisted is Unlisted.CACHE:
            rest = 0
        drawn = reading.unlisted is Unlisted.DISPLAY or len(sizes) < len(self.displays)
        self.display_mib = sum(sizes) + rest * drawn
        self.unlisted_mib = unseen_mib + rest * (not drawn)


def _only_draws(process: GpuProcess, name: str) -> bool:
    """A desktop's terminals and file managers open a compute context too."""
    small = process.draws and process.mib is not None and process.mib <= _DESKTOP_MIB
    return small or not process.computes or name.startswith(_BYSTANDERS)


def owner_among(pid: int, job_pids: Mapping[str, int | None]) -> str | None:
    """The lease whose job started a process. `job_pids` has each lease's first process."""
    if not job_pids:
        return None
    by_pid = {job_pid: lease for lease, job_pid in job_pids.items()}
    for ancestor, supervised in _lineage(pid):
        if lease := supervised[0] if supervised and supervised[0] in job_pids else by_pid.get(ancestor):
            return lease
    with suppress(*_UNREADABLE):  # its supervisor may have been killed
        inherited = psutil.Process(pid).environ().get("GPUSLOTS_LEASE")
        return inherited if inherited in job_pids else None
    return None


def _lineage(pid: int) -> Iterator[tuple[int, tuple[str, str] | None]]:
    """A process and its ancestors. A supervisor comes with its lease's id and its job's label."""
    with suppress(*_UNREADABLE):
        for _depth in range(_MAX_ANCESTORS):
            process = psutil.Process(pid)
            supervised = None
            with process.oneshot():
                parent = process.ppid()
                name = process.name()
            if name == SUPERVISOR:
                with suppress(ValueError):
                    *_, lease, label = process.cmdline()
                    supervised = lease, plain(bytes.fromhex(label).decode(errors="replace"))
            yield pid, supervised
            if (pid := parent) <= 1:
                return


def state_of(pid: int) -> str:
    """One of psutil's words, where a process that is gone is a zombie too."""
    with suppress(*_UNREADABLE):
        return psutil.Process(pid).status()
    return psutil.STATUS_ZOMBIE


def _outsider(found: GpuProcess) -> Outsider | None:
    with suppress(*_UNREADABLE):
        process = psutil.Process(found.pid)
        origin = next((job for _, job in _lineage(found.pid) if job and job[1]), (None, None))
        return Outsider(found.pid, found.mib, plain(process.name()), process.username(), *origin)
    return None
