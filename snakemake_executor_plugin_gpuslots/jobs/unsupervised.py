"""Ending processes that have no supervisor: those of CPU jobs, and of a job whose supervisor was killed."""

import fcntl
import os
import resource
import signal
import time
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager, suppress

import psutil

from .supervisor import GRACE_SECONDS

Marker = tuple[int, str]  # a descriptor's number, and what /proc calls it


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
        yield fd, f"pipe:[{os.fstat(fd).st_ino}]"
    finally:
        os.close(fd)


def end_marked(roots: Collection[int], markers: Collection[Marker], hurry: Callable[[], bool]) -> None:
    numbers = {fd for fd, _ in markers}
    names = {name for _, name in markers}

    def is_marked(pid: int) -> bool:
        for fd in numbers:
            with suppress(OSError):
                if os.readlink(f"/proc/{pid}/fd/{fd}") in names:
                    return True
        return pid in roots

    _end(is_marked, hurry)


def end_lease(lease_id: str | None, root: int | None) -> None:
    def inherited_it(pid: int) -> bool:
        with suppress(psutil.Error):
            return pid == root or psutil.Process(pid).environ().get("GPUSLOTS_LEASE", "") == lease_id
        return False

    _end(inherited_it, hurry=lambda: False)


def _end(belongs: Callable[[int], bool], hurry: Callable[[], bool]) -> None:
    """TERM, a grace time for traps to run, then KILL. The process table is read once for each."""
    members = _members(belongs, [])
    for number in (signal.SIGTERM, signal.SIGCONT):  # a stopped process runs no trap
        _send(members, number)
    deadline = time.monotonic() + GRACE_SECONDS
    while members and time.monotonic() < deadline and not hurry():
        time.sleep(0.05)
        members = list(filter(_is_alive, members)) or _members(belongs, [])  # traps start processes too
    # A process in the driver may take its time to die, or never do.
    deadline = time.monotonic() + GRACE_SECONDS
    while members and time.monotonic() < deadline:
        _send(members := _members(belongs, members), signal.SIGKILL)
        time.sleep(0.05)


def _members(belongs: Callable[[int], bool], known: list[psutil.Process]) -> list[psutil.Process]:
    """Parents first: a shell whose child died before it did would go on to its next command."""
    children: dict[int, list[psutil.Process]] = {}
    parents = {}
    known_set = set(known)
    for pid in set(psutil.pids()) - {os.getpid()}:
        with suppress(psutil.Error):
            process = psutil.Process(pid)
            children.setdefault(parent := process.ppid(), []).append(process)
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
