"""This run's entries in the history, and the lines that open and close it."""

import os
import time

import psutil

from ..broker.broker import Broker
from ..history.file import History, Line
from ..history.summary import failed, summarise
from ..model.job import GpuInfo, Outcome, RunStart
from ..model.messages import Messages
from ..model.text import counted, duration


class Journal:
    def __init__(self, broker: Broker, history: History, messages: Messages) -> None:
        self._broker, self._history, self._messages = broker, history, messages
        self._run: RunStart | None = None
        self._jobs: list[Outcome] = []

    def begin(self) -> None:
        """Says nothing new unless GPUs have come into play since the last call."""
        broker, options = self._broker, self._broker.options
        if self._run and (self._run.gpus or not broker.pool_size):
            return
        pool = broker.pool if broker.pool_size else []
        self._run = RunStart(
            self._run.started if self._run else time.time(),
            os.getpid(),
            psutil.Process().create_time(),
            tuple(GpuInfo(gpu.label, gpu.name, gpu.memory_mib) for gpu in pool),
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
            self._messages.say(f"{broker.machine.describe(pool)}, {slots}{limit}")

    def record(self, outcome: Outcome) -> None:
        self._history.append(Line(self._broker.me.run, job=outcome))
        if outcome.gpus and outcome.seconds is not None:
            self._jobs.append(outcome)

    def end(self) -> None:
        run, self._run, now = self._run, None, time.time()
        if run is None:
            return
        self._history.append(Line(self._broker.me.run, end=now))
        if self._jobs:
            summary = summarise(run, self._jobs, now)
            busy = summary.gpu_seconds_used / (summary.gpu_seconds_used + summary.gpu_seconds_idle or 1)
            self._messages.say(
                f"{counted(len(self._jobs), 'GPU job')} ({sum(map(failed, self._jobs))} failed) in "
                f"{duration(summary.seconds)} held {counted(self._broker.pool_size, 'GPU')} "
                f"{busy:.0%} of the time."
            )
            self._messages.say("run `gpuslots report` here to see where the time went and what to declare.")
