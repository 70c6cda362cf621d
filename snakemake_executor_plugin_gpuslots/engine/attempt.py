"""The one way to start and finish a job, for the engine, `gpuslots run` and `gpuslots doctor`."""

import os
import subprocess
import threading
import time
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from msgspec.structs import replace

from ..broker.broker import Broker
from ..gpus.backend import Variables
from ..gpus.monitor import Monitor, Watch
from ..history.file import Entry, wall_time
from ..model.errors import Refusal
from ..model.job import Failure, Job, Outcome
from ..model.stored import fields_of, to_json
from ..model.text import duration, plain
from ..processes.causes import TERMINATED, explain, shell_code
from ..processes.environment import for_containers_too, merged, variables_of, without_gpus
from ..processes.launcher import JobProcesses, Launcher
from ..processes.nesting import for_nested_commands
from ..processes.orphan import Will
from ..processes.output import Log
from ..processes.supervised import Supervised


class Logs(NamedTuple):
    """Where a job's output is to be found."""

    ours: str | None = None  # we send its output there
    command: str = ""  # for the header of that file
    own: Sequence[str] = ()  # those that it writes itself
    is_private: bool = False  # ours, since its header has a command that colleagues must not see


NO_LOGS = Logs()


class Attempt:
    """One start of a job, from its lease to its outcome: `claim`, `open`, `start` and `finish`.

    These belong to the thread that has claimed it. Any thread may `stop` it, or ask how it is doing.
    """

    def __init__(self, job: Job, broker: Broker, launcher: Launcher, monitor: Monitor) -> None:
        self.job = job
        self.holding = broker.held.get(job)
        self.grant = self.holding.grant if self.holding else None
        self.outcome = job.outcome(wall_time(), self.grant)
        self.watch: Watch | None = None
        self.stopped_for: Failure | None = None
        self.was_opened = False  # not if Snakemake took its results from the cache, for one
        self._broker = broker
        self._launcher = launcher
        self._monitor = monitor
        self._processes = JobProcesses(launcher, self.grant.lease if self.grant else None, job.spec.grace)
        self._claimed = threading.Lock()
        self._began = time.monotonic()
        self._logs = NO_LOGS
        self._log: Log | None = None
        self._will: Will | None = None
        self._tails: list[bytes] = []

    def is_starting(self, seconds: float) -> bool:
        """Whether it has yet to start its first command, and has been at that for less than so long."""
        is_idle = self._processes.last is None and self.outcome.seconds is None
        return is_idle and time.monotonic() - self._began < seconds

    def claim(self) -> bool:
        """True for the first caller alone, who must see to it that the attempt finishes."""
        return self._claimed.acquire(blocking=False)

    def open(self, logs: Logs = NO_LOGS, history_dir: Path | None = None) -> None:
        """If we are killed, its supervisor records its end in `history_dir`."""
        self._began = time.monotonic()
        self.outcome.started = wall_time()
        self.was_opened = True
        self._logs = logs
        self._launcher.add(self._processes)
        if logs.ours:
            self._open_log(logs.ours)
        self.outcome.log = self.outcome.log or next(iter(logs.own), None)
        if holding := self.holding:
            self.watch = self._monitor.watch(self.job, holding.grant, holding.file.save)
            self._will = Will(
                holding.file.path,
                holding.usage_dir,
                holding.grant.weight,
                self._began,
                str(history_dir) if history_dir else None,
                to_json(fields_of(Entry(self._broker.me.run, job=self.outcome))),
                list(logs.own),
            )

    def start(self, command: Any, overrides: Mapping[str, str] | None = None, **options: Any) -> Any:
        """Stands in for subprocess.Popen. `overrides` are variables that beat even the lease's."""
        environment = self._environment(options.pop("env", None) or os.environ, overrides or {})
        if not self.holding and "trace" not in options:
            child = self._processes.start_plain(command, environment, **options)
            self._monitor.cpu_jobs[self.job.label] = child.pid
            return child
        time_limit = self.job.spec.time_limit
        is_read_by_caller = options.get("stdout") == subprocess.PIPE
        options.setdefault("copied", [2] if is_read_by_caller else [1, 2])
        child = self._processes.start_supervised(
            command,
            environment,
            locks=self.holding.file.fds if self.holding else (),
            log=self._log.fd if self._log else None,
            deadline=self._began + time_limit if time_limit else None,
            orphan=self._will.for_supervisor() if self._will else None,
            **options,
        )
        if self.holding:
            self.holding.started(child.pid)
        return child

    def stop(self, cause: Failure | None = None, to_give_way: bool = False) -> None:
        """Does not wait. With no `cause`, it is only no longer needed, as when its pipe has failed."""
        if self.stopped_for is None or cause is Failure.CANCELLED:
            self.stopped_for = cause
        self._processes.stop(to_give_way)

    def kill(self) -> None:
        self._processes.kill()

    def tell_if_stopping(self) -> None:
        """Through its lease, whatever has stopped it."""
        command = self._processes.last
        if self.holding and command and (killed_by := command.stopping_until()):
            self.holding.mark_as_stopping(killed_by)

    def finish(self, failed: bool, error: BaseException | None = None) -> None:
        """Free its GPUs, and fill in its outcome. `error` counts where no command of its own has failed."""
        self._processes.await_end()
        self.outcome.seconds = round(time.monotonic() - self._began, 3)
        if self.holding:
            self.holding.release()
        self._stop_watching()
        self._launcher.remove(self._processes)
        self._judge(failed, str(error or ""))
        if isinstance(error, Refusal):
            self.outcome.note = str(error)
        if self._log:
            self._log.close(self.outcome)

    def fail(self, cause: Failure | None, note: str | None = None) -> None:
        """With no `cause`, its exit code and its last words tell."""
        self.outcome.note = note
        explain(self.outcome, self._tails, self._logs.own, cause)

    def hides_its_errors(self) -> bool:
        """Once it has failed: whether it sent them to a place that we do not know."""
        known = set(map(os.path.realpath, self._logs.own))
        return not self.outcome.last_lines or bool(self.watch and self.watch.error_files - known)

    def so_far(self) -> Outcome:
        """What it has shown while it runs."""
        outcome = replace(self.outcome, exit_code=None)
        if outcome.seconds is None:
            outcome.seconds = time.monotonic() - self._began
            if self.watch:
                self._monitor.measure(self.watch, outcome)
        return outcome

    def _open_log(self, path: str) -> None:
        try:
            self._log = Log(path, self._logs.is_private)
        except OSError as error:
            folder = plain(os.path.dirname(path))
            self._broker.messages.warn(f"cannot write to {folder} ({error.strerror}), so jobs print here.")
            return
        self.outcome.log = path
        self._log.begin(self.outcome, self._logs.command)

    def _environment(self, inherited: Mapping[str, str], overrides: Mapping[str, str]) -> dict[str, str]:
        ours: Variables = {}
        if self.grant:
            ours = variables_of(self.job, self.grant, self._broker.machine, self._broker.options, inherited)
        elif self.job.spec.hidden:
            ours = without_gpus()
        # Into a file Python prints late, and after errors that came later.
        defaults = {"PYTHONUNBUFFERED": "1"} if self._log else {}
        if self.grant:
            wished = self._broker.machine.backend(self.grant.gpus[0]).defaults()
            defaults |= merged(
                for_containers_too({name: inherited.get(name, value) for name, value in wished.items()})
            )
        in_containers = for_containers_too({name: value for name, value in overrides.items() if name in ours})
        nesting = for_nested_commands(inherited, self.job.spec.grace) if self.grant else {}
        return merged(defaults, inherited, ours, nesting, overrides, in_containers)

    def _stop_watching(self) -> None:
        self._monitor.cpu_jobs.pop(self.job.label, None)
        if self.watch:
            self._monitor.measure(self.watch, self.outcome)
            self._monitor.forget(self.watch)

    def _judge(self, failed: bool, error: str) -> None:
        last = self._processes.last
        code = shell_code(last.returncode or 0) if last and failed else 0
        self.outcome.exit_code = code
        if isinstance(last, Supervised):
            self._judge_by_supervisor(last)
        if self.outcome.cause or not failed:
            return
        if self.job.spec.is_service and code == TERMINATED and not self.stopped_for:
            self.outcome.exit_code = 0  # TERM is how a service is meant to end
            return
        if not code:
            self.outcome.exit_code = 1
            self._tails = [error.encode(errors="replace")]
        self.fail(Failure.INTERRUPTED if self._processes.was_stopped else None)

    def _judge_by_supervisor(self, command: Supervised) -> None:
        self._tails = command.tails
        if command.timed_out:
            self.fail(Failure.TIME_LIMIT, f"its limit was {duration(self.job.spec.time_limit or 0)}")
        elif command.lost:
            self.fail(Failure.SIGNAL, "its supervisor was killed, so we ended it")
