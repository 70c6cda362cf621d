"""The machine during one round of planning: what is booked, and what is kept for whom."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

from .card import Card, Party
from .placement import Cards, Placement, place
from .request import Request
from .text import size
from .waiting import Cause, Wait

Requests = Sequence[Request]


@dataclass(frozen=True)
class Reservation:
    party: Party
    until: float  # the job cannot start before this time, as far as anyone knows


def is_wide(requests: Requests) -> bool:
    return sum(request.count for request in requests) > 1


class Board:
    def __init__(self, cards: Cards, me: Party, now: float) -> None:
        self.cards = dict(cards)
        self.reserved: dict[str, Reservation] = {}
        self._me, self._now = me, now

    def find(self, requests: Requests, party: Party, ends: float = math.inf) -> Placement | None:
        """Cards to start on now. A job that `ends` in time may use those that its own run keeps."""

        def is_open(uuid: str, card: Card) -> bool:
            kept = self.reserved.get(uuid)
            if kept and (kept.party != party or ends > kept.until):
                return False
            # Obstacles and staggering follow our settings; a rival's requests already reflect its own.
            return party != self._me or (card.obstacle is None and card.opens <= self._now)

        cards = {uuid: card for uuid, card in self.cards.items() if is_open(uuid, card)}
        return place(requests, cards, party, self._held(party))

    def book(self, requests: Requests, at: Placement, party: Party, ends: float | None, opens: float) -> bool:
        """Record a start, and tell whether it fills a gap on reserved cards."""
        filler = any(uuid in self.reserved for uuids in at for uuid in uuids)
        for request, uuids in zip(requests, at, strict=True):
            for uuid in uuids:
                self.cards[uuid] = replace(self.cards[uuid].book(request, party, ends, filler), opens=opens)
        return filler

    def reserve(self, requests: Requests, party: Party) -> list[Card]:
        """Keep the cards that will be free soonest. Keep none if draining would not be enough."""

        def soonest(uuid: str) -> tuple[float, float]:
            card = self.cards[uuid]
            return max((b.ends or math.inf for b in card.bookings), default=0), card.load

        drained = {
            uuid: replace(card.drained(), device=replace(card.device, links={}))
            for uuid, card in self.cards.items()
            if uuid not in self.reserved and (party != self._me or card.obstacle is None)
        }
        by_time = [
            replace(r, cards=tuple(sorted(filter(drained.get, r.cards), key=soonest))) for r in requests
        ]
        at = place(by_time, drained, party, self._held(party)) or ()
        kept = [self.cards[uuid] for uuids in at for uuid in uuids]
        until = max((b.ends for card in kept for b in card.bookings if b.ends), default=self._now)
        self.reserved.update({card.device.uuid: Reservation(party, until) for card in kept})
        return kept

    def attainable(self, request: Request) -> Request:
        """The request as rivals should see it: without the cards that no job's end would give us."""
        cards = (self.cards[uuid] for uuid in request.cards)
        usable = (c for c in cards if c.obstacle is None and c.drained().fits(request, self._me))
        return replace(request, cards=tuple(card.device.uuid for card in usable))

    def explain(self, requests: Requests) -> Wait:
        """Why our job found no cards. The text changes only when the reason does."""
        me = self._me
        wanted = {uuid: self.cards[uuid] for request in requests for uuid in request.cards}
        obstacles = [wait for card in wanted.values() if (wait := _obstacle(card, requests, me))]
        notes = list(dict.fromkeys(wait.text for wait in obstacles))
        clear = {uuid: card for uuid, card in wanted.items() if card.obstacle is None}
        ours = {u: c for u, c in clear.items() if u not in self.reserved or self.reserved[u].party == me}
        unreserved = {uuid: card for uuid, card in ours.items() if uuid not in self.reserved}

        def would_fit(cards: Cards, party: Party = me, held: frozenset[str] = frozenset()) -> bool:
            return place(requests, cards, party, held) is not None

        if would_fit(unreserved, held=self._held(me)):
            cause, text = Cause.STAGGER, "starts on one card are staggered"
        elif would_fit(unreserved, replace(me, max_cards=None)):
            cause, text = Cause.LIMIT, f"this run may hold only {me.max_cards} of the cards at a time"
        elif would_fit({uuid: card.drained(me.run) for uuid, card in ours.items()}):
            cause, text = Cause.OWN, "the cards are taken by this run's other jobs"
        elif obstacles and not would_fit({u: replace(c, bookings=()) for u, c in clear.items()}):
            mildest = min(obstacles, key=lambda wait: wait.cause is Cause.LOST)
            return Wait(mildest.cause, "; ".join(notes))
        else:
            holders = {
                b.party.user for card in clear.values() for b in card.bookings if b.party.run != me.run
            }
            ahead = {self.reserved[uuid].party.user for uuid in clear.keys() - ours.keys()}
            users, verb = ", ".join(sorted(holders or ahead)), "taken by" if holders else "promised to"
            cause, text = Cause.OTHERS, f"the cards are {verb} other jobs of {users or me.user}"
        return Wait(cause, "; ".join([text, *notes]))

    def _held(self, party: Party) -> frozenset[str]:
        """The cards that count against the party's limit, if it has one."""
        if party.max_cards is None:
            return frozenset()
        booked = (u for u, card in self.cards.items() if any(b.party.run == party.run for b in card.bookings))
        return frozenset(booked).union(u for u, kept in self.reserved.items() if kept.party == party)


def _obstacle(card: Card, requests: Requests, me: Party) -> Wait | None:
    empty = replace(card, bookings=())
    if card.obstacle or any(empty.fits(request, me) for request in requests):
        return card.obstacle
    # Rounded, so that a display's small changes do not read as a new reason.
    held = size(round((card.standing_mib + card.foreign_mib) / 100) * 100)
    return Wait(
        Cause.UNMANAGED,
        f"card {card.device.label} lacks the memory while a display or unmanaged processes hold about {held}",
    )
