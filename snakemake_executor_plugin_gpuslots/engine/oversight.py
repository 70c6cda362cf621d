"""Steps in when a running job strays onto another GPU, hangs, or must give way."""

import math
from collections.abc import Mapping, Sequence
from contextlib import suppress

from ..gpus.backend import GpuProcess
from ..gpus.owners import Outsider
from ..model.errors import Refusal
from ..model.failure import Failure
from ..model.gpu import Gpu
from ..model.lease import HANG_SECONDS, MOST_GRACE
from ..model.state import State
from ..model.text import duration
from .attempt import MAY_HANG, Attempt
from .engine import Engine
from .journal import Journal
from .watch import Watch


class Oversight:
    """It may stop an attempt, and leaves the job's state to the engine. It belongs to the engine's thread."""

    def __init__(self, engine: Engine, journal: Journal) -> None:
        self._engine = engine
        self._journal = journal

    def strayed(self, watch: Watch, seen: Mapping[Gpu, Sequence[GpuProcess]]) -> None:
        engine = self._engine
        attempt = self._attempt_of(watch)
        if not attempt or attempt.stopped_for or engine.interrupts:
            return
        # Without a ledger, we cannot tell whose GPUs those are.
        with suppress(Refusal), engine.learning(watch.job.rule):
            if remark := engine.strays.act(attempt, seen):
                engine.remark(attempt, remark)

    def visited(self, watch: Watch, gpu: Gpu, visitor: Outsider) -> None:
        attempt = self._attempt_of(watch)
        with suppress(Refusal):
            if attempt and (remark := self._engine.strays.name_visitor(attempt, gpu, visitor)):
                self._engine.remark(attempt, remark)

    def give_way(self) -> None:
        """Requeue the preemptible jobs that a waiter has named, and show which jobs are stopping."""
        engine = self._engine
        named = [job for job in engine.rounds.asked_to_give_way() if not engine.attempts[job].stopped_for]
        for job in engine.requeue(named, MOST_GRACE):
            engine.broker.messages.say(f"{job.label} gives way to another job, and will start again.")
        for attempt in engine.attempts.values():
            attempt.tell_if_stopping()

    def watch_for_hangs(self) -> None:
        flag = self._engine.broker.options.flag("idle_limit")
        for job, attempt in self._engine.attempts.items():
            quiet = attempt.watch.quiet_seconds if attempt.watch and job.state is State.RUNNING else 0
            if quiet >= (job.spec.idle_limit or math.inf) and not attempt.stopped_for:
                attempt.outcome.add_note(f"its GPUs were idle and it printed nothing for {duration(quiet)}")
                attempt.stop(Failure.IDLE_LIMIT)
            if quiet >= HANG_SECONDS and not attempt.may_hang:
                self._journal.remark(job, MAY_HANG, f"{flag} would end it")
            attempt.may_hang = quiet >= HANG_SECONDS

    def _attempt_of(self, watch: Watch) -> Attempt | None:
        """The monitor's news may come after the attempt that it is about has ended."""
        attempt = self._engine.attempts.get(watch.job)
        return attempt if attempt and attempt.watch is watch and attempt.outcome.seconds is None else None
