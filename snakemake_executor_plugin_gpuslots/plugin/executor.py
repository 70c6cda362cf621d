"""The executor. It only connects the parts."""

import os
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

from ..broker.broker import Broker
from ..history.file import History
from ..jobs.output import prepare_log_dir
from ..model.messages import Messages
from ..settings.machine_file import with_machine_settings
from .admission import Admission
from .bulletin import Bulletin
from .entry import NEWEST, as_api_error, options_of
from .failures import Reruns
from .internals import (
    Handle,
    HookedExecutor,
    Launch,
    QuietFailure,
    Scheduler,
    launch_directory,
    members,
    runs_nothing,
    untested_version,
)
from .journal import Journal
from .lookout import Lookout
from .runner import Runner


class GpuExecutor(HookedExecutor):
    def __post_init__(self) -> None:
        super().__post_init__()
        self.attach()
        options = options_of(self.executor_settings)
        self._messages = messages = Messages(lambda level, line: getattr(self.logger, level)(line))
        if not self.is_spawned:
            with as_api_error():
                options = with_machine_settings(options, messages.warn)
        self._broker = broker = Broker(options, messages)
        self._history = History(Path.cwd(), messages)
        self._journal = Journal(broker, self._history, messages)
        self._failures = Reruns(broker)
        self._runner = Runner(
            broker, self._journal, self._failures, lambda *end: self._admission.learn(*end), messages
        )
        self._admission: Admission = Admission(
            self.dag, self.workers // 2, broker, self._failures, self._journal, self._runner.so_far, messages
        )
        bulletin = Bulletin(broker, self._failures, self._journal, messages, launch_directory(self.dag))
        self._lookout = Lookout(self._admission, broker, self._runner, bulletin)
        self._handlers: dict[int, Any] | None = None  # of the signals that we have taken over
        if self.is_spawned:
            return
        if version := untested_version():
            messages.warn(f"Snakemake {version} is newer than {NEWEST}, the last that we have tested.")
        with as_api_error():
            self._admission.progress.preflight()
            if options.log_dir:
                prepare_log_dir(options.log_dir)

    def select_jobs(self, scheduler: Scheduler) -> list[Handle]:
        if self._handlers is None:  # not before, so that a run with nothing to do reads nothing
            self._take_over_signals()
            for run in self._history.runs(time.time()):
                self._admission.progress.forecast.estimates.learn_run(run.jobs, run.begin)
            if "gpu" in scheduler.limits:
                self._messages.warn(
                    "--resources gpu=N is Snakemake's own count: it cuts larger requests down to N and "
                    "misses the other spellings. Use --gpuslots-max-gpus N instead."
                )
        self._journal.begin()
        handles = self._admission.select(scheduler)
        self._journal.begin()  # the first GPU job may have come just now, from a checkpoint
        if self._broker.pool_size:
            self._runner.monitor.start(self._broker.machine)
            self._lookout.start(scheduler)
        return handles

    def needs_our_launch(self, job: Handle) -> bool:
        admitted = self._admission.admitted.get(job)
        return bool(admitted and (admitted.lease or admitted.hidden))

    def run_member(self, job: Handle, body: Callable[[Launch], None]) -> None:
        if self.is_spawned or runs_nothing(job):
            body(subprocess.Popen)
        elif admitted := self._admission.admitted.get(job):
            self._runner.run(admitted, body)
        else:  # its group has ended already
            raise QuietFailure

    def envvars(self) -> dict[str, str]:
        # A spawned job inherits these anyway, and exporting them again would undo its lease's.
        declared = super().envvars().items()
        return {name: value for name, value in declared if os.environ.get(name) != value}

    def report_job_success(self, job_info: Any) -> None:
        self._done(job_info.job)
        super().report_job_success(job_info)

    def report_job_error(self, job_info: Any, msg: str | None = None, **kwargs: Any) -> None:
        self._done(job_info.job)
        super().report_job_error(job_info, msg, **kwargs)

    def print_job_error(self, job_info: Any, msg: str | None = None, **kwargs: Any) -> None:
        cancelled = self.scheduler and self.scheduler.is_cancelled(job_info.job)
        if not cancelled and self._failures.to_repeat.isdisjoint(members(job_info.job)):
            super().print_job_error(job_info, msg, **kwargs)

    def handle_job_success(self, job: Handle) -> None:
        self._runner.confirm(members(job), succeeded=True)
        self._admission.succeeded(job)

    def handle_job_error(self, job: Handle) -> None:
        self._runner.confirm(members(job), succeeded=False)
        if self.scheduler and self.scheduler.is_cancelled(job):
            self.scheduler.never_retry(job)
        elif self.scheduler and self._failures.to_repeat.intersection(members(job)):
            self._failures.to_repeat.difference_update(members(job))
            self.scheduler.retry_for_free(job)

    def cancel(self) -> None:
        launcher = self._runner.launcher
        # Snakemake also cancels after an error of its own. Running jobs then finish, as they do locally.
        if isinstance(sys.exception(), KeyboardInterrupt | SystemExit) and not launcher.interrupts:
            launcher.interrupt()
        for handle in self.unsubmitted:
            self._done(handle)
        with suppress(KeyboardInterrupt):  # raised once at most, while we wait after such an error
            return self.shutdown()
        return self.shutdown()

    def shutdown(self) -> None:
        self._lookout.close()
        self._admission.close()
        if self._runner.launcher.interrupts:
            self._runner.launcher.end_cpu_jobs()
        self._runner.await_jobs()
        super().shutdown()
        for job in list(self._broker.files):
            self._runner.dismiss(job)
        self._runner.monitor.close()
        self._broker.close()
        self._journal.end()
        for number, handler in (self._handlers or {}).items():
            signal.signal(number, handler)

    def _done(self, handle: Handle) -> None:
        for job in self._admission.done(handle):
            self._runner.dismiss(job)

    def _take_over_signals(self) -> None:
        """A dropped terminal is as Ctrl-C, unless the user chose otherwise, as by nohup."""
        self._handlers = {}
        if threading.current_thread() is threading.main_thread():
            for number in (signal.SIGINT, signal.SIGHUP):
                if signal.getsignal(number) in (signal.SIG_DFL, signal.default_int_handler):
                    self._handlers[number] = signal.signal(number, self._interrupt)

    def _interrupt(self, number: int, frame: object) -> None:
        """Only the first one raises. A second would break off the cleaning up, wherever it had got to."""
        launcher = self._runner.launcher
        # Both the shell and the kernel may send a hangup, which must not cut the jobs' grace short.
        if number == signal.SIGINT or not launcher.interrupts:
            launcher.interrupt()
            if launcher.interrupts == 1:
                raise KeyboardInterrupt
