"""Whose turn it is, among the runs that wait."""

import math
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass

from .board import Board, is_wide
from .card import Party
from .request import Request


@dataclass(frozen=True)
class Ticket:
    party: Party
    since: float
    wants: tuple[tuple[Request, ...], ...]  # the jobs that it would start if it had cards, in order


class Turns:
    """Plays the rivals' moves on our board. Every run computes the same order, so none needs a lock."""

    def __init__(self, board: Board, me: Party, since: float, rivals: Sequence[Ticket]) -> None:
        self._board, self._me = board, me
        self._since = {ticket.party: ticket.since for ticket in rivals} | {me: since}
        self._wants = {ticket.party: deque(ticket.wants) for ticket in rivals if ticket.wants}
        self._reserving: set[tuple[Party, bool]] = set()

    def serve_those_ahead(self) -> None:
        while self._wants and (party := self._first()) != self._me:
            requests = self._wants[party].popleft()
            if not self._wants[party]:
                del self._wants[party]
            if at := self._board.find(requests, party):
                self._board.book(requests, at, party, ends=None, opens=0)
                self.served(party)
            else:
                self.reserve(requests, party)

    def reserve(self, requests: Sequence[Request], party: Party) -> bool:
        """Keep cards for a job that must wait, and tell whether that leaves one idle.

        Else small jobs would pass a large one for ever. A run reserves for one wide job and one other.
        """
        key = (party, is_wide(requests))
        if key in self._reserving:
            return False
        kept = self._board.reserve(requests, party)
        if kept:
            self._reserving.add(key)
        return is_wide(requests) and any(not card.bookings for card in kept)

    def served(self, party: Party) -> None:
        self._since[party] = math.inf

    def _first(self) -> Party:
        """The user who holds fewest, then the run that holds fewest, then the oldest ticket."""
        users: dict[str, float] = {}
        runs: dict[str, float] = {}
        for card in self._board.cards.values():
            # A filler must not cost the wide job behind it its turn.
            for booking in (b for b in card.bookings if not b.filler):
                holder, weight = booking.party, card.weight(booking)
                users[holder.user] = users.get(holder.user, 0) + weight
                runs[holder.run] = runs.get(holder.run, 0) + weight
        return min(
            [self._me, *self._wants],
            key=lambda p: (
                round(users.get(p.user, 0), 6),
                round(runs.get(p.run, 0), 6),
                self._since[p],
                p.run,
            ),
        )
