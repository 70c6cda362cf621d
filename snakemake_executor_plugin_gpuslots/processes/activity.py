"""Whether a job has printed anything."""

import os
import stat
from collections.abc import Iterable
from contextlib import suppress

from . import procfs


def trace_of_output(supervisor: int, is_copied: bool, logs: Iterable[str]) -> object:
    """Return a value that changes whenever the job prints, wherever its output goes.

    We don't count all that its processes write, since a logger's heartbeat would hide a training that hangs.
    But where its output does not pass through the supervisor, that is the only sign of what goes into a pipe.
    """
    tree = procfs.with_descendants([supervisor])
    written = [procfs.number_in(f"{pid}/io", "wchar:") for pid in (tree[:1] if is_copied else _piped(tree))]
    streams = [f"/proc/{pid}/fd/{fd}" for pid in tree for fd in (1, 2)]
    return written, set(filter(None, map(_last_change, [*streams, *logs])))


def _piped(pids: list[int]) -> list[int]:
    """Helpers such as `sleep` come and go, and write nothing."""
    writers = (pid for pid in pids if procfs.number_in(f"{pid}/io", "wchar:"))
    return [pid for pid in writers if any(not os.path.isfile(f"/proc/{pid}/fd/{fd}") for fd in (1, 2))]


def _last_change(path: str) -> tuple[int, int, int] | None:
    with suppress(OSError):
        if stat.S_ISREG((info := os.stat(path)).st_mode):
            return info.st_ino, info.st_size, info.st_mtime_ns
    return None
