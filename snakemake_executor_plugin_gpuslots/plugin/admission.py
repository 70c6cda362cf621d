"""Decides, in each of Snakemake's scheduling rounds, which ready jobs start."""

import threading
import time
from collections.abc import Callable

from ..broker.broker import Broker
from ..estimates.observations import Observation
from ..jobs.supervised import room_for_jobs
from ..model.errors import Refusal
from ..model.job import Failure, Job, Outcome
from ..model.messages import Messages
from ..planning.queue import Rank, Task
from ..planning.ranking import appraise
from . import internals
from .failures import Reruns
from .internals import Handle, Scheduler
from .journal import Journal
from .progress import Progress
from .workflow import Workflow, wildcards_of

_MAX_REFUSALS = 10  # that one round prints
_GPU_JOBS = "GPU jobs"  # how many may run at once, for the limit on open files


class Admission:
    def __init__(
        self,
        dag: object,
        cores: int,
        broker: Broker,
        failures: Reruns,
        journal: Journal,
        so_far: Callable[[Job, float], Outcome],
        messages: Messages,
    ) -> None:
        self._journal = journal
        self._so_far = so_far
        self._broker = broker
        self._failures = failures
        self._messages = messages
        self._workflow = Workflow(broker, messages)
        self.progress = Progress(dag, self._workflow, broker)
        self._forecast = self.progress.forecast
        self.admitted: dict[Handle, Job] = {}  # single jobs, until they are reported done
        self._waiting: dict[Handle, Task] = {}
        self._checkpoints: list[Handle] = []  # those that run: the DAG changes when one ends
        self._given_up: set[Handle] = set()
        self._cancelled: set[str] = set()  # labels
        self._free: dict[str, int] = {}
        self._most_gpu_jobs = room_for_jobs(cores)
        self.lock = threading.Lock()
        self._woken = False

    def select(self, scheduler: Scheduler) -> list[Handle]:
        with self.lock:
            self._woken = False
            queue = self._broker.queue
            queue.running = {task: None for task in queue.running if scheduler.is_running(task.handle)}
            self._follow(scheduler)
            self._follow_failures()
            try:
                tasks = self._broker.admit(self._free_now(scheduler))
                late = self._broker.waitlist.timed_out()
            except Refusal as refusal:
                # Raising would abandon the jobs that are running.
                tasks = []
                late = {task: str(refusal) for task in self._broker.queue if task.gpu_jobs}
            for task in tasks:
                del self._waiting[task.handle]
                self.admitted |= {job.handle: job for job in task.jobs}
                self._checkpoints += [task.handle] * any(job.handle.is_checkpoint for job in task.jobs)
            self._refuse({task.handle: why for task, why in late.items()}, scheduler)
            handles = [task.handle for task in tasks]
            scheduler.take(handles)
            self._free = self._free_now(scheduler)
        return handles

    def learn(self, job: Job, outcome: Outcome) -> None:
        with self.lock:
            self._forecast.estimates.learn(outcome, self._journal.run)
            self.progress.has_news = True
            if outcome.succeeded:
                self._forecast.remove(job.handle)
            elif outcome.out_of_memory:
                self.progress.hurry()

    def succeeded(self, handle: Handle) -> None:
        with self.lock:
            self.progress.succeeded(handle)

    def done(self, handle: Handle) -> list[Job]:
        return [job for member in internals.members(handle) if (job := self.admitted.pop(member, None))]

    def cancel(self, jobs: list[Job], scheduler: Scheduler) -> tuple[list[Job], list[Job], list[Job]]:
        """Returns those that run and must be ended, those that waited, and those that depend on either."""
        jobs = self.progress.with_pipes(jobs)
        named = set(jobs)
        gone = self._abandon(jobs, scheduler)
        self._cancelled.update(job.label for job in jobs)
        admitted = self.admitted.copy()
        running = [admitted[job.handle] for job in jobs if job.handle in admitted]
        waiting = [job for job in jobs if job.handle not in admitted]
        skipped = [job for job in gone if job not in named and not job.runs_nothing]
        self._journal.cancelled(running, waiting, skipped)
        return running, waiting, skipped

    def wake_if_due(self, scheduler: Scheduler) -> None:
        """Wake the scheduler when a waiting job could start, and only then."""
        if scheduler.stopping or not self._broker.queue.gpu_lanes:
            self._broker.withdraw()
        # While the scheduler has not answered, our ticket goes stale and holds nobody up.
        elif not self._woken and self._broker.is_due():
            try:
                self._follow_failures()
                self._woken = self._broker.review(self._free)
            except Exception:
                self._woken = True  # the next round meets it again, where it can be reported
            if self._woken:
                scheduler.wake()

    def reconsider(self) -> None:
        self._broker.queue.update(self._update, time.monotonic())

    def close(self) -> None:
        """Stop waiting for GPUs."""
        self._broker.withdraw()
        left = [job for handle in list(self._waiting) for job in self._drop(handle)]
        self._journal.never_started([job for job in left if job.request])

    def _follow(self, scheduler: Scheduler) -> None:
        """Bring our queue in step with Snakemake's ready jobs."""
        ready = scheduler.ready()
        progress = self.progress
        tasks = []
        refused = {}
        changed = not all(map(scheduler.is_running, self._checkpoints))
        self._checkpoints = list(filter(scheduler.is_running, self._checkpoints))
        # Only we and checkpoints take jobs off that set, so most rounds need not look through it.
        new = ready.difference(self._waiting) if changed or len(ready) != len(self._waiting) else set()
        if len(ready) - len(new) != len(self._waiting):
            for handle in self._waiting.keys() - ready:
                self._drop(handle)
        if changed or not all(map(progress.knows, new)):
            progress.lay_out(job for task in self._waiting.values() for job in task.jobs)
            self._given_up.clear()
            if self._cancelled:
                self._abandon(progress.labelled(self._cancelled), scheduler)
                new &= scheduler.ready()
        for handle in new:
            try:
                tasks.append(self._task(handle, scheduler))
            except Refusal as refusal:
                refused[handle] = str(refusal)
        self._refuse(refused, scheduler)
        self._workflow.announce()
        progress.has_news |= bool(tasks)
        if progress.has_news and progress.for_ordering.is_left():
            with progress.for_ordering.spending():
                self.refresh(scheduler)
        else:
            for job in (job for task in tasks for job in task.jobs):
                self._forecast.estimate(job)
        now = time.monotonic()  # one for all, or they would count as passing each other
        for task in tasks:
            self._update(task)
            self._waiting[task.handle] = task
            self._broker.queue.add(task, now)

    def _task(self, handle: Handle, scheduler: Scheduler) -> Task:
        task = Task(self._workflow.ready_jobs(handle), scheduler.needs(handle), handle=handle)
        limits = scheduler.limits
        for name, amount in task.needs:
            if amount > limits[name]:
                raise Refusal(
                    f"rule {task.label} cannot run: it needs {amount} "
                    f"{name.strip('_')} at once, and the run has {limits[name]}. "
                    f"Raise {'-j' if name == '_cores' else '--resources'}."
                )
        parts = (amount / limits[name] for name, amount in task.needs if name != "_job_count")
        self._forecast.add_ready(task.jobs, max(parts, default=0))
        task.needs += ((_GPU_JOBS, len(task.gpu_jobs)),) * bool(task.gpu_jobs)
        frees_disk = any(internals.reads_temp_file(job.handle) for job in task.jobs)
        task.rank = Rank(handle.priority, frees_disk, serial=-task.jobs[0].handle.jobid)
        return task

    def _update(self, task: Task) -> None:
        if boost := max(self.progress.boosts.get(job.handle, 0) for job in task.jobs):
            task.rank = task.rank._replace(priority=boost)
        task.requests = self._failures.adapt(task, appraise(task, self._forecast))

    def refresh(self, scheduler: Scheduler) -> None:
        failed = scheduler.failed
        now = time.monotonic()
        self.progress.give_up(failed - self._given_up)
        self._given_up = failed
        running = {
            job.handle: Observation.of(self._so_far(job, now - task.since), self._journal.run)
            for task in self._broker.queue.running
            for job in task.jobs
            if job.handle in self._forecast.jobs and self.admitted.get(job.handle) is job
        }
        self.progress.refresh(running)
        self._broker.queue.update(self._update, now)
        for task in self._broker.queue.running:
            self._update_end(task, [running[job.handle] for job in task.jobs if job.handle in running])

    def _follow_failures(self) -> None:
        if self._failures.have_news(time.monotonic()):
            self.reconsider()

    def _refuse(self, reasons: dict[Handle, str], scheduler: Scheduler) -> None:
        distinct = list(dict.fromkeys(reasons.values()))
        for reason in distinct[:_MAX_REFUSALS]:
            self._messages.error(reason)
        if distinct[_MAX_REFUSALS:]:
            self._messages.error(f"and {len(distinct) - _MAX_REFUSALS} more: see `gpuslots report --failed`.")
        for handle, reason in reasons.items():
            self._journal.never_started(self._drop(handle), Failure.ERROR, reason)
            scheduler.fail(handle)

    def _abandon(self, jobs: list[Job], scheduler: Scheduler) -> list[Job]:
        gone = self.progress.give_up(job.handle for job in jobs)
        scheduler.cancel(job.handle for job in gone)
        for handle in list(filter(scheduler.is_cancelled, self._waiting)):
            self._drop(handle)
        return gone

    def _drop(self, handle: Handle) -> list[Job]:
        if task := self._waiting.pop(handle, None):
            self._broker.queue.remove(task, time.monotonic())
        return task.jobs if task else [Job(h.rule.name, wildcards_of(h)) for h in internals.members(handle)]

    def _free_now(self, scheduler: Scheduler) -> dict[str, int]:
        return scheduler.free() | {_GPU_JOBS: self._most_gpu_jobs - len(self._broker.files)}

    def _update_end(self, task: Task, running: list[Observation]) -> None:
        seconds = max(filter(None, map(self._forecast.expected, running)), default=None)
        if seconds and abs(seconds - (task.seconds or 0)) > seconds / 20:
            task.seconds = seconds
            for job in task.jobs:
                if job.lease and (file := self._broker.files.get(job)):
                    job.lease.ends = job.lease.since + seconds
                    file.save()
