"""Orders for a live run, and its answers, as files in the ledger.

Anyone can write there, so a file counts only if its owner is the right user and nobody else can change it.
"""

import os
import time
from contextlib import suppress

from ..model.errors import Refusal
from ..model.steering import Answer, Order
from ..model.stored import fields_of, from_json, to_json
from .directory import Directory, OwnFile, new_id

PATIENCE_SECONDS = 5
_POLL_SECONDS = 0.05
_MAX_ANSWER_BYTES = 4 * 2**20


class Mailbox:
    """The run's side."""

    def __init__(self, directory: Directory, run_id: str) -> None:
        self._directory = directory
        self._run_id = run_id
        self._stamp = 0.0
        self._taken: dict[str, float] = {}  # until each expires
        self._answers: dict[str, OwnFile] = {}

    def orders(self) -> list[Order]:
        """Those that are new. Cheap while the ledger does not change."""
        before = self._stamp
        self._stamp = self._directory.stamp()
        orders = []
        if self._stamp == before:
            return []
        with suppress(Refusal):  # a job that needs the ledger will say what is wrong with it
            names = [name for name in self._directory.names() if name.startswith(f"{self._run_id}.")]
            files = self._directory.live(names, (".order",))
            now = time.monotonic()
            self._taken = {name: expires for name, expires in self._taken.items() if expires > now}
            for name in self._answers.keys() - {file.name for file in files}:
                self._answers.pop(name).remove()
            for file in files:
                trusted = file.private and file.uid in (0, os.geteuid()) and file.name not in self._taken
                order = from_json(file.data, Order) if trusted else None
                if order and order.name == file.name and 0 < order.expires - now <= PATIENCE_SECONDS:
                    self._taken[file.name] = order.expires
                    orders.append(order)
        return orders

    def answer(self, order: Order, answer: Answer) -> None:
        with suppress(Refusal):
            name = f"{order.name}.{new_id()}.answer"  # which nobody can take first
            self._answers[order.name] = self._directory.publish(name, to_json(fields_of(answer)))

    def close(self) -> None:
        """An order may be what ends the run, so its sender gets a moment to read the answer."""
        deadline = time.monotonic() + 1
        while self._answers:
            name, file = self._answers.popitem()
            while os.path.lexists(os.path.join(self._directory.path, name)) and time.monotonic() < deadline:
                time.sleep(_POLL_SECONDS / 5)
            file.remove()


def send(directory: Directory, run_id: str, uid: int, order: Order) -> Answer | None:
    """None if the run, which belongs to `uid`, does not answer. The order is then void."""
    order.name = f"{run_id}.{new_id()}.order"
    order.expires = time.monotonic() + PATIENCE_SECONDS
    file = directory.publish(order.name, to_json(fields_of(order)))
    try:
        while time.monotonic() < order.expires + 1:
            time.sleep(_POLL_SECONDS)
            names = [name for name in directory.names() if name.startswith(f"{order.name}.")]
            for found in directory.live(names, (".answer",), _MAX_ANSWER_BYTES):
                if found.private and found.uid == uid and (answer := from_json(found.data, Answer)):
                    return answer
            directory.touch()  # its time stamp is coarse, and the run looks only when that changes
        return None
    finally:
        file.remove()
