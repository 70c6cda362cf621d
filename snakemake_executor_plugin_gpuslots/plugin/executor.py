"""The executor turns Snakemake's calls into the engine's events."""

import os
import signal
import subprocess
import sys
import threading
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

from ..broker.broker import Broker
from ..engine.attempt import Attempt, Logs
from ..engine.front_end import Sequel
from ..engine.loop import PATIENCE_FOR_A_GPU, Loop, NotItsFault
from ..history.file import FOLDER, History
from ..history.origins import origin_of, scripts_named_in
from ..ledger.directory import new_id
from ..model.job import Job
from ..model.messages import Messages
from ..model.origin import Origin
from ..processes.end_file import EndFile
from ..processes.orphan import fold_in
from ..processes.output import log_name, prepare_log_dir
from ..processes.printer import Printer
from ..settings.machine_file import with_machine_settings
from . import internals
from .dag import Dag
from .errors import as_api_error
from .flags import options_of
from .internals import Handle, HookedExecutor, Launch, QuietFailure, Scheduler, members

_FAILED_AFTERWARDS = "Snakemake failed it afterwards, as for a missing output or a failed pipe"


class GpuExecutor(HookedExecutor):
    """Snakemake's scheduler thread calls `select_jobs` and `handle_job_...`, and its workers the rest."""

    def __post_init__(self) -> None:
        super().__post_init__()
        self.attach()
        self._options = options_of(self.executor_settings)
        self._messages = Messages(lambda level, line: getattr(self.logger, level)(line))
        self._attempts: dict[Handle, Attempt] = {}  # Each stays until Snakemake has judged its single job.
        self._has_begun = False
        self._undo: list[Callable[[], object]] = []  # These take back our changes to the process.
        if self.is_spawned:
            return
        if warning := internals.version_warning():
            self._messages.warn(warning)
        with as_api_error():
            self._options = with_machine_settings(self._options, self._messages.warn)
            broker = Broker(self._options, self._messages, PATIENCE_FOR_A_GPU)
            self._dag = Dag(self.dag, broker)
            self._dag.preflight()
            if self._options.log_dir:
                prepare_log_dir(self._options.log_dir, self._options.flag("log_dir"))
        self._history = History(Path.cwd() / FOLDER, self._messages)
        self._loop = Loop(self._dag, broker, self._history, most_jobs=self.workers // 2)

    def select_jobs(self, scheduler: Scheduler) -> list[Handle]:
        if not self._has_begun:  # We begin only now, so that a run with nothing to do reads nothing.
            self._begin(scheduler)
        started = self._dag.next_round(self._loop)
        for attempts in started.values():
            self._attempts |= {attempt.job.handle: attempt for attempt in attempts}
        return [task.handle for task in started]

    def needs_our_launch(self, job: Handle) -> bool:
        attempt = self._attempts.get(job)
        return bool(attempt and (attempt.grant or attempt.job.spec.hidden))

    def run_member(self, job: Handle, body: Callable[[Launch], None]) -> None:
        if self.is_spawned:
            body(subprocess.Popen)
            return
        if not (attempt := self._attempts.get(job)):  # Its group has ended already.
            raise QuietFailure
        if attempt.job.starts > 1:  # Its script may have been mended since its last start.
            internals.reread_script(job)
        if not attempt.job.spec.runs_nothing:
            attempt.outcome.origin = _origin_of(job)
        end_file = EndFile(f"{self._loop.journal.end_files}/{new_id()}")
        with suppress(OSError):  # The job is worth more than a record of its end.
            if not attempt.job.spec.runs_nothing:
                end_file.create()
        try:
            self._loop.run(attempt, body, self._logs_of(attempt), end_file)
        except NotItsFault:
            raise QuietFailure from None
        finally:
            end_file.remove()

    def envvars(self) -> dict[str, str]:
        # A spawned job inherits these anyway, and exporting them again would undo its lease's.
        declared = super().envvars().items()
        return {name: value for name, value in declared if os.environ.get(name) != value}

    def report_job_success(self, job_info: Any) -> None:
        if self._has_begun:
            self._loop.dismiss(self._jobs_of(job_info.job), succeeded=True)
        super().report_job_success(job_info)

    def report_job_error(self, job_info: Any, msg: str | None = None, **kwargs: Any) -> None:
        if self._has_begun:
            self._loop.dismiss(self._jobs_of(job_info.job), succeeded=False)
        super().report_job_error(job_info, msg, **kwargs)

    def print_job_error(self, job_info: Any, msg: str | None = None, **kwargs: Any) -> None:
        attempts = filter(None, map(self._attempts.get, members(job_info.job)))
        if not any(attempt.stopped_for or attempt.job.setbacks.reruns_for_free for attempt in attempts):
            super().print_job_error(job_info, msg, **kwargs)

    def handle_job_success(self, job: Handle) -> None:
        if jobs := self._take_jobs_of(job):
            self._loop.inbox.post(self._loop.engine.conclude, jobs, succeeded=True)

    def handle_job_error(self, job: Handle) -> None:
        if not self.scheduler or not (jobs := self._take_jobs_of(job)):
            return
        self._loop.dismiss(jobs, succeeded=False)
        may_retry = internals.has_retries_left(job)
        sequel = self._loop.inbox.call(self._loop.engine.conclude, jobs, False, may_retry, _FAILED_AFTERWARDS)
        if sequel is Sequel.FREE_RERUN:
            self.scheduler.retry_for_free(job)
        elif sequel is Sequel.NOTHING:
            self.scheduler.never_retry(job)

    def cancel(self) -> None:
        # Snakemake also cancels after an error of its own. Running jobs then finish, as they do locally.
        is_by_user = isinstance(sys.exception(), KeyboardInterrupt | SystemExit)
        if self._has_begun and is_by_user and not self._loop.engine.interrupts:
            self._loop.engine.interrupt()
        with suppress(KeyboardInterrupt):  # It comes once at most, while we wait after such an error.
            return self.shutdown()
        return self.shutdown()

    def shutdown(self) -> None:
        if self._has_begun:
            self._loop.close(unstarted=lambda attempt: attempt.job.handle not in self.submitted)
            self._fold_in_ends()
            self._dag.scheduler.close()
        super().shutdown()
        while self._undo:
            self._undo.pop()()

    def _begin(self, scheduler: Scheduler) -> None:
        self._dag.scheduler = scheduler
        self._loop.engine.capacity = scheduler.limits
        self._loop.journal.rules = internals.rules_that_run(self.dag)
        self._fold_in_ends()
        self._loop.start(Path.cwd().name, [".", internals.launch_directory(self.dag)])
        self._has_begun = True
        self._take_over_signals()
        self._print_without_waiting()
        if "gpu" in scheduler.limits:
            self._messages.warn(
                "--resources gpu=N is Snakemake's own count: it cuts larger requests down to N and "
                "misses the other spellings. Use --gpuslots-max-gpus N instead."
            )

    def _fold_in_ends(self) -> None:
        """A run that was killed may have left jobs, which have ended since."""
        folder = self._loop.journal.end_files = str(self._history.folder / "running")
        for end_file in fold_in(folder, self._history):
            end_file.remove()

    def _jobs_of(self, handle: Handle) -> list[Job]:
        return [attempt.job for attempt in map(self._attempts.get, members(handle)) if attempt]

    def _take_jobs_of(self, handle: Handle) -> list[Job]:
        jobs = self._jobs_of(handle)
        for member in members(handle):
            self._attempts.pop(member, None)
            self.submitted.discard(member)
        return jobs

    def _logs_of(self, attempt: Attempt) -> Logs:
        job = attempt.job
        own = list(map(str, job.handle.log))
        if not (attempt.grant and self._options.log_dir):
            return Logs(own=own)
        path = os.path.join(self._options.log_dir, log_name(job.rule, job.wildcards))
        return Logs(path, internals.command_of(job.handle), own)

    def _print_without_waiting(self) -> None:
        """Snakemake logs between our lease and its job's start, and a paused reader must not hold that up."""
        for handler in internals.console_handlers():
            stream = handler.stream
            printer = Printer(stream.fileno(), stream.encoding)
            handler.setStream(printer)
            self._undo += [partial(handler.setStream, stream), printer.drain]

    def _take_over_signals(self) -> None:
        if threading.current_thread() is not threading.main_thread():
            return
        handlers = {signal.SIGTERM: self._finish_gracefully}
        # A dropped terminal counts as Ctrl-C, unless the user chose otherwise, as by nohup.
        for number in (signal.SIGINT, signal.SIGHUP):
            if signal.getsignal(number) in (signal.SIG_DFL, signal.default_int_handler):
                handlers[number] = self._interrupt
        if signal.SIGHUP in handlers:
            self._loop.take_over_hangups()
        for number, handler in handlers.items():
            self._undo.append(partial(signal.signal, number, signal.signal(number, handler)))

    def _finish_gracefully(self, number: int, frame: object) -> None:
        """Snakemake's own handler takes a lock that the thread which it interrupts may hold."""
        assert self.scheduler
        self.scheduler.finish_gracefully()
        self._loop.inbox.post(self.scheduler.wake)

    def _interrupt(self, number: int, frame: object) -> None:
        """Only the first signal raises. A second would break off the cleaning up, wherever it had got to."""
        if self._loop.interrupt(number):
            raise KeyboardInterrupt


def _origin_of(job: Handle) -> Origin:
    command = internals.command_of(job)
    scripts = internals.copies_of_scripts(job) or scripts_named_in(command)
    return origin_of(scripts, map(str, job.output), command)
