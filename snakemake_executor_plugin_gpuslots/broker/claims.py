"""Turning a plan's leases into real ones, while others may be doing the same."""

from collections.abc import Sequence
from contextlib import ExitStack

from ..jobs.environment import free_port
from ..ledger.lease import LeaseFile
from ..ledger.ledger import Ledger, Snapshot
from ..ledger.other_locks import OtherLocks
from ..model.lease import Lease
from ..model.request import Request
from ..planning.occupancy import UNSEEN, States


def claim(
    ledger: Ledger,
    leases: Sequence[Lease],
    before: Snapshot,
    gpus: States,
    other_locks: OtherLocks | None,
    user_max_gpus: int | None,
) -> dict[str, LeaseFile] | None:
    """Each lease's file, by its id, or None if someone else got in the way of any."""
    ports = {lease.port for lease in before.everything}
    files = {}
    with ExitStack() as undo:
        for lease in leases:
            lease.parents = before.parents
            lease.port = free_port(ports)
            ports.add(lease.port)
            file = LeaseFile(ledger, lease)
            files[lease.id] = file
            undo.callback(file.release)
        after = ledger.read([state.gpu for state in gpus.values() if state.gpu.name != UNSEEN])
        held = {part.uuid for lease in after.leases if lease.user == leases[0].user for part in lease.parts}
        if not _still_fit(leases, before, after, gpus) or len(held) > (user_max_gpus or len(held)):
            return None
        if other_locks and not before.parents:  # an enclosing lease has them already
            wanted = ((lease, gpus[part.uuid].gpu) for lease in leases for part in lease.parts)
            if not all(files[lease.id].take(other_locks, gpu) for lease, gpu in wanted):
                return None
        if not all(file.confirm() for file in files.values()):
            return None
        undo.pop_all()
    return files


def _still_fit(leases: Sequence[Lease], before: Snapshot, after: Snapshot, gpus: States) -> bool:
    """Beside everything that has appeared since we planned."""
    known = {lease.id for lease in [*before.leases, *leases]}
    newcomers = [lease for lease in after.leases if lease.id not in known]
    for number, mine in enumerate(leases if newcomers else ()):
        if any(other.port == mine.port or other.output_key == (mine.output_key or "") for other in newcomers):
            return False
        for part in mine.parts:
            state = gpus[part.uuid].plus(*newcomers, *leases[:number])
            request = Request(1, (), part.share, part.memory_mib, mine.guessed, company=mine.company)
            if any(other.slot == part.slot for other in state.parts) or not state.fits(request, mine.run):
                return False
    return after.parents == before.parents
