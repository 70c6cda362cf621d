"""One admitted job, from its start to its entry in the history."""

import os
import signal
import time
from collections.abc import Callable
from contextlib import suppress

from ..host.broker import Broker
from ..host.environment import for_containers_too, variables_of
from ..host.lease import Lease
from ..host.monitor import Monitor, Watch
from ..policy.device import in_words
from ..policy.errors import Refusal
from ..policy.outcome import Outcome
from ..policy.text import size
from . import internals
from .admission import Admission, Pass
from .internals import Job, Launch
from .journal import Journal
from .launcher import JobProcesses, Launcher
from .output import Output, log_name, ran_out_of_memory
from .voice import Voice

Body = Callable[[Launch], None]


class Runner:
    def __init__(self, broker: Broker, admission: Admission, journal: Journal, voice: Voice) -> None:
        self._broker, self._admission, self._journal, self._voice = broker, admission, journal, voice
        self.launcher, self.monitor = Launcher(), Monitor(voice.warn)
        self.diagnoses: dict[Job, str] = {}  # to print with Snakemake's error
        self.to_repeat: set[Job] = set()

    def run(self, job: Job, admitted: Pass, body: Body) -> None:
        """Runs in a worker thread, and raises what the job raises."""
        lease, demand = admitted.lease, admitted.demand
        wildcards = {name: str(value) for name, value in (job.wildcards_dict or {}).items()}
        outcome = Outcome(
            job.rule.name, wildcards, time.time(), waits=admitted.task.waits, runtime=demand.runtime
        )
        try:
            if lease:
                self._run_on_cards(job, lease, demand.auto, outcome, body)
            else:
                self._run_on_cpu(demand.hidden, outcome, body)
        finally:
            self._journal.record(outcome)

    def _run_on_cpu(self, hidden: bool, outcome: Outcome, body: Body) -> None:
        variables = for_containers_too({"CUDA_VISIBLE_DEVICES": ""}) if hidden else {}
        watched, label = self.monitor.cpu_jobs, outcome.label
        try:
            with self.launcher.job(
                variables, None, None, lambda pid: watched.update({label: pid})
            ) as processes:
                _execute(body, processes, outcome)
        finally:
            watched.pop(label, None)
            self._admission.learn(outcome)

    def _run_on_cards(self, job: Job, lease: Lease, auto: bool, outcome: Outcome, body: Body) -> None:
        broker = self._broker
        outcome.cards, outcome.booked_mib = [device.label for device in lease.devices], lease.memory_mib
        where = in_words(lease.devices)
        share = f", with {size(lease.memory_mib)} of it" if lease.memory_mib else ""
        output = self._output(job, lease, outcome)
        self._voice.say(f"{outcome.label} starts on {where}{share}")
        self._journal.record(outcome)
        watch = self.monitor.watch(lease)
        # While `auto` learns, a framework that takes all it can would hide the job's real need.
        variables = variables_of(lease, broker.machine, growing=auto)
        try:
            with self.launcher.job(
                variables, lease, output, lambda pid: broker.started(lease, pid)
            ) as processes:
                _execute(body, processes, outcome)
        finally:
            try:
                self._learn(job, outcome, watch, output)
            finally:
                broker.release(lease)  # not sooner: the next job's share depends on what this one showed
            seconds = f"{outcome.seconds or 0:.1f}"
            if output:
                output.close({"exit code": str(outcome.exit_code), "seconds": seconds})
            result = f"failed with exit code {outcome.exit_code}" if outcome.exit_code else "finished"
            self._voice.say(f"{outcome.label} {result} on {where} after {seconds} s")
            if outcome.exit_code and not self.launcher.stopping:
                self._diagnose(job, outcome, watch, output)

    def _learn(self, job: Job, outcome: Outcome, watch: Watch, output: Output | None) -> None:
        self.monitor.forget(watch)
        outcome.peak_mib, outcome.utilisation = watch.peak_mib, watch.utilisation
        outcome.shared = watch.shared
        if job.is_service and outcome.exit_code == 128 + signal.SIGTERM:
            outcome.exit_code = 0  # that is how Snakemake ends a service
        if outcome.exit_code and not self.launcher.stopping:
            outcome.out_of_memory = ran_out_of_memory(output.tail() if output else b"", map(str, job.log))
        self._admission.learn(outcome)

    def _output(self, job: Job, lease: Lease, outcome: Outcome) -> Output | None:
        """Output is copied only where something depends on it: a terminal is better than a pipe."""
        options = self._broker.options
        if options.log_dir:
            header = {
                "rule": outcome.rule,
                "wildcards": ", ".join(f"{name}={value}" for name, value in outcome.wildcards.items()),
                "cards": ",".join(outcome.cards),
                "command": internals.command_of(job).strip(),
            }
            try:
                return Output(
                    os.path.join(options.log_dir, log_name(outcome.rule, outcome.wildcards)), header
                )
            except OSError as error:
                self._voice.warn(f"cannot write to {options.log_dir} ({error.strerror}), so jobs print here.")
        return Output(None, {}) if lease.memory_mib is not None or options.jobs_per_gpu is None else None

    def _diagnose(self, job: Job, outcome: Outcome, watch: Watch, output: Output | None) -> None:
        label, notes = outcome.label, []
        if outcome.out_of_memory and watch.crowded:
            self._voice.say(
                f"{label} ran out of memory on a card that auto had shared, and will run again alone"
            )
            self._admission.alone.add(job)
            self.to_repeat.add(job)
            raise internals.RunAgain
        if outcome.out_of_memory:
            with suppress(Refusal):
                watch.greedy |= self._broker.greedy_neighbours(watch.lease)
            notes.append(f"{label} ran out of GPU memory {_circumstances(watch)}")
        if output and output.log:
            notes.append(f"The output of {label} is in {output.log}")
        self.diagnoses[job] = " ".join(notes)


def _execute(body: Body, processes: JobProcesses, outcome: Outcome) -> None:
    try:
        body(processes.popen)
        outcome.exit_code = 0
    except BaseException:
        outcome.exit_code = processes.failure_code
        raise
    finally:
        outcome.seconds = round(max(0, time.time() - outcome.started), 3)


def _circumstances(watch: Watch) -> str:
    if watch.greedy:
        greedy = ", ".join(sorted(watch.greedy))
        return f"while {greedy} exceeded its share of the card. Raise that job's gpu_mem."
    if watch.shared:
        return "on a shared card. Raise its gpu_mem, or give it a card of its own with jobs_per_gpu=1."
    return "while alone on its card. It needs a smaller batch or model, or a larger card."
