"""This module finds out whose the processes and the memory on a GPU are."""

import os
from collections.abc import Collection, Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import lru_cache

import psutil

from ..model.lease import Lease
from ..model.names import LABEL_VARIABLE, RUNNER
from ..model.text import plain
from .backend import GpuProcess, Reading, Unlisted

# These programs hold a compute context without doing anybody's work.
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
ANY_PID = 1  # Under gVisor, the driver lists every process as this one.
_DEVICE_FILES = ("/dev/nvidiactl", "/dev/kfd", "/dev/dxg")
_DESKTOP_MIB = 512
_MAX_ANCESTORS = 100
_UNREADABLE = (psutil.Error, OverflowError)


@dataclass(frozen=True)
class Outsider:
    """This process computes on a GPU without a lease on it."""

    pid: int
    mib: int | None
    name: str = "unknown"
    user: str = "unknown"
    job: str | None = None  # This is the label of the job that started it, which may have ended.

    @property
    def in_words(self) -> str:
        return f"{self.name} (PID {self.pid}, user {self.user})"


class Proof:
    """This tells whether a PID in the driver's list surely means the process that has this number here.

    Inside a container, older drivers list the host's PIDs, and one of those may match ours by chance.
    """

    def __init__(self) -> None:
        self._were_here: set[int] = set()
        self._has_foreign_pids = False

    def note(self, listed: Iterable[int]) -> None:
        """A driver lists a process for a moment after its end, so only one that was never here is foreign."""
        pids = set(listed)
        self._were_here = {pid for pid in pids if pid in self._were_here or _exists(pid)}
        self._has_foreign_pids = pids != self._were_here

    def is_sure_of(self, pid: int) -> bool:
        """Where we can see the driver's device files, a process that computes has one of them open."""
        devices = [path for path in _DEVICE_FILES if os.path.exists(path)]
        if not devices:
            return not self._has_foreign_pids
        with suppress(OSError), os.scandir(f"/proc/{pid}/fd") as entries:
            return any(os.path.realpath(entry.path) in devices for entry in entries)
        return False


def _exists(pid: int) -> bool:
    with suppress(OverflowError):
        return psutil.pid_exists(pid)
    return False


class Attribution:
    """This sorts the processes and the memory of one reading by who uses them."""

    def __init__(self, reading: Reading, leases: Iterable[Lease], here: Collection[Lease]) -> None:
        """A process that we cannot see is put down to those of `here` that have none which we can.

        That is how another user's job looks under `hidepid`, and any job from inside a container.
        """
        self.processes: dict[str, list[GpuProcess]] = {}  # The keys are the ids of leases.
        self.outsiders: list[Outsider] = []
        self.displays: list[GpuProcess] = []
        self.guessed = False  # It is True once a lease has been given a process that we cannot see.
        self.display_mib = 0
        self.unlisted_mib = 0  # We cannot put this memory down to anybody.
        others = self._take_our_own(reading, list(leases))
        unaccounted = [lease.id for lease in here if lease.job_pid and lease.id not in self.processes]
        for process in others:
            self._sort_out(process, unaccounted)
        self.mib = {
            lease: sum(sizes) for lease, own in self.processes.items() if (sizes := _known_sizes(own))
        }
        self._share_out_the_rest(reading)

    def computes(self, process: GpuProcess) -> bool:
        """Tell whether one of a job's processes does more than draw."""
        return not _only_draws(process, name="")

    def _take_our_own(self, reading: Reading, leases: Sequence[Lease]) -> list[GpuProcess]:
        """Give each lease the processes that its job has started, and return the others."""
        others = []
        for process in reading.processes:
            if lease := owner_among(process.pid, leases):
                self.processes.setdefault(lease.id, []).append(process)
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
        """Account for the memory that is in use by no listed process."""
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
    """Return the file to which a process sends its errors, or None if they go to a pipe or terminal."""
    with suppress(OSError):
        path = os.readlink(f"/proc/{pid}/fd/2")
        if path == os.devnull or os.path.isfile(path):
            return path
    return None


def owner_among(pid: int, leases: Sequence[Lease]) -> Lease | None:
    """Return the lease whose job has started a process. Of nested ones, that is the innermost."""
    if not leases or pid == ANY_PID:
        return None
    by_root = {root: lease for lease in leases for root in (lease.job_pid, lease.supervisor_pid)}
    with suppress(*_UNREADABLE):
        process = psutil.Process(pid)
        if lease := next(filter(None, map(by_root.get, _lineage(process))), None):
            return lease
        inherited = process.environ().get("GPUSLOTS_LEASE")  # Its supervisor may have been killed.
        return next((lease for lease in leases if lease.id == inherited), None)
    return None


@lru_cache(1024)  # A process stays below its supervisor for life.
def _lineage(process: psutil.Process) -> list[int]:
    """Return a process and its ancestors. We stop at a runner, whose jobs are not its starter's."""
    pids: list[int] = []
    with suppress(*_UNREADABLE):
        while process.pid > 1 and process.name() != RUNNER and len(pids) < _MAX_ANCESTORS:
            pids.append(process.pid)
            process = psutil.Process(process.ppid())
    return pids


def _outsider(found: GpuProcess) -> Outsider | None:
    """Describe a process, or return None if we cannot see it."""
    if found.pid == ANY_PID:
        return None
    with suppress(*_UNREADABLE):
        process = psutil.Process(found.pid)
        return Outsider(found.pid, found.mib, plain(process.name()), process.username(), _job_of(process))
    return None


def _job_of(process: psutil.Process) -> str | None:
    with suppress(*_UNREADABLE):
        return plain(process.environ().get(LABEL_VARIABLE, "")) or None
    return None
