"""One admitted job, from its start to its entry in the history."""

import os
import signal
import threading
import time
from collections.abc import Callable, Iterable
from functools import partial

from ..broker.broker import Broker
from ..gpus.monitor import Monitor, Watch
from ..jobs import orphan
from ..jobs.causes import explain, shell_code
from ..jobs.environment import variables_of, without_gpus
from ..jobs.launcher import JobProcesses, Launcher
from ..jobs.output import Log, log_name
from ..jobs.supervised import Supervised
from ..model.gpu import in_words
from ..model.job import Failure, Job, Outcome
from ..model.lease import Lease
from ..model.messages import Messages
from ..model.text import duration, size
from ..report.words import what_happened
from . import internals
from .failures import Reruns
from .internals import Handle, Launch, QuietFailure
from .journal import Journal

Body = Callable[[Launch], None]


class Runner:
    def __init__(
        self,
        broker: Broker,
        journal: Journal,
        failures: Reruns,
        learn: Callable[[Job, Outcome], None],
        messages: Messages,
    ) -> None:
        self._broker = broker
        self._journal = journal
        self._failures = failures
        self._learn = learn
        self._messages = messages
        self.launcher = Launcher()
        self.monitor = Monitor(messages)
        self._running: dict[Job, JobProcesses] = {}
        self._watches: dict[Job, Watch] = {}
        self._unconfirmed: dict[Handle, tuple[Outcome, list[bytes]]] = {}  # Snakemake checks their outputs
        self._lock = threading.Lock()

    def run(self, job: Job, body: Body) -> None:
        """Runs in a worker thread, and raises what the job raises."""
        processes = JobProcesses(self.launcher, job, partial(self._started, job))
        with self._lock:
            if job.lease and job not in self._broker.files:  # it has just been dismissed
                raise QuietFailure
            self._running[job] = processes
        try:
            if job.lease:
                self._run_on_gpus(job, job.lease, processes, body)
            else:
                self._run_on_cpu(job, processes, body)
        finally:
            del self._running[job]
            self._watches.pop(job, None)

    def so_far(self, job: Job, seconds: float) -> Outcome:
        """What an admitted job has shown."""
        outcome = job.outcome(self._journal.now() - seconds)
        outcome.seconds = seconds
        if watch := self._watches.get(job):
            self.monitor.measure(watch, outcome)
        return outcome

    def dismiss(self, job: Job) -> None:
        """Snakemake is done with the job. It may never have run, or be part of a group that ended first."""
        with self._lock:
            if processes := self._running.get(job):
                processes.dismiss()
            else:
                self._broker.release(job)

    def cancel(self, job: Job) -> None:
        with self._lock:
            job.cancelled = True
            if processes := self._running.get(job):
                processes.cancel()

    def await_jobs(self) -> None:
        """In short sleeps. Linux may hand Ctrl-C to another thread, and it is handled only when we wake."""
        while self._running:
            time.sleep(0.05)

    def confirm(self, handles: Iterable[Handle], succeeded: bool) -> None:
        """A job whose command succeeded can still fail, by a missing output or in a group."""
        for handle in handles:
            if (found := self._unconfirmed.pop(handle, None)) and not succeeded:
                outcome, tails = found
                explain(outcome, tails, map(str, handle.log), Failure.ERROR)
                outcome.note = "Snakemake failed it afterwards, as for a missing output or a failed pipe"
                self._journal.record(outcome)

    def _started(self, job: Job, pid: int) -> None:
        if job.lease:
            self._broker.started(job, pid)
        else:
            self.monitor.cpu_jobs[job.label] = pid

    def _run_on_cpu(self, job: Job, processes: JobProcesses, body: Body) -> None:
        outcome = job.outcome(self._journal.now())
        processes.variables = without_gpus() if job.hidden else {}
        try:
            self._execute(body, processes, outcome)
        finally:
            self.monitor.cpu_jobs.pop(job.label, None)
            self._learn(job, outcome)
            self._journal.record(outcome)

    def _run_on_gpus(self, job: Job, lease: Lease, processes: JobProcesses, body: Body) -> None:
        broker = self._broker
        file = self._broker.files[job]
        where = in_words(job.gpus)
        share = f", with {lease.declared or size(job.share_mib)} of it" if job.share_mib else ""
        self._messages.say(f"{job.label} starts on {where}{share}")
        outcome = job.outcome(self._journal.now())
        processes.log = self._open_log(job, outcome)
        processes.locks = file.fds
        processes.variables = variables_of(job, broker.machine, broker.options)
        opening = self._journal.record(outcome)
        processes.orphan = orphan.instructions(
            file.path, broker.usage_dir(job), job.weight, opening, list(map(str, job.handle.log))
        )
        watch = self._watches[job] = self.monitor.watch(job, lease, file.save)
        try:
            self._execute(body, processes, outcome)
        finally:
            self.monitor.measure(watch, outcome)
            self.monitor.forget(watch)
            verdict = self._failures.judge(job, outcome, watch) if outcome.cause else None
            self._learn(job, outcome)
            self._journal.record(outcome)
            broker.release(job)  # not sooner: the next job's share depends on what this one showed
            if processes.log:
                processes.log.close(outcome)
            # Last, since printing may wait for a paused reader.
            self._messages.say(
                f"{job.label} {what_happened(outcome, f' on {where} after {outcome.seconds:.1f} s')}"
            )
            if job.handle in self._failures.to_repeat:
                self._messages.say(f"{job.label} {verdict}")
                raise QuietFailure
            if verdict:
                self._messages.error(f"{job.label} {verdict}")
            if outcome.cause and processes.log:
                self._messages.error(f"the output of {job.label} is in {outcome.log}")

    def _execute(self, body: Body, processes: JobProcesses, outcome: Outcome) -> None:
        began = time.monotonic()
        handle = processes.job.handle
        error = None
        try:
            with self.launcher.running(processes):
                body(processes.popen)
                if processes.job.cancelled:  # a trap may have exited with 0
                    raise QuietFailure
        except BaseException as raised:
            error = raised
            if processes.job.cancelled:
                raise QuietFailure from None
            raise
        finally:
            processes.await_end()
            outcome.seconds = round(time.monotonic() - began, 3)
            last = processes.last
            supervised = last if isinstance(last, Supervised) else None
            if supervised and supervised.returncode is None:  # Snakemake gave up on it half way
                supervised.terminate()
                supervised.wait()
            tails = supervised.tails if supervised else []
            outcome.exit_code = shell_code(getattr(last, "returncode", None) or 1) if error else 0
            # TERM is how Snakemake ends a service.
            if (
                handle.is_service
                and not processes.job.cancelled
                and outcome.exit_code == 128 + signal.SIGTERM
                and not getattr(last, "timed_out", 0)
            ):
                outcome.exit_code = 0
            if outcome.exit_code:
                if (
                    not getattr(last, "returncode", None) and not processes.job.cancelled
                ):  # no command failed, so Snakemake's error is all
                    tails = [str(error).encode(errors="replace")]
                explain(outcome, tails, map(str, handle.log), self._known_cause(processes, outcome))
            else:
                self._unconfirmed[handle] = outcome, tails

    def _known_cause(self, processes: JobProcesses, outcome: Outcome) -> Failure | None:
        last = processes.last
        if processes.job.cancelled:
            return Failure.CANCELLED
        if isinstance(last, Supervised) and last.timed_out:
            outcome.note = f"its limit was {duration(processes.job.time_limit or 0)}"
            return Failure.TIME_LIMIT
        if isinstance(last, Supervised) and last.lost:
            outcome.note = "its supervisor was killed, so we ended it"
            return Failure.SIGNAL
        # A job can die of Ctrl-C before we hear of it.
        if outcome.exit_code in (128 + signal.SIGINT, 128 + signal.SIGHUP):
            self.launcher.await_interrupt()
        ended = self.launcher.interrupts or getattr(last, "ended_by_us", False)
        return Failure.INTERRUPTED if ended else None

    def _open_log(self, job: Job, outcome: Outcome) -> Log | None:
        if not (folder := self._broker.options.log_dir):
            return None
        try:
            log = Log(path := os.path.join(folder, log_name(job.rule, job.wildcards)))
        except OSError as error:
            self._messages.warn(f"cannot write to {folder} ({error.strerror}), so jobs print here.")
            return None
        outcome.log = path
        log.begin(outcome, internals.command_of(job.handle))
        return log
