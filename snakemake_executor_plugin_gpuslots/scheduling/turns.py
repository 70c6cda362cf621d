"""Whose turn it is, among the runs that wait."""

import math
from collections import deque
from collections.abc import Sequence

from ..model.lease import Ticket
from .board import Board, Requests, is_multi_gpu


class Turns:
    """Plays the rivals' moves on our board. Every run computes the same order, so none needs a lock."""

    def __init__(self, board: Board, me: Ticket, rivals: Sequence[Ticket]) -> None:
        self._board, self._me = board, me
        self._since = {ticket.run: ticket.since for ticket in [*rivals, me]}
        self._wants = {ticket.run: (ticket, deque(ticket.wants)) for ticket in rivals if ticket.wants}
        self._keeping: set[tuple[str, bool]] = set()

    def serve_those_ahead(self) -> None:
        while self._wants and (rival := self._first()) is not self._me:
            wants = self._wants[rival.run][1]
            requests = wants.popleft()
            if not wants:
                del self._wants[rival.run]
            if leases := self._board.find(requests, rival):
                self._board.take(leases)
                self.served(rival)
            else:
                self.keep(requests, rival)

    def keep(self, requests: Requests, run: Ticket) -> bool:
        """Keep GPUs for a job that must wait, and tell whether that leaves one idle.

        Else small jobs would pass a large one for ever. A run keeps for one multi-GPU job and one other.
        """
        key = (run.run, is_multi_gpu(requests))
        kept = [] if key in self._keeping else self._board.keep(requests, run)
        if kept:
            self._keeping.add(key)
        return is_multi_gpu(requests) and any(not state.leases for state in kept)

    def served(self, run: Ticket) -> None:
        self._since[run.run] = math.inf

    def _first(self) -> Ticket:
        """The user who holds fewest, then the run that holds fewest, then the oldest ticket."""
        users: dict[str, float] = {}
        runs: dict[str, float] = {}
        for state in self._board.gpus.values():
            for lease, part in zip(state.leases, state.parts, strict=True):
                if not lease.filler:  # which must not cost the job behind it its turn
                    users[lease.user] = users.get(lease.user, 0) + state.weight(part)
                    runs[lease.run] = runs.get(lease.run, 0) + state.weight(part)
        return min(
            [self._me, *(ticket for ticket, _ in self._wants.values())],
            key=lambda t: (
                round(users.get(t.user, 0), 6),
                round(runs.get(t.run, 0), 6),
                self._since[t.run],
                t.run,
            ),
        )
