"""The jobs that are ready to start.

Jobs with about the same needs share a lane. If the first of a lane cannot start then the rest are
not tried, so a round costs the same with ten jobs waiting as with ten thousand.
"""

from bisect import bisect_left, insort
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from operator import attrgetter
from typing import Any, NamedTuple

from .ordering import Rank
from .request import Request
from .waiting import Cause, Wait

_by_rank = attrgetter("rank")


class Kind(NamedTuple):
    """What a job needs."""

    rule: str
    requests: tuple[Request, ...]  # none for a CPU job; several for jobs joined by pipes
    needs: tuple[tuple[str, int], ...] = ()  # cores, and whatever else Snakemake counts
    feeds: bool = False  # a CPU job that GPU jobs wait for
    auto: bool = False  # we may guess a share for it

    def rounded(self) -> "Kind":
        """Sizes within an eighth are alike. Else a callable could give every job a lane of its own."""
        requests = tuple(
            replace(r, memory_mib=r.memory_mib and _rounded(r.memory_mib)) for r in self.requests
        )
        return self._replace(requests=requests, needs=tuple((name, _rounded(n)) for name, n in self.needs))


def _rounded(number: int) -> int:
    return number - number % (1 << max(0, number.bit_length() - 4))


@dataclass(eq=False, slots=True)
class Task:
    job: Any  # the caller's own handle
    kind: Kind
    labels: tuple[str, ...]  # one for each request
    twins: tuple[str, ...] = ()  # for each request, a digest of the files that it writes
    rank: Rank = field(default_factory=Rank)
    seconds: float | None = None  # an estimate, where there is one
    arrived: float = 0
    waits: dict[str, float] = field(default_factory=dict)  # seconds by cause, once it has left the queue
    lane: "Lane" = field(init=False, repr=False)

    @property
    def requests(self) -> tuple[Request, ...]:
        return self.lane.guess or self.kind.requests


class Lane:
    def __init__(self, kind: Kind, now: float) -> None:
        self.kind = kind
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
        if wait is None or not wait.cause.outside:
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
        self.lanes: dict[Kind, Lane] = {}
        self.by_twin: dict[str, Task] = {}

    def __iter__(self) -> Iterator[Task]:
        return (task for lane in self.lanes.values() for task in lane.tasks)

    def add(self, task: Task, now: float) -> None:
        kind = task.kind.rounded()
        lane = self.lanes.get(kind) or self.lanes.setdefault(kind, Lane(kind, now))
        task.lane, task.arrived, task.waits = lane, now, lane.totals(now)
        insort(lane.tasks, task, key=_by_rank)
        self.by_twin.update(dict.fromkeys(task.twins, task))

    def remove(self, task: Task, now: float) -> None:
        lane = task.lane
        del lane.tasks[lane.tasks.index(task, bisect_left(lane.tasks, task.rank, key=_by_rank))]
        waits = {cause: total - task.waits.get(cause, 0) for cause, total in lane.totals(now).items()}
        if not task.kind.requests:
            waits = {Cause.CORES: now - task.arrived}
        task.waits = {cause: round(seconds, 3) for cause, seconds in waits.items() if seconds >= 0.01}
        for twin in task.twins:
            self.by_twin.pop(twin, None)
        if not lane.tasks:
            del self.lanes[lane.kind]

    def start(self, task: Task, now: float) -> None:
        if task.kind.requests:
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
