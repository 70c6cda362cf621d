"""The executor that Snakemake loads. It only connects the parts."""

import os
import signal
import subprocess
import sys
import threading
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

from snakemake_interface_common.exceptions import ApiError

from ..host.broker import Broker
from ..host.history import History
from ..policy.errors import Refusal
from ..policy.estimates import Estimates
from .admission import Admission
from .demands import Demands
from .forecast import Forecast
from .internals import HookedExecutor, Job, Launch, Scheduler, members, runs_nothing
from .journal import Journal
from .output import prepare_log_dir
from .runner import Runner
from .settings import options_of
from .voice import Voice


class Executor(HookedExecutor):
    def __post_init__(self) -> None:
        super().__post_init__()
        self.attach()
        options = options_of(self.executor_settings)
        self._voice = voice = Voice(self.logger)
        self._broker = broker = Broker(options, voice.say, voice.warn)
        history, demands = History(Path.cwd(), voice.warn), Demands(broker, voice)
        forecast = Forecast(self.dag, demands, Estimates())
        self._journal = Journal(broker, history, voice)
        self._admission = Admission(broker, demands, forecast, voice)
        self._runner = Runner(broker, self._admission, self._journal, voice)
        self._scheduler: Scheduler | None = None
        if self.is_spawned:
            return
        try:
            forecast.preflight()
            if options.log_dir:
                prepare_log_dir(options.log_dir)
        except Refusal as refusal:
            raise ApiError(f"gpuslots: {refusal}") from None
        self._past = (line.job for line in history.read() if line.job)

    def select_jobs(self, scheduler: Scheduler) -> list[Job]:
        if self._scheduler is None:
            self._scheduler = scheduler
            _hear_hangups(True)
            for outcome in self._past:  # not before, so that a run with nothing to do reads nothing
                self._admission.learn(outcome)
            if "gpu" in scheduler.limits:
                self._voice.warn(
                    "--resources gpu=N is Snakemake's own count: it cuts larger requests down to N and "
                    "misses the other spellings. Use --gpuslots-max-gpus N instead."
                )
        self._journal.begin()
        jobs = self._admission.select(scheduler)
        self._journal.begin()  # the first GPU job may have come just now, from a checkpoint
        if self._broker.pool_size:
            self._runner.monitor.start(self._broker.machine)
        return jobs

    def needs_own_process(self, job: Job) -> bool:
        admitted = self._admission.passes.get(job)
        return bool(admitted and (admitted.lease or admitted.demand.hidden))

    def run_member(self, job: Job, body: Callable[[Launch], None]) -> None:
        admitted = self._admission.passes.get(job)
        if admitted and not runs_nothing(job):
            self._runner.run(job, admitted, body)
        elif self.is_spawned or runs_nothing(job):
            body(subprocess.Popen)
        # Else its group has ended already, and its cards are gone.

    def envvars(self) -> dict[str, str]:
        # A spawned job inherits these anyway, and exporting them again would undo its lease's.
        declared = super().envvars().items()
        return {name: value for name, value in declared if os.environ.get(name) != value}

    def report_job_success(self, job_info: Any) -> None:
        self._admission.done(job_info.job)
        super().report_job_success(job_info)

    def report_job_error(self, job_info: Any, msg: str | None = None, **kwargs: Any) -> None:
        job = job_info.job
        self._admission.done(job)
        if self._scheduler and self._runner.to_repeat.intersection(members(job)):
            self._scheduler.fail_quietly(job)
            return
        for member in members(job):
            if diagnosis := self._runner.diagnoses.pop(member, None):
                self._voice.error(diagnosis)
        super().report_job_error(job_info, msg, **kwargs)

    def handle_job_error(self, job: Job) -> None:
        if self._scheduler and self._runner.to_repeat.intersection(members(job)):
            self._runner.to_repeat.difference_update(members(job))
            self._scheduler.retry_for_free(job)

    def cancel(self) -> None:
        self._admission.close()
        # Snakemake also cancels after an error of its own. Running jobs then finish, as they do locally.
        if isinstance(sys.exception(), KeyboardInterrupt | SystemExit):
            with suppress(KeyboardInterrupt):  # a second one only hurries it
                self._runner.launcher.stop()
        self.shutdown()

    def shutdown(self) -> None:
        self._admission.close()
        super().shutdown()
        for admitted in self._admission.passes.values():
            if admitted.lease:
                admitted.lease.release()
        self._runner.monitor.close()
        self._broker.close()
        self._journal.end()
        _hear_hangups(False)


def _hear_hangups(on: bool) -> None:
    """A dropped terminal is as Ctrl-C, unless the user chose otherwise, as by nohup."""
    if threading.current_thread() is threading.main_thread():
        before, after = (signal.SIG_DFL, _hang_up) if on else (_hang_up, signal.SIG_DFL)
        if signal.getsignal(signal.SIGHUP) == before:
            signal.signal(signal.SIGHUP, after)


def _hang_up(number: int, frame: object) -> None:
    # Both the shell and the kernel may send one, and a second must not cut the jobs' grace short.
    signal.signal(signal.SIGHUP, lambda *_: None)
    raise KeyboardInterrupt
