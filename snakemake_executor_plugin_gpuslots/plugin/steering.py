"""Carries out `gpuslots queue`, `cancel`, `prioritize` and `limit` in a live run."""

import heapq
import time
from collections.abc import Sequence

from ..broker.broker import Broker
from ..model.job import Job
from ..model.lease import MAX_LABEL
from ..model.steering import MAX_LISTED, Answer, Listed, Order, matching
from ..model.text import counted, plain, some_of
from ..planning.queue import Task
from . import internals
from .admission import Admission
from .internals import Scheduler
from .runner import Runner


class Steering:
    """Call it under the admission's lock."""

    def __init__(self, admission: Admission, broker: Broker, runner: Runner, scheduler: Scheduler) -> None:
        self._admission = admission
        self._broker = broker
        self._scheduler = scheduler
        self._runner = runner
        self._forecast = admission.progress.forecast

    def obey(self, order: Order) -> Answer:
        if order.command == "queue":
            return self._queue()
        if order.command == "limit":
            return self._limit(order.limit)
        if order.command not in ("cancel", "prioritize"):
            return Answer(error="this run's gpuslots is too old for that command.")
        if not order.words or not (jobs := matching(order.words, self._forecast.jobs.values())):
            rules = some_of(
                sorted({job.rule for job in self._forecast.jobs.values() if not job.runs_nothing})
            )
            text = f"no job that runs or waits matches '{plain(' '.join(order.words))[:MAX_LABEL]}'."
            return Answer(
                error=f"{text} Write RULE NAME=VALUE, or see `gpuslots queue`. "
                f"Rules with jobs left: {rules or 'none'}.",
                matched=False,
            )
        return self._cancel(jobs) if order.command == "cancel" else self._prioritize(jobs)

    def _cancel(self, jobs: list[Job]) -> Answer:
        admitted = self._admission.admitted
        answer = Answer()
        inside = {
            j
            for j in jobs
            if j.handle in admitted and not (j.lease or j.hidden) and internals.runs_in_thread(j.handle)
        }
        if inside:
            answer.error = (
                f"cannot cancel {_named(list(inside))}: it runs inside Snakemake, with no process of "
                "its own. Let it end, or stop the run with Ctrl-C."
            )
        running, waiting, skipped = self._admission.cancel(
            [job for job in jobs if job not in inside], self._scheduler
        )
        for job in running:
            self._runner.cancel(job)
        answer.done = [
            *_sentence("Ending", running, "running job"),
            *_sentence("Dropped", waiting, "waiting job"),
            *_sentence("Skipping", skipped, "job", " that would need the results"),
        ]
        return answer

    def _prioritize(self, jobs: list[Job]) -> Answer:
        admitted = self._admission.admitted
        if not (waiting := [job for job in jobs if job.handle not in admitted]):
            return Answer([f"Already running: {_named(jobs)}."])
        moved = self._admission.progress.prioritize({job.label for job in waiting})
        named = set(waiting)
        self._admission.reconsider()
        needed = [
            job for job in moved if job not in named and job.handle not in admitted and not job.runs_nothing
        ]
        done = _sentence("Moved", waiting, "job", " to the front of this run")
        return Answer(done + _sentence("Also", needed, "job", " that must run first"))

    def _limit(self, limit: int | None) -> Answer:
        broker = self._broker
        broker.set_limit(limit)
        held = len({gpu.uuid for job in list(broker.files) for gpu in job.gpus})
        if limit is None:
            done = ["The limit is lifted."]
        elif limit:
            done = [f"This run holds at most {counted(limit, 'GPU')} from now on."]
        else:
            done = ["This run's GPU work is paused until `gpuslots limit N` or `gpuslots limit all`."]
        if limit is None and broker.me.max_gpus:
            done.append(
                f"Its max-gpus of {broker.me.max_gpus} still holds; `gpuslots limit N` can go above that."
            )
        if limit is not None and held > limit:
            done.append(f"It holds {held} until the jobs that are running finish.")
        if (cap := broker.me.user_max_gpus) and cap < (len(broker.pool) if limit is None else limit):
            done.append(f"Each user may hold only {cap} on this machine.")
        return Answer(done)

    def _queue(self) -> Answer:
        admitted = self._admission.admitted
        queue = self._broker.queue
        now = time.monotonic()
        running = [
            _listed(job, now - task.since, task.ends - now if task.ends and task.ends > now else None, None)
            for task in sorted(queue.running, key=lambda task: task.since)
            for job in task.jobs
            if admitted.get(job.handle) is job and not job.runs_nothing
        ]
        ready = [
            _listed(job, now - task.since, task.seconds, self._reason(task))
            for task in queue.in_order(MAX_LISTED)
            for job in task.jobs
            if not job.runs_nothing
        ]
        known = {job.handle for task in queue for job in task.jobs}.union(admitted.copy())
        later = [job for key, job in self._forecast.jobs.items() if key not in known and not job.runs_nothing]
        boosts = self._admission.progress.boosts
        nodes = self._forecast.graph
        first = heapq.nlargest(
            MAX_LISTED, later, key=lambda job: (boosts.get(job.handle, 0), nodes[job.handle].path)
        )
        unready = (_listed(job, None, nodes[job.handle].seconds, "its inputs are not ready") for job in first)
        waiting = [*ready, *unready][:MAX_LISTED]
        count = sum(not job.runs_nothing for task in queue for job in task.jobs) + len(later)
        return Answer(
            running=running[:MAX_LISTED],
            waiting=waiting,
            more_running=len(running[MAX_LISTED:]),
            more_waiting=count - len(waiting),
        )

    def _reason(self, task: Task) -> str:
        if self._scheduler.stopping:
            return "the run is stopping"
        return self._broker.waitlist.reason(task)


def _listed(job: Job, seconds: float | None, left: float | None, reason: str | None) -> Listed:
    seconds, left = (value and round(max(0, value), 1) for value in (seconds, left))
    return Listed(job.label, job.rule, job.wildcards, [gpu.label for gpu in job.gpus], seconds, left, reason)


def _sentence(verb: str, jobs: Sequence[Job], noun: str, more: str = "") -> list[str]:
    return [f"{verb} {counted(len(jobs), noun)}{more}: {_named(jobs)}."] if jobs else []


def _named(jobs: Sequence[Job]) -> str:
    return some_of([job.label for job in jobs])
