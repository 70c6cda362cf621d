"""Turning a plan's choices into leases, while others may be doing the same."""

import os
import time
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from dataclasses import replace
from itertools import count

from ..policy.card import Card, Party
from ..policy.plan import Start
from ..policy.request import Request
from .lease import Lease
from .ledger import Ledger, Snapshot
from .other_locks import OtherLocks
from .ports import free_port
from .records import MAX_LABEL, Holding, LeaseRecord
from .survey import with_leases


def claim(
    ledger: Ledger,
    starts: Sequence[Start],
    me: Party,
    before: Snapshot,
    cards: Mapping[str, Card],
    other_locks: OtherLocks | None,
) -> list[list[Lease]] | None:
    """The leases for each start, or None if someone else got in the way of any."""
    records = [lease.record for lease in before.leases]
    ports = {lease.record.port for lease in before.everything}
    granted: list[list[Lease]] = []
    claims: list[tuple[Request, Lease]] = []
    with ExitStack() as undo:
        for start in starts:
            granted.append([])
            for member, (request, uuids) in enumerate(zip(start.requests, start.placement, strict=True)):
                chosen = [cards[uuid] for uuid in uuids]
                record = _record(start, member, chosen, me, records)
                record = replace(record, parents=before.parents, port=free_port(ports))
                lease = Lease(ledger, record, [card.device for card in chosen])
                undo.callback(lease.release)
                if any(holding.share < 1 for holding in record.cards):
                    lease.memory_mib = min(
                        card.memory_of(request.share, request.memory_mib) for card in chosen
                    )
                records.append(record)
                ports.add(record.port)
                granted[-1].append(lease)
                claims.append((request, lease))
        if claims and not (
            _stand(claims, me, before, ledger.read(cards.keys()), dict(cards))
            # An enclosing lease has the other tool's locks already.
            and (not other_locks or before.parents or all(lease.take(other_locks) for _, lease in claims))
            and all(lease.confirm() for _, lease in claims)
        ):
            return None
        undo.pop_all()
    return granted


def _record(
    start: Start, member: int, cards: list[Card], me: Party, others: list[LeaseRecord]
) -> LeaseRecord:
    task, request, now = start.task, start.requests[member], time.time()
    taken = _slots(others)
    holdings = tuple(
        Holding(
            card.device.uuid,
            next(slot for slot in count() if (card.device.uuid, slot) not in taken),
            card.share_of(request),
            request.memory_mib,
        )
        for card in cards
    )
    return LeaseRecord(
        holdings,
        me.run,
        task.labels[member][:MAX_LABEL],
        os.getpid(),
        now,
        twin=task.twins[member] if task.twins else None,
        guessed=request.guessed,
        filler=start.filler,
        ends=None if task.seconds is None else now + task.seconds,
    )


def _stand(
    claims: list[tuple[Request, Lease]], me: Party, before: Snapshot, after: Snapshot, cards: dict[str, Card]
) -> bool:
    """Whether our claims still fit beside everything that has appeared since we planned."""
    known = {lease.id for lease in before.leases} | {lease.id for _, lease in claims}
    newcomers = [lease for lease in after.leases if lease.id not in known]
    records = [lease.record for lease in newcomers]
    taken = _slots(records)
    for request, lease in claims:
        mine = lease.record
        if any(other.port == mine.port or (mine.twin and other.twin == mine.twin) for other in records):
            return False
        for holding in mine.cards:
            card = cards[holding.uuid]
            if (holding.uuid, holding.slot) in taken or not with_leases(card, newcomers).fits(request, me):
                return False
            cards[holding.uuid] = card.book(request, me)
    return after.parents == before.parents


def _slots(records: list[LeaseRecord]) -> set[tuple[str, int]]:
    return {(holding.uuid, holding.slot) for record in records for holding in record.cards}
