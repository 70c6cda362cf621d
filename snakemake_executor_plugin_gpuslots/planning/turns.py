"""Whose turn it is, among the runs that wait.

Every run works out the same order from the same tickets, so none needs a lock.
A job that is overdue or has a reservation has precedence, and the job that has had it longest goes first.
Then comes the user who holds the fewest GPUs.
"""

import math
from collections import defaultdict
from collections.abc import Collection, Iterable, Sequence
from operator import attrgetter

from msgspec.structs import replace

from ..model.lease import Lease, Reservation, Ticket, Want
from .board import Board, Requests

UNTAKEN_SECONDS = 5.0  # A turn that a run has not taken for this long is anyone's.


class Standing:
    """What a run remembers of its place among the others. Only the thread that plans may change it."""

    def __init__(self, me: Ticket) -> None:
        self.me = me
        self.asked: float | None = None  # When the run began to wait, if that was before its first round.
        self.offers: dict[str, float] = {}  # Since when each rival could have taken GPUs that we left to it.
        self.changed = 0.0  # When we last saw a lease come or go.
        self.served: dict[str, float] = {}  # When we last saw each user and each run get or give back a GPU.
        self.named: dict[str, float] = {}  # Since when we have asked each of these leases to give way.
        self._leases: dict[str, Lease] = {}
        self._joined = False

    def observe(self, leases: Iterable[Lease], rivals: Sequence[Ticket], now: float) -> list[Lease]:
        """Take note of the leases that have come and gone. Return other runs' new ones, oldest first."""
        before = self._leases
        self._leases = {lease.id: lease for lease in leases if lease.confirmed}
        if not self._joined:
            self._join(rivals, now)
        if before.keys() != self._leases.keys():
            self.changed = now
        for key in before.keys() - self._leases.keys():
            self._note_served(before[key], now)
        new = [lease for key, lease in self._leases.items() if key not in before]
        for lease in new:
            self._note_served(lease, lease.since)
            self.offers.pop(lease.run, None)
        self.me.since = max(self.me.since, self.served.get(self.me.run, 0))
        self.me.served = max(self.me.served, self.served.get(self.me.user, 0))
        self.named = {key: since for key, since in self.named.items() if key in self._leases}
        waiting = {name for ticket in [self.me, *rivals] for name in (ticket.user, ticket.run)}
        self.served = {name: when for name, when in self.served.items() if name in waiting}
        return sorted((lease for lease in new if lease.run != self.me.run), key=attrgetter("since"))

    def granted(self, leases: Iterable[Lease], now: float) -> None:
        """Take note of our own new leases at once, since they may end before we look again."""
        for lease in leases:
            self._leases[lease.id] = lease
            self.me.since = now
            self.me.served = now

    def leave(self) -> None:
        """Give up the run's place. If it waits again, it joins at the back."""
        self._joined = False

    def _join(self, rivals: Sequence[Ticket], now: float) -> None:
        of_our_user = [ticket.served for ticket in rivals if ticket.user == self.me.user and ticket.served]
        self.me.since = self.asked or now
        self.me.served = max(of_our_user, default=now)
        self.changed = now
        self._joined = True

    def _note_served(self, lease: Lease, when: float) -> None:
        for name in (lease.user, lease.run):
            self.served[name] = max(when, self.served.get(name, 0))


class Turns:
    """Plays the moves of the rivals who are ahead of us on our board, for one round."""

    def __init__(self, board: Board, standing: Standing, rivals: Sequence[Ticket]) -> None:
        self._board = board
        self._standing = standing
        self._me = standing.me
        self._now = board.now
        self._last_offers = standing.offers
        standing.offers = {}
        self._rivals = [ticket for ticket in rivals if ticket.wants]
        self._wants = {ticket.run: list(ticket.wants) for ticket in self._rivals}  # These have yet to move.
        self._held: defaultdict[str, float] = defaultdict(float)  # How many GPUs each user and run holds.
        if self._rivals:
            self._count_leases()
        self._served = self._last_served()
        self.reached = 0.0  # All rivals with an earlier precedence than this have moved.

    def serve_those_ahead(self, precedence: float) -> None:
        """Let all rivals move that go before a task of ours with this precedence."""
        self.reached = max(self.reached, precedence)
        while (rival := self._first(precedence)) is not self._me:
            wants = self._wants[rival.run]
            self._move(rival, wants.pop(wants.index(min(wants, key=_precedence))))

    def served(self, run: Ticket, requests: Requests, uuids: Collection[str]) -> None:
        """Take note that the run has taken or reserved these GPUs, and so has had its turn."""
        self._hold(run, sum(self._board.gpus[uuid].weight(requests[0]) for uuid in uuids))
        self._served[run.run] = math.inf
        self._served[run.user] = math.inf

    def _count_leases(self) -> None:
        for state in self._board.gpus.values():
            for lease, part in zip(state.leases, state.parts, strict=True):
                self._hold(lease, state.weight(part))

    def _hold(self, owner: Lease | Ticket, weight: float) -> None:
        self._held[owner.user] += weight
        self._held[owner.run] += weight

    def _last_served(self) -> dict[str, float]:
        """Return when each waiting run and user was last served, by their tickets or by what we saw."""
        tickets = [self._me, *self._rivals]
        served = {ticket.run: ticket.since for ticket in tickets}
        for ticket in tickets:
            served[ticket.user] = max(ticket.served, served.get(ticket.user, 0))
        return {name: max(when, self._standing.served.get(name, 0)) for name, when in served.items()}

    def _first(self, ours: float) -> Ticket:
        """Return the run whose turn it is, if our next task has this precedence."""

        def order(ticket: Ticket) -> tuple[float, float, float, float, float, str]:
            return (
                ours if ticket is self._me else min(map(_precedence, self._wants[ticket.run])),
                round(self._held[ticket.user], 6),
                self._served[ticket.user],
                round(self._held[ticket.run], 6),
                self._served[ticket.run],
                ticket.run,
            )

        return min([self._me, *(rival for rival in self._rivals if self._wants[rival.run])], key=order)

    def _move(self, rival: Ticket, want: Want) -> None:
        """Do on our board what the rival will do with its turn: start a job, reserve GPUs, or nothing."""
        board = self._board
        reservation = want.reservation
        # The room that is being made for a rival is on the board already, and it will start nowhere else.
        preempts = reservation and reservation.victims
        leases = None if preempts else board.find(want.requests, rival, want.seconds, want.ram)
        if leases is not None and self._offer_stands(rival):
            board.take(leases)
            board.book(want.ram, rival)
            self.served(rival, want.requests, [part.uuid for lease in leases for part in lease.parts])
            if want.count > 1:
                others = replace(want, count=want.count - 1, reservation=None, precedence=None)
                self._wants[rival.run].insert(0, others)
            return
        if not reservation and leases is None:
            reservation = self._would_reserve(rival, want)
        if reservation and self._now < reservation.until:
            board.reserve(self._up_to_date(reservation), rival)
            self.served(rival, want.requests, board.gpus.keys() & reservation.gpus)

    def _up_to_date(self, reservation: Reservation) -> Reservation:
        """Close an open-ended reservation's long gap if all the jobs that it waits for now have an estimate.

        A run's first job to end gives the others theirs, and the run plans again before the rival has looked.
        """
        states = (self._board.gpus[uuid] for uuid in self._board.gpus.keys() & reservation.gpus)
        if reservation.is_open_ended and all(lease.ends for state in states for lease in state.leases):
            return replace(reservation, is_open_ended=False)
        return reservation

    def _offer_stands(self, rival: Ticket) -> bool:
        """Take note that the rival could start a job, and tell whether we still leave the GPUs to it."""
        since = self._last_offers.get(rival.run, self._now)
        self._standing.offers[rival.run] = since
        return self._now - since < UNTAKEN_SECONDS

    def _would_reserve(self, rival: Ticket, want: Want) -> Reservation | None:
        """Return what the rival will reserve once it has seen the GPUs as we see them.

        A run learns of its own job's end before anyone else does.
        Without this guess it would always refill the GPU before a rival's large job could reserve it.
        """
        if not want.reservable or rival.looked >= self._standing.changed:
            return None
        awaited = self._board.soonest(want.reservable, rival)
        if not self._board.has_room(awaited):
            return None
        label = rival.waiting[0].label if rival.waiting else "a job"
        now = self._now
        return Reservation(label, tuple(awaited), since=now, start=now, until=now + UNTAKEN_SECONDS)


def _precedence(want: Want) -> float:
    return math.inf if want.precedence is None else want.precedence
