"""How other threads get the engine's thread to do something."""

import queue
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from functools import partial
from typing import ParamSpec, TypeVar

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")


class Inbox:
    """Events are handled one at a time, in the order in which they came."""

    def __init__(self) -> None:
        self._events: queue.SimpleQueue[Callable[[], object]] = queue.SimpleQueue()

    def post(
        self, event: Callable[Arguments, object], *args: Arguments.args, **kwargs: Arguments.kwargs
    ) -> None:
        """It does not wait, and even a signal handler may call it."""
        self._events.put(partial(event, *args, **kwargs))

    def call(
        self, event: Callable[Arguments, Result], *args: Arguments.args, **kwargs: Arguments.kwargs
    ) -> Result:
        """Wait for what the event returns or raises. Never call it from the engine's own thread."""
        future: Future[Result] = Future()

        def answer() -> None:
            try:
                future.set_result(event(*args, **kwargs))
            except Exception as error:
                future.set_exception(error)

        self._events.put(answer)
        return future.result()

    def wait_until_handled(self) -> None:
        self.call(lambda: None)

    def take(self, seconds: float) -> Iterator[Callable[[], object]]:
        """Yield the events that are there, after waiting at most so long for the first."""
        try:
            yield self._events.get(timeout=seconds)
        except queue.Empty:
            return
        for _ in range(self._events.qsize()):
            yield self._events.get()
