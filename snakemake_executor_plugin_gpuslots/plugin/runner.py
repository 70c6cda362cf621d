"""One admitted job, from its start to its entry in the history."""

import os
import signal
import time
from collections.abc import Callable

from ..broker.broker import Broker
from ..gpus.monitor import Monitor
from ..jobs.environment import variables_of, without_gpus
from ..jobs.launcher import JobProcesses, Launcher
from ..jobs.output import Output, log_name, ran_out_of_memory
from ..model.gpu import in_words
from ..model.job import Job, Outcome
from ..model.lease import Lease
from ..model.messages import Messages
from ..model.text import size
from . import internals
from .failures import Failures
from .internals import Launch
from .journal import Journal

Body = Callable[[Launch], None]


class Runner:
    def __init__(
        self,
        broker: Broker,
        journal: Journal,
        failures: Failures,
        learn: Callable[[Outcome], None],
        messages: Messages,
    ) -> None:
        self._broker, self._journal, self._failures = broker, journal, failures
        self._learn, self._messages = learn, messages
        self.launcher, self.monitor = Launcher(), Monitor(messages)

    def run(self, job: Job, body: Body) -> None:
        """Runs in a worker thread, and raises what the job raises."""
        outcome = Outcome(job.rule, job.wildcards, time.time(), waits=job.waits or {}, runtime=job.runtime)
        try:
            if job.lease:
                self._run_on_gpus(job, job.lease, outcome, body)
            else:
                self._run_on_cpu(job, outcome, body)
        finally:
            self._journal.record(outcome)

    def _run_on_cpu(self, job: Job, outcome: Outcome, body: Body) -> None:
        variables, watched = without_gpus() if job.hidden else {}, self.monitor.cpu_jobs
        try:
            with self.launcher.job(
                job, variables, (), None, lambda pid: watched.update({job.label: pid})
            ) as own:
                _execute(body, own, outcome)
        finally:
            watched.pop(job.label, None)
            self._learn(outcome)

    def _run_on_gpus(self, job: Job, lease: Lease, outcome: Outcome, body: Body) -> None:
        broker, where = self._broker, in_words(job.gpus)
        outcome.gpus, outcome.booked_mib = [gpu.label for gpu in job.gpus], job.share_mib
        share = f", with {lease.declared or size(job.share_mib)} of it" if job.share_mib else ""
        output = self._output(job, outcome)
        self._messages.say(f"{job.label} starts on {where}{share}")
        self._journal.record(outcome)
        watch = self.monitor.watch(job, lease)
        variables, fds = variables_of(job, broker.machine, broker.options), broker.files[job].fds
        try:
            with self.launcher.job(job, variables, fds, output, lambda pid: broker.started(job, pid)) as own:
                _execute(body, own, outcome)
        finally:
            self.monitor.forget(watch)
            outcome.peak_mib, outcome.utilisation, outcome.shared = (
                watch.peak_mib,
                watch.utilisation,
                watch.shared,
            )
            if job.handle.is_service and outcome.exit_code == 128 + signal.SIGTERM:
                outcome.exit_code = 0  # that is how Snakemake ends a service
            if failed := outcome.exit_code and not self.launcher.stopping:
                tail = output.tail() if output else b""
                outcome.out_of_memory = ran_out_of_memory(tail, map(str, job.handle.log))
            self._learn(outcome)
            broker.release(job)  # not sooner: the next job's share depends on what this one showed
            seconds = f"{outcome.seconds or 0:.1f}"
            if output:
                output.close({"exit code": str(outcome.exit_code), "seconds": seconds})
            result = f"failed with exit code {outcome.exit_code}" if outcome.exit_code else "finished"
            self._messages.say(f"{job.label} {result} on {where} after {seconds} s")
            if failed and self._failures.judge(job, outcome, watch, output.log if output else None):
                raise internals.QuietFailure

    def _output(self, job: Job, outcome: Outcome) -> Output | None:
        """Output is copied only where something depends on it: a terminal is better than a pipe."""
        options = self._broker.options
        if options.log_dir:
            header = {
                "rule": job.rule,
                "wildcards": ", ".join(f"{name}={value}" for name, value in job.wildcards.items()),
                "cards": ",".join(outcome.gpus),
                "command": internals.command_of(job.handle).strip(),
            }
            try:
                return Output(os.path.join(options.log_dir, log_name(job.rule, job.wildcards)), header)
            except OSError as error:
                self._messages.warn(
                    f"cannot write to {options.log_dir} ({error.strerror}), so jobs print here."
                )
        return Output(None, {}) if job.share_mib is not None or options.jobs_per_gpu is None else None


def _execute(body: Body, processes: JobProcesses, outcome: Outcome) -> None:
    try:
        body(processes.popen)
        outcome.exit_code = 0
    except BaseException:
        outcome.exit_code = processes.failure_code
        raise
    finally:
        outcome.seconds = round(max(0, time.time() - outcome.started), 3)
