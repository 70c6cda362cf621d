"""Leases and tickets as the bytes of their files. What others wrote is untrusted."""

from msgspec import Struct

from ..model.lease import MAX_LABEL, Lease, Part, Ticket
from ..model.stored import VERSION, fields_of, from_json, to_json
from ..model.text import plain

MAX_BYTES = 128 * 1024


class _AnyGpu(Struct):
    uuid: str


class _AnyLease(Struct):
    """All that later versions promise to keep."""

    version: int
    cards: list[_AnyGpu]


def dump(record: Lease | Ticket) -> bytes:
    return to_json({key: v for key, v in fields_of(record).items() if key not in ("id", "user", "stuck")})


def load_lease(data: bytes) -> Lease | None:
    """None for what we cannot understand. A lease of a newer version reads as holding its GPUs whole."""
    if len(data) > MAX_BYTES:
        return None
    lease = from_json(data, Lease)
    if not lease and (newer := from_json(data, _AnyLease, version=None)) and newer.version != VERSION:
        lease = unknown_holder("a job of a newer gpuslots", [gpu.uuid for gpu in newer.cards])
    if not lease or not lease.parts:
        return None
    lease.label, lease.stuck = plain(lease.label[:MAX_LABEL]), not lease.pid
    lease.declared = lease.declared and plain(lease.declared[:MAX_LABEL])
    return lease


def load_ticket(data: bytes) -> Ticket | None:
    ticket = from_json(data, Ticket) if len(data) <= MAX_BYTES else None
    if not ticket or sum(map(len, ticket.wants)) > 256:
        return None
    sound = all(want and all(0 < r.count <= len(r.gpus) <= 1000 for r in want) for want in ticket.wants)
    return ticket if sound else None


def unknown_holder(label: str, uuids: list[str]) -> Lease:
    """For a holder of whom we know too little: it has its GPUs whole."""
    return Lease(tuple(map(Part, uuids)), run="", label=label, pid=0, since=0, user="unknown", stuck=True)
