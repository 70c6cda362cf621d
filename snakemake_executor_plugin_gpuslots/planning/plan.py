"""One round: which waiting jobs start now, on which GPUs, and what the others keep."""

import heapq
import math
from collections.abc import Collection, Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from operator import attrgetter
from typing import Any

from msgspec.structs import replace

from ..model.lease import MAX_LABEL, Lease, Reservation, Ticket, Want
from .board import Awaited, Board
from .cores import Cores
from .occupancy import States
from .queue import Lane, Queue, Task
from .turns import PASSES, Precedence, Standing, Turns, precedence

MAX_KINDS = 8
MAX_WANTS = 16  # of jobs on a ticket


@dataclass(frozen=True)
class RoundInput:
    """All that a round may know of the world."""

    now: float
    gpus: States
    free: Mapping[str, int]  # cores, and whatever else Snakemake counts
    rivals: Sequence[Ticket] = ()
    keep_for: float = 600
    stagger: float = 0
    held_back: Collection[Task] = ()


class Plan:
    """Nothing starts, and our ticket stays as it is, until `carry_out`."""

    def __init__(self, queue: Queue, place: Standing, given: RoundInput) -> None:
        self.given = given
        self._queue = queue
        self._place = place
        self._me = place.me
        self.starts: dict[Task, list[Lease]] = {}  # a lease for each of the task's GPU jobs
        self.blocked: dict[Lane, Task] = {}  # the first of each lane that must wait
        self.board = Board(given.gpus, place.me, given.now)
        self.cores = Cores(given.free, queue.running, given.now)
        self._keeps: dict[Lane, Reservation] = {}
        self._wants: dict[Lane, Want] = {}
        self._lacking_cores: set[Lane] = set()
        self._lanes = queue.gpu_lanes
        self._passes = PASSES * max(1, len(given.gpus))
        self._look_around()
        self.turns = Turns(self.board, place, given.rivals, given.keep_for)
        self._play()

    def carry_out(self) -> None:
        """Once the leases are ours. Brings the queue and our ticket up to date."""
        queue = self._queue
        me = self._me
        now = self.given.now
        for task, leases in self.starts.items():
            queue.start(task, now)
            self._place.granted(leases, now)
        for lane in self._lanes:
            lane.wants_gpus = bool(lane in self._wants and self._wants[lane].may_keep)
            lane.lacks_cores = lane in self._lacking_cores
            lane.back_off.keep = self._keeps.get(lane)
            if lane in self._keeps:
                lane.front = self.blocked[lane]
            elif not self._is_aged(lane):
                lane.front = None
        self._rank_fronts()
        me.wants = self._counted_wants()
        me.looked = now
        me.old_wants = tuple(w.may_keep for w in me.wants if w.may_keep for _ in range(w.count))
        if not queue.gpu_lanes:
            self._place.leave()
        for lane in [lane for lane in self.blocked if lane not in self._wants and len(lane.sizes) > 1]:
            self._set_aside_too_large(lane)

    def _look_around(self) -> None:
        now = self.given.now
        leases = {le.id: le for s in self.given.gpus.values() for le in s.leases}
        if self._lanes:
            self._place.observe(leases.values(), self.given.rivals, self._lanes, self._passes, now)
        self._lasting: set[Hashable] = set()
        for lane in self._lanes:
            if lane.back_off.outlasted_by:
                lane.back_off.note_ends({*leases, *self._queue.running}, now)
                self._lasting.update(lane.back_off.outlasted_by)
            lane.aged = lane.aged or (now if lane.passed >= self._passes else None)
            if self._is_aged(lane) and not lane.front:
                earliest = min(lane.arrivals)
                lane.front = next(task for task in reversed(lane.tasks) if task.since == earliest)
        self._rank_fronts()

    def _rank_fronts(self) -> None:
        fronts = (lane for lane in self._lanes if lane.front and self._may_go_early(lane))
        self._early = sorted(fronts, key=attrgetter("seniority"))

    def _play(self) -> None:
        heap: list[tuple[tuple[float, ...], int, Task, Iterator[Task]]] = []
        idle = not self._lanes and any(s.idle and not s.obstacle for s in self.given.gpus.values())

        def offer(number: int, tasks: Iterator[Task]) -> None:
            if task := next(tasks, None):
                priority, frees_disk, *rest = task.rank
                early = task is task.lane.front and task.lane in self._early
                rank = (
                    -priority,
                    self._early.index(task.lane) if early else math.inf,
                    task is not task.lane.front,
                )
                heapq.heappush(
                    heap,
                    ((*rank, -frees_disk, -(idle and task.feeds), *(-x for x in rest)), number, task, tasks),
                )

        for number, lane in enumerate(self._queue.lanes.values()):
            offer(number, self._in_order(lane))
        while heap:
            _, number, task, tasks = heapq.heappop(heap)
            if not self._start(task) and task.lane not in self.blocked:
                self.blocked[task.lane] = task
                if task.requests:
                    self._wait(task)
            offer(number, tasks)

    def _in_order(self, lane: Lane) -> Iterator[Task]:
        """A lane's tasks. After the first that must wait, only those that look as if they could pass it."""
        front = lane.front
        held_back = self.given.held_back
        if front and front not in held_back:
            yield front
        tasks = (task for task in reversed(lane.tasks) if task is not front and task not in held_back)
        while lane not in self.blocked and (task := next(tasks, None)):
            yield task
        yield from self._smaller_or_shorter(lane, tasks)

    def _smaller_or_shorter(self, lane: Lane, tasks: Iterator[Task]) -> Iterator[Task]:
        now = self.given.now
        failed: dict[
            frozenset[Reservation], float
        ] = {}  # the least memory, by the gaps that the task could use
        while self.cores.might_fit(lane.least_needs):
            gaps = self._gaps()
            most = self._room(lane, 0)
            if lane.least_mib > most or (len(lane.sizes) == 1 and not gaps):
                return
            rooms: dict[frozenset[Reservation], float] = {}
            for task in (task for task in tasks if task.mib <= most):
                usable = frozenset(gap for gap in gaps if gap.admits(task.seconds, now))
                if usable not in rooms:
                    rooms[usable] = min(self._room(lane, task.seconds), failed.get(usable, math.inf) - 1)
                if task.mib <= rooms[usable] and self.cores.fit(task):
                    break
            else:
                return
            yield task
            if task not in self.starts:
                failed[frozenset(gap for gap in self._gaps() if gap.admits(task.seconds, now))] = task.mib

    def _gaps(self) -> set[Reservation]:
        keeps = [keep for keep, _ in self.board.kept.values()] + self.cores.keeps
        return {keep for keep in keeps if keep.start > self.given.now}

    def _room(self, lane: Lane, seconds: float | None) -> float:
        """No task of the lane that needs more memory can start."""
        gpus = self.board.open_to(self._me, seconds)
        total = 0.0
        for request in lane.tasks[-1].requests:
            rooms = sorted(
                gpus[uuid].room_for(request, self._me.run) for uuid in request.gpus if uuid in gpus
            )
            if len(rooms) < request.count or rooms[-request.count] < 0:
                return -1
            total += rooms[-request.count]
        return total

    def _start(self, task: Task) -> bool:
        if not self.cores.fit(task):
            return False
        now = self.given.now
        leases = self._find(task) if task.requests else []
        if leases is None:
            return False
        for job, lease in zip(task.gpu_jobs, leases, strict=True):
            lease.label = job.label[:MAX_LABEL]
            lease.output_key = job.output_key
            lease.asked = task.lane.since
            lease.ends = None if task.seconds is None else now + task.seconds
        if leases:
            self.board.take(leases, now + self.given.stagger)
            uuids = [part.uuid for lease in leases for part in lease.parts]
            self.turns.served(self._me, task.requests, uuids, self._precedence(task))
        self.cores.take(task)
        self.starts[task] = leases
        return True

    def _find(self, task: Task) -> list[Lease] | None:
        # A job that cannot start anyway must not make rivals move before our next job's turn.
        found = self.board.find(task.requests, self._me, task.seconds)
        if found and self.given.rivals:
            self.turns.serve_those_ahead(self._precedence(task))
            return self.board.find(task.requests, self._me, task.seconds)
        return found

    def _wait(self, task: Task) -> None:
        """Decide whether a job that must wait asks others for GPUs, and whether it keeps any, or cores."""
        lane = task.lane
        board = self.board
        patience = task.lane.back_off
        before = patience.keep if task is lane.front else None
        # What has outlasted one of our jobs is not worth the first try of another.
        lasting = {*patience.outlasted_by, *(() if patience.learnt else self._lasting)}
        if not (requests := board.attainable(task.requests, ())):
            return None
        may_keep = board.attainable(task.requests, lasting) if lasting else requests
        has_cores = self.cores.fit(task)
        awaited = {}
        if may_keep and (before or not has_cores or board.has_room(lane.gpus)):
            self.turns.serve_those_ahead(self._precedence(task))
            awaited = self._gpus_to_await(task, has_cores, before, lasting)
        holders: list[Any] = [lease for leases in awaited.values() for lease in leases]
        coming_back = self.cores.coming_back(holders, self.given.gpus)
        has_cores = has_cores or self.cores.fit(task, coming_back)
        keeps_gpus = has_cores and bool(awaited) and (bool(before and before.gpus) or board.has_room(awaited))
        keeps_cores = bool(awaited and (before if has_cores else not holders or self._is_aged(lane)))
        if keeps_cores and not has_cores:
            others = self.cores.in_the_way(task, coming_back, lasting)
            keeps_cores = others is not None
            holders = holders + (others or [])
        keep = None
        if keeps_gpus or keeps_cores:
            given = self.given
            opens = max(board.gpus[uuid].opens for uuid in awaited)
            gpus = awaited if keeps_gpus else ()
            if keeps_gpus and before and not before.gpus:
                before = None  # having kept cores does not put it ahead of those who keep GPUs
            if not (
                keep := patience.wait_for(holders, task.label, gpus, given.keep_for, given.now, before, opens)
            ):
                self._lasting.update(patience.outlasted_by)
                return self._wait(task)  # it may be able to do without those
            self._keep(task, keep, coming_back, idle=not all(awaited.values()))
        if has_cores:
            self._wants[lane] = Want(requests, 1, task.seconds, may_keep, keep if keeps_gpus else None)
        else:
            self._lacking_cores.add(lane)
        return None

    def _gpus_to_await(
        self, task: Task, has_cores: bool, before: Reservation | None, lasting: set[Hashable]
    ) -> Awaited:
        board = self.board
        kept = before.gpus if before else ()
        if has_cores:
            return board.soonest(task.requests, self._me, lasting, kept)
        # Whoever's turn it is: else we would ask for a GPU when it is not ours, and turn it down when it is.
        if leases := Board(self.given.gpus, self._me, self.given.now).find(task.requests, self._me):
            return {part.uuid: [] for lease in leases for part in lease.parts}
        # Our own jobs give their cores back with their GPUs.
        ours = {u for u in task.lane.gpus if any(lease.run == self._me.run for lease in board.gpus[u].leases)}
        return board.soonest(task.requests, self._me, lasting, kept, above_all=ours)

    def _keep(self, task: Task, keep: Reservation, coming_back: list[Task], idle: bool) -> None:
        self._keeps[task.lane] = keep
        if keep.gpus:
            self.board.keep(keep, self._me)
            self.turns.served(self._me, task.requests, keep.gpus, self._precedence(task))
        if idle or not keep.gpus:  # a job that only waits for a GPU holds no core
            self.cores.keep(task, keep, coming_back)

    def _is_aged(self, lane: Lane) -> bool:
        return bool(lane.aged or lane.overdue)

    def _may_go_early(self, lane: Lane) -> bool:
        return not any(other.priority > lane.priority and other.wants_gpus for other in self._lanes)

    def _precedence(self, task: Task) -> Precedence | None:
        """A job that has aged in our run takes over the precedence of any of ours that came after it."""
        if task.lane not in self._early or task is not task.lane.front:
            return None
        later = self._early[self._early.index(task.lane) :]
        found = (precedence(lane.back_off.keep, lane.overdue, self._me) for lane in later)
        return min(filter(None, found), default=None)

    def _counted_wants(self) -> tuple[Want, ...]:
        """The first of each lane, and as many more as there are cores for."""
        lanes = list(self._wants)[:MAX_KINDS]
        wants = []
        spare = MAX_WANTS - len(lanes)
        self.cores.kept.clear()
        for lane in lanes:
            self.cores.take(self.blocked[lane])
        for lane in lanes:
            count = 1
            while count < len(lane.tasks) and spare and self.cores.fit(self.blocked[lane]):
                self.cores.take(self.blocked[lane])
                count = count + 1
                spare = spare - 1
            early = self._precedence(self.blocked[lane])
            wants.append(
                replace(
                    self._wants[lane],
                    count=count,
                    early=early and early.since,
                    overdue=bool(early and early.overdue),
                )
            )
        return tuple(wants)

    def _set_aside_too_large(self, lane: Lane) -> None:
        """Tasks that a display or an outside process leaves no room for must not speak for the others."""
        requests = self.blocked[lane].requests
        if len(requests) == 1 and lane.tasks:
            states = (self.board.gpus[uuid].only(()) for uuid in lane.gpus)
            rooms = sorted(-1 if s.obstacle else s.room_for(requests[0], self._me.run) for s in states)
            room = rooms[-requests[0].count]
            if min(mib for mib, _ in lane.sizes) <= room < self.blocked[lane].mib:
                self._queue.split(lane, room, self.given.now)
