"""Decides, in each of Snakemake's scheduling rounds, which ready jobs start."""

import hashlib
import os
import threading
import time
from dataclasses import dataclass, replace

from ..host.broker import POLL_SECONDS, Broker, Grant
from ..host.lease import Lease
from ..policy.errors import Refusal
from ..policy.outcome import Outcome
from ..policy.queue import Kind, Task
from ..policy.request import WHOLE
from . import internals
from .demands import Demand, Demands, label_of
from .forecast import Forecast
from .internals import Job, Scheduler
from .voice import Voice


@dataclass(frozen=True)
class Pass:
    """What a single job is admitted with."""

    demand: Demand
    task: Task
    lease: Lease | None


class Admission:
    def __init__(self, broker: Broker, demands: Demands, forecast: Forecast, voice: Voice) -> None:
        self._broker, self._demands, self._forecast, self._voice = broker, demands, forecast, voice
        self.passes: dict[Job, Pass] = {}  # from admission until the job is reported done
        self.alone: set[Job] = set()  # jobs that ran out of memory on a card that we chose to share
        self._tasks: dict[Job, tuple[Task, dict[Job, Demand]]] = {}
        self._checkpoints: list[Job] = []  # those that run: the DAG changes when one ends
        self._free: dict[str, int] = {}
        self._lock = threading.Lock()
        self._closed = threading.Event()
        self._woken = False
        self._lookout: threading.Thread | None = None

    def select(self, scheduler: Scheduler) -> list[Job]:
        with self._lock:
            self._woken = False
            self._follow(scheduler)
            self._guess_shares()
            self._free = scheduler.free()
            try:
                grants = self._broker.admit(self._free)
                late = [(task, f"{task.labels[0]}: {why}") for task, why in self._broker.waitlist.overdue()]
            except Refusal as refusal:
                # Raising would abandon the jobs that are running.
                grants, late = [], [(task, str(refusal)) for task in self._broker.queue if task.kind.requests]
            jobs = [self._issue(grant) for grant in grants]
            for message in dict.fromkeys(message for _, message in late):
                self._voice.error(message)
            for task, _ in late:
                self._drop(task.job)
                scheduler.fail(task.job)
            scheduler.take(jobs)
            self._free = scheduler.free()
        if self._lookout is None and self._waits_for_cards():
            self._lookout = threading.Thread(target=self._look_out, args=(scheduler,), daemon=True)
            self._lookout.start()
        return jobs

    def learn(self, outcome: Outcome) -> None:
        with self._lock:
            self._forecast.learn(outcome)

    def done(self, job: Job) -> None:
        """Also frees the cards of a job that was served from the cache, or never got to start."""
        for member in internals.members(job):
            admitted = self.passes.get(member)
            # A service may outlive its group's report. It frees its cards when it has ended.
            if admitted and admitted.lease and not admitted.lease.record.job_pid:
                self._broker.release(admitted.lease)
            self.passes.pop(member, None)

    def close(self) -> None:
        """Stop waiting for cards."""
        self._closed.set()
        if self._lookout:
            self._lookout.join()
        self._broker.withdraw()

    def _follow(self, scheduler: Scheduler) -> None:
        """Bring our queue in step with Snakemake's ready jobs."""
        ready, forecast = scheduler.ready(), self._forecast
        if not all(map(scheduler.is_running, self._checkpoints)):
            self._checkpoints, forecast.stale = list(filter(scheduler.is_running, self._checkpoints)), True
        # Only we and checkpoints take jobs off that set, so most rounds need not look through it.
        if len(ready) == len(self._tasks) and not forecast.stale:
            return
        new = ready.difference(self._tasks)
        if len(ready) - len(new) != len(self._tasks):
            for job in self._tasks.keys() - ready:
                self._drop(job)
        if forecast.stale or not all(map(forecast.knows, new)):
            forecast.refresh(self._broker.pool_size)
            self._broker.queue.rerank(forecast.update)
            self._update_ends()
        refused = []
        for job in new:
            try:
                self._enqueue(job, scheduler)
            except Refusal as refusal:
                refused.append(str(refusal))
                scheduler.fail(job)
        for message in dict.fromkeys(refused):
            self._voice.error(message)
        self._demands.announce()

    def _enqueue(self, job: Job, scheduler: Scheduler) -> None:
        demands = {member: self._demand(member) for member in internals.members(job)}
        self._demands.together(demands)
        rule = "+".join(member.rule.name for member in demands)
        needs, limits = scheduler.needs(job), scheduler.limits
        for name, amount in needs:
            if amount > limits[name]:
                raise Refusal(
                    f"rule {rule} cannot run: it needs {amount} {name.strip('_')} at once, and the run has "
                    f"{limits[name]}. Raise {'-j' if name == '_cores' else '--resources'}."
                )
        on_cards = {member: demand.request for member, demand in demands.items() if demand.request}
        kind = Kind(
            rule,
            tuple(on_cards.values()),
            needs,
            feeds=not on_cards and self._forecast.feeds_cards(job),
            auto=not job.is_group() and demands[job].auto,
        )
        task = Task(job, kind, tuple(map(label_of, on_cards or demands)), tuple(map(_twin, on_cards)))
        self._forecast.appraise(task, demands)
        self._tasks[job] = task, demands
        self._broker.queue.add(task, time.time())

    def _demand(self, job: Job) -> Demand:
        demand = self._demands.of(job)
        if demand.request and job in self.alone:
            return replace(demand, request=replace(demand.request, share=WHOLE), auto=False)
        return demand

    def _drop(self, job: Job) -> None:
        self._broker.queue.remove(self._tasks.pop(job)[0], time.time())

    def _issue(self, grant: Grant) -> Job:
        task, demands = self._tasks.pop(grant.task.job)
        leases = iter(grant.leases)
        if any(member.is_checkpoint for member in demands):
            self._checkpoints.append(task.job)
        for member, demand in demands.items():
            self.passes[member] = Pass(demand, task, next(leases) if demand.request else None)
        return task.job

    def _guess_shares(self) -> None:
        for kind, lane in self._broker.queue.lanes.items():
            if kind.auto:
                lane.guess = (self._forecast.estimates.guess(kind.rule, kind.requests[0]),)

    def _update_ends(self) -> None:
        for admitted in self.passes.copy().values():
            if lease := admitted.lease:
                self._forecast.update(admitted.task)
                if admitted.task.seconds is not None:
                    lease.update(ends=lease.record.since + admitted.task.seconds)

    def _waits_for_cards(self) -> bool:
        return any(kind.requests for kind in list(self._broker.queue.lanes))

    def _look_out(self, scheduler: Scheduler) -> None:
        """Wake the scheduler when a waiting job could start, and only then."""
        while not self._closed.wait(POLL_SECONDS):
            with self._lock:
                if scheduler.stopping or not self._waits_for_cards():
                    self._broker.withdraw()
                # While the scheduler has not answered, our ticket goes stale and holds nobody up.
                elif not self._woken and self._broker.is_due():
                    try:
                        self._woken = self._broker.review(self._free)
                    except Exception:
                        self._woken = True  # the next round meets it again, where it can be reported
                    if self._woken:
                        scheduler.wake()


def _twin(job: Job) -> str:
    files = sorted(map(os.path.abspath, job.output)) or [label_of(job)]
    return hashlib.sha256(os.fsencode("\0".join([os.getcwd(), *files]))).hexdigest()[:32]
