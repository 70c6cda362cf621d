"""A job's processes: finding all of them, and ending them."""

import os
import signal
import time
from collections.abc import Iterable
from contextlib import suppress

import psutil

from ..ledger.locks import moved_up

GRACE_SECONDS = 10.0


class Tree:
    """What one job has started.

    Ancestry is not enough: Ctrl-C kills a job's shell before we can look, and its children that
    called setsid are orphans by then. Those are known by a descriptor or a variable that they
    inherited, which no other process has.
    """

    def __init__(self, lease_id: str | None = None) -> None:
        reader, writer = os.pipe()
        os.close(writer)
        self.marker = moved_up(reader)
        self._marker_name = f"pipe:[{os.fstat(self.marker).st_ino}]"
        self._lease_id = lease_id
        self._roots: list[psutil.Process] = []

    def adopt(self, pid: int) -> None:
        with suppress(psutil.Error):
            self._roots.append(psutil.Process(pid))

    def close(self) -> None:
        """The tree can still be ended afterwards."""
        os.close(self.marker)

    def claims(self, process: psutil.Process) -> bool:
        if process in self._roots:  # compares start times too
            return True
        with suppress(OSError):
            # Any child of ours has every job's marker until it execs, so only the roots count.
            if os.readlink(f"/proc/{process.pid}/fd/{self.marker}") == self._marker_name:
                return bool(process.ppid() != os.getpid())
        with suppress(psutil.Error):
            return self._lease_id is not None and process.environ().get("GPUSLOTS_LEASE") == self._lease_id
        return False


def end(trees: Iterable[Tree]) -> None:
    """TERM, a grace time for traps to run, then KILL. Another Ctrl-C cuts the grace short."""
    trees = list(trees)
    members = _members(trees, [])
    try:
        _signal(members, signal.SIGTERM)
        _signal(members, signal.SIGCONT)  # a stopped process runs no trap
        deadline = time.monotonic() + GRACE_SECONDS
        while members and time.monotonic() < deadline:
            time.sleep(0.05)
            members = _members(trees, members)
    finally:
        # A process in the driver may take its time to die, or never do.
        deadline = time.monotonic() + GRACE_SECONDS
        while members and time.monotonic() < deadline:
            _signal(members, signal.SIGKILL)
            time.sleep(0.02)
            members = _members(trees, members)


def _members(trees: list[Tree], known: list[psutil.Process]) -> list[psutil.Process]:
    """Parents first: a shell whose child died before it did would go on to its next command."""
    children: dict[int, list[psutil.Process]] = {}
    found = []
    for pid in psutil.pids():
        with suppress(psutil.Error):
            process = psutil.Process(pid)
            children.setdefault(process.ppid(), []).append(process)
            if pid != os.getpid() and (process in known or any(tree.claims(process) for tree in trees)):
                found.append(process)
    for process in found:
        found += children.pop(process.pid, [])
    return sorted(filter(_is_alive, set(found)), key=lambda process: (process.create_time(), process.pid))


def _signal(processes: list[psutil.Process], number: int) -> None:
    for process in processes:
        with suppress(psutil.Error):
            process.send_signal(number)  # psutil refuses a PID that has been reused


def _is_alive(process: psutil.Process) -> bool:
    with suppress(psutil.Error):
        return bool(process.status() != psutil.STATUS_ZOMBIE)
    return False
