"""Follows Snakemake's DAG, and keeps the forecast of what is left up to date at a bounded cost."""

import sys
import time
from collections.abc import Collection, Iterable, Mapping
from contextlib import suppress
from typing import Any

from ..broker.broker import Broker
from ..estimates.estimator import Estimates
from ..estimates.forecast import Forecast
from ..estimates.observations import Observation
from ..model.errors import Refusal
from ..model.job import Job
from . import internals
from .allowance import Allowance
from .internals import Handle
from .workflow import Workflow, wildcards_of


class Progress:
    def __init__(self, dag: Any, workflow: Workflow, broker: Broker) -> None:
        self._dag = dag
        self._workflow = workflow
        self._broker = broker
        self.forecast = Forecast(Estimates())
        self._foreseen: dict[Handle, Job] = {}
        self.done = self.total = 0  # jobs, without those that run nothing
        self.ends: float | None = None
        self.untimed: list[str] = []  # the rules that `ends` leaves out, or for which it is unknown
        self.has_news = False
        self.boosts: dict[Handle, int] = {}  # the priorities that `gpuslots prioritize` gave
        self._prioritized: list[Collection[str]] = []
        self._checkpoints: set[Handle] = set()
        # Both go over all the jobs that are left. Only the first helps them to end sooner.
        self.for_ordering = Allowance(part=0.02)
        self.for_time_left = Allowance(part=0.005)

    def preflight(self) -> None:
        """Refuse what can never run, before anything does."""
        graph = internals.jobs_to_run(self._dag)
        pending = {follower for followers in graph.values() for follower in followers}
        seen = {handle: self._workflow.foresee(handle, handle in pending) for handle in graph}
        self._foreseen = {handle: job for handle, job in seen.items() if job}
        for members in map(internals.members, internals.groups_of(self._dag, graph)):
            if all(handle in self._foreseen for handle in members):
                self._workflow.require_together([self._foreseen[handle] for handle in members])

    def knows(self, handle: Handle) -> bool:
        return all(member in self.forecast.jobs for member in internals.members(handle))

    def lay_out(self, ready: Iterable[Job]) -> None:
        """At the start, and whenever a checkpoint has changed the DAG."""
        graph = internals.jobs_to_run(self._dag)
        known = self._foreseen | self.forecast.jobs
        graph = {job.handle: [] for job in ready} | graph
        jobs = [known.get(handle) or self._foresee(handle) for handle in sorted(graph, key=lambda h: h.jobid)]
        self.forecast.lay_out(jobs, graph)
        self._foreseen = {}
        self._checkpoints = {handle for handle in graph if handle.is_checkpoint}
        self.total = self.done + sum(not job.runs_nothing for job in jobs)
        self.hurry()
        for number, labels in enumerate(self._prioritized):
            self._boost(labels, number)

    def labelled(self, labels: Collection[str]) -> list[Job]:
        """Labels outlast a checkpoint, after which Snakemake has new objects for some of its jobs."""
        return [job for job in self.forecast.jobs.values() if job.label in labels]

    def with_pipes(self, jobs: Collection[Job]) -> list[Job]:
        """And the jobs that must run at the same time as these."""
        groups = internals.groups_of(self._dag, (job.handle for job in jobs))
        joined = (self.forecast.jobs.get(handle) for group in groups for handle in internals.members(group))
        return list(dict.fromkeys([*jobs, *filter(None, joined)]))

    def prioritize(self, labels: Collection[str]) -> list[Job]:
        """Before all others, also those of earlier calls. Returns them with all that they need."""
        self._prioritized.append(labels)
        return self._boost(labels, len(self._prioritized) - 1)

    def succeeded(self, handle: Handle) -> None:
        for member in internals.members(handle):
            self.forecast.remove(member)
            self._checkpoints.discard(member)
            self.done += not internals.runs_nothing(member)

    def give_up(self, handles: Iterable[Handle]) -> list[Job]:
        """Forget jobs that will not run, and all that wait for them. Returns them all."""
        known = self.forecast.jobs
        gone = list[Job]()
        todo = [member for handle in handles for member in internals.members(handle)]
        while jobs := self.with_pipes([known[handle] for handle in todo if handle in known]):
            todo = [follower for job in jobs for follower in self.forecast.graph[job.handle].followers]
            for job in jobs:
                self.forecast.remove(job.handle)
                self._checkpoints.discard(job.handle)
            gone = gone + jobs
            self.has_news = True
        return gone

    def hurry(self) -> None:
        """The next refresh must not be put off."""
        self.has_news = True
        self.for_ordering.refill()

    def refresh(self, running: Mapping[Handle, Observation]) -> None:
        broker = self._broker
        self.forecast.refresh(running, broker.pool if broker.pool_size else [], broker.pool_size)
        self.has_news = False

    def foretell(self) -> None:
        """After a `refresh`."""
        left, self.untimed = self.forecast.time_left(self._broker.gpus_open_to_us)
        if self._checkpoints:  # nobody knows what they will add
            left = None
            self.untimed = sorted({*self.untimed, *(h.rule.name for h in self._checkpoints)})
        self.ends = None if left is None else time.monotonic() + left

    def _boost(self, labels: Collection[str], number: int) -> list[Job]:
        needed = {job.handle for job in self.with_pipes(self.labelled(labels))}
        for handle, node in self.forecast.graph.items():
            if not needed.isdisjoint(node.followers):
                needed.add(handle)
        self.boosts |= dict.fromkeys(needed, sys.maxsize + 1 + number)  # above Snakemake's --prioritize
        return [job for handle, job in self.forecast.jobs.items() if handle in needed]

    def _foresee(self, handle: Handle) -> Job:
        with suppress(Refusal):  # the job fails when its turn comes
            if job := self._workflow.foresee(handle, inputs_pending=True):
                return job
        return Job(handle.rule.name, wildcards_of(handle), handle=handle)
