"""What a live run tells of itself: to its user, to `gpuslots status` and to its history."""

import math
import os
import time
from contextlib import suppress

from ..ledger.directory import LedgerError
from ..ledger.runs import RunFile
from ..model.job import State
from ..model.run import Kind, Run
from ..model.steering import Answer, Order
from ..processes.nesting import submitted_job
from ..report import words
from .engine import Engine
from .journal import Journal

# These bound the seconds between two lines on the time left.
_LEAST_PAUSE = 60
_MOST_PAUSE = 3600
_MAX_RULES = 5


class Bulletin:
    """It belongs to the engine's thread."""

    def __init__(self, engine: Engine, journal: Journal) -> None:
        self._engine = engine
        self._broker = engine.broker
        self._journal = journal
        self._file = RunFile(self._broker.ledger.directory, self._broker.me.run)
        self.run = Run(os.getpid(), "", job_id=submitted_job())
        self.tells_of_each_job = False  # If so, we tell the time left whenever a job is done.
        self._done_when_said = -1
        self._troubles: dict[str, str] = {}  # The keys are UUIDs.
        self._began = time.monotonic()
        self._last_said = -math.inf
        self._last_end_said = math.inf

    def publish(self) -> None:
        engine = self._engine
        run = self.run
        run.suspects = self._symptoms() | engine.reruns.suspects
        run.limit = self._broker.me.max_gpus
        run.jobs_done = engine.counts[State.DONE]
        run.jobs_running = engine.counts[State.RUNNING]
        run.jobs_total = engine.counts.total()
        run.ends = engine.progress.ends
        # A submitted job's rule ends in a digest of its directory.
        run.untimed = [rule.partition("#")[0] for rule in engine.progress.untimed[:_MAX_RULES]]
        self._note_troubles()
        with suppress(LedgerError):  # A job that needs the ledger will say what is wrong with it.
            self._file.write(run)

    def tell_time_left(self) -> None:
        now = time.monotonic()
        if self._journal.history and self._broker.pool_size and self._is_time_to_tell(now):
            self._last_said = now
            self._done_when_said = self.run.jobs_done
            self._last_end_said = self.run.ends or math.inf
            self._broker.messages.say(words.progress(self.run))

    def tell_of(self, order: Order, answer: Answer) -> None:
        if self.run.kind is Kind.QUEUE:  # An order may name the jobs of several directories.
            return
        text = f"`gpuslots {order.command}` was used. {' '.join(answer.done)}"
        self._journal.notice(text.rstrip("."))
        if self._journal.history:
            self._broker.messages.say(text)

    def close(self) -> None:
        self._note_troubles()
        self._file.remove()

    def _is_time_to_tell(self, now: float) -> bool:
        """We tell the time left as soon as we know it, when it has changed much, and else now and then."""
        ends = self.run.ends
        if ends is None:
            return self._last_said == -math.inf and now - self._began >= _LEAST_PAUSE
        if self.tells_of_each_job and self.run.jobs_running and self.run.jobs_done != self._done_when_said:
            return True
        left = ends - now
        quiet = now - self._last_said
        if quiet < _LEAST_PAUSE or left < 1:
            return False
        has_changed_much = abs(ends - self._last_end_said) > left / 4
        return has_changed_much or quiet > min(left / 5, _MOST_PAUSE)

    def _symptoms(self) -> dict[str, str]:
        if not self._broker.pool_size:
            return {}
        return {uuid: symptom.text for uuid, symptom in self._broker.machine.symptoms.items()}

    def _note_troubles(self) -> None:
        if not self._broker.pool_size:
            return
        machine = self._broker.machine
        labels = {gpu.uuid: gpu.label for gpu in machine.gpus}
        suspects = self._engine.reruns.suspects
        before = self._troubles
        self._troubles = {uuid: f"on GPU {labels[uuid]}, {text}" for uuid, text in self._symptoms().items()}
        self._troubles |= {uuid: f"GPU {labels[uuid]} is avoided: {why}" for uuid, why in suspects.items()}
        self._troubles |= {uuid: fault.text for uuid, fault in machine.faults.items()}
        for uuid in sorted(before.keys() ^ self._troubles.keys()):
            self._journal.notice(self._troubles.get(uuid, f"GPU {labels[uuid]} is in use again"))
