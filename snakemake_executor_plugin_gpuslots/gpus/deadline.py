"""This module puts a deadline on calls into a driver, which may never return."""

import queue
import signal
import threading
from collections.abc import Callable, Hashable, Iterable
from typing import Generic, TypeVar

Key = TypeVar("Key", bound=Hashable)
Result = TypeVar("Result")

_TICK_SECONDS = 0.1
_AFTER_A_STALL = 0.1  # Later calls get this part of the time, since one stall often holds up all.
_FOR_THE_MAIN_THREAD = [
    getattr(signal, f"SIG{name}") for name in ("INT", "TERM", "HUP", "QUIT", "USR1", "USR2")
]


class Deadline(Generic[Key]):
    """Calls run in a thread that we can walk away from. A key is not tried again while one is stuck."""

    def __init__(self, seconds: float) -> None:
        self._seconds = seconds
        self._stuck: dict[Key, threading.Thread] = {}

    def each(self, call: Callable[[Key], Result], keys: Iterable[Key]) -> dict[Key, Result | Exception]:
        """Return what each call returned or raised. A late one gives TimeoutError."""
        results: dict[Key, Result | Exception] = dict.fromkeys(keys, TimeoutError("the driver's call hangs"))
        todo = [key for key in results if not self._is_stuck(key)]
        seconds = self._seconds
        while todo:
            worker = _Worker(call, todo)
            while todo and (answer := self._wait(worker, seconds)):
                results[todo.pop(0)] = answer[0]
            if todo:
                worker.given_up = True
                self._stuck[todo.pop(0)] = worker
                seconds = self._seconds * _AFTER_A_STALL
        return results

    def one(self, call: Callable[[], Result], key: Key, while_waiting: Callable[[float], None]) -> Result:
        """Make one call, and tell `while_waiting` of each second that passes."""
        worker = _Worker(lambda _: call(), [key])
        for second in range(round(self._seconds)):
            while_waiting(second)
            for result in self._wait(worker, 1):
                if isinstance(result, Exception):
                    raise result
                return result
        raise TimeoutError("the driver's call hangs")

    def _is_stuck(self, key: Key) -> bool:
        return key in self._stuck and self._stuck[key].is_alive()

    def _wait(self, worker: "_Worker[Key, Result]", seconds: float) -> list[Result | Exception]:
        # We count ticks, so that time which we spent stopped by Ctrl-Z does not count.
        for _ in range(round(seconds / _TICK_SECONDS)):
            try:
                return [worker.answers.get(timeout=_TICK_SECONDS)]
            except queue.Empty:
                continue
        return []


class _Worker(threading.Thread, Generic[Key, Result]):
    def __init__(self, call: Callable[[Key], Result], keys: Iterable[Key]) -> None:
        super().__init__(daemon=True)
        self.answers: queue.SimpleQueue[Result | Exception] = queue.SimpleQueue()
        self.given_up = False
        self._call = call
        self._keys = list(keys)
        self.start()

    def run(self) -> None:
        # A signal that came to a thread which is stuck in the driver would never be handled.
        signal.pthread_sigmask(signal.SIG_BLOCK, _FOR_THE_MAIN_THREAD)
        for key in self._keys:
            if self.given_up:
                return
            try:
                self.answers.put(self._call(key))
            except Exception as error:
                self.answers.put(error)
