"""Calls into a driver, which may never return."""

import queue
import signal
import threading
from collections.abc import Callable, Hashable, Iterable
from typing import Generic, TypeVar

Key = TypeVar("Key", bound=Hashable)
Result = TypeVar("Result")

_TICK_SECONDS = 0.1
_FOR_THE_MAIN_THREAD = [
    getattr(signal, f"SIG{name}") for name in ("INT", "TERM", "HUP", "QUIT", "USR1", "USR2")
]


class Deadline(Generic[Key]):
    """Each call runs in a thread that we can walk away from. A key is not tried again while one is stuck."""

    def __init__(self, seconds: float) -> None:
        self._seconds = seconds
        self._stuck: dict[Key, threading.Thread] = {}

    def each(self, call: Callable[[Key], Result], keys: Iterable[Key]) -> dict[Key, Result | Exception]:
        """What each call returned or raised. A late one gives TimeoutError."""
        results: dict[Key, Result | Exception] = dict.fromkeys(keys, TimeoutError("the driver's call hangs"))
        todo = [key for key in results if not ((stuck := self._stuck.get(key)) and stuck.is_alive())]
        while todo:
            answers: queue.SimpleQueue[Result | Exception] = queue.SimpleQueue()
            given_up = threading.Event()
            thread = threading.Thread(target=_work, args=(call, todo[:], answers, given_up), daemon=True)
            thread.start()
            while todo and not given_up.is_set():
                key = todo.pop(0)
                if answer := self._wait(answers):
                    results[key] = answer[0]
                else:
                    self._stuck[key] = thread
                    given_up.set()
        return results

    def one(self, call: Callable[[], Result], key: Key) -> Result:
        result = self.each(lambda _: call(), [key])[key]
        if isinstance(result, Exception):
            raise result
        return result

    def _wait(self, answers: "queue.SimpleQueue[Result]") -> list[Result]:
        # In ticks, so that time which we spent stopped by Ctrl-Z does not count.
        for _ in range(round(self._seconds / _TICK_SECONDS)):
            try:
                return [answers.get(timeout=_TICK_SECONDS)]
            except queue.Empty:
                continue
        return []


def _work(
    call: Callable[[Key], Result],
    keys: list[Key],
    answers: "queue.SimpleQueue[Result | Exception]",
    given_up: threading.Event,
) -> None:
    # A signal that came to a thread which is stuck in the driver would never be handled.
    signal.pthread_sigmask(signal.SIG_BLOCK, _FOR_THE_MAIN_THREAD)
    for key in (key for key in keys if not given_up.is_set()):
        try:
            answers.put(call(key))
        except Exception as error:
            answers.put(error)
