"""Ending processes that have no supervisor: those of CPU jobs, and of a job whose supervisor was killed."""

import fcntl
import os
import resource
import signal
import time
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager, suppress
from typing import NamedTuple

import psutil

from .supervisor import DYING_SECONDS, GRACE_SECONDS


class Marker(NamedTuple):
    fd: int
    name: str  # as /proc has it


@contextmanager
def marker() -> Iterator[Marker]:
    """A descriptor by which to know a job's processes, even after Ctrl-C has killed their parents."""
    reader, writer = os.pipe()
    os.close(writer)
    try:
        # High, since scripts reuse low descriptors.
        floor = min(300, resource.getrlimit(resource.RLIMIT_NOFILE)[0] // 2)
        fd = fcntl.fcntl(reader, fcntl.F_DUPFD_CLOEXEC, floor)
    finally:
        os.close(reader)
    try:
        yield Marker(fd, f"pipe:[{os.fstat(fd).st_ino}]")
    finally:
        os.close(fd)


def end(
    roots: Collection[int],
    markers: Collection[Marker] = (),
    lease_ids: Collection[str] = (),
    hurry: Callable[[], bool] = lambda: False,
    grace: float | None = None,
) -> None:
    """These processes, those that have inherited one of the markers or leases, and all their descendants."""
    fds = {marker.fd for marker in markers}
    names = {marker.name for marker in markers}

    def belongs(pid: int) -> bool:
        if pid in roots or any(_name_of(pid, fd) in names for fd in fds):
            return True
        return bool(lease_ids) and _lease_of(pid) in lease_ids

    _end(belongs, hurry, GRACE_SECONDS if grace is None else grace)


def _name_of(pid: int, fd: int) -> str | None:
    with suppress(OSError):
        return os.readlink(f"/proc/{pid}/fd/{fd}")
    return None


def _lease_of(pid: int) -> str | None:
    with suppress(psutil.Error):
        return psutil.Process(pid).environ().get("GPUSLOTS_LEASE")
    return None


def _end(belongs: Callable[[int], bool], hurry: Callable[[], bool], grace: float) -> None:
    """TERM, a grace time for traps to run, then KILL. The process table is read once for each."""
    members = _members(belongs, [])
    for number in (signal.SIGTERM, signal.SIGCONT):  # a stopped process runs no trap
        _send(members, number)
    deadline = time.monotonic() + grace
    while members and time.monotonic() < deadline and not hurry():
        time.sleep(0.05)
        members = list(filter(_is_alive, members)) or _members(belongs, [])  # traps start processes too
    deadline = time.monotonic() + DYING_SECONDS
    while members and time.monotonic() < deadline:
        members = _members(belongs, members)
        _send(members, signal.SIGKILL)
        time.sleep(0.05)


def _members(belongs: Callable[[int], bool], known: list[psutil.Process]) -> list[psutil.Process]:
    """Parents first: a shell whose child died before it did would go on to its next command."""
    children: dict[int, list[psutil.Process]] = {}
    parents = {}
    known_set = set(known)
    for pid in set(psutil.pids()) - {os.getpid()}:
        with suppress(psutil.Error):
            process = psutil.Process(pid)
            parent = process.ppid()
            children.setdefault(parent, []).append(process)
            if process in known_set or belongs(pid):
                parents[process] = parent
    pids = {process.pid for process in parents}
    tree = [process for process, parent in parents.items() if parent not in pids]
    for process in tree:
        tree += children.pop(process.pid, [])
    return list(filter(_is_alive, dict.fromkeys(tree)))


def _send(processes: list[psutil.Process], number: int) -> None:
    for process in processes:
        with suppress(psutil.Error):
            process.send_signal(number)  # psutil refuses a PID that has been reused


def _is_alive(process: psutil.Process) -> bool:
    with suppress(psutil.Error):
        return bool(process.status() != psutil.STATUS_ZOMBIE)
    return False
