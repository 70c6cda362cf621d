"""The engine's front end for `gpuslots run`: one job, whose command the main thread runs."""

import queue
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from ..broker.broker import Broker
from ..broker.line import Line
from ..engine.attempt import NO_LOGS, Attempt, Stopped
from ..engine.front_end import FrontEnd, Offer
from ..engine.loop import Loop, NotItsFault
from ..model.job import Job, Outcome
from ..model.run import Kind
from ..planning.queue import Rank
from ..processes.supervised import signals_blocked
from .front_end import CommandFailed


class Foreground(FrontEnd):
    """The main thread makes it and calls `run`. The other methods are for the engine's thread."""

    def __init__(self, job: Job, broker: Broker, asked: float) -> None:
        """Commands that ask for the same are served in the order of the times when they `asked`."""
        self._job = job
        self._broker = broker
        self._asked = asked
        self._loop = Loop(self, broker, history=None, most_jobs=1)
        self._turn = queue.SimpleQueue[Attempt | None]()  # It gets None if the job will not start.
        self._is_stopping = False

    def run(self, body: Callable[[Callable[..., Any]], int]) -> Outcome | None:
        """Wait for the job's turn, and run `body`, which returns an exit code. With no turn, return None."""
        loop = self._loop
        loop.bulletin.run.program = self._job.aliases[0]
        with signals_blocked():  # They are all for the main thread, which passes them on to the command.
            loop.start(self._job.label, ["."], Kind.COMMAND)
        loop.inbox.post(self._begin)
        try:
            attempt = self._turn.get()
            if attempt:
                self._run(attempt, body)
        finally:
            loop.close(unstarted=lambda attempt: True)
        return attempt.outcome if attempt else None

    # For the engine

    @property
    def stopping(self) -> bool:
        return self._is_stopping

    def stop(self) -> None:
        self._is_stopping = True
        self._turn.put(None)

    def wake(self) -> None:
        self._loop.inbox.post(self._next_round)

    def settled(self, job: Job, outcome: Outcome | None) -> None:
        self._turn.put(None)

    def _begin(self) -> None:
        engine = self._loop.engine
        engine.offer([Offer({self._job: self._job.spec}, (), Rank())])
        self._broker.me.parents = self._broker.snapshot().parents if self._job.spec.request else ()
        engine.rounds.line = Line(engine.rounds, engine.tasks[self._job], self._asked, self.wake)
        self._next_round()

    def _next_round(self) -> None:
        for (attempt,) in self._loop.engine.admit().values():
            self._turn.put(attempt)

    def _run(self, attempt: Attempt, body: Callable[[Callable[..., Any]], int]) -> None:
        def checked(start: Callable[..., Any]) -> None:
            if body(start):
                raise CommandFailed

        with suppress(CommandFailed, NotItsFault, Stopped):
            self._loop.run(attempt, checked, NO_LOGS, end_file=None)
        self._loop.inbox.call(self._loop.engine.conclude, [self._job], attempt.outcome.succeeded)
