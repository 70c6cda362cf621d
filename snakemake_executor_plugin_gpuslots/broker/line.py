"""How one command waits for its GPUs.

A user may start hundreds with the same request. They form a line: the first plans, and each of the others
sleeps until the one before it has gone.
"""

import hashlib
import signal
import threading
import time
from contextlib import suppress

from msgspec.structs import replace

from ..ledger.directory import LedgerError
from ..ledger.ledger import LINE_FRONT
from ..model.lease import Ticket
from ..model.waiting import Wait, WaitCause
from ..planning.queue import Task
from .broker import POLL_SECONDS, Broker

_REFRESH_SECONDS = 1.5
_IN_LINE = "an earlier command with the same request goes first"


class Line:
    """One command's place in its line."""

    def __init__(self, broker: Broker, task: Task, asked: float) -> None:
        self._broker = broker
        self._task = task
        self._behind = ""  # the id of the ticket before ours
        self._moved = threading.Event()
        broker.me.parents = broker.ledger.read(()).parents
        broker.ledger.join_line(_key(task, broker), asked)
        broker.standing.asked = asked
        broker.queue.add(task, time.monotonic())

    def step(self) -> bool:
        """Take the GPUs if it is our turn, and tell whether we have them."""
        broker = self._broker
        with suppress(LedgerError):  # which `admit` will wait out
            if ahead := broker.ledger.ahead_in_line():
                self._follow(*ahead)
                return False
        if self._behind:  # most likely it has just started
            self._behind = ""
            broker.me.line_reason = None
            broker.standing.served[broker.me.user] = time.monotonic()
        return bool(broker.admit(free={}))

    def sleep(self) -> None:
        """Until there may be news, or it is time to show that we are alive."""
        if self._behind:
            if self._moved.wait(_REFRESH_SECONDS):
                self._moved.clear()
            return
        time.sleep(POLL_SECONDS)
        while not self._broker.is_due():
            time.sleep(POLL_SECONDS)

    def _follow(self, ahead: Ticket, position: int) -> None:
        me = self._broker.me
        now = time.monotonic()
        # Rivals leave us a GPU that we are about to be next for, but only the first of a line reserves any.
        wants = (replace(want, reservable=None, reservation=None, precedence=None) for want in ahead.wants)
        me.wants = tuple(wants) if position < LINE_FRONT else ()
        me.since = self._broker.standing.asked or now
        me.served = ahead.served
        me.looked = now
        me.user_max_gpus = ahead.user_max_gpus
        cause, me.line_reason = _why_the_first_waits(ahead)
        self._broker.post({self._task.lane: Wait(cause, f"{me.line_reason}; {_IN_LINE}")}, now)
        if ahead.id != self._behind:
            self._behind = ahead.id
            threading.Thread(target=self._await, args=(f"{ahead.id}.ticket",), daemon=True).start()

    def _await(self, name: str) -> None:
        signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())  # they are for the main thread
        self._broker.ledger.directory.await_unlock(name)
        self._moved.set()


def _key(task: Task, broker: Broker) -> str:
    """Commands with the same key could start in just the same cases."""
    options = broker.options
    alike = [replace(request, declared=None) for request in task.requests], task.seconds, broker.me.parents
    settings = options.busy_mem, options.ignore_busy, options.lock_pattern, options.stagger, options.max_gpus
    return hashlib.sha256(ascii((alike, settings)).encode()).hexdigest()[:16]


def _why_the_first_waits(ahead: Ticket) -> tuple[WaitCause, str]:
    if not ahead.waiting:
        return WaitCause.OTHERS, "the GPUs are taken"
    waiting = ahead.waiting[0]
    cause = next((known for known in WaitCause if known == waiting.cause), WaitCause.OTHERS)
    return cause, ahead.line_reason or waiting.reason
