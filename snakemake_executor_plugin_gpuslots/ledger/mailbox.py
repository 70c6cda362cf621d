"""Orders for a live run, and its answers, as files in the ledger.

Anyone can write there, so a file counts only if its owner is the right user and nobody else can change it.
Nobody else can read them, since they may hold a job's arguments.
A run puts up a receipt before it obeys, and obeys no order that has expired by then. So a sender who finds
no receipt after that time knows that nothing was done.
"""

import os
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, suppress
from enum import Enum

from msgspec.structs import replace

from ..model.run import Run
from ..model.steering import Answer, Order
from ..model.stored import from_json
from .directory import Directory, LedgerError, LiveFile, OwnFile, new_id
from .records import VERSION, dump

PATIENCE_SECONDS = 5  # A sender waits this long for a receipt.
_ANSWER_SECONDS = 60  # After a receipt, it waits this much longer for the answer.
_POLL_SECONDS = 0.02
_MAX_ANSWER_BYTES = 4 * 2**20


class Silence(Enum):
    NOT_TAKEN = "the run has not taken the order, and never will"
    GONE = "the run has ended without taking the order"
    TAKEN = "the run has taken the order, and is slow to say what came of it"


class Mailbox:
    """This is the run's side. One thread uses it."""

    def __init__(self, directory: Directory, run_id: str) -> None:
        self._directory = directory
        self._run_id = run_id
        self._stamp = 0.0
        self._taken: dict[str, float] = {}  # We remember each order until it expires.
        self._replies: dict[str, list[OwnFile]] = {}  # Each stays for as long as its order is there.

    def orders(self) -> Iterator[Order]:
        """Yield the new orders, each of which must get an answer. It is cheap while the ledger is quiet."""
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
        self._reply(order, "answer", dump(answer))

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
        except LedgerError:  # A job that needs the ledger will say what is wrong with it.
            return []
        for name in self._replies.keys() - {file.name for file in files}:
            self._remove_replies(name)
        return files

    def _new_order_in(self, file: LiveFile) -> Order | None:
        now = time.monotonic()
        self._taken = {name: expires for name, expires in self._taken.items() if expires > now}
        if not file.private or file.uid not in (0, os.geteuid()) or file.name in self._taken:
            return None
        order = from_json(file.data, Order, VERSION)
        if not order or order.name != file.name or not 0 < order.expires - now <= PATIENCE_SECONDS:
            return None
        self._taken[file.name] = order.expires
        return order

    def _reply(self, order: Order, suffix: str, data: bytes) -> bool:
        with suppress(LedgerError):
            name = f"{order.name}.{new_id()}.{suffix}"  # Nobody can guess this name and take it first.
            file = self._directory.publish(name, data, only_for=os.geteuid())
            self._replies.setdefault(order.name, []).append(file)
            return True
        return False

    def _remove_replies(self, name: str) -> None:
        for file in self._replies.pop(name, ()):
            file.remove()


def send(directory: Directory, runs: Sequence[Run], order: Order) -> list[Answer | Silence]:
    """Send an order to all these runs at once, and return what each says."""
    expires = time.monotonic() + PATIENCE_SECONDS
    orders = [replace(order, name=f"{run.id}.{new_id()}.order", expires=expires) for run in runs]
    answers: dict[str, Answer | Silence] = {}
    with ExitStack() as published:
        for run, own in zip(runs, orders, strict=True):
            published.callback(directory.publish(own.name, dump(own), only_for=run.uid).remove)
        while len(answers) < len(runs):
            time.sleep(_POLL_SECONDS)
            late = time.monotonic() - expires  # We must read the clock before we look.
            names = directory.names()
            for run, own in zip(runs, orders, strict=True):
                if own.name not in answers and (answer := _answer_to(own, run, directory, names, late)):
                    answers[own.name] = answer
            directory.touch()  # Its time stamp is coarse, and a run looks only when that changes.
    return [answers[own.name] for own in orders]


def _answer_to(
    order: Order, run: Run, directory: Directory, names: list[str], late: float
) -> Answer | Silence | None:
    """Return None while one may still come. The order expired `late` seconds ago."""
    own = (name for name in names if name.startswith(f"{order.name}."))
    files = directory.live(own, (".receipt", ".answer"), _MAX_ANSWER_BYTES)
    replies = [
        from_json(file.data, Answer, VERSION) for file in files if file.private and file.uid == run.uid
    ]
    if answer := next(filter(None, replies), None):
        return answer
    if not replies and not directory.has_run(run.id, names):
        return Silence.GONE
    if not replies and late > 0:
        return Silence.NOT_TAKEN
    return Silence.TAKEN if late > _ANSWER_SECONDS else None
