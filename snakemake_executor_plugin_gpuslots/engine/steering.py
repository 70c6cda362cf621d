"""Carries out `gpuslots queue`, `cancel`, `requeue`, `prioritize` and `limit` in a live run."""

import heapq
import time
from collections.abc import Sequence
from pathlib import Path

from ..model.job import Job, State
from ..model.steering import MAX_LISTED, Answer, Listed, Order, Selection
from ..model.terms import Terms
from ..model.text import counted, some_of
from .engine import Engine

_MAX_COMMAND = 2000  # An answer has at most so many characters of a command.


class Steering:
    """Turns orders into calls of the engine, on its thread, and the results into answers."""

    def __init__(self, engine: Engine) -> None:
        self.directories: Sequence[str] = ()  # The run works in these, or was started there.
        self._engine = engine
        self._broker = engine.broker

    def obey(self, order: Order) -> Answer:
        match order.command:
            case "queue":
                return self._queue()
            case "limit":
                return self._limit(order.limit)
        jobs, elsewhere = self._select(order)
        if order.command == "cancel":
            answer = self._cancel(jobs, order)
        elif jobs:
            answer = self._requeue(jobs) if order.command == "requeue" else self._prioritize(jobs)
        else:
            answer = Answer()
        answer.elsewhere = some_of(elsewhere)
        if not answer.done and not answer.error:
            answer.hint = self._hint()
        return answer

    def _select(self, order: Order) -> tuple[list[Job], list[str]]:
        """Return the jobs that an order means, and the names of those that match in another directory."""
        jobs = [] if order.failed else Selection.of(order.words).among(self._unfinished())
        return (jobs, []) if self._is_meant(order) else ([], list(map(self._name, jobs)))

    def _name(self, job: Job) -> str:
        return job.title

    def _hint(self) -> str:
        if self._broker.options.terms is Terms.COMMAND:
            return ""
        return f"Rules with jobs left: {some_of(sorted({job.rule for job in self._unfinished()})) or 'none'}."

    def _is_meant(self, order: Order) -> bool:
        return not order.directory or any(
            Path(own).is_relative_to(order.directory) for own in self.directories
        )

    def _unfinished(self) -> list[Job]:
        return [
            job for job in self._engine.jobs if not job.spec.runs_nothing and not self._has_succeeded(job)
        ]

    def _has_succeeded(self, job: Job) -> bool:
        """Such a job only waits for the front end's word."""
        together = [job, *job.partners]
        if any(own.state is not State.ENDED for own in together):
            return False
        return all(self._engine.attempts[own].outcome.succeeded for own in together)

    def _cancel(self, jobs: list[Job], order: Order) -> Answer:
        selection = Selection.of(order.words)
        more_may_come = self._is_meant(order) and self._engine.front_end.may_add(selection)
        inside = [job for job in jobs if job.state is State.RUNNING and job.spec.has_no_process]
        cancelled = self._engine.cancel(
            [job for job in jobs if job not in inside], standing=selection if more_may_come else None
        )
        answer = Answer(
            [
                *self._sentence("Ending", cancelled.running, "running job"),
                *self._sentence("Dropped", cancelled.waiting, "waiting job"),
                *self._sentence("Skipping", cancelled.skipped, "job", " that would need the results"),
            ]
        )
        if more_may_come:
            answer.done.append("Any such job that a checkpoint adds will be dropped.")
        if inside:
            answer.error = (
                f"cannot cancel {self._named(inside)}: it runs inside Snakemake, with no process of "
                "its own. Let it end, or stop the run with Ctrl-C."
            )
        return answer

    def _requeue(self, jobs: list[Job]) -> Answer:
        running = [job for job in jobs if job.state is State.RUNNING]
        if not running:
            fix = "`gpuslots prioritize` moves it to the front."
            return Answer(
                error=f"only a running job can be requeued, and {self._named(jobs)} is waiting already. {fix}"
            )
        if inside := [own for job in running for own in (job, *job.partners) if own.spec.has_no_process]:
            return Answer(
                error=f"cannot requeue {self._named(inside)}: it has no process of its own. Let it end."
            )
        if any(job.spec.starts_once for job in running):
            return Answer(error="a `gpuslots run` cannot start again. Cancel it, or use `gpuslots submit`.")
        if self._engine.stopping:
            return Answer(error="the run is stopping, and would not start the job again. Let it end.")
        if why := self._engine.front_end.why_not_to_requeue():
            return Answer(error=why)
        return Answer(self._sentence("Stopping", self._engine.requeue(running), "job", ", to start again"))

    def _prioritize(self, jobs: list[Job]) -> Answer:
        started = self._engine.attempts
        waiting = [job for job in jobs if job not in started]
        if not waiting:
            return Answer([f"Already running: {self._named(jobs)}."])
        others = set(self._engine.prioritize(waiting)).difference(waiting, started)
        needed = [job for job in self._unfinished() if job in others]
        return Answer(
            [
                *self._sentence("Moved", waiting, "job", " to the front of this run"),
                *self._sentence("Also", needed, "job", " that must run first"),
            ]
        )

    def _limit(self, limit: int | None) -> Answer:
        broker = self._broker
        broker.caps.set_limit(limit)
        self._engine.rounds.look_soon()
        done = self._of_lifting() if limit is None else self._of_limiting(limit)
        cap = broker.me.user_max_gpus
        if cap and cap < (broker.pool_size + 1 if limit is None else limit):
            done.append(f"Each user may hold only {cap} on this machine.")
        return Answer(done)

    def _of_lifting(self) -> list[str]:
        done = ["The limit is lifted."]
        if most := self._broker.me.max_gpus:
            done.append(f"Its max-gpus of {most} still holds; `gpuslots limit N` can go above that.")
        return done

    def _of_limiting(self, limit: int) -> list[str]:
        if limit:
            done = [f"This run holds at most {counted(limit, 'GPU')} from now on."]
        else:
            done = ["This run's GPU work is paused until `gpuslots limit N` or `gpuslots limit all`."]
        held = len({gpu.uuid for holding in self._broker.held.values() for gpu in holding.grant.gpus})
        if held > limit:
            done.append(f"It holds {held} until the jobs that are running finish.")
        return done

    def _queue(self) -> Answer:
        now = time.monotonic()
        running = self._running(now)
        waiting = [*self._ready(now), *self._unready()][:MAX_LISTED]
        counts = self._engine.counts
        return Answer(
            running=running[:MAX_LISTED],
            waiting=waiting,
            more_running=len(running[MAX_LISTED:]),
            more_waiting=counts[State.WAITING] + counts[State.EXPECTED] - len(waiting),
        )

    def _running(self, now: float) -> list[Listed]:
        listed = []
        for task in self._engine.queue.running:
            left = task.ends - now if task.ends and task.ends > now else None
            for job in task.jobs:
                if job.state is State.RUNNING and not job.spec.runs_nothing:
                    attempt = self._engine.attempts[job]
                    listed.append(
                        _listed(
                            job,
                            attempt.outcome.gpus,
                            attempt.seconds,
                            None if attempt.may_hang else left,
                            attempt.note,
                        )
                    )
        return listed

    def _ready(self, now: float) -> list[Listed]:
        listed = []
        for task in self._engine.queue.in_order(MAX_LISTED):
            jobs = (job for job in task.jobs if not job.spec.runs_nothing)
            listed += [
                _listed(job, [], now - task.since, task.seconds, self._engine.why_waiting(job))
                for job in jobs
            ]
        return listed

    def _unready(self) -> list[Listed]:
        nodes = self._engine.progress.forecast.graph
        expected = (job for job in self._unfinished() if job.state is State.EXPECTED)
        first = heapq.nlargest(MAX_LISTED, expected, key=lambda job: (job.boost, nodes[job].path))
        return [_listed(job, [], None, nodes[job].seconds, self._why_unready(job)) for job in first]

    def _why_unready(self, job: Job) -> str:
        return "its inputs are not ready"

    def _sentence(self, verb: str, jobs: Sequence[Job], noun: str, more: str = "") -> list[str]:
        if jobs and jobs[0].spec.starts_once:  # It is its run's only job.
            return [f"{verb} {self._named(jobs)}."]
        return [f"{verb} {counted(len(jobs), noun)}{more}: {self._named(jobs)}."] if jobs else []

    def _named(self, jobs: Sequence[Job]) -> str:
        return some_of(list(map(self._name, jobs)))


def _listed(
    job: Job, gpus: list[str], seconds: float | None, left: float | None, reason: str | None
) -> Listed:
    command = job.command and job.command[:_MAX_COMMAND]
    return Listed(
        job.title, job.rule, job.wildcards, gpus, _rounded(seconds), _rounded(left), reason, command
    )


def _rounded(seconds: float | None) -> float | None:
    return None if seconds is None else round(max(0, seconds), 1)
