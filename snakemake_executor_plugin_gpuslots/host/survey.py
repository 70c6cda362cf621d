"""The state of each card, from the ledger and from NVML together."""

import os
import time
from collections.abc import Mapping
from dataclasses import replace
from fractions import Fraction

from ..policy.card import Booking, Card, Party
from ..policy.device import Device
from ..policy.waiting import Cause, Wait
from . import processes
from .ledger import Entry, Snapshot
from .machine import Machine
from .nvml import Reading
from .options import Options
from .other_locks import OtherLocks
from .records import LeaseRecord
from .usage import Usage, usage

Leases = list[Entry[LeaseRecord]]

# Up to this much memory in use by no listed process is taken for the driver's own.
_UNLISTED_MIB = 1024
# An unmanaged process this small is probably an idle notebook.
_NOTEBOOK_MIB = 2500
# NVML shows a job's memory for a moment after the job has ended.
_SETTLE_SECONDS = 5


def on_card(uuid: str, leases: Leases) -> Leases:
    return [lease for lease in leases if any(holding.uuid == uuid for holding in lease.record.cards)]


def with_leases(card: Card, leases: Leases, used: Usage | None = None) -> Card:
    bookings = []
    for lease in leases:
        record = lease.record
        for holding in record.cards:
            if holding.uuid == card.device.uuid:
                bookings.append(
                    Booking(
                        Party(record.run, lease.user),
                        holding.share,
                        holding.memory_mib,
                        record.guessed,
                        (used.of(lease.id) if used else 0) or 0,
                        record.ends,
                        record.filler,
                        stuck=not record.pid
                        or (record.pid != os.getpid() and processes.is_stopped(record.pid)),
                        label=record.label,
                    )
                )
    return replace(card, bookings=(*card.bookings, *bookings))


class Survey:
    def __init__(self, machine: Machine, options: Options) -> None:
        self._machine, self._options = machine, options
        self.other_locks = OtherLocks(options.lock_pattern, options) if options.lock_pattern else None
        self._seen: dict[str, tuple[float, Entry[LeaseRecord]]] = {}  # each lease, and when we last saw it

    def cards(self, snapshot: Snapshot, readings: Mapping[str, Reading]) -> dict[str, Card]:
        cards, ended = {}, self._just_ended(snapshot.leases)
        for device in self._machine.devices:
            leases, reading = on_card(device.uuid, snapshot.leases), readings.get(device.uuid)
            if reading is None:
                lost = Wait(Cause.LOST, f"card {device.label} does not answer")
                card = with_leases(Card(device, obstacle=lost), leases)
            elif snapshot.parents:
                # The enclosing lease's part is ours to share out, whatever else runs on the card.
                card = with_leases(Card(device), leases)
            else:
                card = self._settled(device, reading, leases, ended)
                card = self._with_other_locks(card)
            unknown = next((lease for lease in leases if not lease.record.pid), None)
            if unknown and not card.obstacle:
                text = f"card {device.label} is held by {unknown.record.label} (user {unknown.user})"
                card = replace(card, obstacle=Wait(Cause.OTHERS, text))
            cards[device.uuid] = card
        # Cards that only others can see, as from a container, still count for whose turn it is.
        unseen = {holding.uuid for lease in snapshot.leases for holding in lease.record.cards} - cards.keys()
        return cards | {
            uuid: with_leases(Card(Device(-1, uuid, "unseen")), snapshot.leases) for uuid in unseen
        }

    def _just_ended(self, leases: Leases) -> Leases:
        now = time.monotonic()
        recent = {key: seen for key, seen in self._seen.items() if now - seen[0] < _SETTLE_SECONDS}
        self._seen = recent | {lease.id: (now, lease) for lease in leases}
        return [lease for when, lease in self._seen.values() if when != now]

    def _settled(self, device: Device, reading: Reading, leases: Leases, ended: Leases) -> Card:
        """A job keeps its booking until its memory is back. As unmanaged, it would void a reservation."""
        card = self._measured(device, reading, leases)
        if card.obstacle and (ended := on_card(device.uuid, ended)):
            living = tuple(process for process in reading.processes if processes.started_at(process.pid))
            settling = self._measured(device, replace(reading, processes=living), leases + ended)
            return card if settling.obstacle else settling
        return card

    def _measured(self, device: Device, reading: Reading, leases: Leases) -> Card:
        used = usage(reading, {lease.id: lease.record.job_pid for lease in leases})
        card = with_leases(Card(device, driver_mib=reading.driver_mib), leases, used)
        # Memory of no listed process is put down to bookings first, so as not to count it twice.
        unspent = sum(max(0, card.memory_of(b.share, b.memory_mib) - b.used_mib) for b in card.bookings)
        unlisted = max(0, used.unlisted_mib - unspent)
        hidden = unlisted > _UNLISTED_MIB or any(stranger.mib is None for stranger in used.strangers)
        unmanaged = sum(stranger.mib or 0 for stranger in used.strangers) + (unlisted if hidden else 0)
        unmeasured = any(stranger.mib is None for stranger in used.strangers) and not unmanaged
        busy = unmanaged > self._options.busy_mem or unmeasured
        return replace(
            card,
            standing_mib=used.display_mib
            + (0 if busy else unmanaged)
            + (0 if hidden or leases else unlisted),
            foreign_mib=unmanaged if busy else 0,
            unmanaged=bool(used.strangers) or hidden,
            obstacle=self._busy(device, used, unmanaged) if busy and not self._options.ignore_busy else None,
        )

    def _busy(self, device: Device, used: Usage, mib: int) -> Wait:
        who = ", ".join(f"{s.name} (PID {s.pid}, user {s.user})" for s in used.strangers[:3])
        text = f"card {device.label} is busy with {who or 'a process that cannot be seen from here'}"
        if 0 < mib < _NOTEBOOK_MIB:
            text += f" (if that is an idle notebook, {self._options.prefix}busy-mem 3GB works beside it)"
        return Wait(Cause.UNMANAGED, text)

    def _with_other_locks(self, card: Card) -> Card:
        locks, device = self.other_locks, card.device
        if locks is None or card.obstacle or any(booking.share == 1 for booking in card.bookings):
            return card
        if not locks.is_open(device, exclusive=False):
            text = f"card {device.label} is locked by another tool ({locks.path(device)})"
            return replace(card, obstacle=Wait(Cause.UNMANAGED, text))
        if not card.bookings and not locks.is_open(device, exclusive=True):
            sharer = Booking(Party("", f"another tool ({locks.path(device)})"), Fraction(0), stuck=True)
            return replace(card, bookings=(sharer,))
        return card
