"""The one way to start and finish a job."""

import math
import os
import subprocess
import threading
import time
from collections.abc import Collection, Mapping, Sequence
from typing import Any, NamedTuple

from msgspec.structs import replace

from ..broker import host
from ..broker.broker import Broker
from ..history.file import wall_time
from ..model.errors import Refusal
from ..model.failure import STOPPED_BY_US, Failure
from ..model.gpu import Gpu
from ..model.job import Job, Outcome
from ..model.lease import HANG_SECONDS
from ..model.origin import UsedGpu
from ..model.text import plain, roughly
from ..processes.causes import TERMINATED, explain, note_ending
from ..processes.end_file import EndFile, Opening
from ..processes.environment import environment_of
from ..processes.limits import Limits
from ..processes.orphan import stop_orphan
from ..processes.output import Log
from ..processes.protocol import Ending, LeaseLocks
from ..processes.ranks import with_threads
from ..processes.supervised import Supervised
from .watch import Watch


class Logs(NamedTuple):
    """Where a job's output is to be found."""

    ours: str | None = None  # We send its output to this file.
    command: str = ""  # The header of that file shows this.
    own: Sequence[str] = ()  # The job writes these logs itself.
    is_private: bool = False  # Our log's header has a command that colleagues must not see.


NO_LOGS = Logs()
MAY_HANG = f"may hang: its GPUs have been idle and it has printed nothing for over {roughly(HANG_SECONDS)}"


class Stopped(Exception):
    """The job is being stopped, so it may start no further command."""


class Attempt:
    """One start of a job, from its lease to its outcome: `claim`, `open`, `start` and `finish`.

    These belong to the thread that has claimed it. Any thread may stop it, or ask how it is doing.
    """

    def __init__(self, job: Job, broker: Broker) -> None:
        self.job = job
        self.holding = broker.held.get(job)  # A job without GPUs has none where the ledger cannot be used.
        self.grant = self.holding.grant if self.holding and job.spec.request else None
        self.outcome = job.outcome(wall_time(), self.grant)
        self.watch = Watch(job, self.holding) if self.holding else None
        self.stopped_for: Failure | None = None
        self.was_opened = False  # It is not if Snakemake took its results from the cache, for one.
        self.may_hang = False
        self.is_adopted = False  # An earlier run has started it.
        self._broker = broker
        self._claimed = threading.Lock()
        self._began = time.monotonic()
        self._logs = NO_LOGS
        self._log: Log | None = None
        self._end_file: EndFile | None = None
        self._commands: list[Supervised] = []  # We keep the last, and any that still have processes.
        self._ending: Ending | None = None
        self._stop_order: tuple[Failure, float] | None = None
        self._interrupts = 0

    @property
    def seconds(self) -> float:
        return time.monotonic() - self._began

    @property
    def is_starting(self) -> bool:
        return not self._commands and self.outcome.seconds is None

    @property
    def note(self) -> str | None:
        """Say what is unusual about it, while it runs."""
        if self.stopped_for:
            return "it is being stopped"
        return f"it {MAY_HANG}" if self.may_hang else self.outcome.note

    def claim(self) -> bool:
        """Return True to the first caller alone, who must see to it that the attempt finishes."""
        return self._claimed.acquire(blocking=False)

    def open(self, logs: Logs = NO_LOGS, end_file: EndFile | None = None) -> None:
        self._began = time.monotonic()
        self.outcome.started = wall_time()
        self.was_opened = True
        self._logs = logs
        self._end_file = end_file
        if logs.ours and self._open_log(logs.ours) and self._log:
            self._log.begin(self.outcome, logs.command)
        self.outcome.log = self.outcome.log or next(iter(logs.own), None)
        self._note_gpus(self.grant.gpus if self.grant else ())
        if end_file:
            end_file.describe(Opening(self._broker.me.run, self.outcome, os.getcwd(), list(logs.own)))

    def adopt(self, end_file: EndFile) -> None:
        """Take over what an earlier run has started. Call `finish` once the end file is no longer alive."""
        self.claim()
        self.is_adopted = self.was_opened = True
        self._end_file = end_file
        if opening := end_file.opening():
            self.outcome = opening.outcome
        self._began -= wall_time() - self.outcome.started
        if self.outcome.log:
            self._open_log(self.outcome.log)

    def start(self, command: Any, overrides: Mapping[str, str] | None = None, **options: Any) -> Supervised:
        """This stands in for `subprocess.Popen`. The `overrides` are variables that beat even the lease's."""
        if self._stop_order or self._interrupts:
            raise Stopped
        self._dismiss_ended_commands()
        spec = self.job.spec
        environment = self._environment(options.pop("env", None), overrides or {}, options.get("limits"))
        options.setdefault("copied", [2] if options.get("stdout") == subprocess.PIPE else [1, 2])
        if self.watch:
            self.watch.is_copied = bool(options["copied"])
            self.watch.own_logs = self._logs.own
        started = Supervised(
            command,
            environment,
            lease=self.holding.locks if self.holding else None,
            end_file=self._end_file.fd if self._end_file else None,
            log=self._log.fd if self._log else None,
            deadline=self._began + spec.time_limit if spec.time_limit else None,
            grace=spec.grace,
            **options,
        )
        self._commands.append(started)
        self._pass_on_orders(started)  # One may have come while it was starting.
        if self.holding:
            self.holding.started(started.pid, started.supervisor_pid)
        return started

    def stop(self, cause: Failure | None = None, most_grace: float = math.inf) -> None:
        """This does not wait. With no `cause`, the job is no longer needed, as when its pipe has failed."""
        if self.stopped_for is None or cause is Failure.CANCELLED:
            self.stopped_for = cause
        self._stop_order = self.stopped_for or Failure.INTERRUPTED, most_grace
        if self.is_adopted and self._end_file:
            if not (supervisor := self._end_file.supervisor()):
                self._end_file.mark_as_stopped(self._stop_order[0])
            stop_orphan(supervisor, self._end_file.path, self._stop_order[0])
        for command in self._commands:
            command.stop(*self._stop_order)

    def interrupt(self, count: int) -> None:
        """Pass on the user's first Ctrl-C, or kill at the second. A signal handler may call it."""
        self._interrupts = count
        for command in self._commands:
            self._pass_on_orders(command)

    def let_supervisor_hold(self, locks: LeaseLocks) -> None:
        """A lease that the job gets while it runs must outlast our death too."""
        for command in self._commands:
            command.hold(locks)

    def tell_if_stopping(self) -> None:
        """Show in its lease that it is being stopped, whatever has stopped it."""
        for command in self._commands[-1:]:
            if self.holding and (killed_by := command.stopping_until()):
                self.holding.mark_as_stopping(killed_by)

    def finish(self, failed: bool, error: BaseException | None = None) -> None:
        """Free its GPUs, and fill in its outcome. The `error` counts if none of its commands has failed."""
        for command in self._commands:
            if command.returncode is None:  # Its caller gave up half way.
                command.terminate()
                command.wait()
        self.outcome.seconds = round(self.seconds, 3)
        self._release(failed)
        if self.watch:
            self.watch.fill_in(self.outcome)
            self._note_gpus(dict.fromkeys([*self.watch.grant.gpus, *self.watch.last_seen_on]))
        self._judge(failed, str(error or ""))
        if isinstance(error, Refusal):
            self.outcome.add_note(str(error))
        if self._log:
            self._log.close(self.outcome)

    def fail(self, cause: Failure | None, note: str | None = None) -> None:
        """With no `cause`, its exit code and its last words tell."""
        if note:
            self.outcome.add_note(note)
        explain(self.outcome, self._ending.tails if self._ending else [], self._logs.own, cause)

    def hides_its_errors(self) -> bool:
        """Tell whether a job that has failed sent its errors to a place that we do not know."""
        known = set(map(os.path.realpath, self._logs.own))
        return not self.outcome.last_lines or bool(self.watch and self.watch.error_files - known)

    def so_far(self) -> Outcome:
        """Return what it has shown while it runs."""
        outcome = replace(self.outcome, exit_code=None)
        if outcome.seconds is None:
            outcome.seconds = self.seconds
            if self.watch:
                self.watch.fill_in(outcome)
        return outcome

    def _note_gpus(self, gpus: Collection[Gpu]) -> None:
        if origin := self.outcome.origin:
            origin.gpus = [UsedGpu(gpu.index, gpu.uuid, gpu.name) for gpu in gpus]
            origin.driver = self._broker.machine.backend(self.grant.gpus[0]).version if self.grant else None

    def _environment(
        self, given: Mapping[str, str] | None, overrides: Mapping[str, str], limits: Limits | None
    ) -> dict[str, str]:
        inherited = given or os.environ
        if self._log:  # Into a file Python prints late, and after errors that came later.
            inherited = {"PYTHONUNBUFFERED": "1", **inherited}
        if self.job.command:  # Snakemake sets a rule's threads.
            share = self._share_of_cores()
            if share and limits:
                share = min(share, len(limits.cores))
            inherited = with_threads({**inherited, **overrides}, self.job.spec.threads, share)
        machine = self._broker.machine if self.grant else None
        return environment_of(self.job, machine, self._broker.options, inherited, overrides)

    def _share_of_cores(self) -> int | None:
        """The share is that of one GPU, so each rank of a job with several has its part."""
        if not self.grant:
            return None
        share = self.grant.weight / len(self.grant.gpus)
        return max(1, int(share * host.cores() / len(self._broker.machine.gpus)))

    def _open_log(self, path: str) -> bool:
        try:
            self._log = Log(path, self._logs.is_private)
        except OSError as error:
            folder = plain(os.path.dirname(path))
            self._broker.messages.warn(f"cannot write to {folder} ({error.strerror}), so jobs print here.")
            return False
        self.outcome.log = path
        return True

    def _pass_on_orders(self, command: Supervised) -> None:
        if self._interrupts > 1:
            command.kill()
        elif self._interrupts:
            command.interrupt()
        elif self._stop_order:
            command.stop(*self._stop_order)

    def _dismiss_ended_commands(self) -> None:
        """A rule may run several commands in turn."""
        ended = [own for own in self._commands if own.ending and not own.ending.leftover_pid]
        self._commands = [own for own in self._commands if own not in ended]
        for command in ended:
            command.hang_up()

    def _release(self, failed: bool) -> None:
        left = {own: pid for own in self._commands if own.ending and (pid := own.ending.leftover_pid)}
        for holding in self.watch.close() if self.watch else ():
            if left:
                holding.leave_to(*max((pid, own.supervisor_pid) for own, pid in left.items()))
            else:
                holding.release()
        for command in self._commands:
            if failed and command in left:
                command.terminate()
            command.hang_up(leaves_lease=command in left)

    def _judge(self, failed: bool, error: str) -> None:
        """Fill in the exit code and the cause, from how its last command ended and from what we did to it."""
        outcome = self.outcome
        ending = self._ending = self._last_ending()
        outcome.exit_code = 0
        if self.is_adopted and not ending:
            outcome.exit_code = None
            self.stopped_for = self.stopped_for or Failure.INTERRUPTED
            outcome.add_note("its start or its end was not recorded, as after a reboot")
        # A `run:` block may catch a command's failure, and then that exit code does not count.
        if ending and (failed or ending.stopped_for or not ending.returncode):
            note_ending(outcome, ending, self._logs.own)
        if self.stopped_for:
            self.fail(self.stopped_for)
        elif self.job.spec.is_service and outcome.exit_code == TERMINATED:  # A service is meant to end so.
            outcome.exit_code = 0
            outcome.cause = None
        elif outcome.cause in STOPPED_BY_US and not self._has_told_it_to_stop():
            self.stopped_for = Failure(outcome.cause)
            if self.stopped_for is Failure.INTERRUPTED:
                outcome.add_note("something else told it to stop, as at a shutdown")
        elif failed and not outcome.cause:
            outcome.exit_code = 1
            if error or not ending:
                self._ending = Ending(1, time.time(), tails=[error.encode(errors="replace")])
            self.fail(Failure.INTERRUPTED if self._stop_order else None)

    def _has_told_it_to_stop(self) -> bool:
        return any(command.stopping_until() for command in self._commands)

    def _last_ending(self) -> Ending | None:
        if not (self.is_adopted and self._end_file):
            return self._commands[-1].ending if self._commands else None
        if ending := self._end_file.ending():
            self.outcome.seconds = round(max(0, ending.time - self.outcome.started), 3)
        return ending
