"""The file that tells whether an attempt is alive and how it has ended, also when its run has been killed.

It has three parts: the supervisor's head, a line from the run that describes the attempt, and the last output
of one that failed. The run removes it once the end is recorded elsewhere.
After a kill, whoever looks next does that.
"""

import fcntl
import json
import os
import signal
import time
from contextlib import suppress
from pathlib import Path

from msgspec import Struct

from ..ledger.locks import try_lock
from ..model.failure import Failure
from ..model.job import Outcome
from ..model.stored import fields_of, from_json, to_json
from . import procfs
from .protocol import HEAD_BYTES, Ending, write_head


class Opening(Struct):
    """An attempt as it stood at its start."""

    run: str
    outcome: Outcome
    directory: str  # The paths of its logs are relative to this.
    own_logs: list[str]  # The job writes these logs itself.


class EndFile:
    """The run that creates one holds its lock. Any process may read it."""

    def __init__(self, path: str) -> None:
        self.path = path
        self.fd: int | None = None  # This has the lock, while the attempt is ours.

    def create(self) -> None:
        """Raise FileExistsError if another attempt has one."""
        flags = os.O_WRONLY | os.O_CREAT | os.O_EXCL
        try:
            self.fd = os.open(self.path, flags, 0o600)
        except FileNotFoundError:
            os.makedirs(os.path.dirname(self.path), exist_ok=True)
            self.fd = os.open(self.path, flags, 0o600)
        with suppress(OSError):  # Where files cannot be locked, `is_alive` goes by the supervisor.
            fcntl.flock(self.fd, fcntl.LOCK_EX)
        try:
            os.write(self.fd, b" " * HEAD_BYTES)  # This takes the room now, in case the disk fills up.
        except OSError:
            self.remove()
            raise

    def describe(self, opening: Opening) -> None:
        with suppress(OSError):
            if self.fd is not None:
                os.pwrite(self.fd, to_json(fields_of(opening)), HEAD_BYTES)

    def remove(self) -> None:
        with suppress(OSError):
            os.unlink(self.path)
        if self.fd is not None:
            os.close(self.fd)
            self.fd = None

    def is_alive(self) -> bool:
        """An attempt is alive while its run, its supervisor or one of its processes holds the lock."""
        with suppress(OSError), open(self.path, "rb") as file:
            if not try_lock(file.fileno(), fcntl.LOCK_SH):
                return True
        return self.supervisor() is not None

    def supervisor(self) -> int | None:
        """A process that has the supervisor's PID only by chance does not have this file open."""
        pid, _ = self._head()
        return pid if pid and os.path.realpath(self.path) in procfs.open_files(pid) else None

    def ending(self) -> Ending | None:
        """Return None if no end was recorded, as after a reboot."""
        _, ending = self._head()
        return ending and ending._replace(tails=[self._read()[HEAD_BYTES:].partition(b"\n")[2]])

    def opening(self) -> Opening | None:
        return from_json(self._read()[HEAD_BYTES:].partition(b"\n")[0], Opening)

    def mark_as_stopped(self, cause: Failure) -> None:
        """Record the end of a job that has lost its supervisor, and that we are about to end."""
        with suppress(OSError), open(self.path, "r+b") as file:
            write_head(file.fileno(), 0, Ending(-signal.SIGTERM, time.time(), cause))

    def forget_opening(self) -> None:
        with suppress(OSError):
            os.truncate(self.path, HEAD_BYTES)

    def _head(self) -> tuple[int | None, Ending | None]:
        head = self._read()[:HEAD_BYTES]
        with suppress(OSError, ValueError, TypeError, KeyError, IndexError):
            if head.startswith(b"\n"):
                return _head_of_version_1(head, os.stat(self.path).st_mtime)
            fields = json.loads(head)
            return int(fields["pid"]), fields["ending"] and Ending(**fields["ending"])
        return None, None

    def _read(self) -> bytes:
        with suppress(OSError):
            return Path(self.path).read_bytes()
        return b""


def _head_of_version_1(head: bytes, changed: float) -> tuple[int, Ending | None]:
    """Queues and batches that version 0.3 stored have a PID, a return code and two flags."""
    pid, *rest = map(int, head.split())
    if not rest:
        return pid, None
    returncode, timed_out, was_stopped = rest
    cause = Failure.TIME_LIMIT if timed_out else Failure.INTERRUPTED if was_stopped else None
    return pid, Ending(returncode, changed, cause)
