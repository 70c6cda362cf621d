"""The engine's front end for plain commands. A batch and the queue's runner each fill in what is theirs."""

import os
import subprocess
import threading
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Any, NamedTuple

from ..broker.broker import Broker
from ..engine.attempt import Attempt, Logs
from ..engine.engine import Sequel
from ..engine.loop import Loop, NotItsFault
from ..history.file import History
from ..model.errors import Refusal
from ..model.job import Job, Outcome
from ..model.steering import Selection
from ..model.text import plain
from ..processes.launcher import Stopped
from ..processes.trace import Trace


class Command(NamedTuple):
    """All that one attempt needs to start."""

    words: list[str]
    environment: Mapping[str, str]
    log: str
    trace: Trace
    options: Mapping[str, Any]  # for `Supervised`


class _CommandFailed(Exception):
    """Its exit code tells the rest."""


class CommandFrontEnd(ABC):
    """Each attempt has a thread. The rest is for the engine's thread, unless it says otherwise."""

    def __init__(self, broker: Broker, history: History, most_jobs: int) -> None:
        self.loop = Loop(self, broker, history, most_jobs)
        self.engine = self.loop.engine
        self.stopping = False

    @abstractmethod
    def prepare(self, attempt: Attempt) -> Command | None:
        """In the attempt's thread. None if it should not start after all. A Refusal fails the job."""

    @abstractmethod
    def judge(self, attempt: Attempt, exited_well: bool) -> bool:
        """In the attempt's thread, after its end: whether the job is done. A Refusal says why not."""

    @abstractmethod
    def may_retry(self, attempt: Attempt) -> bool: ...

    @abstractmethod
    def returned(self, attempt: Attempt, sequel: Sequel) -> None:
        """Its job is to run again, and must be offered anew."""

    @abstractmethod
    def settled(self, job: Job, outcome: Outcome | None) -> None: ...

    def stop(self) -> None:
        """Even a signal handler may call it."""
        self.stopping = True
        self.wake()

    def wake(self) -> None:
        self.loop.inbox.post(self.next_round)

    def may_add(self, selection: Selection) -> bool:
        return False

    def next_round(self) -> None:
        for attempts in self.engine.admit().values():
            for attempt in attempts:
                threading.Thread(target=self.loop.guarded, args=(self._work, attempt), daemon=True).start()

    def _work(self, attempt: Attempt) -> None:
        is_done = False
        why = ""
        try:
            is_done = self.judge(attempt, exited_well=self._run(attempt))
        except Refusal as refusal:
            why = str(refusal)
        finally:
            self.loop.inbox.post(self._conclude, attempt, is_done, why)

    def _run(self, attempt: Attempt) -> bool:
        command = self.prepare(attempt)
        if command is None:
            self.loop.inbox.call(self.engine.dismiss, [attempt.job], succeeded=True)
            return False

        def body(start: Callable[..., Any]) -> None:
            if _start(command, start).wait():
                raise _CommandFailed

        with suppress(_CommandFailed, NotItsFault, Refusal, Stopped):
            self.loop.run(attempt, body, Logs(command.log, attempt.job.command or "", is_private=True))
            return True
        return False

    def _conclude(self, attempt: Attempt, is_done: bool, why: str) -> None:
        job = attempt.job
        self.engine.dismiss([job], succeeded=True)  # if it could not be prepared
        sequel = self.engine.conclude([job], is_done, self.may_retry(attempt), why)
        if sequel is not Sequel.NOTHING:
            self.returned(attempt, sequel)
        self.next_round()


def _start(command: Command, start: Callable[..., Any]) -> Any:
    directory = command.options.get("cwd")
    if directory and not os.path.isdir(directory):
        raise Refusal(f"its directory {plain(directory)} has gone")
    try:
        return start(
            command.words,
            env=command.environment,
            stdin=subprocess.DEVNULL,
            trace=command.trace.fd,
            is_only_command=True,
            **command.options,
        )
    except OSError as error:
        raise Refusal(f"cannot start '{plain(command.words[0])}': {error.strerror}") from None
