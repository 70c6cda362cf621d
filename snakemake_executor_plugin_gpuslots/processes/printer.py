"""Prints so that a paused reader, as with `| less` or Ctrl-S, holds nothing up."""

import os
import signal
import threading
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import suppress

_PATIENCE_SECONDS = 0.05  # We wait this long for a line to go out, to keep it in order with our jobs' output.


class Printer:
    """A text stream for any thread. What its reader does not take at once waits in memory."""

    def __init__(self, fd: int, encoding: str = "utf-8") -> None:
        self._fd = fd
        self._encoding = encoding
        self._lock = threading.RLock()
        # The thread leaves all signals to the main one.
        self._writer = ThreadPoolExecutor(
            1, initializer=signal.pthread_sigmask, initargs=(signal.SIG_BLOCK, signal.valid_signals())
        )
        self._unflushed = ""
        self._last: Future[None] | None = None

    def write(self, text: str) -> None:
        with self._lock:
            self._unflushed += text

    def flush(self) -> None:
        """What was written goes out in one piece, or the lines of several processes would mix."""
        with self._lock:
            is_stalled = self._last and not self._last.done()
            self._last = written = self._writer.submit(self._write, self._unflushed)
            self._unflushed = ""
        wait([written], 0 if is_stalled else _PATIENCE_SECONDS)

    def drain(self) -> None:
        """Wait for the reader, however long that takes."""
        wait([self._last] if self._last else [])

    def _write(self, text: str) -> None:
        data = text.encode(self._encoding, errors="backslashreplace")
        with suppress(OSError):  # The terminal may be gone.
            while data:
                data = data[os.write(self._fd, data) :]
