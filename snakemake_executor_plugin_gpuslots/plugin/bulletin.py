"""What a live run tells of itself: to its user, to `gpuslots status` and to its history."""

import math
import os
import time
from contextlib import suppress
from pathlib import Path

from ..broker.broker import Broker
from ..ledger.runs import RunFile, directory_key
from ..model.errors import Refusal
from ..model.lease import MAX_LABEL
from ..model.messages import Messages
from ..model.run import Run
from ..model.steering import Answer, Order
from ..report import words
from .failures import Reruns
from .journal import Journal
from .progress import Progress

_LEAST_PAUSE = 60
_MOST_PAUSE = 3600  # between two lines on the time left
_MAX_RULES = 5


class Bulletin:
    def __init__(
        self, broker: Broker, failures: Reruns, journal: Journal, messages: Messages, started_in: str
    ) -> None:
        self._broker = broker
        self._failures = failures
        self._journal = journal
        self._messages = messages
        self._file = RunFile(broker.ledger.directory, broker.me.run)
        self._run = Run(os.getpid(), Path.cwd().name[:MAX_LABEL])
        self._run.directories = list(filter(None, map(directory_key, (".", started_in))))
        self._troubles: dict[str, str] = {}
        self._began = time.monotonic()
        self._said = -math.inf
        self._said_end = math.inf

    def update(self, progress: Progress, running: int) -> None:
        run = self._run
        run.suspects = self._failures.suspects
        run.limit = self._broker.me.max_gpus
        run.jobs_done = progress.done
        run.jobs_running = running
        run.jobs_total = progress.total
        run.ends = progress.ends
        run.untimed = progress.untimed[:_MAX_RULES]
        self._note_troubles()
        with suppress(Refusal):  # a job that needs the ledger will say what is wrong with it
            self._file.write(run)

    def tell_time_left(self) -> None:
        """As soon as we know it, when it has changed much, and else now and then."""
        run = self._run
        now = time.monotonic()
        if run.ends is None:
            due = self._said == -math.inf and now - self._began >= _LEAST_PAUSE
        else:
            left = run.ends - now
            quiet = now - self._said
            due = abs(run.ends - self._said_end) > left / 4 or quiet > min(left / 5, _MOST_PAUSE)
            due = due and quiet >= _LEAST_PAUSE and left >= 1
        if due:
            self._said = now
            self._said_end = run.ends or math.inf
            self._messages.say(words.progress(run))

    def tell_of(self, order: Order, answer: Answer) -> None:
        if answer.done:
            text = f"`gpuslots {order.command}` was used. {' '.join(answer.done)}"
            self._journal.notice(text.removesuffix("."))
            self._messages.say(text)

    def close(self) -> None:
        if self._broker.pool_size:
            self._note_troubles()
        self._file.remove()

    def _note_troubles(self) -> None:
        machine = self._broker.machine
        labels = {gpu.uuid: gpu.label for gpu in machine.gpus}
        suspected = {u: f"GPU {labels[u]} is avoided: {why}" for u, why in self._failures.suspects.items()}
        before = self._troubles
        self._troubles = suspected | machine.lost
        for uuid in sorted(before.keys() ^ self._troubles.keys()):
            self._journal.notice(self._troubles.get(uuid, f"GPU {labels[uuid]} is in use again"))
