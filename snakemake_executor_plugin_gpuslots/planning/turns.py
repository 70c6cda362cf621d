"""Whose turn it is, among the runs that wait.

Every run works out the same order from the same tickets, so none needs a lock. Jobs that are overdue or
reserve GPUs go first, the oldest of them first. Then comes the user who holds fewest.
"""

import math
from collections import defaultdict, deque
from collections.abc import Collection, Iterable, Sequence
from operator import attrgetter
from typing import NamedTuple

from msgspec.structs import replace

from ..model.lease import Lease, Reservation, Ticket, Want
from .backoff import BackOff
from .board import Board, Requests
from .queue import Lane

PASSES = 2  # for each GPU of the machine, after which a job is overdue
UNTAKEN_SECONDS = 5.0  # after which a turn is anyone's


class Precedence(NamedTuple):
    """What lets a job go before the ordinary order. The least goes first."""

    since: float  # when it became overdue or began to reserve GPUs
    run_since: float
    run: str
    overdue: bool


def precedence(reservation: Reservation | None, overdue: float | None, run: Ticket) -> Precedence | None:
    if reservation and reservation.gpus:
        return Precedence(min(reservation.since, overdue or math.inf), run.since, run.run, overdue=False)
    return Precedence(overdue, run.since, run.run, overdue=True) if overdue else None


class Standing:
    """What a run remembers of its place among the others, from round to round."""

    def __init__(self, me: Ticket) -> None:
        self.me = me
        self.asked: float | None = None  # when it joined the queue, if that was before its first round
        self.offers: dict[str, float] = {}  # by rival: since when it could have taken GPUs
        self.changed = 0.0  # when we last saw a lease come or go
        self.served: dict[str, float] = {}  # when we last saw a user or a run get or give back a GPU
        self.named: dict[str, float] = {}  # the leases that we have asked to give way, and since when
        self._leases: dict[str, Lease] = {}
        self._joined = False

    def observe(
        self, leases: Iterable[Lease], rivals: Sequence[Ticket], lanes: list[Lane], passes: int, now: float
    ) -> None:
        """Take note of the leases that have come and gone. A job is overdue after so many `passes`."""
        before = self._leases
        self._leases = {lease.id: lease for lease in leases if lease.confirmed}
        if not self._joined:
            self._join(rivals, now)
        if before.keys() != self._leases.keys():
            self.changed = now
        for key in before.keys() - self._leases.keys():
            self._note_served(before[key], now)
        new = (lease for key, lease in self._leases.items() if key not in before)
        for lease in sorted(new, key=attrgetter("since")):
            self._note_new(lease, lanes, passes)
        self.me.since = max(self.me.since, self.served.get(self.me.run, 0))
        self.me.served = max(self.me.served, self.served.get(self.me.user, 0))
        self.named = {key: since for key, since in self.named.items() if key in self._leases}
        self._follow(rivals, now)

    def granted(self, leases: Iterable[Lease], now: float) -> None:
        """Our own leases may end before we look again."""
        for lease in leases:
            self._leases[lease.id] = lease
            self.me.since = now
            self.me.served = now

    def leave(self) -> None:
        self._joined = False

    def _join(self, rivals: Sequence[Ticket], now: float) -> None:
        of_our_user = [ticket.served for ticket in rivals if ticket.user == self.me.user and ticket.served]
        self.me.since = self.asked or now
        self.me.served = max(of_our_user, default=now)
        self.changed = now
        self._joined = True

    def _note_new(self, lease: Lease, lanes: list[Lane], passes: int) -> None:
        self._note_served(lease, lease.since)
        if lease.run != self.me.run:
            for lane in lanes:
                _count_pass(lane, lease, self.me.user, passes)

    def _note_served(self, lease: Lease, when: float) -> None:
        for name in (lease.user, lease.run):
            self.served[name] = max(when, self.served.get(name, 0))
        if lease.since >= when:
            self.offers.pop(lease.run, None)

    def _follow(self, rivals: Sequence[Ticket], now: float) -> None:
        """Remember nothing of those who no longer wait."""
        present = {name for ticket in [self.me, *rivals] for name in (ticket.user, ticket.run)}
        self.served = {name: when for name, when in self.served.items() if name in present}


def _count_pass(lane: Lane, lease: Lease, user: str, passes: int) -> None:
    """Another run has taken a lease while the lane waited."""
    if lease.since < lane.since:
        return
    if lease.user == user and 0 < lease.asked <= lane.since:
        # Only a user's longest-waiting job ages. Else a user with many runs would get many turns.
        lane.passed_by_others = 0
        lane.overdue = None
    elif not lane.gpus.isdisjoint(part.uuid for part in lease.parts):
        if lane.lacks_cores:
            lane.passed += 1
        if lane.wants_gpus:
            lane.passed_by_others += 1
        if lane.passed_by_others >= passes:
            lane.overdue = lane.overdue or lease.since  # not when we noticed, so that every run agrees


class _EarlyWant(NamedTuple):
    precedence: Precedence
    rival: Ticket
    want: Want


class Turns:
    """Plays the moves of the rivals who are ahead of us on our board, for one round."""

    def __init__(self, board: Board, standing: Standing, rivals: Sequence[Ticket], keep_for: float) -> None:
        self.guessed = False  # whether we have left GPUs to a rival that has yet to say that it reserves them
        self._board = board
        self._standing = standing
        self._keep_for = keep_for
        self._me = standing.me
        self._now = board.now
        self._offers = standing.offers  # of the last round; this one's are collected afresh
        standing.offers = {}
        self._rivals = {ticket.run: ticket for ticket in rivals if ticket.wants}
        self._held: defaultdict[str, float] = defaultdict(float)  # GPUs, by user and by run
        if self._rivals:
            self._count_leases()
        self._served = self._last_served()
        self._ordinary = {
            run: deque(want for want in ticket.wants if not want.early)
            for run, ticket in self._rivals.items()
        }
        self._early = deque(self._early_wants())
        self._had_overdue_turn: set[str] = set()  # users: each gets one in a round

    def serve_those_ahead(self, ours: Precedence | None) -> None:
        """`ours` is what lets our job go before the ordinary order, if anything does."""
        while self._early and not self._goes_before(ours, self._early[0].precedence):
            theirs, rival, want = self._early.popleft()
            if self._counts(theirs, rival):
                self._move(rival, want, theirs)
            else:
                self._ordinary[rival.run].appendleft(want)
        while not self._counts(ours, self._me) and (rival := self._first()) is not self._me:
            self._move(rival, self._ordinary[rival.run].popleft(), None)

    def served(
        self, run: Ticket, requests: Requests, uuids: Collection[str], early: Precedence | None
    ) -> None:
        """The run has taken or reserved these GPUs."""
        self._hold(run, sum(self._board.gpus[uuid].weight(requests[0]) for uuid in uuids))
        self._served[run.run] = math.inf
        if run.user in self._served:
            self._served[run.user] = math.inf
        if early and early.overdue:
            self._had_overdue_turn.add(run.user)

    def _count_leases(self) -> None:
        for state in self._board.gpus.values():
            for lease, part in zip(state.leases, state.parts, strict=True):
                self._hold(lease, state.weight(part))

    def _last_served(self) -> dict[str, float]:
        """By run and by user."""
        tickets = [self._me, *self._rivals.values()]
        served = {ticket.run: ticket.since for ticket in tickets}
        for ticket in tickets:
            served[ticket.user] = max(ticket.served, served.get(ticket.user, 0))
        return {name: max(when, self._standing.served.get(name, 0)) for name, when in served.items()}

    def _early_wants(self) -> list[_EarlyWant]:
        found = [
            _EarlyWant(Precedence(want.early, ticket.since, ticket.run, want.overdue), ticket, want)
            for ticket in self._rivals.values()
            for want in ticket.wants
            if want.early
        ]
        return sorted(found, key=attrgetter("precedence.since", "precedence.run_since", "precedence.run"))

    def _counts(self, early: Precedence | None, run: Ticket) -> bool:
        return early is not None and not (early.overdue and run.user in self._had_overdue_turn)

    def _goes_before(self, ours: Precedence | None, theirs: Precedence) -> bool:
        return ours is not None and self._counts(ours, self._me) and ours < theirs

    def _move(self, rival: Ticket, want: Want, early: Precedence | None) -> None:
        board = self._board
        if want.reservation and want.reservation.victims:  # it is on the board from the start
            self.served(rival, want.requests, board.gpus.keys() & want.reservation.gpus, early)
            return
        if leases := board.find(want.requests, rival, want.seconds):
            self._offer(rival, want, leases, early)
            return
        reservation = want.reservation or self._would_reserve(rival, want)
        if reservation and self._now < reservation.until:
            board.reserve(self._up_to_date(reservation), rival)
            self.served(rival, want.requests, board.gpus.keys() & reservation.gpus, early)

    def _up_to_date(self, reservation: Reservation) -> Reservation:
        """The job whose end was unknown may have ended, or have got an estimate, since the rival looked."""
        states = (self._board.gpus[uuid] for uuid in self._board.gpus.keys() & reservation.gpus)
        if reservation.is_open_ended and all(lease.ends for state in states for lease in state.leases):
            return replace(reservation, is_open_ended=False)
        return reservation

    def _offer(self, rival: Ticket, want: Want, leases: list[Lease], early: Precedence | None) -> None:
        """Leave GPUs to a rival, unless it has not taken them for too long."""
        since = self._offers.get(rival.run, self._now)
        self._standing.offers[rival.run] = since
        is_yet_to_start = want.reservation and self._now < want.reservation.start
        if self._now - since >= UNTAKEN_SECONDS and not is_yet_to_start:
            return
        self._board.take(leases)
        self.served(rival, want.requests, [part.uuid for lease in leases for part in lease.parts], early)
        if want.count > 1:
            self._ordinary[rival.run].appendleft(replace(want, count=want.count - 1, reservation=None))

    def _would_reserve(self, rival: Ticket, want: Want) -> Reservation | None:
        """What the rival is about to reserve, once it has seen what we see."""
        if not want.reservable or rival.looked >= self._standing.changed:
            return None
        awaited = self._board.soonest(want.reservable, rival)
        if not self._board.has_room(awaited):
            return None
        self.guessed = True
        holders = [lease for leases in awaited.values() for lease in leases]
        label = rival.waiting[0].label if rival.waiting else "a job"
        return BackOff().wait_for(holders, label, awaited, self._keep_for, self._now, None)

    def _hold(self, owner: Lease | Ticket, weight: float) -> None:
        self._held[owner.user] += weight
        self._held[owner.run] += weight

    def _first(self) -> Ticket:
        """In the ordinary order."""

        def order(ticket: Ticket) -> tuple[float, float, float, float, str]:
            return (
                round(self._held[ticket.user], 6),
                self._served.get(ticket.user, 0),
                round(self._held[ticket.run], 6),
                self._served[ticket.run],
                ticket.run,
            )

        wanting = (self._rivals[run] for run, wants in self._ordinary.items() if wants)
        return min([self._me, *wanting], key=order)
