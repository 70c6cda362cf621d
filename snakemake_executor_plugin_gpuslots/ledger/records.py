"""Leases and tickets as the bytes of their files. What others wrote is untrusted."""

from typing import TypeVar

from msgspec import Struct

from ..model.lease import MAX_LABEL, Lease, Part, Ticket, Want
from ..model.stored import fields_of, from_json, to_json
from ..model.text import plain

VERSION = 2
# Every version takes a `.lease` that lists no GPU for a broken one, which holds them all.
WITH_GPUS = ".lease"
WITHOUT_GPUS = ".job"
MAX_BYTES = 128 * 1024
# Beyond these, a ticket could keep its readers busy.
_MAX_GPUS = 1000
_MAX_PLACEMENTS = 512
_NOT_STORED = ("id", "uid", "user", "stuck", "is_orphan")

Published = TypeVar("Published", Lease, Ticket)
T = TypeVar("T")


class _AnyGpu(Struct):
    uuid: str


class _AnyLease(Struct):
    """Every version of a lease has these keys."""

    version: int
    cards: list[_AnyGpu]


def file_name(lease: Lease) -> str:
    return lease.id + (WITH_GPUS if lease.parts else WITHOUT_GPUS)


def dump(record: Struct) -> bytes:
    stored = {key: value for key, value in fields_of(record).items() if key not in _NOT_STORED}
    return to_json(stored, VERSION)


def load(data: bytes, kind: type[T]) -> T | None:
    return from_json(data, kind, VERSION) if len(data) <= MAX_BYTES else None


def load_lease(data: bytes) -> Lease | None:
    """Return None for what we cannot understand. A lease of another version holds its GPUs whole."""
    lease = load(data, Lease) or _of_another_version(data)
    if not lease:
        return None
    lease.label = plain(lease.label[:MAX_LABEL])
    lease.stuck = not lease.pid or bool(lease.left_pid)
    lease.declared = lease.declared and plain(lease.declared[:MAX_LABEL])
    return lease


def load_ticket(data: bytes) -> Ticket | None:
    ticket = load(data, Ticket)
    if not ticket or not all(map(_is_sound, ticket.wants)):
        return None
    return ticket if sum(map(_placements, ticket.wants)) <= _MAX_PLACEMENTS else None


def _of_another_version(data: bytes) -> Lease | None:
    other = from_json(data, _AnyLease, version=None) if len(data) <= MAX_BYTES else None
    if not other or other.version == VERSION or not other.cards:
        return None
    return unknown_holder("a job of another version of gpuslots", [gpu.uuid for gpu in other.cards])


def _is_sound(want: Want) -> bool:
    requests = [*want.requests, *(want.reservable or ())]
    asks = bool(want.requests or want.ram)
    return asks and all(0 < own.count <= len(own.gpus) <= _MAX_GPUS for own in requests)


def _placements(want: Want) -> int:
    return max(want.count, 1) * max(1, len(want.requests + (want.reservable or ())))


def unknown_holder(label: str, uuids: list[str]) -> Lease:
    """Return a lease for a holder of whom we know too little. It has its GPUs whole."""
    return Lease(tuple(map(Part, uuids)), run="", label=label, pid=0, since=0, user="unknown", stuck=True)
