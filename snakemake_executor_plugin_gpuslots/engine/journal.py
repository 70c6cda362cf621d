"""What a run writes to its history, and what it tells its user of each job."""

import os
from collections.abc import Iterable, Mapping
from contextlib import suppress

import psutil

from ..broker.broker import Broker
from ..history.file import Entry, History, PastRun, wall_time
from ..model.errors import Refusal
from ..model.failure import STOPPED_BY_US, Failure
from ..model.job import GpuInfo, Job, Notice, Outcome, RunStart
from ..model.run import SHORT_ID
from ..model.terms import Terms
from ..model.text import counted, duration, some_of
from ..planning.queue import Task
from ..report.summary import gpu_time
from ..report.words import tally, what_happened, where

_MAX_REFUSALS = 10  # that one round prints
_MAX_NAMED = 20  # cancelled jobs, at the run's end


class Journal:
    """A part of the engine, on its thread."""

    def __init__(self, broker: Broker, history: History | None) -> None:
        """With no `history`, as for a single command, it records nothing and tells only what is unusual."""
        self.history = history
        self.end_files: str | None = None
        self.run = RunStart(0, os.getpid())  # until it begins
        self.rules: tuple[str, ...] = ()  # of a Snakefile
        self.sums_up = True  # at the run's end
        self._broker = broker
        self._messages = broker.messages
        self._is_open = False
        self._gpu_attempts: list[Outcome] = []
        self._unstarted: list[Outcome] = []
        self._cancelled: list[Job] = []
        self._skipped: list[Job] = []
        self._has_failures = False
        self._remarks: set[tuple[str, str]] = set()

    def begin(self) -> None:
        """Says nothing new unless GPUs have come into play since the last call."""
        broker = self._broker
        if self._is_open and (self.run.gpus or not broker.pool_size):
            return
        pool = broker.pool if broker.pool_size else []
        self._is_open = True
        self.run = RunStart(
            started=self.run.started or wall_time(),
            pid=os.getpid(),
            pid_started=psutil.Process().create_time(),
            gpus=tuple(GpuInfo(gpu.label, gpu.name, gpu.memory_mib) for gpu in pool),
            max_gpus=broker.caps.most or None,
            pretend=bool(pool) and broker.machine.pretend,
            lock_dir=broker.options.lock_dir,
            host=os.uname().nodename,
            terms=broker.options.terms,
            rules=self.rules,
            ram_mib=broker.ram.most_mib,
            end_files=self.end_files,
        )
        self._append(Entry(broker.me.run, begin=self.run))
        if pool and self.history:
            self._messages.say(f"{broker.machine.describe(pool)}, {self._slots_in_words()}")

    def started(self, outcome: Outcome) -> None:
        """The entry for its end will replace this one."""
        self._append(Entry(self._broker.me.run, job=outcome))

    def ended(self, job: Job, outcome: Outcome, verdict: str | None) -> None:
        self._append(Entry(self._broker.me.run, job=outcome))
        self._has_failures |= outcome.cause not in (None, *STOPPED_BY_US)
        if not self.history:
            return
        if not outcome.gpus:
            if outcome.note:  # Snakemake tells of an ordinary failure.
                self._messages.say(f"{job.title} {what_happened(outcome)}")
            if verdict:
                self._messages.say(f"{job.title} {verdict}")
            return
        self._gpu_attempts.append(outcome)
        self._messages.say(
            f"{job.label} {what_happened(outcome, f'{where(outcome)} after {outcome.seconds:.1f} s')}"
        )
        if job.setbacks.reruns_for_free:
            self._messages.say(f"{job.label} {verdict or 'will run again.'}")
            return
        if verdict:
            self._messages.error(f"{job.label} {verdict}")
        if outcome.log and outcome.cause not in (None, Failure.REQUEUED):
            self._messages.error(f"the output of {job.label} is in {outcome.log}")

    def remark(self, job: Job, text: str, fix: str) -> None:
        """Tell of something that we have done about a job. The fix is named once for each rule."""
        is_new = (job.rule, fix) not in self._remarks
        self._remarks.add((job.rule, fix))
        whole = f"{job.title} {text}" + (f". {fix}" if fix and is_new else "")
        self._messages.say(f"{whole}.")
        if is_new:
            self.notice(whole, job.id)

    def notice(self, text: str, job_id: int | None = None) -> None:
        self._append(Entry(self._broker.me.run, notice=Notice(wall_time(), text, job_id)))

    def tell_of_refusals(self, reasons: Iterable[str]) -> None:
        distinct = list(dict.fromkeys(reasons))
        for reason in distinct[:_MAX_REFUSALS]:
            self._messages.error(reason)
        if more := distinct[_MAX_REFUSALS:]:
            self._messages.error(f"and {len(more)} more: see `gpuslots report --failed`.")

    def outcome_of_unstarted(self, job: Job, task: Task | None, cause: Failure | None) -> Outcome:
        """`task` is the one in which it has waited."""
        outcome = job.outcome(wall_time())
        outcome.cause = cause
        if task:
            outcome.waits = task.waits
            outcome.waited_for = task.waited_for
        return outcome

    def never_started(self, outcomes: Mapping[Job, Outcome]) -> None:
        if not outcomes:
            return
        self.begin()
        self._append(*(Entry(self._broker.me.run, unstarted=outcome) for outcome in outcomes.values()))
        for job, outcome in outcomes.items():
            if job.spec.request or outcome.cause is Failure.ERROR:  # one that was refused may have no request
                self._unstarted.append(outcome)

    def cancelled(self, jobs: list[Job], skipped: list[Job]) -> None:
        self.never_started({job: job.outcome(wall_time()) for job in skipped})
        self._cancelled += jobs
        self._skipped += skipped

    def tell_of_leftovers(self) -> None:
        with suppress(Refusal):
            for lease in self._broker.snapshot().everything:
                if lease.left_pid and lease.run == self._broker.me.run:
                    keeps = ", and keeps its GPUs while it works" if lease.parts else ""
                    self._messages.say(
                        f"PID {lease.left_pid}, left by {lease.label}, is still running{keeps}. "
                        f"`gpuslots cancel {lease.left_pid}` ends it."
                    )

    def end(self) -> None:
        if not self._is_open or not self.history:
            return
        self._is_open = False
        now = wall_time()
        self._append(Entry(self._broker.me.run, end=now))
        if not self.sums_up:
            return
        if self._gpu_attempts or self._unstarted:
            self._sum_up(PastRun(self.run, self._gpu_attempts, self._unstarted, now, "ended"))
        for what, jobs in (("cancelled", self._cancelled), ("skipped for that", self._skipped)):
            if jobs:
                self._messages.error(f"{what}: {some_of([job.label for job in jobs], _MAX_NAMED)}.")

    def _append(self, *entries: Entry) -> None:
        if self.history:
            self.history.append(*entries)

    def _slots_in_words(self) -> str:
        slots = self._broker.options.jobs_per_gpu
        text = f"{counted(slots, 'slot')} each" if slots else "slots as jobs turn out to need"
        return f"{text}, at most {self.run.max_gpus} at a time" if self.run.max_gpus else text

    def _sum_up(self, run: PastRun) -> None:
        seconds, used, idle = gpu_time(run)
        gpus = min(len(self.run.gpus), self.run.max_gpus or len(self.run.gpus))
        jobs = counted(len(run.last_attempts), "GPU job")
        self._messages.say(f"{jobs} in {duration(seconds)}: {tally(run)}.")
        use = f"this run used {used / (used + idle or 1):.0%} of the time of {counted(gpus, 'GPU')}."
        report = "gpuslots report"
        if self.run.terms is Terms.COMMAND:  # several batches may run in one directory
            report += f" --run {self._broker.me.run[:SHORT_ID]}"
        if self._has_failures:
            self._messages.say(f"{use} Run `{report} --failed` here to see why jobs failed.")
        else:
            self._messages.say(f"{use} Run `{report}` here to see where it went and what to declare.")
