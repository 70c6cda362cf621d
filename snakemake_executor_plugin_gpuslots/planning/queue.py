"""One run's jobs that are ready to start, and those that are running.

Jobs of one rule that ask for the same GPUs share a lane. If the first of a lane cannot start, only smaller
or shorter ones are tried, so a round costs about the same with ten jobs waiting as with ten thousand.
"""

import heapq
import math
from bisect import bisect_left, insort
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator
from dataclasses import dataclass, field
from operator import attrgetter
from typing import Any, NamedTuple

from msgspec.structs import replace

from ..model.job import Job
from ..model.lease import Lease, Reservation
from ..model.request import Request
from ..model.waiting import Blocker, Wait, WaitCause
from .backoff import BackOff

CORES = "_cores"  # as Snakemake names them

Needs = tuple[tuple[str, int], ...]
Blame = dict[Blocker, float]  # seconds of waiting

_by_rank = attrgetter("rank")


class Rank(NamedTuple):
    """The greatest starts first."""

    priority: float = 0  # the user's
    frees_disk: bool = False  # reads a temp() file; going by path alone would pile those up
    urgency: float = 0
    path: float = 0
    serial: int = 0  # makes ties repeatable


@dataclass(eq=False, slots=True)
class Task:
    """What must start at one moment: a job, or the jobs that pipes join."""

    jobs: list[Job]
    needs: Needs = ()  # cores, and whatever else the front end counts
    feeds: bool = False  # a CPU job that GPU jobs wait for
    rank: Rank = field(default_factory=Rank)
    seconds: float | None = None  # an estimate, where there is one
    handle: Any = None  # what the front end calls it
    requests: tuple[Request, ...] = ()  # its jobs', or what `auto` asks in their place
    since: float = 0  # when it joined the queue; once it runs, when it started
    mib: int = 0
    lane: "Lane" = field(init=False, repr=False)
    blame: Blame = field(default_factory=dict)  # what to add to its lane's, to get its own

    def __post_init__(self) -> None:
        self.requests = self.requests or tuple(job.spec.request for job in self.jobs if job.spec.request)

    @property
    def gpu_jobs(self) -> list[Job]:
        return [job for job in self.jobs if job.spec.request]

    @property
    def leases(self) -> list[Lease]:
        return [job.grant.lease for job in self.jobs if job.grant]

    @property
    def reservation(self) -> Reservation | None:
        """As of the last round."""
        return self.lane.back_off.reservation if self is self.lane.front else None

    @property
    def label(self) -> str:
        return " + ".join(job.title for job in self.gpu_jobs or self.jobs)

    @property
    def public_label(self) -> str:
        return " + ".join(job.public_label for job in self.gpu_jobs or self.jobs)

    @property
    def id(self) -> Hashable:
        return self

    @property
    def ends(self) -> float | None:
        return None if self.seconds is None else self.since + self.seconds

    @property
    def preemptible(self) -> bool:
        """Jobs that pipes join go together, so all of them must be marked."""
        return all(job.spec.preemptible for job in self.gpu_jobs)

    def idle_seconds(self, now: float) -> float:
        """Nobody watches its cores."""
        return 0

    @property
    def waits(self) -> dict[str, float]:
        """Once it has left the queue: the seconds that it waited, by cause."""
        return _seconds_by((blocker.cause.value, seconds) for blocker, seconds in self.blame.items())

    @property
    def waited_for(self) -> dict[str, float]:
        """The part of `waits` that other runs caused, by who exactly."""
        return _seconds_by(
            (blocker.in_words, seconds)
            for blocker, seconds in self.blame.items()
            if blocker.cause is WaitCause.OTHERS and blocker.who
        )

    @property
    def size(self) -> tuple[float, ...]:
        shares = sum(request.count * (float(request.share) or 1) for request in self.requests)
        return shares, self.mib or math.inf, dict(self.needs).get(CORES, 0)


class Lane:
    """Waiting tasks that are alike, with how long they have waited and how often others have passed them."""

    def __init__(self, key: Hashable, task: Task, now: float) -> None:
        self.key = key
        self.rule = "+".join(job.rule for job in task.jobs)
        self.gpus = frozenset(uuid for request in task.requests for uuid in request.gpus)
        self.priority = task.rank.priority
        self.feeds = task.feeds
        self.tasks: list[Task] = []  # the first to go is last, where removal is cheap
        self.arrivals: Counter[float] = Counter()
        self.sizes: Counter[tuple[int, Needs]] = Counter()
        self.least_mib = math.inf  # no task needs less
        self.least_needs = dict(task.needs)
        # What the last round found.
        self.wants_gpus = False
        self.lacks_cores = False
        self.wait: Wait | None = None
        self.blocked_since: float | None = None  # by something outside the run, without a break
        self.changed = now  # when the cause of its wait last did
        self._noted = now
        self._blame: Blame = {}
        self.back_off = BackOff()
        self.served(now)

    def served(self, now: float) -> None:
        self.since = now
        self.passed = 0  # by smaller or later jobs of this run
        self.aged: float | None = None  # since when it goes before the run's other jobs
        self.passed_by_others = 0
        self.overdue: float | None = None  # since when it goes before other runs' jobs
        self.front: Task | None = None  # the one that is overdue or reserves something, and so goes first

    @property
    def is_aged(self) -> bool:
        return bool(self.aged or self.overdue)

    def age(self, passes: int, now: float) -> None:
        """Once so many jobs have passed it, the task that has waited longest goes first."""
        if not self.aged and self.passed >= passes:
            self.aged = now
        if self.is_aged and not self.front:
            earliest = min(self.arrivals)
            self.front = next(task for task in reversed(self.tasks) if task.since == earliest)

    @property
    def first(self) -> Task:
        return self.front or self.tasks[-1]

    @property
    def seniority(self) -> tuple[float, float]:
        """Since when its front has gone before the run's other jobs."""
        reservation = self.back_off.reservation
        moments = self.aged, self.overdue, reservation.since if reservation else None
        return min(filter(None, moments), default=math.inf), self.since

    def note(self, wait: Wait | None, now: float) -> None:
        if wait == self.wait:
            return
        self._blame = self.blame(now)
        self._noted = now
        if not (wait and self.wait and wait.is_like(self.wait)):
            self.changed = now
        self.wait = wait
        if wait is None or not wait.cause.times_out:
            self.blocked_since = None
        elif self.blocked_since is None:
            self.blocked_since = now

    def blame(self, now: float) -> Blame:
        """For all the time that the lane has waited."""
        totals = dict(self._blame)
        if self.wait:
            for blocker, part in self.wait.blame or [(Blocker(self.wait.cause, None, ""), 1)]:
                totals[blocker] = totals.get(blocker, 0) + part * (now - self._noted)
        return totals


class Queue:
    """Only the engine's thread may touch it."""

    def __init__(self) -> None:
        self.lanes: dict[Hashable, Lane] = {}
        self.by_output: dict[str | None, Task] = {}
        # In the order of their starts. The caller takes a task out when its cores are free again.
        self.running: dict[Task, None] = {}

    def __iter__(self) -> Iterator[Task]:
        return (task for lane in self.lanes.values() for task in lane.tasks)

    @property
    def gpu_lanes(self) -> list[Lane]:
        return [lane for lane in self.lanes.values() if lane.gpus]

    def in_order(self, most: int) -> list[Task]:
        """The first few, as they would start if there were room for all."""
        heads = {task for lane in self.lanes.values() for task in (lane.first, *lane.tasks[-most:])}
        return heapq.nlargest(
            most, heads, key=lambda task: (task.rank.priority, task is task.lane.front, task.rank)
        )

    def add(self, task: Task, now: float) -> None:
        task.since = now
        self._enter(task, _lane_key(task), now)
        self.by_output.update({job.spec.output_key: task for job in task.jobs if job.spec.output_key})

    def remove(self, task: Task, now: float) -> None:
        self._leave(task, now)
        if not task.requests:
            task.blame = {Blocker(WaitCause.CORES, None, ""): now - task.since}
        for job in task.jobs:
            self.by_output.pop(job.spec.output_key, None)

    def start(self, task: Task, now: float) -> None:
        for lane in self.gpu_lanes:
            _note_start(lane, task, now)
        task.lane.note(None, now)
        self.remove(task, now)
        task.since = now
        self.running[task] = None

    def update(self, change: Callable[[Task], None], now: float) -> None:
        """Let `change` give each task another rank, estimate or request."""
        for task in list(self):
            lane = task.lane
            requests = task.requests
            priority = task.rank.priority
            change(task)
            if task.requests == requests and task.rank.priority == priority:
                continue
            if (key := _lane_key(task)) == lane.key:  # it keeps its age, and whatever is reserved for it
                _count_down(lane.sizes, (task.mib, task.needs))
                _count_size(task)
            else:
                self._leave(task, now, index=lane.tasks.index(task))
                self._enter(task, key, now)
        for lane in self.lanes.values():
            lane.tasks.sort(key=_by_rank)

    def split(self, lane: Lane, mib: float, now: float) -> None:
        """Tasks that need more than this wait for another reason than the rest."""
        for task in [task for task in lane.tasks if task.mib > mib]:
            self._leave(task, now)
            self._enter(task, (lane.key, mib), now)

    def _enter(self, task: Task, key: Hashable, now: float) -> None:
        if key not in self.lanes:
            self.lanes[key] = Lane(key, task, now)
        lane = self.lanes[key]
        task.lane = lane
        insort(lane.tasks, task, key=_by_rank)
        lane.arrivals[task.since] += 1
        _count_size(task)
        needs = dict(task.needs)
        lane.least_needs = {name: min(least, needs.get(name, 0)) for name, least in lane.least_needs.items()}
        _add_blame(task, lane.blame(now), -1)

    def _leave(self, task: Task, now: float, index: int | None = None) -> None:
        lane = task.lane
        if index is None:
            index = lane.tasks.index(task, bisect_left(lane.tasks, task.rank, key=_by_rank))
        del lane.tasks[index]
        _count_down(lane.arrivals, task.since)
        _count_down(lane.sizes, (task.mib, task.needs))
        _add_blame(task, lane.blame(now), 1)
        if task is lane.front:
            lane.front = None
            lane.back_off.reservation = None
        if not lane.tasks:
            del self.lanes[lane.key]


def _note_start(lane: Lane, task: Task, now: float) -> None:
    """A task of our run has started while the lane waits."""
    if not task.requests:
        if lane.wait and lane.wait.cause is WaitCause.CORES:
            lane.passed += 1
    elif _passes(task, lane):
        if lane.gpus & task.lane.gpus:
            lane.passed += 1
    elif lane is task.lane:
        lane.served(now)
        lane.back_off.reservation = None
        lane.back_off.next_try_seconds = 0
    elif lane.gpus >= task.lane.gpus:  # the run has had a turn, and chose to spend it on another lane
        lane.passed_by_others = 0
        lane.overdue = None


def _passes(task: Task, lane: Lane) -> bool:
    if task is lane.front:
        return False
    came_later = task.since > min(lane.arrivals)
    return came_later or any(own < first for own, first in zip(task.size, lane.first.size, strict=True))


def _seconds_by(pairs: Iterable[tuple[str, float]]) -> dict[str, float]:
    totals: defaultdict[str, float] = defaultdict(float)
    for name, seconds in pairs:
        totals[name] += seconds
    return {name: round(seconds, 3) for name, seconds in totals.items() if seconds >= 0.01}


def _lane_key(task: Task) -> Hashable:
    """Sizes are left out, or a callable could give every job a lane of its own."""
    requests = (replace(own, memory_mib=1, declared=None) if own.memory_mib else own for own in task.requests)
    cores = dict(task.needs).get(CORES)
    # Submitted jobs may each run another program.
    rules = (job.rule for job in task.jobs if not job.spec.first_come)
    timeout = task.jobs[0].spec.timeout
    return *rules, *requests, cores, task.feeds, task.rank.priority, task.preemptible, timeout


def _count_size(task: Task) -> None:
    task.mib = sum(request.memory_mib or 0 for request in task.requests)
    task.lane.sizes[task.mib, task.needs] += 1
    task.lane.least_mib = min(task.lane.least_mib, task.mib)


def _add_blame(task: Task, blame: Blame, sign: int) -> None:
    for key, seconds in blame.items():
        task.blame[key] = task.blame.get(key, 0) + sign * seconds


def _count_down(counter: Counter[Any], key: Hashable) -> None:
    counter[key] -= 1
    if not counter[key]:
        del counter[key]
