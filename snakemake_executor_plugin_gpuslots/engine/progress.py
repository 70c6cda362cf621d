"""Keeps the forecast of what is left, and the queue's order, up to date at a bounded cost."""

import sys
import time
from collections.abc import Iterable, Mapping, Sequence

from ..broker.rounds import Rounds
from ..estimates.estimator import Estimates
from ..estimates.forecast import Forecast
from ..estimates.observations import Observation
from ..model.failure import Failure
from ..model.job import Job, Outcome
from ..planning.queue import Task
from ..planning.ranking import appraise, ram_estimates
from .allowance import Allowance
from .attempt import Attempt
from .journal import Journal
from .reruns import Reruns

_FIRST_BOOST = sys.maxsize + 1  # This is above Snakemake's --prioritize.
_QUICK_SECONDS = 0.03  # A refresh that takes longer is left until jobs have started.
_NOTABLE_CHANGE = 0.05  # We rewrite a job's lease when its estimate changes by this part.


class Progress:
    """It belongs to the engine's thread."""

    def __init__(
        self, rounds: Rounds, reruns: Reruns, journal: Journal, attempts: Mapping[Job, Attempt]
    ) -> None:
        self.forecast = Forecast(Estimates())
        self.ends: float | None = None
        self.untimed: list[str] = []  # The time of these rules is unknown, so `ends` leaves them out.
        self._rounds = rounds
        self._broker = rounds.broker
        self._queue = rounds.queue
        self._reruns = reruns
        self._journal = journal
        self._attempts = attempts
        self._has_news = False
        self._is_urgent = False  # The next round must not go ahead without a refresh.
        self._last_boost = _FIRST_BOOST
        self._ram_pool: str | None = None  # This is the pool that the waiting tasks' bookings were made for.
        # Both go over all the jobs that are left. Only the first helps them to end sooner.
        self._for_ordering = Allowance(part=0.02)
        self._for_time_left = Allowance(part=0.001)

    def lay_out(self, followers: Mapping[Job, Sequence[Job]]) -> None:
        if not self.forecast.jobs:
            self.ends = None  # It was foretold for no jobs.
        self.forecast.lay_out(followers)
        self._pass_boosts_back()
        self._is_urgent = True

    def remove(self, job: Job) -> None:
        self.forecast.remove(job)
        self._has_news = True

    def learn(self, outcome: Outcome) -> None:
        self.forecast.estimates.learn(outcome, self._journal.run)
        self._has_news = True
        # Otherwise the next jobs would start on the same wrong estimate.
        self._is_urgent |= outcome.out_of_memory or outcome.cause == Failure.OUT_OF_RAM

    def enqueue(self, tasks: Sequence[Task], capacity: Mapping[str, int]) -> None:
        for task in tasks:
            parts = (amount / capacity[name] for name, amount in task.needs if name in capacity)
            self.forecast.add_ready(task.jobs, max(parts, default=0))
        self._has_news |= bool(tasks)
        if not self._refresh_if_quick():
            for task in tasks:
                for job in task.jobs:
                    self.forecast.estimate(job)
        now = time.monotonic()  # All get one time, or they would count as passing each other.
        for task in tasks:
            self._appraise(task)
            self._queue.add(task, now)

    def prepare_round(self) -> None:
        self._refresh_if_quick()
        self.follow_setbacks()

    def follow_setbacks(self) -> None:
        """Let the waiting tasks ask anew if the GPUs to avoid, or the RAM's pool, have changed."""
        pool_before = self._ram_pool
        self._ram_pool = self._broker.me.ram_pool
        if self._reruns.have_news(time.monotonic()) or self._ram_pool != pool_before:
            self._reconsider()

    def boost(self, jobs: Iterable[Job]) -> list[Job]:
        self._last_boost += 1
        for job in jobs:
            job.boost = self._last_boost
        self._pass_boosts_back()
        self._reconsider()
        return [job for job in self.forecast.jobs if job.boost == self._last_boost]

    def catch_up(self) -> None:
        """Call it in a quiet moment. Time alone changes the forecast too, as jobs run late."""
        if self.forecast.jobs and self._for_time_left.is_left():
            with self._for_time_left.spending():
                self._refresh()
                self.foretell()
        elif self._has_news and self._for_ordering.is_left():
            with self._for_ordering.spending():
                self._refresh()

    def hurry(self) -> None:
        """The user has changed the run, and will want to see what that does to the time left."""
        self._for_time_left.refill()

    def foretell(self) -> None:
        left, self.untimed = self.forecast.time_left(self._rounds.gpus_open_to_us)
        unforeseeable = {job.rule for job in self.forecast.jobs if job.spec.adds_jobs}
        unforeseeable |= {job.rule for job, attempt in self._attempts.items() if attempt.may_hang}
        if unforeseeable:
            left = None
            self.untimed = sorted(unforeseeable.union(self.untimed))
        self.ends = None if left is None else time.monotonic() + left

    def _refresh_if_quick(self) -> bool:
        allowance = self._for_ordering
        is_cheap = allowance.is_left() and allowance.last_cost < _QUICK_SECONDS
        if not (self._is_urgent or (self._has_news and is_cheap)):
            return False
        with allowance.spending():
            self._refresh()
        return True

    def _refresh(self) -> None:
        broker = self._broker
        running = {
            job: Observation.of(attempt.so_far(), self._journal.run)
            for job, attempt in self._attempts.items()
            if job in self.forecast.graph
        }
        self.forecast.refresh(running, broker.pool if broker.pool_size else [], broker.pool_size)
        self._has_news = False
        self._is_urgent = False
        self._reconsider()
        for task in self._queue.running:
            self._update_end(task, [running[job] for job in task.jobs if job in running])

    def _reconsider(self) -> None:
        self._queue.update(self._appraise, time.monotonic())

    def _appraise(self, task: Task) -> None:
        if boost := max(job.boost for job in task.jobs):
            task.rank = task.rank._replace(priority=boost)
        task.requests = self._reruns.adapt(task, appraise(task, self.forecast))
        task.ram = self._broker.book_ram(task.jobs, ram_estimates(task, self.forecast))

    def _pass_boosts_back(self) -> None:
        """Give a prioritized job's boost to all the jobs that it needs."""
        if self._last_boost > _FIRST_BOOST:
            for job, node in self.forecast.graph.items():
                job.boost = max(other.boost for other in [job, *node.followers])

    def _update_end(self, task: Task, running: list[Observation]) -> None:
        seconds = max(filter(None, map(self.forecast.expected, running)), default=None)
        if not seconds or abs(seconds - (task.seconds or 0)) <= _NOTABLE_CHANGE * seconds:
            return
        task.seconds = seconds
        for holding in filter(None, map(self._broker.held.get, task.gpu_jobs)):
            holding.grant.lease.ends = holding.grant.lease.since + seconds
            holding.file.save()
