"""One call of a batch: the jobs of a recipe that are not done, on the engine."""

import gc
import os
import signal
import tempfile
import threading
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from ..broker.broker import Broker
from ..engine.attempt import Attempt
from ..engine.front_end import Offer
from ..model.errors import Refusal
from ..model.job import Job, Outcome, Spec, State
from ..model.text import job_label, plain
from ..planning.queue import CORES, Rank
from ..processes.end_file import EndFile
from ..processes.output import output_key
from ..recipes import Recipe
from .batch_folder import BatchFolder
from .front_end import Command, CommandFrontEnd
from .submission import Asked

_TEMPORARY_FOLDER_VARIABLES = ("TMPDIR", "TMP", "TEMPDIR", "TEMP")  # Snakemake sets these too.


class Pace(NamedTuple):
    cores: int
    threads: int  # Each job gets this many.


class Batch(CommandFrontEnd):
    """The engine's front end for a batch. A job's `handle` is its name in the recipe."""

    def __init__(self, recipe: Recipe, folder: BatchFolder, broker: Broker, pace: Pace, asked: Asked) -> None:
        super().__init__(broker, folder.history, most_jobs=pace.cores)
        self.loop.journal.end_files = folder.end_files
        self._asked = asked
        self.engine.capacity = {CORES: pace.cores}
        self.failures: dict[Job, Outcome] = {}  # It has the cancelled jobs too.
        self._recipe = recipe
        self._folder = folder
        self._needs = ((CORES, pace.threads),)
        self._serials: dict[Job, int] = {}
        self._end_files: dict[Job, EndFile] = {}
        self._done_by_others: set[Job] = set()
        self._is_over = threading.Event()
        self._environment = {
            **os.environ,
            **dict.fromkeys(_TEMPORARY_FOLDER_VARIABLES, tempfile.gettempdir()),
        }

    def run(self, names: list[str], rule: str, spec: Spec) -> bool:
        """Run these jobs, and tell whether all are done. Only the main thread may call this."""
        self._serials = {self._job(name, rule, spec): -number for number, name in enumerate(names)}
        self.loop.bulletin.tells_of_each_job = True
        self._take_over_signals()
        self.loop.start(self._asked.label or Path.cwd().name, ["."])
        self.loop.inbox.post(self._begin)
        while not self._is_over.wait(0.05):  # Python handles a signal only when this thread wakes.
            pass
        self.loop.close(unstarted=lambda attempt: False)
        return self.engine.counts[State.DONE] == len(names)

    def next_round(self) -> None:
        try:
            super().next_round()
        finally:
            if not self.engine.attempts and (self.engine.stopping or not self.engine.jobs):
                self._is_over.set()

    def prepare(self, attempt: Attempt) -> Command | None:
        job = attempt.job
        log = f"{self._recipe.logdir}/{self._recipe.jobs[job.handle].log_name}.log"
        try:
            if not self._folder.await_earlier_start(job.handle):
                return None
            if self._folder.is_done(job.handle):
                self._done_by_others.add(job)
                return None
            os.makedirs(os.path.dirname(log), exist_ok=True)
            self._end_files[job] = self._folder.begin(job.handle)
        except OSError as error:
            raise self._cannot_write(error) from None
        script = f"set -eo pipefail\n{self._recipe.jobs[job.handle].script(self._recipe.prologue)}"
        return Command(
            ["bash", "-c", script],
            self._environment,
            log,
            self._end_files[job],
            {"overrides": self._asked.assignments},
            results=[self._folder.output(job.handle)],
        )

    def judge(self, attempt: Attempt, exited_well: bool) -> bool:
        job = attempt.job
        if job in self._done_by_others:
            return True
        if job not in self._end_files:
            return False
        try:
            self._folder.end(job.handle, exited_well)
        except OSError as error:
            raise self._cannot_write(error) from None
        finally:
            self._end_files.pop(job).remove()
        return exited_well

    def returned(self, attempt: Attempt) -> None:
        self.engine.offer([self._offer(attempt.job)])

    def settled(self, job: Job, outcome: Outcome | None) -> None:
        if outcome and job.state in (State.FAILED, State.CANCELLED):
            self.failures[job] = outcome
            if outcome.seconds is None and not self.engine.counts[State.WAITING]:
                self.wake()  # No attempt's end will wake us.

    def _begin(self) -> None:
        self.engine.offer(map(self._offer, reversed(self._serials)))  # The queue grows fastest at its head.
        gc.freeze()
        gc.enable()
        self.next_round()

    def _offer(self, job: Job) -> Offer:
        return Offer({job: job.spec}, self._needs, Rank(serial=self._serials[job]))

    def _job(self, name: str, rule: str, spec: Spec) -> Job:
        recipe = self._recipe
        key = output_key([os.path.abspath(self._folder.output(name))])
        return Job(
            rule,
            recipe.wildcards(name),
            replace(spec, output_key=key, command=recipe.shown(name)),
            handle=name,
            command=recipe.shown(name),
            public_label=job_label(rule, recipe.jobs[name].public),
        )

    def _cannot_write(self, error: OSError) -> Refusal:
        return Refusal(f"cannot write {plain(str(error.filename or self._folder.path))}: {error.strerror}")

    def _take_over_signals(self) -> None:
        """Answer signals as a workflow does. What the user ignores, as by nohup, stays ignored."""
        signal.signal(signal.SIGCHLD, signal.SIG_DFL)
        signal.signal(signal.SIGTERM, lambda *_: self.stop())
        for number in (signal.SIGINT, signal.SIGHUP):
            if signal.getsignal(number) != signal.SIG_IGN:
                signal.signal(number, self._interrupt)
        self.loop.take_over_hangups()

    def _interrupt(self, number: int, frame: object) -> None:
        self.loop.interrupt(number)
        self.wake()
