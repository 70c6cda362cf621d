"""A file by which an attempt's end can be known, though the run that started it has been killed."""

import fcntl
import os
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import psutil

from ..ledger.locks import try_lock
from . import supervisor
from .causes import shell_code


class Ending(NamedTuple):
    exit_code: int
    timed_out: bool
    was_stopped: bool
    time: float  # of day

    @property
    def succeeded(self) -> bool:
        return self.exit_code == 0 and not self.was_stopped


class Trace:
    """Up to three lines: an empty one from the run, the supervisor's PID, and how the command ended."""

    def __init__(self, path: str) -> None:
        self.path = path
        self.fd: int | None = None

    def begin(self) -> None:
        """Raises FileExistsError if an earlier attempt has left one."""
        self.fd = os.open(self.path, os.O_WRONLY | os.O_APPEND | os.O_CREAT | os.O_EXCL, 0o600)
        with suppress(OSError):  # where files cannot be locked, `is_live` goes by the PID
            fcntl.flock(self.fd, fcntl.LOCK_EX)
        try:
            os.write(self.fd, b"\n")  # which takes the room for the rest, in case the disk fills up
        except OSError:
            self.remove()
            raise

    def is_live(self) -> bool:
        """Whether its attempt may still have processes."""
        with suppress(OSError), open(self.path, "rb") as file:
            if not try_lock(file.fileno(), fcntl.LOCK_SH):
                return True
        return self._supervisor() is not None

    def ending(self) -> Ending | None:
        """None if that was not recorded, as after a reboot."""
        with suppress(OSError, ValueError):
            _, code, timed_out, was_stopped = self._numbers()
            return Ending(shell_code(code), bool(timed_out), bool(was_stopped), os.stat(self.path).st_mtime)
        return None

    def stop(self, at_once: bool = False) -> None:
        """For an attempt whose run is gone."""
        if process := self._supervisor():
            with suppress(psutil.Error):
                process.send_signal(supervisor.KILL_SIGNAL if at_once else supervisor.END_SIGNAL)

    def remove(self) -> None:
        with suppress(OSError):
            os.unlink(self.path)
        if self.fd is not None:
            os.close(self.fd)
            self.fd = None

    def _numbers(self) -> list[int]:
        with open(self.path, "rb") as file:
            return list(map(int, file.read(100).split()))

    def _supervisor(self) -> psutil.Process | None:
        """A process that has its PID only by chance does not have this file open."""
        with suppress(OSError, ValueError, IndexError, OverflowError, psutil.Error):
            process = psutil.Process(self._numbers()[0])
            # psutil's `open_files` fails under gVisor.
            files = map(os.path.realpath, Path(f"/proc/{process.pid}/fd").iterdir())
            if os.path.realpath(self.path) in files:
                return process
        return None
