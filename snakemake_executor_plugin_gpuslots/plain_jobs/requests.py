"""Narrows the requests of submitted jobs to the GPUs that suit them."""

import time

from ..broker.broker import Broker
from ..gpus.backend import SILENCE_SECONDS
from ..model.errors import Refusal
from ..model.request import Request
from .submission import Submission

RETRY_SECONDS = 1  # We pause for this long when the store, the ledger or the driver cannot be used.


class Requests:
    """It belongs to the engine's thread."""

    def __init__(self, broker: Broker) -> None:
        self.trouble: str | None = None  # It says why we cannot look at the GPUs.
        self._broker = broker
        self._by_kind: dict[str, Request] = {}
        self._first_try = 0.0
        self._next_try = 0.0

    def can_resolve(self, asked: Submission) -> bool:
        """Return False while the ledger or the driver cannot be used. After some minutes of that, refuse."""
        if self._broker.has_pool or not asked.request:
            return True
        now = time.monotonic()
        self._first_try = self._first_try or now
        if now >= self._next_try:
            self._broker.options.fallback_gpus = asked.fallback_gpus
            try:
                self.trouble = None
                return bool(self._broker.pool)
            except Refusal as refusal:
                self.trouble = str(refusal)
                self._next_try = now + RETRY_SECONDS
        if now - self._first_try > SILENCE_SECONDS:
            raise Refusal(self.trouble)
        return False

    def resolve(self, asked: Submission) -> Request | None:
        kind = asked.kind
        if asked.request and kind not in self._by_kind:
            self._by_kind[kind] = self._broker.resolve(asked.as_request(), asked.visible)
        return self._by_kind.get(kind)
