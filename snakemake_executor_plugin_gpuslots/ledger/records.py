"""Leases and tickets as the bytes of their files. What others wrote is untrusted."""

import time
from itertools import groupby
from typing import TypeVar

from msgspec import Struct
from msgspec.structs import replace

from ..model.lease import MAX_LABEL, Lease, Part, Ticket, Want
from ..model.run import Run
from ..model.stored import VERSION, fields_of, from_json, to_json
from ..model.text import plain

MAX_BYTES = 128 * 1024
# Beyond these, a ticket could keep its readers busy.
_MAX_GPUS = 1000
_MAX_PLACEMENTS = 512
_NOT_STORED = ("id", "uid", "user", "stuck", "is_orphan")

Record = TypeVar("Record", Lease, Ticket)


class _AnyGpu(Struct):
    uuid: str


class _AnyLease(Struct):
    """All that later versions promise to keep."""

    version: int
    cards: list[_AnyGpu]


def clock_offset() -> float:
    return max(0, time.time() - time.monotonic())


def dump(record: Record) -> bytes:
    if record.clock is None:  # once, since the start of a lease's file must never change
        record.clock = clock_offset()
    fields = fields_of(_shifted(record, record.clock))
    return to_json({key: value for key, value in fields.items() if key not in _NOT_STORED})


def load_lease(data: bytes) -> Lease | None:
    """None for what we cannot understand. A lease of a newer version reads as holding its GPUs whole."""
    if len(data) > MAX_BYTES:
        return None
    lease = from_json(data, Lease)
    if not lease and (newer := from_json(data, _AnyLease, version=None)) and newer.version != VERSION:
        lease = unknown_holder("a job of a newer gpuslots", [gpu.uuid for gpu in newer.cards])
    if not lease or not lease.parts:
        return None
    lease.label = plain(lease.label[:MAX_LABEL])
    lease.stuck = not lease.pid
    lease.is_orphan = False
    lease.declared = lease.declared and plain(lease.declared[:MAX_LABEL])
    return _shifted(lease, -(clock_offset() if lease.clock is None else lease.clock))


def load_ticket(data: bytes) -> Ticket | None:
    ticket = from_json(data, Ticket) if len(data) <= MAX_BYTES else None
    if not ticket:
        return None
    if ticket.is_of_first_release:
        runs_of_alike = groupby(ticket.old_wants)
        ticket.wants = tuple(Want(want, len(list(same)), reservable=want) for want, same in runs_of_alike)
    if not all(map(_is_sound, ticket.wants)) or sum(map(_placements, ticket.wants)) > _MAX_PLACEMENTS:
        return None
    return _shifted(ticket, -(clock_offset() if ticket.clock is None else ticket.clock))


def _is_sound(want: Want) -> bool:
    requests = [*want.requests, *(want.reservable or ())]
    return bool(want.requests) and all(0 < own.count <= len(own.gpus) <= _MAX_GPUS for own in requests)


def _placements(want: Want) -> int:
    return max(want.count, 1) * len(want.requests + (want.reservable or ()))


def dump_run(run: Run) -> bytes:
    return to_json({key: value for key, value in fields_of(run).items() if key not in _NOT_STORED})


def load_run(data: bytes) -> Run | None:
    return from_json(data, Run) if len(data) <= MAX_BYTES else None


def _shifted(record: Record, seconds: float) -> Record:
    """The times that the first release knows are stored on the wall clock."""
    since = record.since and record.since + seconds
    if isinstance(record, Lease):
        return replace(record, since=since, ends=record.ends and record.ends + seconds)
    return replace(
        record, since=since, waiting=tuple(replace(w, since=w.since + seconds) for w in record.waiting)
    )


def unknown_holder(label: str, uuids: list[str]) -> Lease:
    """For a holder of whom we know too little: it has its GPUs whole."""
    return Lease(tuple(map(Part, uuids)), run="", label=label, pid=0, since=0, user="unknown", stuck=True)
