"""Which of a lane's tasks are worth trying after its first has had to wait."""

import math
from collections.abc import Container, Iterator

from ..model.lease import Reservation
from .board import Board
from .cores import Cores
from .queue import Lane, Task

Reservations = frozenset[Reservation]


class Backfill:
    """A task can pass the first of its lane if it is smaller, or ends before a reservation begins.

    Placing a task is costly and a lane may hold thousands, so this rules most of them out by their memory.
    """

    def __init__(self, lane: Lane, board: Board, cores: Cores, started: Container[Task]) -> None:
        self._lane = lane
        self._board = board
        self._cores = cores
        self._started = started
        # The memory of the last task that found no place, by the reservations that it could have backfilled.
        self._failed_mib: dict[Reservations, float] = {}

    def candidates(self, tasks: Iterator[Task]) -> Iterator[Task]:
        """The caller tries to start each before it asks for the next."""
        while task := self._next(tasks):
            yield task
            if task not in self._started:
                self._failed_mib[self._admitting(task, self._yet_to_begin())] = task.mib

    def _next(self, tasks: Iterator[Task]) -> Task | None:
        lane = self._lane
        if not self._cores.might_fit(lane.least_needs):
            return None
        reservations = self._yet_to_begin()
        most_mib = self._room(seconds=0)
        all_alike = len(lane.sizes) == 1
        if lane.least_mib > most_mib or (all_alike and not reservations):
            return None
        rooms: dict[Reservations, float] = {}
        for task in tasks:
            if task.mib > most_mib:
                continue
            usable = self._admitting(task, reservations)
            if usable not in rooms:
                rooms[usable] = min(self._room(task.seconds), self._failed_mib.get(usable, math.inf) - 1)
            if task.mib <= rooms[usable] and self._cores.fit(task):
                return task
        return None

    def _yet_to_begin(self) -> Reservations:
        reserved = [*self._board.reserved.values(), *self._cores.reserved]
        return frozenset(reservation for reservation, _ in reserved if reservation.closes > self._board.now)

    def _admitting(self, task: Task, reservations: Reservations) -> Reservations:
        return frozenset(own for own in reservations if own.admits(task.seconds, self._board.now))

    def _room(self, seconds: float | None) -> float:
        """No task of the lane that takes so long, and needs more memory than this, can start."""
        me = self._board.me
        gpus = self._board.open_to(me, seconds)
        total = 0.0
        for request in self._lane.tasks[-1].requests:
            rooms = sorted(gpus[uuid].room_for(request, me.run) for uuid in request.gpus if uuid in gpus)
            if len(rooms) < request.count or rooms[-request.count] < 0:
                return -1
            total += rooms[-request.count]
        return total
