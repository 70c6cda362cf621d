"""Whose turn it is, among the runs that wait.

Every run works out the same order from the same tickets, so none needs a lock. Jobs that are overdue or
keep GPUs go first, the oldest of them first. Then comes the user who holds fewest.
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

    since: float  # when it became overdue or began to keep GPUs
    run_since: float
    run: str
    overdue: bool


class Standing:
    """What a run remembers of its place among the others, from round to round."""

    def __init__(self, me: Ticket) -> None:
        self.me = me
        self.asked: float | None = None  # when it joined the queue, if that was before its first round
        self.offers: dict[str, float] = {}  # since when a rival could have taken GPUs
        self.changed = 0.0  # when we last saw a lease come or go
        self.old_releases: dict[str, BackOff] = {}  # they publish no keeps, so we keep for them
        self.served: dict[str, float] = {}  # when we last saw a user or a run get or give back a GPU
        self._leases: dict[str, Lease] = {}
        self._joined = False

    def observe(
        self, leases: Iterable[Lease], rivals: Sequence[Ticket], lanes: list[Lane], limit: int, now: float
    ) -> None:
        """Take note of the leases that have come and gone. A job is overdue after `limit` passes."""
        me = self.me
        before = self._leases
        self._leases = {lease.id: lease for lease in leases if lease.confirmed}
        if not self._joined or before.keys() != self._leases.keys():
            self.changed = now
        if not self._joined:
            shared = [t.served for t in rivals if t.user == me.user and t.served]
            me.since = self.asked or now
            me.served = max(shared, default=now)
            self._joined = True
        for key in before.keys() - self._leases.keys():
            self._note_served(before[key], now)
        for lease in sorted(
            (self._leases[key] for key in self._leases.keys() - before.keys()), key=attrgetter("since")
        ):
            self._note_served(lease, lease.since)
            for lane in lanes if lease.run != me.run else ():
                _age(lane, lease, me.user, limit)
        me.since = max(me.since, self.served.get(me.run, 0))
        me.served = max(me.served or 0, self.served.get(me.user, 0))
        present = {name for ticket in [me, *rivals] for name in (ticket.user, ticket.run)}
        self.served = {name: when for name, when in self.served.items() if name in present}
        self.old_releases = {
            t.run: self.old_releases.get(t.run) or BackOff() for t in rivals if t.served is None
        }
        for patience in self.old_releases.values():
            patience.note_ends(self._leases, now)

    def granted(self, leases: Iterable[Lease], now: float) -> None:
        """Our own may end before we look again."""
        for lease in leases:
            self._leases[lease.id] = lease
            self.me.since = self.me.served = now

    def leave(self) -> None:
        self._joined = False

    def _note_served(self, lease: Lease, when: float) -> None:
        for name in (lease.user, lease.run):
            self.served[name] = max(when, self.served.get(name, 0))
        if lease.since >= when:
            self.offers.pop(lease.run, None)


def _age(lane: Lane, lease: Lease, user: str, limit: int) -> None:
    """Only a user's longest-waiting job ages. Else a user with many runs would get many turns."""
    if lease.since < lane.since:
        return
    if lease.user == user and 0 < lease.asked <= lane.since:
        lane.passed_by_others = 0
        lane.overdue = None
    elif not lane.gpus.isdisjoint(part.uuid for part in lease.parts):
        lane.passed += lane.lacks_cores
        lane.passed_by_others += lane.wants_gpus
        if lane.passed_by_others >= limit:
            lane.overdue = lane.overdue or lease.since  # not when we noticed, so that every run agrees


class Turns:
    """Plays the moves of the rivals who are ahead of us on our board."""

    def __init__(self, board: Board, place: Standing, rivals: Sequence[Ticket], keep_for: float) -> None:
        self._board = board
        self._place = place
        self._keep_for = keep_for
        self._me = place.me
        self._now = board.now
        self.guessed = False  # whether we have left GPUs to a rival that has not said yet that it keeps them
        rivals = [ticket for ticket in rivals if ticket.wants]
        self._offers = place.offers
        place.offers = {}
        self._held: defaultdict[str, float] = defaultdict(float)  # by user and by run
        for state in board.gpus.values() if rivals else ():
            for lease, part in zip(state.leases, state.parts, strict=True):
                self._hold(lease, state.weight(part))
        self._served = {ticket.run: ticket.since for ticket in [self._me, *rivals]}
        # The first release goes only by what users hold. If we differed, each might wait for the other.
        if all(ticket.served is not None for ticket in rivals):
            for ticket in [self._me, *rivals]:
                self._served[ticket.user] = max(ticket.served or 0, self._served.get(ticket.user, 0))
            self._served = {name: max(when, place.served.get(name, 0)) for name, when in self._served.items()}
        self._wants = {t.run: (t, deque(w for w in t.wants if not w.early)) for t in rivals}
        self._had_overdue_turn: set[str] = set()
        early = (
            (Precedence(w.early, t.since, t.run, w.overdue), t, w) for t in rivals for w in t.wants if w.early
        )
        self._early = deque(sorted(early, key=lambda move: move[0][:3]))

    def serve_those_ahead(self, ours: Precedence | None) -> None:
        """`ours` is what lets our job go before the ordinary order, if anything does."""

        def is_early() -> bool:
            return bool(ours and (not ours.overdue or self._me.user not in self._had_overdue_turn))

        while self._early and not (ours and is_early() and ours < self._early[0][0]):
            theirs, rival, want = self._early.popleft()
            if theirs.overdue and rival.user in self._had_overdue_turn:
                self._wants[rival.run][1].appendleft(want)
            else:
                self._move(rival, want, theirs)
        while not is_early() and (rival := self._first()) is not self._me:
            self._move(rival, self._wants[rival.run][1].popleft(), None)

    def served(
        self, run: Ticket, requests: Requests, uuids: Collection[str], early: Precedence | None
    ) -> None:
        """The run has taken or kept these GPUs."""
        self._hold(run, sum(self._board.gpus[uuid].weight(requests[0]) for uuid in uuids))
        self._served[run.run] = math.inf
        if run.user in self._served:
            self._served[run.user] = math.inf
        if early and early.overdue:
            self._had_overdue_turn.add(run.user)

    def _move(self, rival: Ticket, want: Want, early: Precedence | None) -> None:
        board = self._board
        now = self._now
        keep = want.keep
        if leases := board.find(want.requests, rival, want.seconds):
            self._place.offers[rival.run] = since = self._offers.get(rival.run, now)
            if now - since < UNTAKEN_SECONDS or (keep and now < keep.start):
                board.take(leases)
                self.served(rival, want.requests, [p.uuid for lease in leases for p in lease.parts], early)
                if want.count > 1:
                    self._wants[rival.run][1].appendleft(replace(want, count=want.count - 1, keep=None))
        elif (keep := keep or self._would_keep(rival, want)) and now < keep.until:
            board.keep(keep, rival)
            self.served(rival, want.requests, board.gpus.keys() & keep.gpus, early)

    def _would_keep(self, rival: Ticket, want: Want) -> Reservation | None:
        """What the rival is about to keep, once it has seen what we see."""
        board = self._board
        old = self._place.old_releases.get(rival.run)
        if not want.may_keep or (not old and (rival.looked or 0) >= self._place.changed):
            return None
        patience = old or BackOff()
        before = patience.keep
        awaited = board.soonest(want.may_keep, rival, patience.outlasted_by, before.gpus if before else ())
        if not board.has_room(awaited):
            return None
        self.guessed |= not old
        holders = [lease for leases in awaited.values() for lease in leases]
        label = rival.waiting[0].label if rival.waiting else "a job"
        patience.keep = patience.wait_for(holders, label, awaited, self._keep_for, self._now, before)
        return patience.keep

    def _hold(self, owner: Lease | Ticket, weight: float) -> None:
        self._held[owner.user] += weight
        self._held[owner.run] += weight

    def _first(self) -> Ticket:
        def order(t: Ticket) -> tuple[float, float, float, float, str]:
            held = self._held
            served = self._served
            return round(held[t.user], 6), served.get(t.user, 0), round(held[t.run], 6), served[t.run], t.run

        return min([self._me, *(ticket for ticket, wants in self._wants.values() if wants)], key=order)


def precedence(keep: Reservation | None, overdue: float | None, run: Ticket) -> Precedence | None:
    if keep and keep.gpus:
        return Precedence(min(keep.since, overdue or math.inf), run.since, run.run, overdue=False)
    return Precedence(overdue, run.since, run.run, overdue=True) if overdue else None
