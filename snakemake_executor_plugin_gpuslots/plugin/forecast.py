"""Looks down Snakemake's DAG, to rank each job by the work that waits for it."""

from collections.abc import Hashable
from contextlib import suppress
from typing import Any

from ..model.errors import Refusal
from ..model.job import Job, Outcome
from ..model.request import Request
from ..scheduling.estimates import Estimates
from ..scheduling.ordering import Node, Outlook, Rank, outlooks
from ..scheduling.queue import Task
from . import internals
from .internals import Handle
from .workflow import Workflow


class Forecast:
    def __init__(self, dag: Any, workflow: Workflow) -> None:
        self._dag, self._workflow, self.estimates = dag, workflow, Estimates()
        self._foreseen: dict[Handle, Job] = {}
        self._outlooks: dict[Hashable, Outlook] = {}
        self.stale = True

    def preflight(self) -> None:
        """Refuse what can never run, before anything does."""
        graph = internals.jobs_to_run(self._dag)
        pending = {follower for followers in graph.values() for follower in followers}
        seen = {handle: self._workflow.foresee(handle, handle in pending) for handle in graph}
        self._foreseen = {handle: job for handle, job in seen.items() if job}
        for members in map(internals.members, internals.groups_of(self._dag, graph)):
            if all(handle in self._foreseen for handle in members):
                self._workflow.require_together([self._foreseen[handle] for handle in members])

    def learn(self, outcome: Outcome) -> None:
        self.estimates.learn(outcome)
        self.stale |= self.estimates.has_news() or outcome.out_of_memory

    def knows(self, handle: Handle) -> bool:
        """A checkpoint can add jobs."""
        return all(member in self._outlooks for member in internals.members(handle))

    def refresh(self, pool_size: int) -> None:
        nodes = {}
        for handle, followers in internals.jobs_to_run(self._dag).items():
            job = self._job(handle)
            gpus = job.request.count * float(job.request.share or 1) if job.request else 0
            nodes[handle] = Node(self._seconds(job), gpus, followers)
        self._outlooks, self.stale = outlooks(nodes, pool_size), False

    def appraise(self, task: Task) -> None:
        """Give a task that is now ready its rank and its estimate."""
        self._foreseen.update({job.handle: job for job in task.jobs})
        handles = [job.handle for job in task.jobs]
        task.feeds = not task.gpu_jobs and any(self._outlooks.get(h, Outlook()).feeds for h in handles)
        frees_disk = any(map(internals.reads_temp_file, handles))
        task.rank = Rank(task.handle.priority, frees_disk, serial=-handles[0].jobid)

    def requests(self, task: Task) -> tuple[Request, ...]:
        job, *others = task.jobs
        if job.auto and job.request and not others:
            return (self.estimates.guess(job.rule, job.request),)
        return tuple(job.request for job in task.jobs if job.request)

    def update(self, task: Task) -> None:
        urgency, path, _ = max(self._outlooks.get(job.handle, Outlook()) for job in task.jobs)
        task.rank = task.rank._replace(urgency=urgency, path=path)
        estimates = [self._seconds(job) for job in task.jobs]
        task.seconds = None if None in estimates else max(seconds or 0 for seconds in estimates)

    def _seconds(self, job: Job) -> float | None:
        return 0 if internals.runs_nothing(job.handle) else self.estimates.seconds(job)

    def _job(self, handle: Handle) -> Job:
        if handle not in self._foreseen:
            job = None
            with suppress(Refusal):  # the job fails when its turn comes
                job = self._workflow.foresee(handle, inputs_pending=True)
            self._foreseen[handle] = job or Job(handle.rule.name, handle=handle)
        return self._foreseen[handle]
