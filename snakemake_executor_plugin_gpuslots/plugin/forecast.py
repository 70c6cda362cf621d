"""Looks down Snakemake's DAG, to rank each job by the work that waits for it."""

from collections.abc import Hashable
from contextlib import suppress
from typing import Any

from ..policy.errors import Refusal
from ..policy.estimates import Estimates
from ..policy.ordering import Node, Outlook, Rank, outlooks
from ..policy.outcome import Outcome
from ..policy.queue import Task
from . import internals
from .demands import Demand, Demands, label_of
from .internals import Job


class Forecast:
    def __init__(self, dag: Any, demands: Demands, estimates: Estimates) -> None:
        self._dag, self._demands, self.estimates = dag, demands, estimates
        self._foreseen: dict[Job, Demand] = {}
        self._outlooks: dict[Hashable, Outlook] = {}
        self.stale = True

    def preflight(self) -> None:
        """Refuse what can never run, before anything does."""
        jobs = internals.jobs_to_run(self._dag)
        pending = {follower for followers in jobs.values() for follower in followers}
        seen = {job: self._demands.foresee(job, job in pending) for job in jobs}
        self._foreseen = {job: demand for job, demand in seen.items() if demand}
        for group in internals.groups_of(self._dag, jobs):
            if all(job in self._foreseen for job in internals.members(group)):
                self._demands.together(internals.members(group))

    def learn(self, outcome: Outcome) -> None:
        self.estimates.learn(outcome)
        self.stale |= self.estimates.has_news()

    def knows(self, job: Job) -> bool:
        """A checkpoint can add jobs."""
        return all(member in self._outlooks for member in internals.members(job))

    def refresh(self, pool_size: int) -> None:
        nodes = {}
        for job, followers in internals.jobs_to_run(self._dag).items():
            request = self._demand(job).request
            nodes[job] = Node(
                self._seconds(job), request.count * float(request.share or 1) if request else 0, followers
            )
        self._outlooks, self.stale = outlooks(nodes, pool_size), False

    def feeds_cards(self, job: Job) -> bool:
        return any(self._outlooks.get(member, Outlook()).feeds for member in internals.members(job))

    def appraise(self, task: Task, demands: dict[Job, Demand]) -> None:
        """Give a task that is now ready its rank and its estimate."""
        self._foreseen.update(demands)
        frees_disk = any(map(internals.reads_temp_file, demands))
        task.rank = Rank(task.job.priority, frees_disk, serial=-min(job.jobid for job in demands))
        self.update(task)

    def update(self, task: Task) -> None:
        jobs = internals.members(task.job)
        urgency, path, _ = max(self._outlooks.get(job, Outlook()) for job in jobs)
        task.rank = task.rank._replace(urgency=urgency, path=path)
        estimates = [self._seconds(job) for job in jobs]
        task.seconds = None if None in estimates else max(seconds or 0 for seconds in estimates)

    def _seconds(self, job: Job) -> float | None:
        if internals.runs_nothing(job):
            return 0
        return self.estimates.seconds(job.rule.name, label_of(job), self._demand(job).runtime)

    def _demand(self, job: Job) -> Demand:
        if job not in self._foreseen:
            self._foreseen[job] = Demand()
            with suppress(Refusal):  # the job fails when its turn comes
                self._foreseen[job] = self._demands.foresee(job, inputs_pending=True) or Demand()
        return self._foreseen[job]
