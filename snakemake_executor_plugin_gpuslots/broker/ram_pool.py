"""The RAM from which a run books: the machine's, or that of the job which the run is nested in."""

import math
import os
from functools import cached_property

from ..ledger.ledger import Snapshot
from ..model.lease import Lease, Ticket
from ..planning.ram import Ram
from ..processes import procfs
from . import host


class RamPool:
    def __init__(self, me: Ticket, setting: float | None) -> None:
        self._me = me
        self._setting = setting
        self._parent: Lease | None = None
        me.ram_bound = host.own_bound()

    @property
    def most_mib(self) -> int:
        """Return the most that this run's jobs could have together, whatever the `ram` setting allows."""
        bound = self._me.ram_bound.mib if self._me.ram_bound else math.inf
        return int(min(self.total_mib(), bound, host.machine_mib()))

    @property
    def may_be_nested(self) -> bool:
        return bool(self._supervisors) or "GPUSLOTS_LEASE" in os.environ

    def detach(self) -> None:
        """A queue's runner belongs to no job, even if a job happened to start it."""
        self._supervisors = []

    def total_mib(self, own_setting: float | None = None) -> float:
        """Return what all jobs together may book. A submitted job may have its `own_setting`."""
        total = own_setting or self._setting or host.machine_mib()
        if not self._parent or total == math.inf:
            return total
        declared = self._parent.declared_ram_mib or math.inf
        return min(declared, total) if self._parent.is_oversize else declared

    def follow(self, snapshot: Snapshot) -> None:
        """Find the innermost job that encloses us. Once that has ended, we book from the machine."""
        ours = [lease for lease in snapshot.everything if lease.uid == os.geteuid() and not lease.is_grown]
        enclosing = [lease for pid in self._supervisors for lease in ours if lease.supervisor_pid == pid]
        enclosing += [lease for lease in snapshot.everything if lease.id in snapshot.parents[-1:]]
        self._parent = next(iter(enclosing), None)
        self._me.ram_pool = self._parent.id if self._parent else None

    def state(self, snapshot: Snapshot) -> Ram:
        self.follow(snapshot)
        ram = Ram().plus(*leases_of_pool(snapshot, self._me.ram_pool))
        if self._parent:
            return ram
        used = sum(lease.used_ram_mib or 0 for lease in ram.leases)
        return Ram(ram.leases, host.machine_mib(), max(0, host.machine_mib() - host.available_mib() - used))

    @cached_property
    def _supervisors(self) -> list[int]:
        """List the supervisors above this process, the innermost first."""
        return list(filter(procfs.is_supervisor, procfs.ancestors(os.getpid())))


def leases_of_pool(snapshot: Snapshot, pool: str | None) -> list[Lease]:
    """A nested job counts with the job that encloses it, or by itself once that has ended."""
    alive = {lease.id for lease in snapshot.everything}
    return [
        lease
        for lease in snapshot.everything
        if pool == (lease.ram_pool if lease.ram_pool in alive else None)
    ]
