"""Turns a plan's leases into real ones, while other runs may be doing the same."""

from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from itertools import chain

from ..ledger.lease import LeaseFile
from ..ledger.ledger import Ledger, Snapshot
from ..ledger.other_locks import OtherLocks
from ..model.gpu import ANY_OUTSIDER
from ..model.lease import Lease, Ticket
from ..model.request import Request
from ..planning.occupancy import UNSEEN, States
from ..planning.plan import Plan
from ..processes.environment import free_port
from .ram_pool import leases_of_pool


def claim(
    ledger: Ledger, plan: Plan, leases: Sequence[Lease], before: Snapshot, other_locks: OtherLocks | None
) -> dict[str, LeaseFile]:
    """Return each lease's file by its id, or nothing if someone else got in the way of any."""
    gpus = plan.given.gpus
    on_gpus = [lease for lease in leases if lease.parts]
    with ExitStack() as undo:
        files = _publish(ledger, leases, before, undo)
        after = ledger.read([state.gpu for state in gpus.values() if state.gpu.name != UNSEEN])
        if not (_still_fit(leases, before, after, gpus) and _ram_still_fits(plan, before, after)):
            return {}
        if on_gpus and _breaks_cap(plan.board.me, after):
            return {}
        needs_other_locks = other_locks and not before.parents  # An enclosing lease has them already.
        if needs_other_locks and other_locks and not _take_all(other_locks, on_gpus, files, gpus):
            return {}
        if not all(file.confirm() for file in files.values()):
            return {}
        undo.pop_all()
    return files


def _publish(
    ledger: Ledger, leases: Sequence[Lease], before: Snapshot, undo: ExitStack
) -> dict[str, LeaseFile]:
    ports = {lease.port for lease in before.everything}
    files = {}
    for lease in leases:
        lease.port = free_port(ports) if lease.parts else None
        ports.add(lease.port)
        file = LeaseFile(ledger, lease)  # This gives the lease its id.
        files[lease.id] = file
        undo.callback(file.close)
    return files


def _breaks_cap(me: Ticket, snapshot: Snapshot) -> bool:
    held = {part.uuid for lease in snapshot.leases if lease.user == me.user for part in lease.parts}
    return me.user_max_gpus is not None and len(held) > me.user_max_gpus


def _ram_still_fits(plan: Plan, before: Snapshot, after: Snapshot) -> bool:
    me = plan.board.me
    known = {lease.id for lease in [*before.everything, *chain(*plan.starts.values())]}
    ram = plan.given.ram.plus(*(own for own in leases_of_pool(after, me.ram_pool) if own.id not in known))
    for task, leases in plan.starts.items():
        if not ram.fits(task.ram, me):
            return False
        ram = ram.plus(*leases)
    return True


def _take_all(
    locks: OtherLocks, leases: Sequence[Lease], files: Mapping[str, LeaseFile], gpus: States
) -> bool:
    return all(files[lease.id].take(locks, gpus[part.uuid].gpu) for lease in leases for part in lease.parts)


def _still_fit(leases: Sequence[Lease], before: Snapshot, after: Snapshot, gpus: States) -> bool:
    """Tell whether our leases fit beside all that have appeared since we planned."""
    if after.parents != before.parents:
        return False
    known = {lease.id for lease in [*before.leases, *leases]}
    newcomers = [lease for lease in after.leases if lease.id not in known]
    if not newcomers:
        return True
    if any(_clash(mine, other) for mine in leases for other in newcomers):
        return False
    return all(_fits(mine, [*newcomers, *leases[:number]], gpus) for number, mine in enumerate(leases))


def _clash(mine: Lease, other: Lease) -> bool:
    writes_the_same_files = mine.output_key is not None and other.output_key == mine.output_key
    return (mine.port is not None and other.port == mine.port) or writes_the_same_files


def _fits(mine: Lease, others: Sequence[Lease], gpus: States) -> bool:
    for part in mine.parts:
        state = gpus[part.uuid].plus(*others)
        request = Request(
            1, (), part.share, part.memory_mib, mine.guessed, company=mine.company, busy_mib=ANY_OUTSIDER
        )
        if any(other.slot == part.slot for other in state.parts) or not state.fits(request, mine.run):
            return False
    return True
