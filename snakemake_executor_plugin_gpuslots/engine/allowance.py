"""Bounds the CPU time of work that may be put off."""

import time
from collections.abc import Iterator
from contextlib import contextmanager

_BURST_SECONDS = 0.2  # No more than this can be saved up.


class Allowance:
    """A token bucket of processor time."""

    def __init__(self, part: float) -> None:
        """In the long run, the work takes at most this `part` of the time."""
        self.last_cost = 0.0
        self._part = part
        self._seconds = _BURST_SECONDS
        self._counted = time.monotonic()

    def is_left(self) -> bool:
        now = time.monotonic()
        self._seconds = min(_BURST_SECONDS, self._seconds + self._part * (now - self._counted))
        self._counted = now
        return self._seconds > 0

    def refill(self) -> None:
        self._seconds = _BURST_SECONDS

    @contextmanager
    def spending(self) -> Iterator[None]:
        began = time.thread_time()
        yield
        self.last_cost = time.thread_time() - began
        self._seconds -= self.last_cost
