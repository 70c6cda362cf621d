"""Printing that a paused reader cannot hold up, as with `| less` or Ctrl-S."""

import os
import signal
import threading
from collections import deque
from contextlib import suppress

_PATIENCE_SECONDS = 0.05  # for a line to go out, which keeps it in order with our jobs' output


class Printer:
    """A text stream for any thread. What its reader does not take at once waits in memory."""

    def __init__(self, fd: int, encoding: str = "utf-8") -> None:
        self._fd = fd
        self._encoding = encoding
        self._unflushed = ""
        self._backlog: deque[bytes] = deque()
        self._changed = threading.Condition()
        self._thread: threading.Thread | None = None

    def write(self, text: str) -> None:
        with self._changed:
            self._unflushed += text

    def flush(self) -> None:
        """What was written goes out in one piece, or lines of several processes would mix."""
        with self._changed:
            if not self._unflushed:
                return
            is_stalled = bool(self._backlog)
            self._backlog.append(self._unflushed.encode(self._encoding, errors="backslashreplace"))
            self._unflushed = ""
            self._start()
            self._changed.notify_all()
            if not is_stalled:
                self._changed.wait_for(lambda: not self._backlog, _PATIENCE_SECONDS)

    def drain(self) -> None:
        """Wait for the reader, however long that takes."""
        with self._changed:
            self._changed.wait_for(lambda: not self._backlog)

    def _start(self) -> None:
        if self._thread:
            return
        self._thread = threading.Thread(target=self._run, daemon=True)
        # The thread inherits this mask, and so leaves all signals to the main thread.
        before = signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
        try:
            self._thread.start()
        finally:
            signal.pthread_sigmask(signal.SIG_SETMASK, before)

    def _run(self) -> None:
        while True:
            with self._changed:
                self._changed.wait_for(lambda: self._backlog)
                data = self._backlog[0]
            with suppress(OSError):  # the terminal may be gone
                while data:
                    data = data[os.write(self._fd, data) :]
            with self._changed:
                self._backlog.popleft()
                self._changed.notify_all()
