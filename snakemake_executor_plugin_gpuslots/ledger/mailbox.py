"""Orders for a live run, and its answers, as files in the ledger.

Anyone can write there, so a file counts only if its owner is the right user and nobody else can change it.
Nobody else can read them, since they may hold a job's arguments.
A run puts up a receipt before it obeys, and obeys no order that has expired by then. So a sender who finds
no receipt after that time knows that nothing was done.
"""

import os
import time
from collections.abc import Iterator
from contextlib import suppress
from enum import Enum

from ..model.steering import Answer, Order
from ..model.stored import fields_of, from_json, to_json
from .directory import Directory, LedgerError, LiveFile, OwnFile, new_id

PATIENCE_SECONDS = 5  # for a receipt
_ANSWER_SECONDS = 60  # after one
_POLL_SECONDS = 0.02
_MAX_ANSWER_BYTES = 4 * 2**20


class Silence(Enum):
    NOT_TAKEN = "the run has not taken the order, and never will"
    TAKEN = "the run has taken the order, and is slow to say what came of it"


class Mailbox:
    """The run's side. One thread uses it."""

    def __init__(self, directory: Directory, run_id: str) -> None:
        self._directory = directory
        self._run_id = run_id
        self._stamp = 0.0
        self._taken: dict[str, float] = {}  # until each expires
        self._replies: dict[str, list[OwnFile]] = {}  # receipts and answers, while their order is there

    def orders(self) -> Iterator[Order]:
        """Those that are new, each of which must get an answer. Cheap while the ledger does not change."""
        stamp = self._directory.stamp()
        if stamp == self._stamp:
            return
        self._stamp = stamp
        for file in self._order_files():
            order = self._new_order_in(file)
            if order and self._reply(order, "receipt", b"\n") and time.monotonic() < order.expires:
                yield order
            elif order:
                self._remove_replies(order.name)

    def answer(self, order: Order, answer: Answer) -> None:
        self._reply(order, "answer", to_json(fields_of(answer)))

    def close(self) -> None:
        """An order may be what ends the run, so its sender gets a moment to read the answer."""
        deadline = time.monotonic() + 1
        for name in list(self._replies):
            while os.path.lexists(os.path.join(self._directory.path, name)) and time.monotonic() < deadline:
                time.sleep(_POLL_SECONDS)
            self._remove_replies(name)

    def _order_files(self) -> list[LiveFile]:
        try:
            names = [name for name in self._directory.names() if name.startswith(f"{self._run_id}.")]
            files = self._directory.live(names, (".order",))
        except LedgerError:  # a job that needs the ledger will say what is wrong with it
            return []
        for name in self._replies.keys() - {file.name for file in files}:
            self._remove_replies(name)
        return files

    def _new_order_in(self, file: LiveFile) -> Order | None:
        now = time.monotonic()
        self._taken = {name: expires for name, expires in self._taken.items() if expires > now}
        if not file.private or file.uid not in (0, os.geteuid()) or file.name in self._taken:
            return None
        order = from_json(file.data, Order)
        if not order or order.name != file.name or not 0 < order.expires - now <= PATIENCE_SECONDS:
            return None
        self._taken[file.name] = order.expires
        return order

    def _reply(self, order: Order, suffix: str, data: bytes) -> bool:
        with suppress(LedgerError):
            name = f"{order.name}.{new_id()}.{suffix}"  # which nobody can take first
            file = self._directory.publish(name, data, only_for=os.geteuid())
            self._replies.setdefault(order.name, []).append(file)
            return True
        return False

    def _remove_replies(self, name: str) -> None:
        for file in self._replies.pop(name, ()):
            file.remove()


def send(directory: Directory, run_id: str, uid: int, order: Order) -> Answer | Silence:
    """To a run that belongs to `uid`."""
    order.name = f"{run_id}.{new_id()}.order"
    order.expires = time.monotonic() + PATIENCE_SECONDS
    file = directory.publish(order.name, to_json(fields_of(order)), only_for=uid)
    try:
        while True:
            time.sleep(_POLL_SECONDS)
            overdue = time.monotonic() - order.expires  # before we look
            replies = _replies_to(order, directory, uid)
            if answer := next(filter(None, (from_json(reply.data, Answer) for reply in replies)), None):
                return answer
            if not replies and overdue > 0:
                return Silence.NOT_TAKEN
            if overdue > _ANSWER_SECONDS:
                return Silence.TAKEN
            directory.touch()  # its time stamp is coarse, and the run looks only when that changes
    finally:
        file.remove()


def _replies_to(order: Order, directory: Directory, uid: int) -> list[LiveFile]:
    names = [name for name in directory.names() if name.startswith(f"{order.name}.")]
    files = directory.live(names, (".receipt", ".answer"), _MAX_ANSWER_BYTES)
    return [file for file in files if file.private and file.uid == uid]
