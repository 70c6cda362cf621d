"""Passes a job's output on, inside its supervisor."""

import errno
import fcntl
import os
import select
import stat
import termios
import threading
import time
from collections import deque

from .protocol import TAIL_BYTES

_CATCH_UP_SECONDS = 0.5  # We wait this long for a slow reader, and then report the job's end without it.
_RETRY_SECONDS = 0.25
_MAX_UNWRITTEN_BYTES = 64 * 2**20  # While a disk is full, this much output waits in memory.


class Copier:
    """Copies one stream and keeps its end. It has a thread, so that a paused reader stalls nothing else."""

    def __init__(self, target: int, shared_file: int | None = None) -> None:
        """The `shared_file` gets a copy too. It gets whole lines, since other jobs may be writing to it."""
        self._target = target
        self._shared_file = shared_file
        self._open_line = b""
        self.error: str | None = None  # It says why some output has not been written so far.
        self._has_lost_output = False
        self._tail = b""
        self._source, self.inlet = _pipe_like(target)
        self._is_terminal = os.isatty(self._source)
        os.set_blocking(self._source, False)
        self._unwritten = deque[tuple[int, bytes]]()  # Each piece has the descriptor that it is for.
        self._unwritten_bytes = 0
        self._is_at_end = False
        self._lock = threading.Lock()
        self.thread = threading.Thread(target=self._run, daemon=True)

    @property
    def awaits_room(self) -> bool:
        return self.error is not None and not self._has_lost_output

    def catch_up(self) -> bytes:
        """Return the tail, with all that the job has written so far."""
        deadline = time.monotonic() + _CATCH_UP_SECONDS
        while True:
            with self._lock:
                if not self._unwritten and (self._is_at_end or not _is_ready(self._source, select.POLLIN, 0)):
                    return self._tail
                if time.monotonic() > deadline:
                    # This is more than a pipe holds. A process that the job has left could write for ever.
                    for _ in range(32):
                        self._read()
                    return self._tail
            self.thread.join(0.001)

    def _run(self) -> None:
        while self._unwritten or not self._is_at_end:
            if not self._unwritten or self.error:
                self._await_input()
            if self._unwritten:
                self._write()
        os.close(self._target)

    def _await_input(self) -> None:
        if self._is_at_end:
            time.sleep(_RETRY_SECONDS)
            return
        seconds = _RETRY_SECONDS if self._unwritten or self._open_line else None
        has_input = _is_ready(self._source, select.POLLIN, seconds)
        with self._lock:
            if has_input:
                self._read()
            else:
                self._share(b"")

    def _read(self) -> None:
        try:
            data = os.read(self._source, TAIL_BYTES)
        except BlockingIOError:
            return
        except OSError:  # This is how a terminal says that its last writer has gone.
            data = b""
        self._is_at_end = not data
        self._tail = (self._tail + data)[-TAIL_BYTES:]
        self._keep(self._target, data)
        self._share(data)

    def _share(self, data: bytes) -> None:
        """With no data, the job has paused or ended, and the rest of its line goes out."""
        if self._shared_file is None:
            return
        text = self._open_line + data
        end = text.rfind(b"\n") + 1 if data and len(text) < TAIL_BYTES else len(text)
        self._keep(self._shared_file, text[:end])
        self._open_line = text[end:]

    def _keep(self, target: int, data: bytes) -> None:
        if self._unwritten_bytes > _MAX_UNWRITTEN_BYTES:
            self._has_lost_output = True
        elif data:
            self._unwritten.append((target, data))
            self._unwritten_bytes += len(data)

    def _write(self) -> None:
        target, data = self._unwritten[0]
        try:
            if self._is_terminal:
                _copy_size(target, self._source)
            written = os.write(target, data)
        except BlockingIOError:
            _is_ready(target, select.POLLOUT, None)
            return
        except OSError as error:
            if error.errno == errno.ENOSPC or stat.S_ISREG(os.fstat(target).st_mode):
                self.error = error.strerror
                return
            written = len(data)  # A reader that has gone must not cost the job its life.
        with self._lock:
            self._unwritten_bytes -= written
            self._unwritten[0] = target, data[written:]
            if not data[written:]:
                self._unwritten.popleft()
            if not self._unwritten and not self._has_lost_output:
                self.error = None


def _is_ready(fd: int, event: int, seconds: float | None) -> bool:
    poller = select.poll()
    poller.register(fd, event)
    return bool(poller.poll(seconds and seconds * 1000))


def _pipe_like(target: int) -> tuple[int, int]:
    """A job that would have had a terminal gets one, unless the machine has no more."""
    if not os.isatty(target):
        return os.pipe()
    try:
        master, slave = os.openpty()
        modes = termios.tcgetattr(slave)
        modes[1] &= ~termios.OPOST  # The real terminal translates the line ends.
        termios.tcsetattr(slave, termios.TCSANOW, modes)
        _copy_size(target, master)
    except (OSError, termios.error):
        return os.pipe()
    return master, slave


def _copy_size(real: int, master: int) -> None:
    fcntl.ioctl(master, termios.TIOCSWINSZ, fcntl.ioctl(real, termios.TIOCGWINSZ, bytes(8)))
