"""This is all that we use of Snakemake beyond its plugin interface. CONTRIBUTING.md lists the parts."""

import os
import re
import stat
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from importlib import import_module
from pathlib import Path
from typing import Any

import snakemake
from snakemake.exceptions import SpawnedJobError
from snakemake.executors.local import Executor as LocalExecutor
from snakemake.sourcecache import LocalSourceFile
from snakemake_interface_executor_plugins.settings import ExecMode

from .errors import NEWEST, Unsupported

Handle = Any  # This is Snakemake's own job, or its group of jobs that pipes join.
Launch = Callable[..., Any]  # Such a function takes the place of subprocess.Popen.
QuietFailure = SpawnedJobError  # Snakemake prints no traceback for this error.

_MAX_SIZES = 32  # We look up the sizes of at most so many of a job's inputs.
_UNKNOWN = "<TBD>"  # Snakemake gives this for a resource that it cannot work out yet.

# A context variable would not do: each worker keeps one asyncio runner, and with it its first job's context.
_thread = threading.local()


class HookedExecutor(LocalExecutor):
    """This is the local executor, with a say in which jobs start and how their processes are launched.

    A hook that exists may still be passed by, so each is checked when it should have been called.
    """

    def select_jobs(self, scheduler: "Scheduler") -> list[Handle]:
        raise NotImplementedError

    def run_member(self, job: Handle, body: Callable[[Launch], None]) -> None:
        """A worker calls this. `body` does the job, and starts its processes through the given function."""
        raise NotImplementedError

    def needs_our_launch(self, job: Handle) -> bool:
        raise NotImplementedError

    def attach(self) -> None:
        _install_hooks()
        _require(self.dag, "ready_jobs", "depending", "needrun_jobs", "get_job_group", "temp_input")
        self.scheduler: Scheduler | None = None
        self.submitted: set[Handle] = set()  # These single jobs have been handed to a worker.
        self._selected: set[Handle] = set()  # We chose these in the last round.
        self._unlaunched: set[Handle] = set()  # These must not succeed before we have launched them.
        # A group takes a worker of its own, beside one for each member. Too few could strand half a pipe.
        self.workers: int = 2 * self.workers
        self.pool = ThreadPoolExecutor(max_workers=self.workers)

    @property
    def is_spawned(self) -> bool:
        """A profile can hand our name to the Snakemake that runs one `run:` block."""
        return bool(self.workflow.exec_mode == ExecMode.SUBPROCESS)

    def run_job(self, job: Handle) -> None:
        if not self.is_spawned and job not in self._selected:
            raise Unsupported("starts jobs without asking us first")
        self._unlaunched.update(filter(self.needs_our_launch, members(job)))
        try:
            super().run_job(job)
        except Exception:  # Snakemake could not prepare the job, and version 8 would not shut us down.
            self.cancel()
            raise
        self._selected.discard(job)
        self.submitted.update(members(job))

    def run_single_job(self, job: Handle) -> Any:
        if (job.is_run or job.is_shadow) and self.needs_our_launch(job):
            # We spawn it even under --force-use-threads, since a thread has no environment of its own.
            return self.pool.submit(self.cached_or_run, job, self.spawn_job, job)
        return super().run_single_job(job)

    def cached_or_run(self, job: Handle, run_func: Callable[..., None], *args: Any) -> None:
        def body(launch: Launch) -> None:
            def noted(*arguments: Any, **options: Any) -> Any:
                self._unlaunched.discard(job)
                return launch(*arguments, **options)

            if self.needs_our_launch(job) and not self.workflow.execution_settings.edit_notebook:
                self._unlaunched.add(job)
            with _launching(noted):
                run_func(*args)

        self._unlaunched.discard(job)  # A job that comes from the cache launches nothing.
        super().cached_or_run(job, lambda: self.run_member(job, body))

    def spawn_job(self, job: Handle) -> None:
        if _thread.launch(self.format_job_exec(job), shell=True).wait():
            raise SpawnedJobError

    def report_job_success(self, job_info: Any) -> None:
        escaped = self._unlaunched.intersection(members(job_info.job))
        if self.scheduler and any(not job.is_service for job in escaped):  # A service may still be starting.
            self.logger.error(str(Unsupported("ran a job without letting us choose its GPUs")))
            self.scheduler.stop()
            self.report_job_error(job_info)
        else:
            super().report_job_success(job_info)

    def _callback(self, job_info: Any, future: Any) -> None:
        if not future.cancelled() and isinstance(future.exception(), QuietFailure):
            self.report_job_error(job_info)  # Snakemake 8 would print a traceback first.
        else:
            super()._callback(job_info, future)

    def _select(self, scheduler: Any) -> set[Handle]:
        self.scheduler = self.scheduler or Scheduler(scheduler)
        self._selected = set(self.select_jobs(self.scheduler))
        return set(self._selected)


def version_warning() -> str | None:
    def numbers(version: str) -> list[int]:
        return list(map(int, re.findall(r"[0-9]+", version)[:2]))

    if numbers(snakemake.__version__) <= numbers(NEWEST):
        return None
    return f"Snakemake {snakemake.__version__} is newer than {NEWEST}, the last that we have tested."


class Scheduler:
    """This steers Snakemake's scheduler, which exists only from the first round on.

    It belongs to the scheduler's thread. Other threads may wake it, stop it and cancel jobs.
    """

    def __init__(self, scheduler: Any) -> None:
        _require(scheduler, "resources", "global_resources", "job_rate_limiter", "failed", "keepgoing")
        _require(scheduler, "running", "_open_jobs", "_errors", "_user_kill", "_error_jobs", "_handle_error")
        if scheduler.job_rate_limiter:
            _require(scheduler.job_rate_limiter, "_jobs")
        self._scheduler = scheduler
        self._dag = scheduler.workflow.dag
        self._starts_left = sys.maxsize  # This is the last answer of `starts_left`.
        self._timer: threading.Timer | None = None
        self._is_woken_for_cancel = False
        self._attempts: dict[Handle, int] = {}
        self.cancelled: set[Handle] = set()  # These are single jobs, and all that depend on them.
        scheduler._schedule_reevalutation = self._wake_later
        self._handle_error = scheduler._handle_error
        scheduler._handle_error = self._after_failure
        self._error_jobs = scheduler._error_jobs
        scheduler._error_jobs = self._before_round
        self._acquire = scheduler._open_jobs.acquire
        scheduler._open_jobs.acquire = self._await_wake

    @property
    def limits(self) -> Mapping[str, int]:
        limits: Mapping[str, int] = self._scheduler.global_resources
        return limits

    @property
    def stopping(self) -> bool:
        """After SIGTERM or a failure, running jobs finish and no others start."""
        scheduler = self._scheduler
        return bool(scheduler._user_kill or (scheduler._errors and not scheduler.keepgoing))

    def ready(self) -> set[Handle]:
        while self._attempts:
            job, attempt = self._attempts.popitem()
            job.attempt = attempt
        ready: set[Handle] = self._dag.ready_jobs
        if self.cancelled:
            dropped = set(filter(self.is_cancelled, ready))
            self._scheduler.failed |= dropped
            ready -= dropped
        return ready

    def is_running(self, job: Handle) -> bool:
        return job in self._scheduler.running

    def starts_left(self) -> int:
        """Return how many jobs Snakemake's rate limit lets start now."""
        limiter = self._scheduler.job_rate_limiter
        self._starts_left = limiter.get_free_jobs() if limiter else sys.maxsize
        return self._starts_left

    def needs(self, job: Handle) -> tuple[tuple[str, int], ...]:
        """Return how much the job takes of each resource in `limits`."""
        limited = self._scheduler.global_resources
        taken = job.scheduler_resources.items()
        return tuple((name, n) for name, n in taken if name in limited and isinstance(n, int) and n)

    def take(self, jobs: Collection[Handle]) -> None:
        """Book the jobs as Snakemake's own selector would. They fit, so its solver has nothing to solve."""
        self._scheduler.update_available_resources(jobs)
        if limiter := self._scheduler.job_rate_limiter:
            limiter.register_jobs(len(jobs))
            # We go by the count that this round saw, since the limiter may have opened meanwhile.
            if len(jobs) >= self._starts_left and limiter._jobs:
                self._wake_in(limiter._jobs[0] + limiter.timespan - time.time())

    def fail(self, job: Handle) -> None:
        """Fail a job without starting it. The usual way would delete its outputs, which are not ours."""
        self._dag.ready_jobs.discard(job)
        self._scheduler.failed.add(job)
        self._scheduler._errors = True
        self.wake()

    def cancel(self, job: Handle) -> None:
        """See to it that the job does not start again, and that its end stops no other job."""
        self.cancelled.add(job)
        if not self._is_woken_for_cancel:  # A wake for each of thousands would cost as many rounds.
            self._is_woken_for_cancel = True
            self.wake()

    def finish_gracefully(self) -> None:
        """Let running jobs finish and start no others, as Snakemake does after TERM."""
        self._scheduler._user_kill = "graceful"

    def is_cancelled(self, job: Handle) -> bool:
        return not self.cancelled.isdisjoint(job if job.is_group() else [job])

    def stop(self) -> None:
        """Let running jobs finish, and start no others, even under --keep-going."""
        self._scheduler._errors = True
        self._scheduler.keepgoing = False
        self.wake()

    def close(self) -> None:
        """Some versions end by printing an error for each job in `failed`, but a cancelled one had none."""
        scheduler = self._scheduler
        if self.cancelled:
            scheduler.failed = {job for job in scheduler.failed if not self.is_cancelled(job)}
            scheduler.keepgoing = True  # Otherwise it takes the jobs that are left for a bug of its own.

    def retry_for_free(self, job: Handle) -> None:
        """Snakemake retries any failed job that is at attempt 0. `ready` then puts the number back."""
        self._attempts[job] = job.attempt
        job.attempt = 0

    def never_retry(self, job: Handle) -> None:
        job.attempt = job.restart_times + 1

    def wake(self) -> None:
        self._scheduler._open_jobs.release()

    def _await_wake(self) -> None:
        """Wait in short steps: Linux may give Ctrl-C to any thread, and Python handles it only here."""
        while not self._acquire(timeout=0.1):
            pass

    def _after_failure(self, job: Handle, **options: Any) -> None:
        scheduler = self._scheduler
        errors = self._scheduler._errors
        self._handle_error(job, **options)
        if self.is_cancelled(job):
            scheduler._errors = errors

    def _before_round(self) -> None:
        """Fail the run for its cancelled jobs only once nothing else is left, since a failure stops it."""
        scheduler = self._scheduler
        self._error_jobs()
        self._is_woken_for_cancel = False
        if not self.cancelled:
            return
        if not (self.ready() or scheduler.running or self._dag.has_unfinished_queue_input_jobs()):
            scheduler.failed |= self.cancelled
            scheduler._errors = True

    def _wake_later(self, delay: float) -> None:
        """Snakemake starts a timer in every round, and each firing starts a round: the chains pile up."""
        if self._dag.has_unfinished_queue_input_jobs():
            self._wake_in(delay)

    def _wake_in(self, seconds: float) -> None:
        if self._timer:
            self._timer.cancel()
        self._timer = threading.Timer(seconds, self.wake)
        self._timer.daemon = True
        self._timer.start()


def members(job: Handle) -> list[Handle]:
    return sorted(job, key=lambda member: member.jobid) if job.is_group() else [job]


def has_retries_left(job: Handle) -> bool:
    return bool(job.restart_times >= job.attempt)


def console_handlers() -> list[Any]:
    """Return the handlers of Snakemake's log that print to a pipe or a terminal."""
    logger = import_module("snakemake.logging").logger
    handlers = getattr(logger, "logger", logger).handlers  # Snakemake 8 wraps Python's logger.
    consoles = [stream for stream in (sys.__stdout__, sys.__stderr__) if stream and not stream.seekable()]
    return [handler for handler in handlers if getattr(handler, "stream", None) in consoles]


def wildcard_names(dag: Any) -> dict[str, set[str]]:
    return {rule.name: set(rule.wildcard_names) for rule in dag.workflow.rules}


def rules_that_run(dag: Any) -> tuple[str, ...]:
    return tuple(rule.name for rule in dag.workflow.rules if not rule.norun)


def runs_nothing(job: Handle) -> bool:
    return bool(job.is_norun or job.is_template_engine)


def runs_in_thread(job: Handle) -> bool:
    return bool(job.is_run and job.dag.workflow.execution_settings.use_threads)


def jobs_to_run(dag: Any) -> dict[Handle, list[Handle]]:
    """Return each job that is still to run, with the jobs that wait for it."""
    jobs = set(dag.needrun_jobs())
    return {job: [follower for follower in dag.depending.get(job, ()) if follower in jobs] for job in jobs}


def groups_of(dag: Any, jobs: Iterable[Handle]) -> set[Handle]:
    return {dag.get_job_group(job) for job in jobs} - {None}


def launch_directory(dag: Any) -> str:
    return str(dag.workflow.workdir_init)


def resources_of(job: Handle, fractions: Collection[str]) -> dict[str, Any]:
    """Return the resources that are known by now. Those named in `fractions` may be between 0 and 1."""
    return _known(job.rule, job.resources, fractions, job)


def fixed_resources_of(rule: Any, fractions: Collection[str]) -> dict[str, Any]:
    """Return the resources of a rule that has no job yet, without those that callables would give."""
    callables = {name for name in rule.resources if name != "_cores" and _callable_of(rule, name)}
    return _known(rule, rule.expand_resources({}, [], 1, skip_evaluation=callables), fractions, None)


def _known(rule: Any, resources: Any, fractions: Collection[str], job: Handle) -> dict[str, Any]:
    known = {name: value for name, value in resources.items() if value != _UNKNOWN}
    for name in fractions:
        if known.get(name) in (0, 1):
            value = _before_rounding(rule, name, job)
            if isinstance(value, float) and 0 < value < 1:
                known[name] = value
    return known


def _before_rounding(rule: Any, name: str, job: Handle) -> object:
    """Snakemake rounds every resource and keeps no original, so we go back to what the user wrote."""
    if function := _callable_of(rule, name):
        given = {"input": job.input, "attempt": job.attempt, "threads": job.threads, "rulename": rule.name}
        if hasattr(rule.workflow, "async_run"):  # Snakemake 8 has none.
            given["async_run"] = rule.workflow.async_run
        return rule.apply_input_function(function, job.wildcards_dict, **given)[0]
    return None if name in set_on_command_line(rule) else _written_in(rule).get(name)


def has_unknown(job: Handle, names: Collection[str]) -> bool:
    """Tell whether one of these resources can be worked out only once the job is ready."""
    return any(job.resources.get(name) == _UNKNOWN for name in names)


def has_callable(rule: Any, names: Collection[str]) -> bool:
    return any(_callable_of(rule, name) for name in rule.resources if name in names)


def _callable_of(rule: Any, name: str) -> Any:
    value = rule.resources[name]
    if hasattr(value, "is_evaluable"):  # Snakemake 9 wraps each value in an object.
        return value._evaluator
    return value if callable(value) else None


def set_on_command_line(rule: Any) -> set[str]:
    return set(rule.workflow.resource_settings.overwrite_resources.get(rule.name, ()))


def set_in_rule(rule: Any) -> set[str]:
    """Return the names of the rule's own resources, without those from --default-resources."""
    return set(_written_in(rule))


def _written_in(rule: Any) -> dict[str, object]:
    return dict(rule.ruleinfo.resources[1]) if rule.ruleinfo.resources else {}


def inputs_awaiting_checkpoints(dag: Any) -> Iterator[object]:
    """Yield the input functions that cannot name their files until a checkpoint has run."""
    if not any(dag.checkpoint_jobs):
        return
    for rule, job in {job.rule: job for job in dag.needrun_jobs()}.items():
        for function in filter(callable, inputs_of(rule)):
            _, is_waiting = rule.apply_input_function(function, job.wildcards_dict, groupid="local")
            if is_waiting:
                yield function


def inputs_of(rule: Any) -> list[object]:
    """Return each of the rule's inputs as a pattern or as a function."""
    items = (getattr(item, "_file", item) for item in rule.input)  # A flag such as `ancient` wraps one.
    return [getattr(item, "callable", None) or item for item in items]


def outputs_by_rule(dag: Any) -> dict[Any, list[str]]:
    return {rule: list(map(str, rule.output)) for rule in dag.workflow.rules}


def rules_with_jobs(dag: Any) -> set[Any]:
    return {job.rule for job in dag.jobs}


def changed_snakefiles(dag: Any) -> list[str]:
    """Return the names of the Snakefiles that are no longer as this run has read them."""
    workflow = dag.workflow
    return [own.get_filename() for own in workflow.included if _has_changed(own, workflow.sourcecache)]


def reread_script(job: Handle) -> None:
    """Snakemake copies a script when it first needs it, and would run that copy for the rest of the run."""
    cache = job.dag.workflow.sourcecache
    for source in _scripts_of(job, cache):
        if _has_changed(source, cache):
            cache._do_cache(source, Path(cache.get_path(source)))


def _scripts_of(job: Handle, cache: Any) -> Iterator[Any]:
    if script := job.rule.script or job.rule.notebook:
        yield job._path_to_source_file(script)
    elif job.rule.wrapper:
        prefix = job.dag.workflow.workflow_settings.wrapper_prefix
        source = import_module("snakemake.wrapper").get_script(job.rule.wrapper, cache, prefix)
        if isinstance(source, LocalSourceFile):  # Versions differ in where a relative path starts.
            yield source
            yield job.rule.basedir.join(source.path)


def _has_changed(source: Any, cache: Any) -> bool:
    """Compare a local file with Snakemake's copy of it. One that cannot be read counts as unchanged."""
    if isinstance(source, LocalSourceFile):
        with suppress(OSError):
            return bool(Path(source.path).read_bytes() != Path(cache.get_path(source)).read_bytes())
    return False


def reads_temp_file(job: Handle) -> bool:
    return any(job.dag.temp_input(job))


def input_bytes(job: Handle) -> int | None:
    """Return the size of the job's local input files. Of very many, a sample stands for the rest."""
    step = len(job.input) // _MAX_SIZES + 1
    sizes = []
    for number in range(0, len(job.input), step):
        file = job.input[number]
        with suppress(OSError, ValueError):
            if not file.is_storage and stat.S_ISREG((info := os.stat(file)).st_mode):
                sizes.append(info.st_size)
    return min(step * sum(sizes), 2**61) if sizes else None


def command_of(job: Handle) -> str:
    rule = job.rule
    return str(job.shellcmd or rule.script or rule.notebook or rule.wrapper or "(a run block)")


def container_arguments(job: Handle) -> str | None:
    """Return the user's arguments for Apptainer, or None if the job does not run under it."""
    if hasattr(type(job), "software_env"):  # This Snakemake has deployment plugins, which take no arguments.
        return "" if _is_in_apptainer(job.software_env) else None
    settings = job.dag.workflow.deployment_settings
    in_use = any(method.name == "APPTAINER" for method in settings.deployment_method)
    return settings.apptainer_args or "" if in_use and job.container_img_url else None


def _is_in_apptainer(environment: Any) -> bool:
    if environment is None:
        return False
    runtime = getattr(environment.settings, "runtime", None)
    return str(runtime) == "apptainer" or _is_in_apptainer(environment.within)


@contextmanager
def around_dry_run(prepare: Callable[[Any, Any], Callable[[], None]]) -> Iterator[None]:
    """Call `prepare` with a dry run's DAG and logger, and call what it returns after the list of jobs."""
    dry_run = import_module("snakemake.executors.dryrun").Executor
    original = dry_run.__init__

    def init(executor: Any, *arguments: Any, **options: Any) -> None:
        original(executor, *arguments, **options)
        executor.shutdown = prepare(executor.dag, executor.logger)  # Its own does nothing.

    dry_run.__init__ = init
    try:
        yield
    finally:
        dry_run.__init__ = original


class _Subprocess:
    """This stands in for `subprocess` in `snakemake.shell`. Other executors' threads get the real one."""

    def __getattr__(self, name: str) -> Any:
        return getattr(_thread, "launch", subprocess.Popen) if name == "Popen" else getattr(subprocess, name)


@contextmanager
def _launching(launch: Launch) -> Iterator[None]:
    _thread.launch = launch
    try:
        yield
    finally:
        del _thread.launch


def _install_hooks() -> None:
    shell: Any = import_module("snakemake.shell")  # The attribute of that name is a class, not the module.
    scheduler_class = import_module("snakemake.workflow").JobScheduler
    _require(scheduler_class, "job_selector", "update_available_resources", "_schedule_reevalutation")
    _require(LocalExecutor, "run_single_job", "cached_or_run", "spawn_job")
    if isinstance(shell.sp, _Subprocess):
        return
    original = scheduler_class.job_selector

    def job_selector(scheduler: Any, jobs: Any) -> Any:
        executor = getattr(scheduler, "_executor", None)
        if isinstance(executor, HookedExecutor) and not executor.is_spawned:
            return executor._select(scheduler)
        return original(scheduler, jobs)

    def intercept(*_: Any, **__: Any) -> None:
        raise SpawnedJobError

    shell.sp = _Subprocess()
    with suppress(SpawnedJobError), _launching(intercept):
        shell.shell("true")
        shell.sp = subprocess
        raise Unsupported("starts its commands in a way that we cannot give a GPU to")
    scheduler_class.job_selector = job_selector


def _require(owner: Any, *names: str) -> None:
    for name in names:
        if not hasattr(owner, name):
            raise Unsupported(f"has no '{name}', which we need")
