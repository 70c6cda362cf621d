"""One admitted job, from its first process to its entry in the history."""

import os
import subprocess
import threading
import time
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from ..host import processes
from ..host.broker import Broker
from ..host.environment import for_containers_too
from ..host.lease import Lease
from ..host.monitor import Monitor, Watch
from ..policy.device import labels
from ..policy.errors import Refusal
from ..policy.outcome import Outcome
from ..policy.text import size
from . import internals
from .admission import Admission, Pass
from .internals import Job, Launch
from .journal import Journal
from .output import Output, log_name, ran_out_of_memory
from .voice import Voice

# Ctrl-C reaches the jobs too, so a job's shell may be gone a moment before we hear of it.
_JUST_ENDED_SECONDS = 2


class Runner:
    def __init__(self, broker: Broker, admission: Admission, journal: Journal, voice: Voice) -> None:
        self._broker, self._admission, self._journal, self._voice = broker, admission, journal, voice
        self.diagnoses: dict[Job, str] = {}  # to print with Snakemake's error
        self.to_repeat: set[Job] = set()
        self._monitor: Monitor | None = None
        self._lock = threading.Lock()
        self._running: set[processes.Tree] = set()
        self._ended: deque[tuple[float, processes.Tree]] = deque(maxlen=256)
        self._stopping = False
        self._stopped = threading.Event()

    def run(self, job: Job, admitted: Pass, body: Callable[[Launch], None]) -> None:
        """Runs in a worker thread, and raises what the job raises."""
        lease, demand = admitted.lease, admitted.demand
        wildcards = {name: str(value) for name, value in (job.wildcards_dict or {}).items()}
        outcome = Outcome(
            job.rule.name, wildcards, time.time(), waits=admitted.task.waits, runtime=demand.runtime
        )
        tree = processes.Tree(lease.id if lease else None)
        with self._lock:
            self._running.add(tree)
        try:
            if lease:
                self._run_on_cards(job, lease, demand.auto, outcome, tree, body)
            else:
                hiding = for_containers_too({"CUDA_VISIBLE_DEVICES": ""}) if demand.hidden else {}
                self._execute(body, outcome, tree, hiding)
        finally:
            if lease:
                self._broker.release(lease)
            with self._lock:
                self._running.remove(tree)
                self._ended.append((time.monotonic(), tree))
            tree.close()
            self._journal.record(outcome)
            self._admission.learn(outcome)

    def stop(self) -> None:
        """End every job's processes, and start no more."""
        with self._lock:
            self._stopping = True
            recent = (tree for ended, tree in self._ended if time.monotonic() - ended < _JUST_ENDED_SECONDS)
            trees = [*self._running, *recent]
        try:
            processes.end(trees)
        finally:
            self._stopped.set()

    def close(self) -> None:
        if self._monitor:
            self._monitor.close()

    def _execute(
        self,
        body: Callable[[Launch], None],
        outcome: Outcome,
        tree: processes.Tree,
        variables: dict[str, str],
        lease: Lease | None = None,
        output: Output | None = None,
    ) -> None:
        children: list[subprocess.Popen[Any]] = []

        def launch(*arguments: Any, **options: Any) -> "subprocess.Popen[Any]":
            options["env"] = {**(options.get("env") or os.environ), **variables}
            options["pass_fds"] = [tree.marker, *(lease.fds if lease else ())]
            if output:
                output.redirect(options)
            with self._lock:
                if self._stopping:
                    raise KeyboardInterrupt
                children.append(subprocess.Popen(*arguments, **options))
                tree.adopt(children[-1].pid)
            if lease:
                self._broker.started(lease, children[-1].pid)
            return children[-1]

        clock = time.monotonic()
        try:
            body(launch)
            outcome.exit_code = 0
        except BaseException:
            code = (children[-1].returncode if children else None) or 1
            outcome.exit_code = 128 - code if code < 0 else code
            raise
        finally:
            outcome.seconds = round(time.monotonic() - clock, 3)

    def _run_on_cards(
        self,
        job: Job,
        lease: Lease,
        auto: bool,
        outcome: Outcome,
        tree: processes.Tree,
        body: Callable[[Launch], None],
    ) -> None:
        broker, label = self._broker, outcome.label
        outcome.cards, outcome.booked_mib = [device.label for device in lease.devices], lease.memory_mib
        where = f"card{'s' if len(lease.devices) > 1 else ''} {labels(lease.devices)}"
        output = self._output(job, lease, outcome)
        share = f", with {size(lease.memory_mib)} of it" if lease.memory_mib else ""
        self._voice.say(f"{label} starts on {where}{share}")
        self._journal.record(outcome)
        with self._lock:
            monitor = self._monitor = self._monitor or Monitor(broker.machine, self._voice.warn)
        watch = monitor.watch(lease)
        try:
            # While `auto` learns, a framework that takes all it can would hide the job's real need.
            self._execute(body, outcome, tree, broker.environment(lease, growing=auto), lease, output)
        except BaseException:
            # The ranks that a failed job leaves behind would go on using cards that are no longer theirs.
            if not self._stopping:
                processes.end([tree])
            raise
        finally:
            monitor.forget(watch)
            if self._stopping:
                self._stopped.wait()  # the cards stay ours until the whole tree has ended
            broker.release(lease)
            outcome.peak_mib, outcome.utilisation, outcome.shared = (
                watch.peak_mib,
                watch.utilisation,
                watch.shared,
            )
            footer = {"exit code": str(outcome.exit_code), "seconds": f"{outcome.seconds:.1f}"}
            printed = output.close(footer) if output else b""
            # Snakemake ends a service by a signal once nobody needs it.
            if job.is_service and outcome.exit_code == 128 + 15:
                outcome.exit_code = 0
            result = f"failed with exit code {outcome.exit_code}" if outcome.exit_code else "finished"
            self._voice.say(f"{label} {result} on {where} after {outcome.seconds:.1f} s")
            if outcome.exit_code:
                outcome.out_of_memory = ran_out_of_memory(printed, map(str, job.log))
                self._diagnose(job, outcome, watch, output)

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
            path = os.path.join(options.log_dir, log_name(outcome.rule, outcome.wildcards))
            try:
                return Output(path, header)
            except OSError as error:
                self._voice.warn(f"cannot write to {options.log_dir} ({error.strerror}), so jobs print here.")
        return Output(None, {}) if lease.memory_mib is not None or options.jobs_per_gpu is None else None

    def _diagnose(self, job: Job, outcome: Outcome, watch: Watch, output: Output | None) -> None:
        notes = []
        if outcome.out_of_memory and watch.crowded and not self._stopping:
            self._voice.say(
                f"{outcome.label} ran out of memory on a card that auto had shared, and will run again alone"
            )
            self._admission.alone.add(job)
            self.to_repeat.add(job)
            raise internals.RunAgain
        if outcome.out_of_memory:
            with suppress(Refusal):
                watch.greedy |= self._broker.greedy_neighbours(watch.lease)
            if watch.greedy:
                greedy = ", ".join(sorted(watch.greedy))
                why = f"while {greedy} exceeded its share of the card. Raise that job's gpu_mem."
            elif watch.shared:
                why = "on a shared card. Raise its gpu_mem, or give it a card of its own with jobs_per_gpu=1."
            else:
                why = "while alone on its card. It needs a smaller batch or model, or a larger card."
            notes.append(f"{outcome.label} ran out of GPU memory {why}")
        if output and output.log:
            notes.append(f"The output of {outcome.label} is in {output.log}")
        if notes:
            self.diagnoses[job] = " ".join(notes)
