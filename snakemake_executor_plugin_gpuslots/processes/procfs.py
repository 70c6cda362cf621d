"""What /proc tells of a job's processes.

A supervisor uses this instead of psutil, which lists a process's children by reading every process of the
machine, and which would make each fork slower.
"""

import os
import stat
from collections.abc import Iterable
from contextlib import suppress
from typing import NamedTuple

from ..model.names import RUNNER_MODULE, SUPERVISOR

_TICKS_PER_SECOND = os.sysconf("SC_CLK_TCK")
_FORKED_WITHOUT_EXEC = 0x40  # This is the kernel's PF_FORKNOEXEC.
SHELLS = ("bash", "sh", "dash", "zsh", "ksh", "ksh93", "mksh", "ash", "csh", "tcsh", "fish")


class Stat(NamedTuple):
    state: str  # This is "T" if it is paused, "Z" for a zombie, and "D" while it waits for a disk.
    cpu_seconds: float  # They include those of the children that it has waited for.
    started: float  # This is in seconds since the boot.
    parent: int
    is_fork: bool  # It still runs the program of the process that it was forked from.


def read(path: str) -> bytes:
    """Return nothing if the process has gone."""
    try:
        with open(f"/proc/{path}", "rb", buffering=0) as file:
            return file.readall()
    except OSError:
        return b""


def number_in(path: str, field: str) -> int | None:
    """Read one line of a file such as `status` or `vmstat`."""
    _, found, rest = (b"\n" + read(path)).partition(f"\n{field}".encode())
    return int(rest.split(None, 1)[0]) if found else None


def stat_of(pid: int) -> Stat | None:
    fields = read(f"{pid}/stat").rpartition(b")")[2].split()
    if not fields:
        return None
    ticks = sum(map(int, fields[11:15]))
    started = int(fields[19]) / _TICKS_PER_SECOND
    is_fork = bool(int(fields[6]) & _FORKED_WITHOUT_EXEC)
    return Stat(fields[0].decode(), ticks / _TICKS_PER_SECOND, started, int(fields[1]), is_fork)


class CoreTime(NamedTuple):
    running: float
    waiting: float  # It was ready to run, but the cores were taken.


def core_time_of(pid: int) -> CoreTime:
    """Return the seconds of its main thread. They are exact, while `stat` rounds down to whole ticks."""
    running, waiting = read(f"{pid}/schedstat").split()[:2] or (0, 0)
    return CoreTime(int(running) / 1e9, int(waiting) / 1e9)


def state_of(pid: int) -> str:
    """A process that has gone counts as a zombie."""
    found = stat_of(pid)
    return found.state if found else "Z"


def words_of(pid: int) -> list[str]:
    return os.fsdecode(read(f"{pid}/cmdline")).split("\0")


def is_supervisor(pid: int) -> bool:
    return read(f"{pid}/comm") == f"{SUPERVISOR}\n".encode()


def is_shell(pid: int) -> bool:
    return any(
        os.path.basename(path).lstrip("-") in SHELLS for path in (link(f"{pid}/exe"), words_of(pid)[0])
    )


def children(pid: int) -> list[int]:
    """A queue's runner is left out, since it outlives whoever happened to start it."""
    return [child for child in _all_children(pid) if RUNNER_MODULE not in words_of(child)[1:5]]


def ancestors(pid: int) -> list[int]:
    parent = number_in(f"{pid}/status", "PPid:")
    return [parent, *ancestors(parent)] if parent else []


def with_descendants(pids: Iterable[int]) -> list[int]:
    """Parents come first, since a shell whose child was ended first would run its next command."""
    tree = list(pids)
    for pid in tree:
        tree += children(pid)
    return tree


def link(path: str) -> str:
    with suppress(OSError):
        return os.readlink(f"/proc/{path}")
    return ""


def open_files(pid: int, for_writing: bool = False) -> set[str]:
    """Return the paths of its open files, and names such as `pipe:[4711]`."""
    found = set()
    with suppress(OSError), os.scandir(f"/proc/{pid}/fd") as entries:
        for entry in entries:
            with suppress(OSError):
                if not for_writing or entry.stat(follow_symlinks=False).st_mode & stat.S_IWUSR:
                    found.add(os.readlink(entry.path))
    return found


def flags_of(pid: int, fd: int) -> int:
    """Return the flags of an open file, which /proc writes in octal."""
    return int(str(number_in(f"{pid}/fdinfo/{fd}", "flags:") or 0), 8)


def kills_for_ram() -> int:
    """Count the processes that the kernel has killed for want of RAM since the boot."""
    return number_in("vmstat", "oom_kill ") or 0


def send(pids: Iterable[int], number: int) -> None:
    for pid in pids:
        with suppress(OSError):
            os.kill(pid, number)


def all_pids() -> list[int]:
    return [int(name) for name in os.listdir("/proc") if name.isdigit()]


def _all_children(pid: int) -> list[int]:
    try:
        threads = os.listdir(f"/proc/{pid}/task")
    except OSError:
        return []
    if not os.path.exists(f"/proc/{pid}/task/{pid}/children"):  # Some kernels are built without this file.
        return [other for other in all_pids() if number_in(f"{other}/status", "PPid:") == pid]
    listed = (int(child) for thread in threads for child in read(f"{pid}/task/{thread}/children").split())
    # gVisor lists the children's threads too.
    return [child for child in listed if number_in(f"{child}/status", "Tgid:") == child]
