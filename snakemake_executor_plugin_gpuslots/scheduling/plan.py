"""One round: which waiting jobs start now, on which GPUs, and why the others wait."""

import heapq
import math
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass

from ..model.lease import MAX_LABEL, Lease, Ticket
from ..model.request import Request
from ..model.waiting import Cause, Wait
from .board import Board, is_multi_gpu
from .occupancy import States
from .queue import Lane, Queue, Task
from .turns import Turns

MAX_WANTS = 16  # jobs on a ticket
GAP_CANDIDATES = 32  # jobs at each end of a lane that are tried as fillers
PATIENCE = 2  # starts on each GPU that may pass a multi-GPU job before its turn comes

_NO_CORES = Wait(Cause.CORES, "the run's cores or other resources are all in use (see -j and --resources)")


@dataclass(frozen=True)
class RoundInput:
    """All that a round may know."""

    now: float
    gpus: States
    me: Ticket
    free: Mapping[str, int]  # cores, and whatever else Snakemake counts
    rivals: Sequence[Ticket] = ()
    stagger: float = 0
    held_back: Collection[Task] = ()


class Plan:
    """Making one changes neither argument."""

    def __init__(self, queue: Queue, given: RoundInput) -> None:
        self.given = given
        self.starts: dict[Task, list[Lease]] = {}  # a lease for each of the task's GPU jobs
        self.waits: dict[Lane, Wait] = {}
        self.wants: list[tuple[Request, ...]] = []  # for our ticket
        self._board = Board(given.gpus, given.me, given.now)
        self._turns = Turns(self._board, given.me, given.rivals)
        self._free = dict(given.free)
        self._blocked: list[Task] = []  # the best of each lane that must wait
        self._gpus_idle = not queue.wants_gpus and any(s.idle and not s.obstacle for s in given.gpus.values())
        self._play(list(queue.lanes.values()))
        self._want()

    def _play(self, lanes: list[Lane]) -> None:
        heap: list[tuple[tuple[float, ...], int, Task, Iterator[Task]]] = []

        def offer(number: int, tasks: Iterator[Task], first: bool = False) -> None:
            if task := next(tasks, None):
                heapq.heappush(heap, (self._key(task, first), number, task, tasks))

        for number, lane in enumerate(lanes):
            offer(number, (t for t in reversed(lane.tasks) if t not in self.given.held_back), first=True)
        while heap:
            _, number, task, tasks = heapq.heappop(heap)
            if self._try(task):
                offer(number, tasks)
            elif task.requests:
                self._wait(task)

    def _key(self, task: Task, first: bool) -> tuple[float, ...]:
        overdue = (
            first and is_multi_gpu(task.requests) and task.lane.passed >= PATIENCE * len(self.given.gpus)
        )
        priority, frees_disk, *rest = task.rank
        return tuple(-x for x in (priority, overdue, frees_disk, self._gpus_idle and task.feeds, *rest))

    def _try(self, task: Task, ends: float = math.inf) -> bool:
        if not self._has_cores(task):
            return False
        me, now, leases = self.given.me, self.given.now, None
        if requests := task.requests:
            self._turns.serve_those_ahead()
            if not (leases := self._board.find(requests, me, ends)):
                return False
            for job, lease in zip(task.gpu_jobs, leases, strict=True):
                lease.label, lease.output_key = job.label[:MAX_LABEL], job.output_key
                lease.since, lease.ends = now, None if task.seconds is None else now + task.seconds
            self._board.take(leases, now + self.given.stagger)
            if not leases[0].filler:
                self._turns.served(me)
        self._take_cores(task)
        self.starts[task] = leases or []
        return True

    def _wait(self, task: Task) -> None:
        """A lane's best job cannot start: fill a gap from that lane, then keep GPUs for the job."""
        me, requests = self.given.me, task.requests
        self._turns.serve_those_ahead()
        self._fill_gap(task.lane)
        if not self._left(task.lane):
            return
        self.waits[task.lane] = _NO_CORES if self._board.find(requests, me) else self._board.explain(requests)
        # A job that waits holds no core, unless it keeps GPUs idle: else they would idle for nothing.
        if (is_multi_gpu(requests) or self._has_cores(task)) and self._turns.keep(requests, me):
            self._take_cores(task)
        self._blocked.append(task)

    def _fill_gap(self, lane: Lane) -> None:
        """Start the lane's jobs that will end before a job for which we keep GPUs is due."""
        now, kept = self.given.now, self._board.kept.values()
        gap = max((until - now for keeper, until in kept if keeper is self.given.me), default=0)
        if gap <= 0:
            return
        skip = {*self.starts, *self.given.held_back}
        for task in dict.fromkeys([*lane.tasks[: -GAP_CANDIDATES - 1 : -1], *lane.tasks[GAP_CANDIDATES::-1]]):
            short = task not in skip and task.seconds is not None and task.seconds <= gap
            if short and not self._try(task, now + (task.seconds or 0)):
                break

    def _want(self) -> None:
        """Ask rivals only for GPUs that we could use at once, or that a multi-GPU job is draining."""
        for task in self._blocked[:MAX_WANTS]:
            requests = tuple(map(self._board.attainable, task.requests))
            for number in range(min(self._left(task.lane), MAX_WANTS - len(self.wants))):
                if self._has_cores(task):
                    self._take_cores(task)
                elif number or not is_multi_gpu(requests):
                    break
                self.wants.append(requests)

    def _left(self, lane: Lane) -> int:
        return len(lane.tasks) - sum(task.lane is lane for task in self.starts)

    def _has_cores(self, task: Task) -> bool:
        return all(self._free.get(name, amount) >= amount for name, amount in task.needs)

    def _take_cores(self, task: Task) -> None:
        for name, amount in task.needs:
            if name in self._free:
                self._free[name] -= amount
