"""The jobs that are ready to start.

Jobs with about the same needs share a lane. If the first of a lane cannot start then the rest are
not tried, so a round costs the same with ten jobs waiting as with ten thousand.
"""

from bisect import bisect_left, insort
from collections.abc import Callable, Hashable, Iterator
from dataclasses import dataclass, field
from operator import attrgetter
from typing import Any

from msgspec.structs import replace

from ..model.job import Job
from ..model.request import Request
from ..model.waiting import Cause, Wait
from .ordering import Rank

_by_rank = attrgetter("rank")


@dataclass(eq=False, slots=True)
class Task:
    """What must start at one moment: a job, or the jobs that pipes join."""

    jobs: list[Job]
    needs: tuple[tuple[str, int], ...] = ()  # cores, and whatever else Snakemake counts
    feeds: bool = False  # a CPU job that GPU jobs wait for
    rank: Rank = field(default_factory=Rank)
    seconds: float | None = None  # an estimate, where there is one
    handle: Any = None  # Snakemake's own job or group
    arrived: float = 0
    waited_before: dict[str, float] = field(default_factory=dict)  # its lane's totals when it arrived
    lane: "Lane" = field(init=False, repr=False)

    @property
    def gpu_jobs(self) -> list[Job]:
        return [job for job in self.jobs if job.request]

    @property
    def requests(self) -> tuple[Request, ...]:
        return self.lane.guess or tuple(job.request for job in self.jobs if job.request)

    @property
    def label(self) -> str:
        return " + ".join(job.label for job in self.gpu_jobs or self.jobs)


class Lane:
    def __init__(self, key: Hashable, task: Task, now: float) -> None:
        self.key, self.rule = key, "+".join(job.rule for job in task.jobs)
        self.on_gpus, self.feeds = bool(task.gpu_jobs), task.feeds
        self.guess: tuple[Request, ...] = ()  # what `auto` asks in its jobs' place
        self.tasks: list[Task] = []  # the first to go is last, where removal is cheap
        self.passed = 0  # GPU jobs of other lanes started since this one's last
        self.wait: Wait | None = None
        self.blocked_since: float | None = None  # by something outside the run, without a break
        self.changed = now
        self._totals: dict[str, float] = {}

    def note(self, wait: Wait | None, now: float) -> None:
        if wait == self.wait:
            return
        self._totals = self.totals(now)
        self.wait, self.changed = wait, now
        if wait is None or not wait.cause.times_out:
            self.blocked_since = None
        elif self.blocked_since is None:
            self.blocked_since = now

    def totals(self, now: float) -> dict[str, float]:
        """Seconds that the lane has waited, by cause."""
        totals = dict(self._totals)
        if self.wait:
            totals[self.wait.cause] = totals.get(self.wait.cause, 0) + now - self.changed
        return totals


class Queue:
    def __init__(self) -> None:
        self.lanes: dict[Hashable, Lane] = {}
        self.by_output: dict[str | None, Task] = {}

    def __iter__(self) -> Iterator[Task]:
        return (task for lane in self.lanes.values() for task in lane.tasks)

    @property
    def wants_gpus(self) -> bool:
        return any(lane.on_gpus for lane in list(self.lanes.values()))

    def add(self, task: Task, now: float) -> None:
        key = _lane_key(task)
        lane = self.lanes.get(key) or self.lanes.setdefault(key, Lane(key, task, now))
        task.lane, task.arrived, task.waited_before = lane, now, lane.totals(now)
        insort(lane.tasks, task, key=_by_rank)
        self.by_output.update({job.output_key: task for job in task.jobs if job.output_key})

    def remove(self, task: Task, now: float) -> None:
        lane = task.lane
        del lane.tasks[lane.tasks.index(task, bisect_left(lane.tasks, task.rank, key=_by_rank))]
        waits = {cause: total - task.waited_before.get(cause, 0) for cause, total in lane.totals(now).items()}
        if not lane.on_gpus:
            waits = {Cause.CORES: now - task.arrived}
        for job in task.jobs:
            job.waits = {str(cause): round(seconds, 3) for cause, seconds in waits.items() if seconds >= 0.01}
            self.by_output.pop(job.output_key, None)
        if not lane.tasks:
            del self.lanes[lane.key]

    def start(self, task: Task, now: float) -> None:
        if task.lane.on_gpus:
            for lane in self.lanes.values():
                lane.passed += 1
            task.lane.passed = 0
            task.lane.note(None, now)
        self.remove(task, now)

    def rerank(self, update: Callable[[Task], None]) -> None:
        for lane in self.lanes.values():
            for task in lane.tasks:
                update(task)
            lane.tasks.sort(key=_by_rank)


def _lane_key(task: Task) -> Hashable:
    """Sizes within an eighth are alike. Else a callable could give every job a lane of its own."""

    def rounded(number: int) -> int:
        return number - number % (1 << max(0, number.bit_length() - 4))

    jobs = (
        (
            job.rule,
            job.auto,
            (r := job.request) and replace(r, memory_mib=rounded(r.memory_mib or 0), declared=None),
        )
        for job in task.jobs
    )
    return *jobs, task.feeds, *((name, rounded(amount)) for name, amount in task.needs)
