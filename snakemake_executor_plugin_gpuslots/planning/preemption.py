"""Which preemptible jobs must give way to a waiting one."""

from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from itertools import combinations, islice
from typing import NamedTuple

from msgspec.structs import replace

from ..model.lease import MOST_GRACE, Lease
from .board import Board
from .queue import Task

ANSWER_SECONDS = 5  # for an owner to mark a lease that we have named as stopping
_DYING_SECONDS = 15  # after its KILL, when a job that is still there counts as an ordinary one
_MAX_TRIES = 300  # it covers every choice among 8 jobs


class Room(NamedTuple):
    gpus: tuple[str, ...]
    victims: list[Lease]  # that must end first, with those that are stopping already


class Preemption:
    """For one task, in one round."""

    def __init__(self, task: Task, board: Board, named: Mapping[str, float]) -> None:
        """`named` has the leases that our run has asked to give way, each with the time when it first did."""
        self._task = task
        self._board = board
        self._named = named
        self._ours = task.reservation.victims if task.reservation else ()  # that this task has named
        self._reserved = task.reservation.gpus if task.reservation else ()
        wanted = (board.gpus[uuid] for uuid in sorted(task.lane.gpus))
        leases = {lease.id: lease for state in wanted for lease in state.leases if lease.id}
        self._leases = sorted(leases.values(), key=lambda lease: -lease.since)  # the youngest first

    def room(self) -> Room | None:
        """None if the task could not start even then."""
        candidates = self._candidates()
        if not candidates and not self._ours:
            return None
        coming = [lease for lease in self._leases if self._is_about_to_end(lease)]
        named = [lease for lease in [*coming, *candidates] if lease.id in self._ours]
        if self._gpus_without(named, self._reserved):
            # It keeps to the jobs and the GPUs that it has named, since those may be stopping by now.
            return self._room(named, self._reserved)
        if not self._gpus_without([*coming, *candidates]):
            return None
        choices = ([*coming, *own] for own in self._choices(candidates, coming))
        return self._room(next(filter(self._gpus_without, choices)))

    def silent(self) -> list[Lease]:
        """Those that would have to give way, if their owners answered."""
        return [lease for lease in self._yielding() if self._is_silent(lease)]

    def _room(self, victims: list[Lease], among: Collection[str] | None = None) -> Room | None:
        victims = self._only_those_needed(victims, [], among)
        return Room(self._gpus_without(victims, among), victims) if victims else None

    def _candidates(self) -> list[Lease]:
        return [lease for lease in self._yielding() if not self._is_silent(lease)]

    def _yielding(self) -> list[Lease]:
        me = self._board.me
        marked = [
            lease
            for lease in self._leases
            if lease.preemptible and not lease.stopping and lease.run != me.run
        ]
        if not marked or self._task.preemptible:
            return []
        held = self._held_by_user()
        return [
            lease
            for lease in marked
            if lease.id in self._ours or lease.user == me.user or held[me.user] < held[lease.user] - 1e-6
        ]

    def _held_by_user(self) -> dict[str, float]:
        """As it will be once the jobs that give way to others have done so."""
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
        """The fewest first, and of those the youngest."""
        yield [lease for lease in candidates if lease.id in self._ours]
        by_size = (own for size in range(1, len(candidates) + 1) for own in combinations(candidates, size))
        yield from islice(by_size, _MAX_TRIES)
        yield self._only_those_needed(candidates, coming)

    def _only_those_needed(
        self, leases: list[Lease], besides: list[Lease], among: Collection[str] | None = None
    ) -> list[Lease]:
        """The last are spared first."""
        for spared in reversed(leases):
            others = [lease for lease in leases if lease is not spared]
            if self._gpus_without([*besides, *others], among):
                leases = others
        return leases

    def _gpus_without(self, gone: Sequence[Lease], among: Collection[str] | None = None) -> tuple[str, ...]:
        """Those that the task would get, within its caps and beside outside processes."""
        groups = {(lease.run, lease.group) for lease in gone if lease.group}
        partners = (lease for lease in self._leases if (lease.run, lease.group) in groups)
        board = self._board.without({lease.id for lease in [*gone, *partners]})
        requests = self._task.requests
        if among is not None:
            requests = tuple(
                replace(own, gpus=tuple(uuid for uuid in own.gpus if uuid in among)) for own in requests
            )
        leases = board.find(requests, board.me, self._task.seconds) or ()
        return tuple(dict.fromkeys(part.uuid for lease in leases for part in lease.parts))
