"""One round: which waiting jobs start now, on which GPUs, and what the others reserve."""

import heapq
import math
from collections.abc import Collection, Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from operator import attrgetter
from typing import NamedTuple

from msgspec.structs import replace

from ..model.lease import MAX_LABEL, MOST_GRACE, Lease, Reservation, Ticket, Want
from .backfill import Backfill
from .backoff import Holder
from .board import Awaited, Board, Requests
from .cores import Cores
from .occupancy import States
from .preemption import ANSWER_SECONDS, Preemption, Room
from .queue import Lane, Queue, Task
from .turns import PASSES, Precedence, Standing, Turns, precedence

MAX_KINDS = 8  # of jobs on a ticket
MAX_WANTS = 16  # jobs on a ticket, of all kinds together


@dataclass(frozen=True)
class RoundInput:
    """All that a round may know of the world."""

    now: float
    gpus: States
    free: Mapping[str, int]  # cores, and whatever else the front end counts
    rivals: Sequence[Ticket] = ()
    keep_for: float = 600
    stagger: float = 0
    held_back: Collection[Task] = ()
    timeout: float | None = None  # for the jobs that have none of their own


class _Outlook(NamedTuple):
    """What a task that cannot start is waiting for."""

    awaited: Awaited
    leases: list[Lease]  # that must end, on those GPUs
    coming_back: list[Task]  # our tasks whose cores will be free by then
    has_cores: bool  # counting those


class Plan:
    """Goes through our waiting tasks in order. Each starts, or says what it wants and may reserve it.

    Nothing starts, and our ticket stays as it is, until `carry_out`.
    """

    def __init__(self, queue: Queue, standing: Standing, given: RoundInput) -> None:
        self.given = given
        self.starts: dict[Task, list[Lease]] = {}  # a lease for each of the task's GPU jobs
        self.blocked: dict[Lane, Task] = {}  # the first of each lane that must wait
        self.rooms: dict[Lane, Room] = {}  # that preemptible jobs are making for those
        self.silent: dict[Lane, list[Lease]] = {}  # that would have to, if their owners answered
        self.board = Board(given.gpus, standing.me, given.now)
        self.cores = Cores(given.free, queue.running, given.now)
        self._queue = queue
        self._standing = standing
        self._me = standing.me
        self._lanes = queue.gpu_lanes
        self._passes = PASSES * max(1, len(given.gpus))
        self._reservations: dict[Lane, Reservation] = {}
        self._wants: dict[Lane, Want] = {}
        self._lacking_cores: set[Lane] = set()
        self._lasting: set[Hashable] = set()  # holders that have outlasted a reservation of ours
        self._look_around()
        self._reserve_what_is_being_vacated()
        self.turns = Turns(self.board, standing, given.rivals, given.keep_for)
        self._play()

    def carry_out(self) -> None:
        """Once the leases are ours. Brings the queue and our ticket up to date."""
        now = self.given.now
        for task, leases in self.starts.items():
            self._queue.start(task, now)
            self._standing.granted(leases, now)
        for lane in self._lanes:
            self._remember(lane)
        self._note_named()
        self._rank_fronts()
        self._write_ticket()
        if not self._queue.gpu_lanes:
            self._standing.leave()
        for lane in self.blocked:
            if lane not in self._wants and len(lane.sizes) > 1:
                self._set_aside_too_large(lane)

    # Before the round

    def _look_around(self) -> None:
        now = self.given.now
        leases = {lease.id: lease for state in self.given.gpus.values() for lease in state.leases}
        if self._lanes:
            self._standing.observe(leases.values(), self.given.rivals, self._lanes, self._passes, now)
        for lane in self._lanes:
            if lane.back_off.outlasted_by:
                lane.back_off.note_ends({**leases, **{task: task for task in self._queue.running}}, now)
                self._lasting.update(lane.back_off.outlasted_by)
            lane.age(self._passes, now)
        self._rank_fronts()

    def _reserve_what_is_being_vacated(self) -> None:
        """The job that others give way to gets their room, whoever else is overdue."""
        reserved = [(own, rival) for rival in self.given.rivals for own in rival.reservations]
        reserved += [(own, self._me) for lane in self._lanes if (own := lane.back_off.reservation)]
        for reservation, run in sorted(reserved, key=lambda pair: (pair[0].since, pair[1].run)):
            if reservation.victims:
                self.board.reserve(reservation, run)

    def _rank_fronts(self) -> None:
        fronts = (lane for lane in self._lanes if lane.front and self._may_go_early(lane))
        self._early = sorted(fronts, key=attrgetter("seniority"))

    def _may_go_early(self, lane: Lane) -> bool:
        return not any(other.priority > lane.priority and other.wants_gpus for other in self._lanes)

    # The order of our tasks

    def _play(self) -> None:
        """Merges the lanes, each of which is in order already."""
        heap: list[tuple[tuple[float, ...], int, Task, Iterator[Task]]] = []
        has_idle_gpu = any(state.idle and not state.obstacle for state in self.given.gpus.values())
        gpus_starve = has_idle_gpu and not self._lanes

        def offer_next(lane_number: int, tasks: Iterator[Task]) -> None:
            if task := next(tasks, None):
                heapq.heappush(heap, (self._order(task, gpus_starve), lane_number, task, tasks))

        for lane_number, lane in enumerate(self._queue.lanes.values()):
            offer_next(lane_number, self._worth_trying(lane))
        while heap:
            _, lane_number, task, tasks = heapq.heappop(heap)
            if not self._start(task) and task.lane not in self.blocked:
                self.blocked[task.lane] = task
                if task.requests:
                    self._wait(task)
            offer_next(lane_number, tasks)

    def _order(self, task: Task, gpus_starve: bool) -> tuple[float, ...]:
        """The least goes first."""
        rank = task.rank
        is_front = task is task.lane.front
        is_early = is_front and task.lane in self._early
        return (
            -rank.priority,
            self._early.index(task.lane) if is_early else math.inf,
            not is_front,
            not rank.frees_disk,
            not (gpus_starve and task.feeds),
            -rank.urgency,
            -rank.path,
            -rank.serial,
        )

    def _worth_trying(self, lane: Lane) -> Iterator[Task]:
        """A lane's tasks. After the first that must wait, only those that look as if they could pass it."""
        front = lane.front
        held_back = self.given.held_back
        if front and front not in held_back:
            yield front
        tasks = (task for task in reversed(lane.tasks) if task is not front and task not in held_back)
        while lane not in self.blocked and (task := next(tasks, None)):
            yield task
        yield from Backfill(lane, self.board, self.cores, self.starts).candidates(tasks)

    def _precedence(self, task: Task) -> Precedence | None:
        """A job that has aged in our run takes over the precedence of any of ours that came after it."""
        if task.lane not in self._early or task is not task.lane.front:
            return None
        later = self._early[self._early.index(task.lane) :]
        found = (precedence(lane.back_off.reservation, lane.overdue, self._me) for lane in later)
        return min(filter(None, found), default=None)

    # A task that can start

    def _start(self, task: Task) -> bool:
        if task.reservation and task.reservation.victims:
            self.turns.serve_those_ahead(self._precedence(task))  # while they cannot have these GPUs
            self.board.unreserve(task.reservation)
        if not self.cores.fit(task):
            return False
        leases = self._find(task) if task.requests else []
        if leases is None:
            return False
        now = self.given.now
        for job, lease in zip(task.gpu_jobs, leases, strict=True):
            lease.label = job.public_label[:MAX_LABEL]
            lease.output_key = job.spec.output_key
            lease.preemptible = task.preemptible
            lease.group = f"{now} {len(self.starts)}" if leases[1:] else None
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

    # A task that must wait

    def _wait(self, task: Task) -> None:
        """Decide whether it asks other runs for GPUs, and whether it reserves any, or cores."""
        requests = self.board.attainable(task.requests, ())
        if self._preempt(task, requests) or not requests:
            return
        lasting = self._not_worth_waiting_for(task.lane)
        reservable = self.board.attainable(task.requests, lasting) if lasting else requests
        outlook = self._outlook(task, lasting, may_reserve=bool(reservable))
        if not self._reserve_if_worthwhile(task, outlook, lasting):
            # Its try has just run out. It may be able to do without the holders that outlasted it.
            self._lasting.update(task.lane.back_off.outlasted_by)
            self._wait(task)
        elif outlook.has_cores:
            reservation = self._reservations.get(task.lane)
            of_gpus = reservation if reservation and reservation.gpus else None
            self._wants[task.lane] = Want(requests, 1, task.seconds, reservable, of_gpus)
        else:
            self._lacking_cores.add(task.lane)

    def _preempt(self, task: Task, requests: Requests | None) -> bool:
        """Name the jobs that must give way, if that is all it takes, and reserve their GPUs."""
        if not self._may_preempt(task):
            return False
        self.turns.serve_those_ahead(self._precedence(task))
        preemption = Preemption(task, self.board, self._standing.named)
        self.silent[task.lane] = preemption.silent()
        if not requests or not (room := preemption.room()):
            return False
        now = self.given.now
        before = task.reservation
        since = before.since if before and before.victims else now
        reservation = Reservation(
            label=task.public_label[:MAX_LABEL],
            gpus=room.gpus,
            since=since,
            start=since,  # so nothing backfills
            until=max(lease.stopping or since + MOST_GRACE for lease in room.victims) + ANSWER_SECONDS,
            lead=0,
            victims=tuple(lease.id for lease in room.victims),
        )
        self.rooms[task.lane] = room
        self._reservations[task.lane] = reservation
        self._wants[task.lane] = Want(requests, 1, task.seconds, requests, reservation)
        self.board.reserve(reservation, self._me)
        self.cores.reserve(task, reservation, coming_back=())
        self.turns.served(self._me, task.requests, room.gpus, self._precedence(task))
        return True

    def _may_preempt(self, task: Task) -> bool:
        leases = (lease for uuid in task.lane.gpus for lease in self.board.gpus[uuid].leases)
        if not any(lease.preemptible for lease in leases):
            return False
        will_not_wait = 0 in (task.jobs[0].spec.timeout, self.given.timeout)
        fits_on_our_ticket = len(self._wants) < MAX_KINDS
        return fits_on_our_ticket and not will_not_wait and self.cores.fit(task)

    def _not_worth_waiting_for(self, lane: Lane) -> set[Hashable]:
        lasting = set(lane.back_off.outlasted_by)
        if not lane.back_off.next_try_seconds:
            # Another of our jobs gave up waiting for these, so a try that is as short would fail too.
            lasting |= self._lasting
        return lasting

    def _outlook(self, task: Task, lasting: set[Hashable], may_reserve: bool) -> _Outlook:
        has_cores = self.cores.fit(task)
        awaited: Awaited = {}
        if may_reserve and (task.reservation or not has_cores or self.board.has_room(task.lane.gpus)):
            self.turns.serve_those_ahead(self._precedence(task))
            awaited = self._gpus_to_await(task, has_cores, lasting)
        leases = [lease for own in awaited.values() for lease in own]
        coming_back = self.cores.coming_back(leases, self.given.gpus)
        return _Outlook(awaited, leases, coming_back, has_cores or self.cores.fit(task, coming_back))

    def _gpus_to_await(self, task: Task, has_cores: bool, lasting: set[Hashable]) -> Awaited:
        board = self.board
        reserved = task.reservation.gpus if task.reservation else ()
        if has_cores:
            return board.soonest(task.requests, self._me, lasting, reserved)
        # It lacks cores, so any free GPU will do, whoever's turn it is. If turns counted here, it would
        # reserve cores only while the turn is ours, and never have both at once.
        before_turns = Board(self.given.gpus, self._me, self.given.now)
        if leases := before_turns.find(task.requests, self._me):
            return {part.uuid: [] for lease in leases for part in lease.parts}
        # Our own jobs give their cores back with their GPUs.
        ours = {uuid for uuid in task.lane.gpus if board.gpus[uuid].is_used_by(self._me.run)}
        return board.soonest(task.requests, self._me, lasting, reserved, above_all=ours)

    def _reserve_if_worthwhile(self, task: Task, outlook: _Outlook, lasting: set[Hashable]) -> bool:
        """False if its try has run out."""
        if not outlook.awaited:
            return True
        before = None if task.reservation and task.reservation.victims else task.reservation
        if not outlook.has_cores:
            if outlook.leases and not task.lane.is_aged:
                return True
            tasks = self.cores.in_the_way(task, outlook.coming_back, lasting)
            return tasks is None or self._reserve(task, outlook, [*outlook.leases, *tasks], (), before)
        had_gpus = bool(before and before.gpus)
        if had_gpus or self.board.has_room(outlook.awaited):
            # To have reserved cores does not put it ahead of those who reserve GPUs.
            return self._reserve(task, outlook, outlook.leases, outlook.awaited, before if had_gpus else None)
        return before is None or self._reserve(task, outlook, outlook.leases, (), before)

    def _reserve(
        self,
        task: Task,
        outlook: _Outlook,
        holders: Sequence[Holder],
        gpus: Collection[str],
        before: Reservation | None,
    ) -> bool:
        """With no `gpus`, only cores. False if its try has run out."""
        given = self.given
        opens = max(self.board.gpus[uuid].opens for uuid in outlook.awaited)
        reservation = task.lane.back_off.wait_for(
            holders, task.public_label, gpus, given.keep_for, given.now, before, opens
        )
        if not reservation:
            return False
        self._reservations[task.lane] = reservation
        if gpus:
            self.board.reserve(reservation, self._me)
            self.turns.served(self._me, task.requests, reservation.gpus, self._precedence(task))
        leaves_a_gpu_idle = not all(outlook.awaited.values())
        if leaves_a_gpu_idle or not gpus:  # a job that only waits for a GPU holds no core
            self.cores.reserve(task, reservation, outlook.coming_back)
        return True

    # After the round

    def _remember(self, lane: Lane) -> None:
        want = self._wants.get(lane)
        lane.wants_gpus = bool(want and want.reservable)
        lane.lacks_cores = lane in self._lacking_cores
        lane.back_off.reservation = self._reservations.get(lane)
        if lane in self._reservations:
            lane.front = self.blocked[lane]
        elif not lane.is_aged:
            lane.front = None

    def _note_named(self) -> None:
        """An owner that has not answered is not asked again. One that we no longer ask has not failed to."""
        now = self.given.now
        before = self._standing.named
        silent = {key: since for key, since in before.items() if now - since >= ANSWER_SECONDS}
        victims = (lease for room in self.rooms.values() for lease in room.victims if not lease.stopping)
        self._standing.named = silent | {lease.id: before.get(lease.id, now) for lease in victims}

    def _write_ticket(self) -> None:
        me = self._me
        me.wants = self._counted_wants()
        me.looked = self.given.now

    def _counted_wants(self) -> tuple[Want, ...]:
        """The first of each lane, and as many more as there are cores for."""
        lanes = list(self._wants)[:MAX_KINDS]
        spare = MAX_WANTS - len(lanes)
        self.cores.reserved.clear()
        for lane in lanes:
            self.cores.take(self.blocked[lane])
        wants = []
        for lane in lanes:
            task = self.blocked[lane]
            count = 1
            while count < len(lane.tasks) and spare and self.cores.fit(task):
                self.cores.take(task)
                count += 1
                spare -= 1
            want = replace(self._wants[lane], count=count)
            if early := self._precedence(task):
                want = replace(want, early=early.since, overdue=early.overdue)
            wants.append(want)
        return tuple(wants)

    def _set_aside_too_large(self, lane: Lane) -> None:
        """Tasks that a display or an outside process leaves no room for must not speak for the others."""
        first = self.blocked[lane]
        if len(first.requests) != 1 or not lane.tasks:
            return
        (request,) = first.requests
        empty = (self.board.gpus[uuid].only(()) for uuid in lane.gpus)
        rooms = sorted(-1 if state.obstacle else state.room_for(request, self._me.run) for state in empty)
        room = rooms[-request.count]
        if min(mib for mib, _ in lane.sizes) <= room < first.mib:
            self._queue.split(lane, room, self.given.now)
