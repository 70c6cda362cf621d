"""Ends a job whose supervisor has been killed."""

import os
import time
from collections.abc import Collection
from contextlib import suppress

import psutil

from . import procfs
from .protocol import GRACE_SECONDS
from .stopping import STEP_SECONDS, Stopper


def end_without_supervisor(pids: Collection[int], lock: int | None, grace: float = GRACE_SECONDS) -> None:
    """End these processes, those that have inherited the job's `lock`, and all their descendants."""
    stopper = Stopper(grace, pids_on_gpus=lambda: ())
    members = _alive([*pids, *_heirs(lock)])
    while members and not stopper.has_given_up:
        # We remember each process, since nobody adopts it for us when its parent ends.
        members = _alive(procfs.with_descendants(process.pid for process in members))
        stopper.step(_without_parent(members))
        time.sleep(STEP_SECONDS)
        members = [process for process in members if _is_alive(process)] or _alive(_heirs(lock))


def _heirs(lock: int | None) -> list[int]:
    """A job's processes hold its lock on a descriptor that stays open across exec. Ours never do."""
    if lock is None:
        return []
    path = procfs.link(f"self/fd/{lock}")
    holders = [pid for pid in procfs.all_pids() if pid != os.getpid() and path in procfs.open_files(pid)]
    return [pid for pid in holders if _has_inherited(pid, path)]


def _has_inherited(pid: int, path: str) -> bool:
    with suppress(OSError):
        for fd in os.listdir(f"/proc/{pid}/fd"):
            if procfs.link(f"{pid}/fd/{fd}") == path:
                return not procfs.flags_of(pid, int(fd)) & os.O_CLOEXEC
    return False


def _without_parent(members: list[psutil.Process]) -> list[int]:
    pids = [process.pid for process in members]
    return [pid for pid in pids if procfs.number_in(f"{pid}/status", "PPid:") not in pids]


def _alive(pids: Collection[int]) -> list[psutil.Process]:
    found = []
    for pid in dict.fromkeys(pids):
        with suppress(psutil.Error):
            found.append(psutil.Process(pid))
    return list(filter(_is_alive, found))


def _is_alive(process: psutil.Process) -> bool:
    """psutil notices when the PID has gone to another process."""
    with suppress(psutil.Error):
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    return False
