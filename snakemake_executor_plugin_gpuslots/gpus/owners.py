"""Whose the processes and the memory on a GPU are."""

import os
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
# These are a desktop's while they hold little, though they may be in the list of compute processes alone.
_DESKTOP_PROGRAMS = (
    *("soffice", "libreoffice", "oosplash", "gimp", "inkscape", "darktable", "krita"),
    *("chrome", "chromium", "firefox", "thunderbird", "brave", "msedge"),
    *("electron", "slack", "zoom", "discord"),
    *("gnome-", "nautilus", "ptyxis", "cosmic-", "xdg-desktop"),
    *("nxnode", "anydesk", "teamviewer", "rustdesk"),
)
ANY_PID = 1  # under gVisor, the driver lists every process as this one
SUPERVISOR = "gpu-supervisor"  # what `ps` calls one
RUNNER = "gpuslots-runner"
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
        self.guessed = False  # whether a lease has been given a process that we cannot see
        self.display_mib = 0
        self.unlisted_mib = 0  # of no process that we can put down to anybody
        others = self._take_our_own(reading, {lease.id: lease.job_pid for lease in leases})
        unaccounted = [lease.id for lease in here if lease.job_pid and lease.id not in self.processes]
        for process in others:
            self._sort_out(process, unaccounted)
        self.mib = {
            lease: sum(sizes) for lease, own in self.processes.items() if (sizes := _known_sizes(own))
        }
        self._share_out_the_rest(reading)

    def _take_our_own(self, reading: Reading, job_pids: Mapping[str, int | None]) -> list[GpuProcess]:
        """Returns the others."""
        others = []
        for process in reading.processes:
            if lease := owner_among(process.pid, job_pids):
                self.processes.setdefault(lease, []).append(process)
            else:
                others.append(process)
        return others

    def _sort_out(self, process: GpuProcess, unaccounted: list[str]) -> None:
        outsider = _outsider(process)
        if _only_draws(process, outsider.name if outsider else ""):
            self.displays.append(process)
        elif outsider or not unaccounted:
            self.outsiders.append(outsider or Outsider(process.pid, process.mib))
        elif len(unaccounted) > 1:
            self.unlisted_mib += process.mib or 0
        else:
            self.processes.setdefault(unaccounted[0], []).append(process)
            self.guessed = True

    def _share_out_the_rest(self, reading: Reading) -> None:
        """The memory that is in use by no listed process."""
        display_sizes = _known_sizes(self.displays)
        self.display_mib = sum(display_sizes)
        rest = max(0, (reading.used_mib or 0) - sum(_known_sizes(reading.processes)))
        if reading.unlisted is Unlisted.CACHE:
            return
        if reading.unlisted is Unlisted.DISPLAY or len(display_sizes) < len(self.displays):
            self.display_mib += rest
        else:
            self.unlisted_mib += rest


def _known_sizes(processes: Iterable[GpuProcess]) -> list[int]:
    return [process.mib for process in processes if process.mib is not None]


def _only_draws(process: GpuProcess, name: str) -> bool:
    """A desktop's terminals, file managers and office programs open a compute context too."""
    if not process.computes or name.startswith(_BYSTANDERS):
        return True
    is_small = process.mib is not None and process.mib <= _DESKTOP_MIB
    return is_small and (process.draws or name.lower().startswith(_DESKTOP_PROGRAMS))


def stderr_file(pid: int) -> str | None:
    """The file to which a process has sent its errors, if they go to no pipe or terminal."""
    with suppress(OSError):
        path = os.readlink(f"/proc/{pid}/fd/2")
        if path == os.devnull or os.path.isfile(path):
            return path
    return None


def owner_among(pid: int, job_pids: Mapping[str, int | None]) -> str | None:
    """The lease whose job started a process. `job_pids` has each lease's first process."""
    if not job_pids or pid == ANY_PID:
        return None
    by_pid = {job_pid: lease for lease, job_pid in job_pids.items()}
    for ancestor, supervised in _lineage(pid):
        if supervised and supervised[0] in job_pids:
            return supervised[0]
        if ancestor in by_pid:
            return by_pid[ancestor]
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
            if name == RUNNER:  # its jobs are not those of whoever started it
                return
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
    """None for a process that we cannot see."""
    if found.pid == ANY_PID:
        return None
    with suppress(*_UNREADABLE):
        process = psutil.Process(found.pid)
        origin = next((job for _, job in _lineage(found.pid) if job and job[1]), (None, None))
        return Outsider(found.pid, found.mib, plain(process.name()), process.username(), *origin)
    return None
