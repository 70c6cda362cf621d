"""One run's jobs that are ready to start, and those that are running.

Jobs of one rule that ask for the same GPUs share a lane.
If the first of a lane cannot start, only smaller or shorter ones are tried.
So a round costs about the same with ten jobs waiting as with ten thousand.

A job that has waited too long is overdue. Waits are counted in starts of other jobs, and never in seconds.
`Queue._count_start` makes a task overdue within its run, and `Lane.count_pass` makes one overdue among runs.
"""

import heapq
import math
from bisect import bisect_left, insort
from collections import OrderedDict, defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator
from dataclasses import dataclass, field
from operator import attrgetter
from typing import Any, NamedTuple

from msgspec.structs import replace

from ..model.job import Job
from ..model.lease import Booking, Lease, Reservation
from ..model.request import Request
from ..model.waiting import Blocker, Wait, WaitCause
from .backoff import BackOff

CORES = "_cores"  # This is Snakemake's name for them.
# A job is overdue in its run after this many starts for each job that waits there.
# With one start for each job, a run that has the machine to itself could no longer start its longest first.
PASSES = 2
# Among runs it is overdue after one start for each GPU. A single start by a rival is only a fair turn.
LEAST_RIVAL_PASSES = 2

Needs = tuple[tuple[str, int], ...]
Blame = dict[Blocker, float]  # How many seconds of a wait each blocker has caused.

_by_rank = attrgetter("rank")


class Rank(NamedTuple):
    """Where a task stands in its run's order. The greatest starts first."""

    priority: float = 0  # The user has given it this priority.
    frees_disk: bool = False  # It reads a temp() file. Going by `path` alone would pile those up.
    overdue: float = -math.inf  # Once it is overdue, this is minus the time when it came: the oldest wins.
    urgency: float = 0  # The run needs at least this many seconds once the task has started.
    path: float = 0  # The longest chain of jobs that begins with it takes this many seconds.
    serial: int = 0  # This breaks ties, so that the order is the same every time.


@dataclass(eq=False, slots=True)
class Task:
    """What must start at one moment: a job, or the jobs that pipes join."""

    jobs: list[Job]
    needs: Needs = ()  # Its cores, and whatever else the front end counts.
    feeds: bool = False  # Whether it is a CPU job that GPU jobs wait for.
    rank: Rank = field(default_factory=Rank)
    seconds: float | None = None  # How long it should take, if that is known.
    handle: Any = None  # The front end knows the task by this.
    requests: tuple[Request, ...] = ()  # What its jobs ask for, or what `auto` asks in their place.
    ram: Booking | None = None
    most_ram_taken_mib: int = 0  # This is the most that jobs of its rule have taken.
    since: float = 0  # When it joined the queue or, once it runs, when it started.
    mib: int = 0  # The GPU memory that its requests name, in all.
    lane: "Lane" = field(init=False, repr=False)
    blame: Blame = field(default_factory=dict)  # While it waits, this is how it differs from its lane's.

    def __post_init__(self) -> None:
        self.requests = self.requests or tuple(job.spec.request for job in self.jobs if job.spec.request)

    @property
    def gpu_jobs(self) -> list[Job]:
        return [job for job in self.jobs if job.spec.request]

    @property
    def contends(self) -> bool:
        """Whether it needs anything that other runs may want too."""
        return bool(self.requests or self.ram)

    @property
    def leases(self) -> list[Lease]:
        return [job.grant.lease for job in self.jobs if job.grant]

    @property
    def reservation(self) -> Reservation | None:
        """What the task reserved in the last round."""
        return self.lane.reservation if self is self.lane.reserver else None

    @property
    def precedence(self) -> float:
        """Since when the task has gone before other runs' jobs, or infinity if it does not."""
        if self is not self.lane.first:
            return math.inf
        reserved = self.reservation.since if self.reservation else math.inf
        return min(reserved, self.lane.overdue or math.inf)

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
        """Jobs that pipes join stop together, so the task gives way only if all of them may."""
        return all(job.spec.preemptible for job in self.gpu_jobs or self.jobs)

    def idle_seconds(self, now: float) -> float:
        """A running task never counts as idle, since nobody watches its cores."""
        return 0

    @property
    def waits(self) -> dict[str, float]:
        """The seconds that the task waited, by cause. They are right only once it has left the queue."""
        return _seconds_by((blocker.cause.value, seconds) for blocker, seconds in self.blame.items())

    @property
    def waited_for(self) -> dict[str, float]:
        """The seconds that other runs made the task wait, by who was in its way."""
        return _seconds_by(
            (blocker.in_words, seconds)
            for blocker, seconds in self.blame.items()
            if blocker.cause is WaitCause.OTHERS and blocker.who
        )


class Lane:
    """A run's waiting tasks that are alike. They take one turn, and wait for one reason."""

    def __init__(self, key: Hashable, task: Task, now: float) -> None:
        self.key = key
        self.rule = "+".join(job.rule for job in task.jobs)
        self.gpus = frozenset(uuid for request in task.requests for uuid in request.gpus)
        self.books_ram = task.ram is not None
        self.feeds = task.feeds
        self.tasks: list[Task] = []  # They are sorted by rank, so the best is last, where removal is cheap.
        self.least_mib = math.inf  # No task of the lane needs less memory.
        self.least_ram_mib = math.inf
        self.least_needs = dict(task.needs)  # No task of the lane needs less of any of these.
        self.reserver: Task | None = None  # This task has the lane's one reservation.
        self.reservation: Reservation | None = None
        self.back_off = BackOff()
        self.wait: Wait | None = None  # Why the lane waited in the last round.
        self.blocked_since: float | None = None  # Since when something outside the run has been in its way.
        self.changed = now  # When the cause of its wait last changed.
        self._noted = now
        self._blame: Blame = {}
        self.served(now)

    def __iter__(self) -> Iterator[Task]:
        """Yield the tasks in the order in which they are tried."""
        first = self.first
        yield first
        yield from (task for task in reversed(self.tasks) if task is not first)

    @property
    def first(self) -> Task:
        return self.reserver or self.tasks[-1]

    def served(self, now: float) -> None:
        """Begin the wait for the lane's next turn."""
        self.since = now
        self._passes = 0
        self.overdue: float | None = None  # Since when its first task has been overdue among the runs.

    def count_pass(self, lease: Lease, user: str, most: int) -> None:
        """Count a lease that another run got while the lane waited. The `most`th makes the lane overdue."""
        if lease.user == user and 0 < lease.asked <= self.since:
            # Only a user's longest wait counts. Otherwise a user with many runs would get many turns.
            self._passes = 0
            self.overdue = None
        elif (self.books_ram and lease.ram_mib) or any(part.uuid in self.gpus for part in lease.parts):
            self._passes += 1
            if self._passes >= most and not self.overdue:
                self.overdue = lease.since  # Every run knows this time, whenever it happens to look.

    def note(self, wait: Wait | None, now: float) -> None:
        """Record why the lane waits from now on."""
        if wait == self.wait:
            return
        self._blame = self.blame(now)
        self._noted = now
        if not (wait and self.wait and wait.is_like(self.wait)):
            self.changed = now
        self.wait = wait
        if wait is None or not wait.times_out:
            self.blocked_since = None
        elif self.blocked_since is None:
            self.blocked_since = now

    def blame(self, now: float) -> Blame:
        """Share out all the time that the lane has waited among those who were in its way."""
        totals = dict(self._blame)
        if self.wait:
            for blocker, part in self.wait.blame or [(Blocker(self.wait.cause, None, ""), 1)]:
                totals[blocker] = totals.get(blocker, 0) + part * (now - self._noted)
        return totals


class Queue:
    """A run's waiting and running tasks. Only the thread that plans may touch it."""

    def __init__(self) -> None:
        self.lanes: dict[Hashable, Lane] = {}
        self.by_output: dict[str | None, Task] = {}
        # These are in the order of their starts. The caller takes a task out when its cores are free again.
        self.running: dict[Task, None] = {}
        self._starts = 0  # How many jobs of any run have started on GPUs that we were waiting for.
        self._not_overdue: OrderedDict[Task, int] = OrderedDict()  # Each has `_starts` as of when it came.
        self._most_waiting = 0  # The most GPU tasks that have waited at once since none did.

    def __iter__(self) -> Iterator[Task]:
        return (task for lane in self.lanes.values() for task in lane.tasks)

    @property
    def gpu_lanes(self) -> list[Lane]:
        return [lane for lane in self.lanes.values() if lane.gpus]

    @property
    def contending_lanes(self) -> list[Lane]:
        return [lane for lane in self.lanes.values() if lane.gpus or lane.books_ram]

    def in_order(self, most: int) -> list[Task]:
        """Return the first few tasks, in the order in which they would start if there were room for all."""
        heads = {task for lane in self.lanes.values() for task in (lane.first, *lane.tasks[-most:])}
        return heapq.nlargest(most, heads, key=lambda task: (task.rank.priority, -task.precedence, task.rank))

    def add(self, task: Task, now: float) -> None:
        task.since = now
        if not self.gpu_lanes:
            self._most_waiting = 0
        if task.requests and task.jobs[0].starts:
            # A job that was put back keeps its place, so the overdue jobs must not pass it.
            task.rank = task.rank._replace(overdue=0)
        elif task.requests:
            self._not_overdue[task] = self._starts
        self._enter(task, _lane_key(task), now)
        self.by_output.update({job.spec.output_key: task for job in task.jobs if job.spec.output_key})

    def remove(self, task: Task, now: float) -> None:
        self._leave(task, now)
        self._not_overdue.pop(task, None)
        if not task.requests:
            for_ram = {key: seconds for key, seconds in task.blame.items() if key.cause is WaitCause.RAM}
            for_cores = now - task.since - sum(for_ram.values())
            task.blame = for_ram | {Blocker(WaitCause.CORES, None, ""): for_cores}
        for job in task.jobs:
            self.by_output.pop(job.spec.output_key, None)

    def start(self, task: Task, now: float) -> None:
        """Move a task from the waiting to the running."""
        if task is task.lane.first:
            task.lane.back_off.next_try_seconds = 0
            task.lane.served(now)
        for lane in self.gpu_lanes if task.requests else ():
            # A lane has had its turn too if the run has spent that on a task which ranks higher.
            if task.rank > lane.first.rank and task.lane.gpus <= lane.gpus:
                lane.served(now)
        task.lane.note(None, now)
        self.remove(task, now)
        task.since = now
        self.running[task] = None
        if task.requests:
            self._count_start()

    def note_rivals_start(self, lease: Lease, user: str, gpus: int) -> None:
        """Count another run's new lease against the waiting tasks of this `user`'s run."""
        lanes = [lane for lane in self.contending_lanes if lane.since <= lease.since]
        for lane in lanes:
            lane.count_pass(lease, user, max(gpus, LEAST_RIVAL_PASSES))
        if any(part.uuid in lane.gpus for lane in lanes for part in lease.parts):
            self._count_start()

    def update(self, change: Callable[[Task], None], now: float) -> None:
        """Let `change` give each task another rank, estimate or request."""
        for task in list(self):
            lane = task.lane
            before = task.requests, task.ram, task.rank.priority
            change(task)
            if (task.requests, task.ram, task.rank.priority) == before:
                continue
            if (key := _lane_key(task)) == lane.key:  # The task stays, and so keeps its reservation.
                _count_size(task)
            else:
                self._leave(task, now, index=lane.tasks.index(task))
                self._enter(task, key, now)
        for lane in self.lanes.values():
            lane.tasks.sort(key=_by_rank)

    def split(self, lane: Lane, mib: float, now: float) -> None:
        """Move the tasks that need more memory than this to a lane of their own."""
        for task in [task for task in lane.tasks if task.mib > mib]:
            self._leave(task, now)
            self._enter(task, (lane.key, mib), now)

    def _count_start(self) -> None:
        """Make the tasks overdue that have seen twice as many starts as the run has had tasks waiting.

        A run that has the machine to itself works off its queue sooner than that, so it keeps to its ranks.
        The more other runs start, the closer it comes to starting its tasks in the order in which they came.
        """
        self._starts += 1
        self._most_waiting = max(self._most_waiting, sum(len(lane.tasks) for lane in self.gpu_lanes))
        while self._not_overdue:
            task, starts_before = next(iter(self._not_overdue.items()))
            if self._starts - starts_before < PASSES * self._most_waiting:
                break
            del self._not_overdue[task]
            del task.lane.tasks[_index(task)]
            task.rank = task.rank._replace(overdue=-task.since)
            insort(task.lane.tasks, task, key=_by_rank)

    def _enter(self, task: Task, key: Hashable, now: float) -> None:
        if key not in self.lanes:
            self.lanes[key] = Lane(key, task, now)
        lane = self.lanes[key]
        task.lane = lane
        insort(lane.tasks, task, key=_by_rank)
        _count_size(task)
        needs = dict(task.needs)
        lane.least_needs = {name: min(least, needs.get(name, 0)) for name, least in lane.least_needs.items()}
        _add_blame(task, lane.blame(now), -1)

    def _leave(self, task: Task, now: float, index: int | None = None) -> None:
        lane = task.lane
        del lane.tasks[_index(task) if index is None else index]
        _add_blame(task, lane.blame(now), 1)
        if task is lane.reserver:
            lane.reserver = None
            lane.reservation = None
        if not lane.tasks:
            del self.lanes[lane.key]


def _index(task: Task) -> int:
    tasks = task.lane.tasks
    return tasks.index(task, bisect_left(tasks, task.rank, key=_by_rank))


def _seconds_by(pairs: Iterable[tuple[str, float]]) -> dict[str, float]:
    totals: defaultdict[str, float] = defaultdict(float)
    for name, seconds in pairs:
        totals[name] += seconds
    return {name: round(seconds, 3) for name, seconds in totals.items() if seconds >= 0.01}


def _lane_key(task: Task) -> Hashable:
    """Return what a lane's tasks share. Sizes are left out, or each job could get a lane of its own."""
    requests = (replace(own, memory_mib=1, declared=None) if own.memory_mib else own for own in task.requests)
    cores = dict(task.needs).get(CORES)
    # The rules of submitted jobs are left out too, since each may run another program.
    rules = (job.rule for job in task.jobs if not job.spec.first_come)
    timeout = task.jobs[0].spec.timeout
    ram = task.ram and replace(task.ram, mib=0)
    return *rules, *requests, ram, cores, task.feeds, task.rank.priority, task.preemptible, timeout


def _count_size(task: Task) -> None:
    task.mib = sum(request.memory_mib or 0 for request in task.requests)
    task.lane.least_mib = min(task.lane.least_mib, task.mib)
    task.lane.least_ram_mib = min(task.lane.least_ram_mib, task.ram.mib if task.ram else 0)


def _add_blame(task: Task, blame: Blame, sign: int) -> None:
    for key, seconds in blame.items():
        task.blame[key] = task.blame.get(key, 0) + sign * seconds
