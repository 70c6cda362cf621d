"""The RAM from which a run books: the machine's, or that of the job which the run is nested in."""

import math
import os
from collections.abc import Sequence
from functools import cached_property

from ..ledger.ledger import Snapshot
from ..model.job import Job
from ..model.lease import Booking, Lease, Ticket
from ..model.messages import Messages
from ..model.text import size
from ..planning.ram import Ram, book
from ..processes import procfs
from . import host


class RamPool:
    """It belongs to the engine's thread."""

    def __init__(self, me: Ticket, setting: float | None, messages: Messages) -> None:
        self._me = me
        self._say = messages.say
        self._oversize: set[str] = set()  # We have said of these rules that they declare too much.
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

    def book(self, jobs: Sequence[Job], estimates: Sequence[int]) -> Booking | None:
        total_mib = self.total_mib(jobs[0].spec.total_ram_mib)
        booking = book(jobs, estimates, total_mib, self._me)
        if booking and booking.is_oversize and jobs[0].rule not in self._oversize:
            self._oversize.add(jobs[0].rule)
            self._say(
                f"{jobs[0].title} declares {size(sum(job.spec.ram_mib or 0 for job in jobs))} of RAM, but "
                f"there are only {size(int(min(total_mib, self.most_mib)))}. Such jobs run one at a time, "
                "with no other job of this run that books RAM."
            )
        return booking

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
