"""`gpuslots status`: the GPUs and the RAM, who holds them, and who waits."""

import json
import math
import os
import time
from argparse import Namespace
from operator import attrgetter, itemgetter
from typing import Any

from ..broker import host
from ..broker.ram_pool import leases_of_pool
from ..broker.survey import Survey
from ..gpus.backend import Depth, Reading
from ..gpus.machine import Machine
from ..gpus.owners import Attribution
from ..ledger.ledger import Ledger, Snapshot
from ..ledger.other_locks import OtherLocks
from ..ledger.runs import live_runs, suspects_of
from ..model.lease import MAX_LABEL, Lease
from ..model.run import Kind, Run
from ..model.text import megabytes, plain
from ..model.waiting import WaitCause
from ..planning.occupancy import GpuState
from ..settings.table import Options
from . import messages

Json = dict[str, Any]

_UNWATCHED_SECONDS = 10  # A lease that nobody has sampled for this long has probably lost its run.


def main(arguments: Namespace, options: Options) -> int:
    machine = Machine(options, messages)
    if arguments.free:
        snapshot = Ledger(options, os.environ.get("GPUSLOTS_LEASE")).read(machine.gpus)
        states = Survey(machine, options, OtherLocks.of(options)).states(snapshot, machine.read())
        kept = _kept(snapshot, time.monotonic())
        idle = (
            gpu for gpu in machine.pool() if _condition(states[gpu.uuid]) == "idle" and gpu.uuid not in kept
        )
        print(",".join(gpu.label if gpu.mig is None else gpu.uuid for gpu in idle))
    elif arguments.json:
        print(json.dumps(_status(machine, options), indent=2))
    else:
        from . import status_screen  # Scripts don't need rich, which is slow to import.

        status_screen.show(lambda: _status(machine, options), arguments.watch)
    return 0


def _status(machine: Machine, options: Options) -> Json:
    ledger = Ledger(options, inside=None)
    snapshot = ledger.read(machine.gpus, whole_lines=True)
    live = live_runs(ledger.directory)
    suspects = suspects_of(live)
    runs = [run for run in live if run.kind is not Kind.COMMAND]
    readings = machine.read(depth=Depth.HEALTH)
    now = time.monotonic()
    survey = Survey(machine, options, OtherLocks.of(options))
    states = survey.states(snapshot, readings)
    gpus = machine.pool() if options.devices else machine.gpus
    kept = _kept(snapshot, now)
    waiting = [
        {
            "user": ticket.user,
            "pid": ticket.pid,
            "run": plain(ticket.run[:MAX_LABEL]),
            "label": plain(line.label),
            "reason": plain(line.reason),
            "jobs": line.jobs,
            "seconds": round(max(0, now - line.since), 1),
        }
        for ticket in snapshot.tickets
        for line in ticket.waiting
    ]
    return {
        "version": 1,
        "pretend": machine.pretend,
        "devices": [
            _gpu(states[gpu.uuid], readings.get(gpu.uuid, Reading()), survey, now)
            | {
                "out_of_service": machine.out_of_service().get(gpu.uuid),
                "kept_for": kept.get(gpu.uuid),
                "suspect": suspects.get(gpu.uuid),
            }
            for gpu in gpus
        ],
        "ram": _ram(snapshot, options, now),
        "waiting": sorted(waiting, key=itemgetter("seconds"), reverse=True),
        "runs": [_run(run, now) for run in sorted(runs, key=attrgetter("user", "pid"))],
    }


def _ram(snapshot: Snapshot, options: Options, now: float) -> Json:
    leases = sorted(leases_of_pool(snapshot, None), key=attrgetter("since"))
    return {
        "total_mb": None
        if options.ram == math.inf
        else megabytes(options.ram or host.machine_mib(), math.floor),
        "booked_mb": sum(megabytes(lease.counted_ram_mib, math.ceil) for lease in leases),
        "available_mb": megabytes(max(0, host.available_mib())),
        "leases": [_lease(lease, now) for lease in leases if not lease.parts],
    }


def _run(run: Run, now: float) -> Json:
    return {
        "id": plain(run.id),
        **{
            key: getattr(run, key)
            for key in ("user", "pid", "jobs_done", "jobs_running", "jobs_total", "limit")
        },
        "name": plain(run.name[:MAX_LABEL]),
        "seconds_left": run.seconds_left(now),
        "untimed_rules": [plain(rule[:MAX_LABEL]) for rule in run.untimed[:5]],
    }


def _kept(snapshot: Snapshot, now: float) -> dict[str, Json]:
    """Say for whom each GPU is reserved."""
    reserved = [
        (own, ticket) for ticket in snapshot.tickets for own in ticket.reservations if own.until > now
    ]
    reserved.sort(key=lambda pair: pair[0].since, reverse=True)  # The oldest stands.
    offset = time.time() - now
    return {
        uuid: {
            "label": plain(reservation.label[:MAX_LABEL]),
            "user": ticket.user,
            "pid": ticket.pid,
            "expected_start": round(reservation.start + offset, 1) if reservation.start > now else None,
            "until": round(reservation.until + offset, 1),
        }
        for reservation, ticket in reserved
        for uuid in reservation.gpus
    }


def _gpu(state: GpuState, reading: Reading, survey: Survey, now: float) -> Json:
    gpu = state.gpu
    return {
        "index": gpu.index,
        "mig": gpu.mig,
        "uuid": gpu.uuid,
        "name": gpu.name,
        "state": _condition(state),
        "note": state.obstacle.text if state.obstacle else None,
        "memory_total_mb": _mb(gpu.memory_mib),
        "memory_used_mb": _mb(reading.used_mib),
        "utilisation": reading.utilisation,
        "leases": [
            _lease(lease, now) | _part(lease, state, now)
            for lease in sorted(state.own_leases, key=attrgetter("since"))
            if lease.id
        ],
        "unmanaged": [
            {
                "user": o.user,
                "pid": o.pid,
                "name": o.name,
                "memory_used_mb": _mb(o.mib),
                "left_by": survey.left_by(o),
            }
            for o in Attribution(reading, state.leases, state.leases).outsiders
        ],
    }


def _condition(state: GpuState) -> str:
    if state.obstacle and state.obstacle.cause is WaitCause.LOST:
        return "lost"
    if state.own_leases:
        return "leased"
    return "busy" if state.obstacle else "idle"


def _lease(lease: Lease, now: float) -> Json:
    may_hang = _is_watched(lease, now) and lease.may_hang(now)
    ends = None if may_hang else lease.ends
    return {
        "id": lease.id,
        "user": lease.user,
        "pid": lease.shown_pid or None,
        "owner_pid": lease.pid or None,
        "label": f"left by {lease.label}" if lease.left_pid else lease.label,
        "seconds": round(max(0, now - lease.since), 1) if lease.since else None,
        "seconds_left": round(ends - now, 1) if ends and ends > now else None,
        "may_hang": may_hang,
        "run": plain(lease.run[:MAX_LABEL]) or None,
        "preemptible": lease.preemptible,
        "stopping": lease.stopping is not None,
        "ram_booked_mb": megabytes(lease.ram_mib, math.ceil),
        "ram_used_mb": _mb(lease.used_ram_mib),
    }


def _part(lease: Lease, state: GpuState, now: float) -> Json:
    part = lease.on(state.gpu.uuid)
    idle_seconds = round(max(0, now - lease.idle_since.get(part.uuid, now)), 1)
    return {
        "idle_seconds": idle_seconds if _is_watched(lease, now) else None,
        "port": lease.port,
        "slot": part.slot,
        "share": float(part.share),
        "memory_booked_mb": _mb(part.memory_mib),
        "memory_declared": lease.declared,
        "memory_used_mb": _mb(state.used_mib.get(lease.id)),
    }


def _is_watched(lease: Lease, now: float) -> bool:
    return now - (lease.sampled or -math.inf) < _UNWATCHED_SECONDS


def _mb(mib: int | None) -> int | None:
    return None if mib is None else megabytes(mib)
