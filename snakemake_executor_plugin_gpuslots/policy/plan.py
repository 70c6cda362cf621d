"""One round: which waiting jobs start now, on which cards, and why the others wait."""

import heapq
import math
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field

from .board import Board, is_wide
from .card import Party
from .fairness import Ticket, Turns
from .placement import Cards, Placement
from .queue import Kind, Lane, Queue, Task
from .request import Request
from .waiting import Cause, Wait

MAX_WANTS = 16  # jobs on a ticket
GAP_CANDIDATES = 32  # jobs at each end of a lane that are tried as fillers
PATIENCE = 2  # starts on each card that may pass a wide job before its turn comes

_NO_CORES = Wait(Cause.CORES, "the run's cores or other resources are all in use (see -j and --resources)")


@dataclass(frozen=True)
class Scene:
    """All that a round may know."""

    now: float
    cards: Cards
    me: Party
    free: Mapping[str, int]  # cores, and whatever else Snakemake counts
    since: float = 0  # when our run was last served
    rivals: Sequence[Ticket] = ()
    stagger: float = 0
    held_back: Collection[Task] = ()


@dataclass(frozen=True)
class Start:
    task: Task
    requests: tuple[Request, ...] = ()
    placement: Placement = ()
    filler: bool = False


@dataclass
class Plan:
    starts: list[Start] = field(default_factory=list)
    waits: dict[Lane, Wait] = field(default_factory=dict)
    wants: list[tuple[Request, ...]] = field(default_factory=list)  # for our ticket


def plan(queue: Queue, scene: Scene) -> Plan:
    """Changes neither argument."""
    return _Round(queue, scene).play()


class _Round:
    def __init__(self, queue: Queue, scene: Scene) -> None:
        self.scene, self.lanes = scene, list(queue.lanes.values())
        self.board = Board(scene.cards, scene.me, scene.now)
        self.turns = Turns(self.board, scene.me, scene.since, scene.rivals)
        self.free = dict(scene.free)
        self.result = Plan()
        self.blocked: list[Task] = []  # the best of each lane that must wait
        self.hungry = not any(lane.kind.requests for lane in self.lanes) and any(
            card.idle and not card.obstacle for card in scene.cards.values()
        )

    def play(self) -> Plan:
        heap: list[tuple[tuple[float, ...], int, Task, Iterator[Task]]] = []

        def offer(number: int, tasks: Iterator[Task], first: bool = False) -> None:
            if task := next(tasks, None):
                heapq.heappush(heap, (self._key(task, first), number, task, tasks))

        for number, lane in enumerate(self.lanes):
            offer(number, (t for t in reversed(lane.tasks) if t not in self.scene.held_back), first=True)
        while heap:
            _, number, task, tasks = heapq.heappop(heap)
            if self._try(task):
                offer(number, tasks)
            elif task.requests:
                self._wait(task)
        self._want()
        return self.result

    def _key(self, task: Task, first: bool) -> tuple[float, ...]:
        overdue = first and is_wide(task.requests) and task.lane.passed >= PATIENCE * len(self.scene.cards)
        priority, frees_disk, *rest = task.rank
        return tuple(-x for x in (priority, overdue, frees_disk, self.hungry and task.kind.feeds, *rest))

    def _try(self, task: Task, ends: float = math.inf) -> bool:
        if not self._has_cores(task.kind):
            return False
        start = Start(task)
        if requests := task.requests:
            me, now = self.scene.me, self.scene.now
            self.turns.serve_those_ahead()
            at = self.board.find(requests, me, ends)
            if at is None:
                return False
            expected = None if task.seconds is None else now + task.seconds
            filler = self.board.book(requests, at, me, expected, now + self.scene.stagger)
            if not filler:
                self.turns.served(me)
            start = Start(task, requests, at, filler)
        self._take_cores(task.kind)
        self.result.starts.append(start)
        return True

    def _wait(self, task: Task) -> None:
        """A lane's best job cannot start: fill a gap from that lane, then keep cards for the job."""
        me, requests = self.scene.me, task.requests
        self.turns.serve_those_ahead()
        self._fill_gap(task.lane)
        if not self._left(task.lane):
            return
        has_cards = self.board.find(requests, me) is not None
        self.result.waits[task.lane] = _NO_CORES if has_cards else self.board.explain(requests)
        # A job that waits holds no core, unless it keeps cards idle: else they would idle for nothing.
        if (is_wide(requests) or self._has_cores(task.kind)) and self.turns.reserve(requests, me):
            self._take_cores(task.kind)
        self.blocked.append(task)

    def _fill_gap(self, lane: Lane) -> None:
        """Start the lane's jobs that will end before a reservation of ours is due."""
        now, kept = self.scene.now, self.board.reserved.values()
        gap = max((r.until - now for r in kept if r.party == self.scene.me), default=0)
        if gap <= 0:
            return
        skip = {*(start.task for start in self.result.starts), *self.scene.held_back}
        for task in dict.fromkeys([*lane.tasks[: -GAP_CANDIDATES - 1 : -1], *lane.tasks[GAP_CANDIDATES::-1]]):
            short = task not in skip and task.seconds is not None and task.seconds <= gap
            if short and not self._try(task, now + (task.seconds or 0)):
                break

    def _want(self) -> None:
        """Ask rivals only for cards that we could use at once, or that a wide job is draining."""
        for task in self.blocked[:MAX_WANTS]:
            requests = tuple(map(self.board.attainable, task.requests))
            for number in range(min(self._left(task.lane), MAX_WANTS - len(self.result.wants))):
                if self._has_cores(task.kind):
                    self._take_cores(task.kind)
                elif number or not is_wide(requests):
                    break
                self.result.wants.append(requests)

    def _left(self, lane: Lane) -> int:
        return len(lane.tasks) - sum(start.task.lane is lane for start in self.result.starts)

    def _has_cores(self, kind: Kind) -> bool:
        return all(self.free.get(name, amount) >= amount for name, amount in kind.needs)

    def _take_cores(self, kind: Kind) -> None:
        for name, amount in kind.needs:
            if name in self.free:
                self.free[name] -= amount
