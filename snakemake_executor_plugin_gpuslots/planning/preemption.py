"""Which preemptible jobs must give way to a waiting one."""

from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from itertools import combinations, islice
from typing import NamedTuple

from msgspec.structs import replace

from ..model.lease import MAX_LABEL, MOST_GRACE, Lease, Reservation
from .board import Board
from .queue import Task

ANSWER_SECONDS = 5  # A run has this long to mark a lease that we have named as stopping.
_DYING_SECONDS = 15  # A job that is still there this long after its KILL counts as an ordinary one.
_MAX_TRIES = 300  # This bounds the search for victims, and covers every choice among 8 jobs.


class Room(NamedTuple):
    """The GPUs and the RAM that a task gets once some preemptible jobs have ended."""

    gpus: tuple[str, ...]
    victims: list[Lease]  # These must end first. Some may be stopping already.

    def reservation(self, task: Task, now: float) -> Reservation:
        """Return the reservation that names the victims. It starts at once, so no job fills its gap."""
        before = task.reservation
        since = before.since if before and before.victims else now
        until = max(lease.stopping or since + MOST_GRACE for lease in self.victims) + ANSWER_SECONDS
        victims = tuple(lease.id for lease in self.victims)
        label = task.public_label[:MAX_LABEL]
        return Reservation(label, self.gpus, since, since, until, victims=victims, ram=task.ram)


def still_named(named: Mapping[str, float], rooms: Iterable[Room], now: float) -> dict[str, float]:
    """Return the leases that have yet to answer after this round, each with the time when we first asked.

    A lease whose time is up stays, so that it is not asked again. One that we no longer need is forgotten.
    """
    silent = {key: since for key, since in named.items() if now - since >= ANSWER_SECONDS}
    victims = (lease for room in rooms for lease in room.victims if not lease.stopping)
    return silent | {lease.id: named.get(lease.id, now) for lease in victims}


class Preemption:
    """Looks for the jobs that must give way to one task, in one round."""

    def __init__(self, task: Task, board: Board, named: Mapping[str, float]) -> None:
        """`named` has the leases that our run has asked to give way, each with the time when it first did."""
        self._task = task
        self._board = board
        self._named = named
        self._ours = task.reservation.victims if task.reservation else ()  # The task has named these before.
        self._reserved = task.reservation.gpus if task.reservation else ()
        wanted = (board.gpus[uuid] for uuid in sorted(task.lane.gpus))
        leases = {lease.id: lease for state in wanted for lease in state.leases if lease.id}
        self._lacks_ram = not board.has_ram(task.ram, board.me, task.seconds)
        if self._lacks_ram:
            leases |= {lease.id: lease for lease in board.ram.leases if lease.id}
        self._leases = sorted(leases.values(), key=lambda lease: -lease.since)  # The youngest is first.

    def room(self) -> Room | None:
        """Return the room that the fewest jobs could make, or None if no jobs could make enough."""
        candidates = [lease for lease in self._yielding() if not self._is_silent(lease)]
        if not candidates and not self._ours:
            return None
        coming = [lease for lease in self._leases if self._is_about_to_end(lease)]
        named = [lease for lease in [*coming, *candidates] if lease.id in self._ours]
        if self._fits_without(named, self._reserved):
            # The task keeps to the jobs and the GPUs that it has named, since those may be stopping by now.
            return self._room(named, self._reserved)
        if not self._fits_without([*coming, *candidates]):
            return None
        choices = ([*coming, *own] for own in self._choices(candidates, coming))
        return self._room(next(filter(self._fits_without, choices)))

    def silent(self) -> list[Lease]:
        """Return the leases that would have to give way, if their runs answered."""
        return [lease for lease in self._yielding() if self._is_silent(lease)]

    def _room(self, victims: list[Lease], among: Collection[str] | None = None) -> Room | None:
        victims = self._only_those_needed(victims, [], among)
        return Room(self._gpus_without(victims, among) or (), victims) if victims else None

    def _yielding(self) -> list[Lease]:
        """Return the leases that this task has the right to stop."""
        me = self._board.me
        marked = [
            lease
            for lease in self._leases
            if lease.preemptible and not lease.stopping and lease.run != me.run
        ]
        if not marked or self._task.preemptible:
            return []
        held = self._held_by_user()
        richer = {user for user, gpus in list(held.items()) if held[me.user] < gpus - 1e-6}
        if self._lacks_ram:
            richer |= self._users_with_more_ram()
        return [lease for lease in marked if lease.id in self._ours or lease.user in {me.user, *richer}]

    def _users_with_more_ram(self) -> set[str]:
        booked: Counter[str] = Counter()
        for lease in self._board.ram.leases:
            booked[lease.user] += lease.counted_ram_mib
        return {user for user, mib in booked.items() if booked[self._board.me.user] < mib}

    def _held_by_user(self) -> dict[str, float]:
        """Count each user's GPUs as they will be once the jobs that give way to others have ended."""
        held: defaultdict[str, float] = defaultdict(float)
        taken = {
            uuid: reserved for uuid, reserved in self._board.reserved.items() if reserved.reservation.victims
        }
        going = {victim for reservation, _ in taken.values() for victim in reservation.victims}
        for _, run in taken.values():
            held[run.user] += 1
        for state in self._board.gpus.values():
            for lease, part in zip(state.leases, state.parts, strict=True):
                if lease.id not in going:
                    held[lease.user] += state.weight(part)
        return held

    def _is_silent(self, lease: Lease) -> bool:
        asked = self._named.get(lease.id, self._board.now)
        return lease.stuck or lease.is_orphan or self._board.now - asked >= ANSWER_SECONDS

    def _is_about_to_end(self, lease: Lease) -> bool:
        if not lease.stopping:
            return False
        return -_DYING_SECONDS < lease.stopping - self._board.now <= MOST_GRACE + ANSWER_SECONDS

    def _choices(self, candidates: list[Lease], coming: list[Lease]) -> Iterator[Sequence[Lease]]:
        """Yield sets of victims: the smallest sets first, and among those the youngest jobs."""
        by_size = (own for size in range(len(candidates) + 1) for own in combinations(candidates, size))
        yield from islice(by_size, _MAX_TRIES)
        yield self._only_those_needed(candidates, coming)

    def _only_those_needed(
        self, leases: list[Lease], besides: list[Lease], among: Collection[str] | None = None
    ) -> list[Lease]:
        """Leave out each lease that the task can do without, beginning with the last."""
        for spared in reversed(leases):
            others = [lease for lease in leases if lease is not spared]
            if self._fits_without([*besides, *others], among):
                leases = others
        return leases

    def _fits_without(self, gone: Sequence[Lease], among: Collection[str] | None = None) -> bool:
        return self._gpus_without(gone, among) is not None

    def _gpus_without(
        self, gone: Sequence[Lease], among: Collection[str] | None = None
    ) -> tuple[str, ...] | None:
        """Return the GPUs that the task would get if these leases were gone, or None if it must wait."""
        groups = {(lease.run, lease.group) for lease in gone if lease.group}
        partners = (lease for lease in self._leases if (lease.run, lease.group) in groups)
        board = self._board.without({lease.id for lease in [*gone, *partners]})
        requests = self._task.requests
        if among is not None:
            requests = tuple(
                replace(own, gpus=tuple(uuid for uuid in own.gpus if uuid in among)) for own in requests
            )
        leases = board.find(requests, board.me, self._task.seconds, self._task.ram)
        if leases is None:
            return None
        return tuple(dict.fromkeys(part.uuid for lease in leases for part in lease.parts))
