"""This run's entries in the history, and the lines that open and close it."""

import os
import time

import psutil
from msgspec.structs import replace

from ..broker.broker import Broker
from ..history.file import Entry, History, PastRun
from ..model.job import Failure, GpuInfo, Job, Notice, Outcome, RunStart
from ..model.messages import Messages
from ..model.text import counted, duration, some_of
from ..report.summary import gpu_time
from ..report.words import tally


class Journal:
    def __init__(self, broker: Broker, history: History, messages: Messages) -> None:
        self._broker = broker
        self._history = history
        self._messages = messages
        self.run = RunStart(0, os.getpid())  # until it begins
        self._open = False
        self._jobs: dict[tuple[str, float], Outcome] = {}  # on GPUs
        self._unstarted: list[Outcome] = []
        self._cancelled: list[Job] = []
        self._skipped: list[Job] = []
        self._failed = False
        self._offset = time.time() - time.monotonic()

    def now(self) -> float:
        """The time of day, but free of any step that the clock has made since the run began."""
        return time.monotonic() + self._offset

    def begin(self) -> None:
        """Says nothing new unless GPUs have come into play since the last call."""
        broker = self._broker
        options = self._broker.options
        if self._open and (self.run.gpus or not broker.pool_size):
            return
        pool = broker.pool if broker.pool_size else []
        self._open = True
        self.run = RunStart(
            self.run.started or self.now(),
            os.getpid(),
            psutil.Process().create_time(),
            tuple(GpuInfo(gpu.label, gpu.name, gpu.memory_mib) for gpu in pool),
            broker.caps.most or None,
            bool(pool) and broker.machine.pretend,
            options.lock_dir,
        )
        self._history.append(Entry(broker.me.run, begin=self.run))
        if pool:
            slots = (
                f"{counted(options.jobs_per_gpu, 'slot')} each"
                if options.jobs_per_gpu
                else "slots as jobs turn out to need"
            )
            limit = f", at most {self.run.max_gpus} at a time" if self.run.max_gpus else ""
            self._messages.say(f"{broker.machine.describe(pool)}, {slots}{limit}")

    def record(self, outcome: Outcome) -> Entry:
        """A later line for the same attempt replaces the earlier one."""
        self._history.append(line := Entry(self._broker.me.run, job=outcome))
        if outcome.gpus:
            self._jobs[outcome.label, outcome.started] = outcome
        self._failed |= outcome.cause not in (None, Failure.INTERRUPTED, Failure.CANCELLED)
        return line

    def notice(self, text: str) -> None:
        self._history.append(Entry(self._broker.me.run, notice=Notice(self.now(), text)))

    def never_started(self, jobs: list[Job], cause: Failure | None = None, note: str | None = None) -> None:
        outcomes = [replace(job.outcome(self.now()), cause=cause, note=note) for job in jobs]
        self._history.append(*(Entry(self._broker.me.run, unstarted=outcome) for outcome in outcomes))
        # A job that was refused has no request yet.
        self._unstarted += (
            own for own, job in zip(outcomes, jobs, strict=True) if job.request or cause is Failure.ERROR
        )

    def cancelled(self, running: list[Job], waiting: list[Job], skipped: list[Job]) -> None:
        self.never_started(waiting, Failure.CANCELLED)
        self.never_started(skipped)
        self._cancelled += running + waiting
        self._skipped += skipped

    def end(self) -> None:
        if not self._open:
            return
        self._open = False
        now = self.now()
        self._history.append(Entry(self._broker.me.run, end=now))
        if self._jobs or self._unstarted:
            run = PastRun(self.run, list(self._jobs.values()), self._unstarted, now, "ended")
            seconds, used, idle = gpu_time(run)
            gpus = min(len(self.run.gpus), self.run.max_gpus or len(self.run.gpus))
            busy = used / (used + idle or 1)
            self._messages.say(
                f"{counted(len(run.last_attempts), 'GPU job')} in {duration(seconds)} held "
                f"{counted(gpus, 'GPU')} {busy:.0%} of the time: {tally(run)}."
            )
            self._messages.say(
                "run `gpuslots report --failed` here to see why jobs failed."
                if self._failed
                else "run `gpuslots report` here to see where the time went and what to declare."
            )
        for what, jobs in (("cancelled", self._cancelled), ("skipped for that", self._skipped)):
            if jobs:
                self._messages.error(f"{what}: {some_of([job.label for job in jobs], 20)}.")
