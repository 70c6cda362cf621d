"""This run's entries in the history, and the lines that open and close it."""

import os
import time

from ..host import processes
from ..host.broker import Broker
from ..host.history import History, Line
from ..policy.outcome import CardInfo, Outcome, RunStart
from ..policy.summary import failed, summarise
from ..policy.text import counted, duration
from .voice import Voice


class Journal:
    def __init__(self, broker: Broker, history: History, voice: Voice) -> None:
        self._broker, self._history, self._voice = broker, history, voice
        self._run: RunStart | None = None
        self._jobs: list[Outcome] = []

    def begin(self) -> None:
        """Says nothing new unless cards have come into play since the last call."""
        broker, options = self._broker, self._broker.options
        if self._run and (self._run.cards or not broker.pool_size):
            return
        pool = broker.pool if broker.pool_size else []
        self._run = RunStart(
            self._run.started if self._run else time.time(),
            os.getpid(),
            processes.started_at(os.getpid()),
            tuple(CardInfo(device.label, device.name, device.memory_mib) for device in pool),
            options.max_gpus,
            bool(pool) and broker.machine.pretend,
        )
        self._history.append(Line(broker.me.run, begin=self._run))
        if pool:
            slots = (
                f"{counted(options.jobs_per_gpu, 'slot')} each"
                if options.jobs_per_gpu
                else "slots as jobs turn out to need"
            )
            limit = f", at most {options.max_gpus} at a time" if options.max_gpus else ""
            self._voice.say(f"{broker.machine.describe(pool)}, {slots}{limit}")

    def record(self, outcome: Outcome) -> None:
        self._history.append(Line(self._broker.me.run, job=outcome))
        if outcome.cards and outcome.seconds is not None:
            self._jobs.append(outcome)

    def end(self) -> None:
        run, self._run, now = self._run, None, time.time()
        if run is None:
            return
        self._history.append(Line(self._broker.me.run, end=now))
        if self._jobs:
            summary = summarise(run, self._jobs, now)
            busy = summary.card_seconds_used / (summary.card_seconds_used + summary.card_seconds_idle or 1)
            self._voice.say(
                f"{counted(len(self._jobs), 'GPU job')} ({sum(map(failed, self._jobs))} failed) in "
                f"{duration(summary.seconds)} held {counted(self._broker.pool_size, 'card')} "
                f"{busy:.0%} of the time."
            )
            self._voice.say("run `gpuslots report` here to see where the time went and what to declare.")
