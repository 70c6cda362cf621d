"""Turning a plan's leases into real ones, while others may be doing the same."""

from collections.abc import Mapping, Sequence
from contextlib import ExitStack

from ..ledger.lease import LeaseFile
from ..ledger.ledger import Ledger, Snapshot
from ..ledger.other_locks import OtherLocks
from ..model.gpu import ANY_OUTSIDER
from ..model.lease import Lease
from ..model.request import Request
from ..planning.occupancy import UNSEEN, States
from ..processes.environment import free_port


def claim(
    ledger: Ledger,
    leases: Sequence[Lease],
    before: Snapshot,
    gpus: States,
    other_locks: OtherLocks | None,
    user_max_gpus: int | None,
) -> dict[str, LeaseFile] | None:
    """Each lease's file, by its id, or None if someone else got in the way of any."""
    with ExitStack() as undo:
        files = _publish(ledger, leases, before, undo)
        after = ledger.read([state.gpu for state in gpus.values() if state.gpu.name != UNSEEN])
        if not _still_fit(leases, before, after, gpus) or _breaks_cap(leases[0].user, after, user_max_gpus):
            return None
        needs_other_locks = other_locks and not before.parents  # an enclosing lease has them already
        if needs_other_locks and other_locks and not _take_all(other_locks, leases, files, gpus):
            return None
        if not all(file.confirm() for file in files.values()):
            return None
        undo.pop_all()
    return files


def _publish(
    ledger: Ledger, leases: Sequence[Lease], before: Snapshot, undo: ExitStack
) -> dict[str, LeaseFile]:
    ports = {lease.port for lease in before.everything}
    files = {}
    for lease in leases:
        lease.parents = before.parents
        lease.port = free_port(ports)
        ports.add(lease.port)
        file = LeaseFile(ledger, lease)  # which gives the lease its id
        files[lease.id] = file
        undo.callback(file.close)
    return files


def _breaks_cap(user: str, snapshot: Snapshot, most: int | None) -> bool:
    held = {part.uuid for lease in snapshot.leases if lease.user == user for part in lease.parts}
    return most is not None and len(held) > most


def _take_all(
    locks: OtherLocks, leases: Sequence[Lease], files: Mapping[str, LeaseFile], gpus: States
) -> bool:
    return all(files[lease.id].take(locks, gpus[part.uuid].gpu) for lease in leases for part in lease.parts)


def _still_fit(leases: Sequence[Lease], before: Snapshot, after: Snapshot, gpus: States) -> bool:
    """Beside everything that has appeared since we planned."""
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
    return other.port == mine.port or writes_the_same_files


def _fits(mine: Lease, others: Sequence[Lease], gpus: States) -> bool:
    for part in mine.parts:
        state = gpus[part.uuid].plus(*others)
        request = Request(
            1, (), part.share, part.memory_mib, mine.guessed, company=mine.company, busy_mib=ANY_OUTSIDER
        )
        if any(other.slot == part.slot for other in state.parts) or not state.fits(request, mine.run):
            return False
    return True
