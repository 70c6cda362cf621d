"""One round of planning: which waiting jobs start now, on which GPUs, and what the others reserve."""

import heapq
import math
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass

from msgspec.structs import replace

from ..model.lease import MAX_LABEL, Lease, Reservation, Ticket, Want
from .backfill import backfillers
from .backoff import Holder
from .board import Awaited, Board, Requests
from .cores import Cores
from .occupancy import States
from .preemption import Preemption, Room, still_named
from .queue import Lane, Queue, Task
from .ram import Ram
from .turns import Standing, Turns

# Every rival plays our ticket through in each of its rounds, so a ticket must be short.
MAX_KINDS = 8  # A ticket lists at most this many lanes.
MAX_WANTS = 16  # It counts at most this many jobs in all of them together.
NO_RAM = Ram()


@dataclass(frozen=True)
class RoundInput:
    """All that a round knows of the world outside its queue."""

    now: float
    gpus: States
    free: Mapping[str, int]  # The run's free cores, and whatever else its front end counts.
    rivals: Sequence[Ticket] = ()  # The tickets of the other runs that wait.
    keep_for: float = 600
    stagger: float = 0
    held_back: Collection[Task] = ()  # These tasks must not start in this round.
    timeout: float | None = None  # This applies to the jobs that have no timeout of their own.
    ram: Ram = NO_RAM


class Plan:
    """Goes through a run's waiting tasks in order. Each starts, or says what it wants and may reserve it.

    No task leaves the queue, and no want reaches the run's ticket, until `carry_out`.
    """

    def __init__(self, queue: Queue, standing: Standing, given: RoundInput) -> None:
        self.given = given
        self.starts: dict[Task, list[Lease]] = {}  # A task that starts has a lease for each job.
        self.blocked: dict[Lane, Task] = {}  # The first task of each lane that must wait.
        self.rooms: dict[Lane, Room] = {}  # The room that preemptible jobs are making for a blocked task.
        self.silent: dict[Lane, list[Lease]] = {}  # These jobs would give way, if their runs answered.
        self.short_of_ram: dict[Lane, Ram] = {}  # The RAM as a blocked task found it, if that was too little.
        self.board = Board(given.gpus, given.ram, standing.me, given.now)
        self.cores = Cores(given.free, queue.running, given.now)
        self._queue = queue
        self._standing = standing
        self._me = standing.me
        self._lanes = queue.contending_lanes
        self._reservations: dict[Lane, Reservation] = {}
        self._wants: dict[Lane, Want] = {}
        if self._lanes:
            self._look_around()
            self._reserve_what_is_being_vacated()
        self._turns = Turns(self.board, standing, given.rivals)
        self._play()

    def carry_out(self) -> None:
        """Bring the queue and the run's ticket up to date. Call this once the leases have been claimed."""
        now = self.given.now
        for task, leases in self.starts.items():
            self._queue.start(task, now)
            if task.contends:
                self._standing.granted(leases, now)
        for lane in self._lanes:
            lane.reservation = self._reservations.get(lane)
            lane.reserver = self.blocked[lane] if lane.reservation else None
        self._standing.named = still_named(self._standing.named, self.rooms.values(), now)
        self._me.wants = self._counted_wants()
        self._me.looked = now
        if not self._queue.contending_lanes:
            self._standing.leave()
        for lane in self.blocked:
            if lane not in self._wants:
                self._set_aside_too_large(lane)

    # Before the round

    def _look_around(self) -> None:
        given = self.given
        leases = {lease.id: lease for state in given.gpus.values() for lease in state.leases}
        leases |= {lease.id: lease for lease in given.ram.leases}
        for lease in self._standing.observe(leases.values(), given.rivals, given.now):
            self._queue.note_rivals_start(lease, self._me.user, len(given.gpus))
        for lane in self._lanes:
            lane.back_off.note_ends([*leases.values(), *self._queue.running], given.now)

    def _reserve_what_is_being_vacated(self) -> None:
        """The job that others give way to gets their room, even if another job is overdue."""
        reserved = [(own, rival) for rival in self.given.rivals for own in rival.reservations]
        reserved += [(lane.reservation, self._me) for lane in self._lanes if lane.reservation]
        for reservation, run in sorted(reserved, key=lambda pair: (pair[0].since, pair[1].run)):
            if reservation.victims:
                self.board.reserve(reservation, run)

    # The order of the run's tasks

    def _play(self) -> None:
        """Try the tasks of all lanes in one order. Each lane is sorted already, so they are only merged."""
        heap: list[tuple[tuple[float, ...], int, Task, Iterator[Task]]] = []
        has_idle_gpu = any(state.idle and not state.obstacle for state in self.given.gpus.values())
        gpus_starve = has_idle_gpu and not self._queue.gpu_lanes

        def offer_next(lane_number: int, tasks: Iterator[Task]) -> None:
            if task := next(tasks, None):
                heapq.heappush(heap, (_order(task, gpus_starve), lane_number, task, tasks))

        for lane_number, lane in enumerate(self._queue.lanes.values()):
            offer_next(lane_number, self._worth_trying(lane))
        while heap:
            _, lane_number, task, tasks = heapq.heappop(heap)
            if not self._start(task) and task.lane not in self.blocked:
                self.blocked[task.lane] = task
                if task.contends:
                    self._wait(task, task.reservation)
            offer_next(lane_number, tasks)

    def _worth_trying(self, lane: Lane) -> Iterator[Task]:
        """Yield a lane's tasks until one must wait, and then only those that might be able to pass it."""
        tasks = (task for task in lane if task not in self.given.held_back)
        for task in tasks:
            yield task
            if lane in self.blocked:
                yield from backfillers(task, tasks, self.board, self.cores, self.starts)
                return

    # A task that can start

    def _start(self, task: Task) -> bool:
        if task.reservation and task.reservation.victims:
            # The rivals must move first, while the room that was made for this task is closed to them.
            self._turns.serve_those_ahead(task.precedence)
            self.board.unreserve(task.reservation)
        if not self.cores.fit(task):
            return False
        on_gpus = self._find(task) if task.contends else []
        if on_gpus is None:
            return False
        leases = self._leases_for(task, on_gpus)
        if task.contends:
            self.board.take(on_gpus, self.given.now + self.given.stagger)
            self.board.book(task.ram, self._me)
            uuids = [part.uuid for lease in on_gpus for part in lease.parts]
            self._turns.served(self._me, task.requests, uuids)
        self.cores.take(task)
        self.starts[task] = leases
        return True

    def _find(self, task: Task) -> list[Lease] | None:
        # A task that cannot start anyway must not make rivals move before our next task has had its turn.
        found = self.board.find(task.requests, self._me, task.seconds, task.ram)
        if found is not None and self.given.rivals:
            self._turns.serve_those_ahead(task.precedence)
            return self.board.find(task.requests, self._me, task.seconds, task.ram)
        return found

    def _leases_for(self, task: Task, on_gpus: list[Lease]) -> list[Lease]:
        """Return a complete lease for each of the task's jobs, with GPUs or without."""
        me = self._me
        now = self.given.now
        placed = dict(zip(task.gpu_jobs, on_gpus, strict=True))
        leases = [placed.get(job) or Lease((), me.run, "", me.pid, now, user=me.user) for job in task.jobs]
        for job, lease in zip(task.jobs, leases, strict=True):
            lease.label = job.public_label[:MAX_LABEL]
            lease.output_key = job.spec.output_key
            lease.preemptible = task.preemptible
            lease.group = f"{now} {len(self.starts)}" if leases[1:] else None
            lease.asked = task.lane.since
            lease.ends = None if task.seconds is None else now + task.seconds
            lease.ram_mib = job.ram_mib
            lease.declared_ram_mib = job.spec.ram_mib
            lease.is_oversize = bool(task.ram and task.ram.is_oversize)
            lease.ram_pool = me.ram_pool
            lease.ram_bound = me.ram_bound.name if me.ram_bound else None
        return leases

    # A task that must wait

    def _wait(self, task: Task, before: Reservation | None) -> None:
        """Decide what the task reserves after what it had `before`, and what our ticket asks for it."""
        board = self.board
        lacks_ram = not board.has_ram(task.ram, self._me, task.seconds)
        if not (task.requests or lacks_ram or before):
            return  # A CPU job that lacks only cores concerns no other run.
        if lacks_ram and (task.requests or self.cores.fit(task)):
            self.short_of_ram[task.lane] = board.ram_open_to(task.seconds)
        requests = board.attainable(task.requests, ())
        if self._preempt(task, requests) or requests is None:
            return
        lane = task.lane
        lasting = lane.back_off.outlasted_by
        reservable = board.attainable(task.requests, lasting) if lasting else requests
        may_be_passed = before or lacks_ram or not self.cores.fit(task) or board.has_room(lane.gpus)
        awaited: Awaited = {}
        if reservable is not None and may_be_passed:
            self._turns.serve_those_ahead(task.precedence)
            awaited = board.soonest(task.requests, self._me, lasting, before.gpus if before else ())
        leases = [lease for own in awaited.values() for lease in own]
        coming_back = self.cores.coming_back(leases, self.given.gpus) if task.requests else []
        has_cores = self.cores.fit(task, coming_back)
        if (awaited or not task.requests) and not self._reserve(task, awaited, coming_back, before):
            # The task has just given up on some holders, but it may be able to do without what they hold.
            self._wait(task, before=None)
        elif has_cores:
            self._want(task, requests, reservable)

    def _reserve(
        self, task: Task, awaited: Awaited, coming_back: list[Task], before: Reservation | None
    ) -> bool:
        """Reserve what the task needs if others would take it. Return False if its try has run out.

        A task that will still lack cores or RAM when its GPUs are free reserves no GPUs.
        """
        back_off = task.lane.back_off
        given = self.given
        leases = [lease for own in awaited.values() for lease in own]
        ram_now = self.board.ram_open_to(task.seconds)
        ram_then = ram_now.without({lease.id for lease in leases if lease.id})
        core_holders = self.cores.in_the_way(task, coming_back, back_off.outlasted_by)
        ram_holders = ram_then.in_the_way(task.ram, self._me, given.now, back_off.outlasted_by)
        if core_holders is None or ram_holders is None:
            return True
        if before and before.victims:
            before = None  # No job gives way to the task any more, so an ordinary try begins.
        needs_gpus = self.board.has_room(awaited) or (before and before.gpus)
        gpus = list(awaited) if needs_gpus and not (core_holders or ram_holders) else []
        needs_ram = task.ram and ram_holders and not ram_then.any_end_would_do(task.ram, self._me)
        # While its GPUs are busy, the rest would be idle for nothing, unless the next turn is the task's.
        needs_the_rest = (core_holders or needs_ram) and (not leases or task.lane.overdue)
        if not (gpus or needs_the_rest or before):
            return True
        holders: list[Holder] = [*leases, *core_holders, *ram_holders]
        reservation = back_off.wait_for(holders, task.public_label, gpus, given.keep_for, given.now, before)
        if reservation and task.ram:
            freed = ram_now.booked_mib - ram_then.booked_mib
            reservation = replace(reservation, ram=replace(task.ram, mib=max(0, task.ram.mib - freed)))
        if reservation:
            self._hold(task, reservation, coming_back)
        return reservation is not None

    def _preempt(self, task: Task, requests: Requests | None) -> bool:
        """If the task could start but for preemptible jobs, name them and reserve what they hold."""
        if not self._may_preempt(task):
            return False
        self._turns.serve_those_ahead(task.precedence)
        preemption = Preemption(task, self.board, self._standing.named)
        self.silent[task.lane] = preemption.silent()
        if requests is None or not (room := preemption.room()):
            return False
        self.rooms[task.lane] = room
        self._hold(task, room.reservation(task, self.given.now), coming_back=[])
        self._want(task, requests, requests)
        return True

    def _may_preempt(self, task: Task) -> bool:
        leases = (lease for uuid in task.lane.gpus for lease in self.board.gpus[uuid].leases)
        if not any(lease.preemptible for lease in [*leases, *(self.board.ram.leases if task.ram else ())]):
            return False
        will_not_wait = 0 in (task.jobs[0].spec.timeout, self.given.timeout)
        fits_on_our_ticket = len(self._wants) < MAX_KINDS
        return fits_on_our_ticket and not will_not_wait and self.cores.fit(task)

    def _hold(self, task: Task, reservation: Reservation, coming_back: list[Task]) -> None:
        """Keep the reserved GPUs and RAM, and the task's cores, from all who come later in this round."""
        self._reservations[task.lane] = reservation
        self.cores.reserve(task, reservation, coming_back)
        if reservation.gpus or reservation.ram:
            self.board.reserve(reservation, self._me)
            self._turns.served(self._me, task.requests, reservation.gpus)

    def _want(self, task: Task, requests: Requests, reservable: Requests | None) -> None:
        """Put the task on the run's ticket, so that rivals leave it room when its turn comes."""
        reservation = self._reservations.get(task.lane)
        # Rivals that have moved before our task of higher priority have moved before this one too.
        # If our ticket claimed to be ahead of them, they and we would each wait for the other.
        since = max(task.precedence, self._turns.reached)
        if reservation and not task.reservation:
            since = min(since, reservation.since)
        precedence = None if since == math.inf else since
        public = reservation if reservation and (reservation.gpus or reservation.ram) else None
        self._wants[task.lane] = Want(requests, 1, task.seconds, reservable, public, precedence, task.ram)

    # After the round

    def _counted_wants(self) -> tuple[Want, ...]:
        """Count the first task of each lane on the ticket, and as many more as the run has cores for."""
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
            wants.append(replace(self._wants[lane], count=count))
        return tuple(wants)

    def _set_aside_too_large(self, lane: Lane) -> None:
        """Give the tasks that do not fit beside a display or an outside process a lane of their own.

        Otherwise their reason for waiting, and their timeout, would apply to the smaller tasks too.
        """
        first = self.blocked[lane]
        if len(first.requests) != 1 or lane.least_mib >= first.mib:
            return
        (request,) = first.requests
        empty = (self.board.gpus[uuid].only(()) for uuid in lane.gpus)
        rooms = sorted(-1 if state.obstacle else state.room_for(request, self._me.run) for state in empty)
        room = rooms[-request.count]
        if lane.least_mib <= room < first.mib:
            self._queue.split(lane, room, self.given.now)


def _order(task: Task, gpus_starve: bool) -> tuple[float, ...]:
    """Return the task's place among all of the run's tasks. The least goes first."""
    rank = task.rank
    return (
        -rank.priority,
        task.precedence,
        not rank.frees_disk,
        -rank.overdue,
        not (gpus_starve and task.feeds),
        -rank.urgency,
        -rank.path,
        -rank.serial,
    )
