"""How one command waits for its GPUs.

A user may start hundreds with the same request. They form a line: the first plans, and each of the others
sleeps until the one before it has gone.
"""

import threading
import time
from collections.abc import Callable
from contextlib import suppress
from typing import TYPE_CHECKING

from msgspec.structs import replace

from ..ledger.directory import LedgerError
from ..ledger.ledger import LINE_FRONT
from ..model.digests import digest
from ..model.lease import Ticket
from ..model.waiting import Wait, WaitCause
from ..planning.queue import Task

if TYPE_CHECKING:
    from .broker import Broker
    from .rounds import Rounds

_IN_LINE = "an earlier command with the same request goes first"


class Line:
    """One command's place in its line."""

    PAUSE_SECONDS = 1.5  # A command that is behind others shows this often that it is alive.

    def __init__(self, rounds: "Rounds", task: Task, asked: float, wake: Callable[[], None]) -> None:
        """Another thread calls `wake` when the command before this one has left the line."""
        self._rounds = rounds
        self._broker = rounds.broker
        self._task = task
        self._wake = wake
        self._behind = ""  # The ticket with this id is just before ours.
        self._broker.ledger.join_line(_key(task, self._broker), asked)
        rounds.standing.asked = asked

    @property
    def is_behind(self) -> bool:
        return bool(self._behind)

    def follow(self) -> bool:
        """Keep our place behind an earlier command. Return False if there is none, so that we must plan."""
        broker = self._broker
        with suppress(LedgerError):  # The plan will wait that out.
            if ahead := broker.ledger.ahead_in_line():
                self._follow(*ahead)
                return True
        if self._behind:  # Most likely it has just started.
            self._behind = ""
            broker.me.line_reason = None
            self._rounds.standing.served[broker.me.user] = time.monotonic()
        return False

    def _follow(self, ahead: Ticket, position: int) -> None:
        me = self._broker.me
        now = time.monotonic()
        # Rivals leave us a GPU that we are about to be next for, but only the first of a line reserves any.
        wants = (replace(want, reservable=None, reservation=None, precedence=None) for want in ahead.wants)
        me.wants = tuple(wants) if position < LINE_FRONT else ()
        me.since = self._rounds.standing.asked or now
        me.served = ahead.served
        me.looked = now
        me.ram_pool = ahead.ram_pool
        me.user_max_gpus = ahead.user_max_gpus
        cause, me.line_reason = _why_the_first_waits(ahead)
        self._rounds.post({self._task.lane: Wait(cause, f"{me.line_reason}; {_IN_LINE}")}, now)
        if ahead.id != self._behind:
            self._behind = ahead.id
            threading.Thread(target=self._await, args=(f"{ahead.id}.ticket",), daemon=True).start()

    def _await(self, name: str) -> None:
        self._broker.ledger.directory.await_unlock(name)
        self._wake()


def _key(task: Task, broker: "Broker") -> str:
    """Commands with the same key could start in just the same cases."""
    options = broker.options
    me = broker.me
    alike = [replace(request, declared=None) for request in task.requests], task.seconds, task.ram
    settings = options.lock_pattern, options.stagger, options.max_gpus, me.parents, me.ram_pool, me.ram_bound
    return digest(ascii((alike, settings)), 16)


def _why_the_first_waits(ahead: Ticket) -> tuple[WaitCause, str]:
    if not ahead.waiting:
        return WaitCause.OTHERS, "the GPUs are taken"
    waiting = ahead.waiting[0]
    cause = next((known for known in WaitCause if known == waiting.cause), WaitCause.OTHERS)
    return cause, ahead.line_reason or waiting.reason
