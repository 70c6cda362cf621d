"""The ledger's two kinds of record. docs/sharing.md describes the format."""

import json
from dataclasses import dataclass
from fractions import Fraction
from typing import TypeVar

from ..policy.request import Request
from .schema import decode, encode

VERSION = 1
MAX_BYTES = 128 * 1024
MAX_LABEL = 200


@dataclass(frozen=True)
class Holding:
    uuid: str
    slot: int = 0
    share: Fraction = Fraction(1)
    memory_mib: int | None = None


@dataclass(frozen=True)
class LeaseRecord:
    cards: tuple[Holding, ...]
    run: str
    label: str
    pid: int  # the owner's
    since: float
    parents: tuple[str, ...] = ()  # the leases that it is nested in, outermost first
    port: int | None = None
    twin: str | None = None
    guessed: bool = False
    filler: bool = False
    # The rest is rewritten in place. It comes last so that a torn read cannot change the above.
    claimed: float = 0  # on the monotonic clock
    confirmed: bool = True
    job_pid: int | None = None
    ends: float | None = None


@dataclass(frozen=True)
class Waiter:
    label: str
    reason: str
    jobs: int  # how many like it
    since: float


@dataclass(frozen=True)
class TicketRecord:
    run: str
    pid: int
    since: float
    wants: tuple[tuple[Request, ...], ...]
    waiting: tuple[Waiter, ...]
    max_cards: int | None = None
    parents: tuple[str, ...] = ()


@dataclass(frozen=True)
class _Card:
    uuid: str


@dataclass(frozen=True)
class _Future:
    """All that later versions promise to keep."""

    version: int
    cards: tuple[_Card, ...]


Record = TypeVar("Record", LeaseRecord, TicketRecord)


def dump(record: LeaseRecord | TicketRecord) -> bytes:
    return json.dumps({"version": VERSION, **encode(record)}, default=encode).encode() + b"\n"


def load(kind: type[Record], data: bytes) -> Record | None:
    """None for what we cannot understand. A lease of a newer version reads as holding its cards whole."""
    try:
        value = json.loads(data) if len(data) <= MAX_BYTES else None
        if not isinstance(value, dict):
            return None
        if value.get("version") == VERSION:
            record = decode(kind, value)
        else:
            cards = [{"uuid": card.uuid} for card in decode(_Future, value).cards]
            label = "a job of a newer gpuslots"
            record = decode(kind, {"cards": cards, "run": "", "label": label, "pid": 0, "since": 0})
    except (ValueError, RecursionError):
        return None
    if isinstance(record, LeaseRecord):
        return record if record.cards else None
    sound = all(want and all(0 < r.count <= len(r.cards) <= 1000 for r in want) for want in record.wants)
    return record if sound and sum(map(len, record.wants)) <= 256 else None
