"""`gpuslots status`: the cards, who holds them, and who waits."""

import json
import os
import time
from argparse import Namespace
from operator import itemgetter
from typing import Any

from ..host.ledger import Entry, Ledger
from ..host.machine import Machine
from ..host.options import Options
from ..host.records import LeaseRecord
from ..host.survey import Survey, on_card
from ..host.usage import usage
from ..policy.card import Card
from ..policy.device import Device
from ..policy.text import megabytes, plain
from ..policy.waiting import Cause
from .messages import warn

Json = dict[str, Any]


def main(arguments: Namespace, options: Options) -> int:
    machine = Machine(options, warn)
    if arguments.free:
        print(
            ",".join(
                device.label if device.mig is None else device.uuid for device in _idle(machine, options)
            )
        )
    elif arguments.json:
        print(json.dumps(_state(machine, options), indent=2))
    else:
        from . import status_screen  # rich is slow to import, and scripts don't need it

        status_screen.show(lambda: _state(machine, options), arguments.watch)
    return 0


def _idle(machine: Machine, options: Options) -> list[Device]:
    snapshot = Ledger(options, os.environ.get("GPUSLOTS_LEASE")).read([d.uuid for d in machine.devices])
    cards = Survey(machine, options).cards(snapshot, machine.read())
    return [device for device in machine.pool() if _condition(cards[device.uuid]) == "idle"]


def _state(machine: Machine, options: Options) -> Json:
    snapshot = Ledger(options, inside=None).read([device.uuid for device in machine.devices])
    readings, now = machine.read(), time.time()
    cards = Survey(machine, options).cards(snapshot, readings)
    devices = []
    for device in machine.pool() if options.devices else machine.devices:
        card, reading = cards[device.uuid], readings.get(device.uuid)
        leases = sorted(on_card(device.uuid, snapshot.leases), key=lambda lease: lease.record.since)
        used = usage(reading, {lease.id: lease.record.job_pid for lease in leases}) if reading else None
        devices.append(
            {
                "index": device.index,
                "mig": device.mig,
                "uuid": device.uuid,
                "name": device.name,
                "state": _condition(card),
                "note": card.obstacle.text if card.obstacle else None,
                "memory_total_mb": _mb(device.memory_mib),
                "memory_used_mb": _mb(reading.used_mib if reading else None),
                "utilisation": machine.nvml.utilisation(device) if machine.nvml and reading else None,
                "leases": [
                    _lease(lease, device, used.of(lease.id) if used else None, now) for lease in leases
                ],
                "unmanaged": [
                    {"user": s.user, "pid": s.pid, "name": s.name, "memory_used_mb": _mb(s.mib)}
                    for s in (used.strangers if used else ())
                ],
            }
        )
    waiting = [
        {
            "user": ticket.user,
            "pid": ticket.record.pid,
            "label": plain(waiter.label),
            "reason": plain(waiter.reason),
            "jobs": waiter.jobs,
            "seconds": round(max(0, now - waiter.since), 1),
        }
        for ticket in snapshot.tickets
        for waiter in ticket.record.waiting
    ]
    waiting.sort(key=itemgetter("seconds"), reverse=True)
    return {"version": 1, "pretend": machine.pretend, "devices": devices, "waiting": waiting}


def _condition(card: Card) -> str:
    if card.obstacle and card.obstacle.cause is Cause.LOST:
        return "lost"
    return "leased" if card.bookings else "busy" if card.obstacle else "idle"


def _lease(lease: Entry[LeaseRecord], device: Device, used_mib: int | None, now: float) -> Json:
    record = lease.record
    holding = next(holding for holding in record.cards if holding.uuid == device.uuid)
    return {
        "id": lease.id,
        "user": lease.user,
        "pid": record.job_pid or record.pid or None,
        "owner_pid": record.pid or None,
        "label": record.label,
        "seconds": round(max(0, now - record.since), 1) if record.since else None,
        "slot": holding.slot,
        "share": float(holding.share),
        "memory_booked_mb": _mb(holding.memory_mib),
        "memory_used_mb": _mb(used_mib),
    }


def _mb(mib: int | None) -> int | None:
    return None if mib is None else megabytes(mib)
