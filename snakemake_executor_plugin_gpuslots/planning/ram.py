"""The RAM at one moment: who has booked it, and what still fits."""

import math
from collections.abc import Container, Hashable, Iterable, Sequence

from msgspec import Struct
from msgspec.structs import replace

from ..model.job import Job
from ..model.lease import Booking, Lease, Ticket
from .backoff import probable_end


class Ram(Struct, frozen=True):
    """The RAM of the machine or, for a nested run, that of the job which encloses it. It never changes."""

    leases: tuple[Lease, ...] = ()  # Only those that count are here.
    machine_mib: int = 0
    outside_mib: int = 0  # Processes that no lease covers hold this.

    @property
    def booked_mib(self) -> int:
        return _sum(self.leases)

    def plus(self, *leases: Lease) -> "Ram":
        counting = [lease for lease in leases if lease.counted_ram_mib or lease.is_oversize]
        return replace(self, leases=(*self.leases, *counting)) if counting else self

    def without(self, ids: Container[str]) -> "Ram":
        return replace(self, leases=tuple(lease for lease in self.leases if lease.id not in ids))

    def fits(self, booking: Booking | None, run: Ticket) -> bool:
        return not booking or booking.mib <= self.room_for(booking, run)

    def room_for(self, booking: Booking, run: Ticket) -> float:
        """Return the most that a booking like this one could have, or -1 if it must wait in any case."""
        if booking.total_mib is None:
            return math.inf
        if self.excluding(booking, run):
            return -1
        room = booking.total_mib - self.booked_mib
        if self.leases:  # Outside processes never stop the only job, since they may stay for ever.
            room = min(room, max(booking.total_mib, self.machine_mib) - self.outside_mib - self.booked_mib)
        if bound := run.ram_bound:
            room = min(room, bound.mib - _sum(own for own in self.leases if own.ram_bound == bound.name))
        return max(0, room)

    def excluding(self, booking: Booking, run: Ticket) -> list[Lease]:
        """An oversize job runs with no other job of its own run that books RAM. Return those that clash."""
        own = (lease for lease in self.leases if lease.run == run.run)
        return [lease for lease in own if lease.is_oversize or (booking.is_oversize and lease.ram_mib)]

    def in_the_way(
        self, booking: Booking | None, run: Ticket, now: float, lasting: Container[Hashable] = ()
    ) -> list[Lease] | None:
        """Return the leases that must end for the booking to fit, or None if a `lasting` one must."""
        if not booking or self.fits(booking, run):
            return []
        ending = [lease for lease in self.leases if not lease.stuck and lease.id not in lasting]
        first = self.excluding(booking, run)
        ending.sort(key=lambda lease: (lease not in first, probable_end(lease, now)))
        for count in range(1, len(ending) + 1):
            staying = tuple(lease for lease in self.leases if lease not in ending[:count])
            if replace(self, leases=staying).fits(booking, run):
                return ending[:count]
        return None

    def any_end_would_do(self, booking: Booking, run: Ticket) -> bool:
        """If so, a reservation is needless: nobody can pass the booking once it is its turn."""
        return all(self.without({lease.id}).fits(booking, run) for lease in self.leases)


def book(jobs: Sequence[Job], estimates: Sequence[int], total_mib: float, run: Ticket) -> Booking | None:
    """Decide what each of the jobs books, and return the sum. All jobs together may book `total_mib`."""
    most = min(total_mib, run.ram_bound.mib if run.ram_bound else math.inf)
    is_oversize = sum(job.spec.ram_mib or 0 for job in jobs) > most
    wishes = [
        max(job.setbacks.least_ram_mib, estimate if is_oversize else job.spec.ram_mib or estimate)
        for job, estimate in zip(jobs, estimates, strict=True)
    ]
    scale = min(1, most / (sum(wishes) or 1))
    for job, mib in zip(jobs, wishes, strict=True):
        job.ram_mib = int(mib * scale)
    if not (is_oversize or any(wishes)):
        return None
    total = None if total_mib == math.inf else int(total_mib)
    return Booking(sum(job.ram_mib for job in jobs), total, is_oversize)


def lease_of(booking: Booking, run: Ticket, label: str = "") -> Lease:
    """Return a lease that stands for a booking which a run has reserved, or is about to take."""
    lease = Lease((), run.run, label, run.pid, since=0, user=run.user)
    lease.ram_mib = booking.mib
    lease.is_oversize = booking.is_oversize
    lease.ram_bound = run.ram_bound.name if run.ram_bound else None
    return lease


def _sum(leases: Iterable[Lease]) -> int:
    return sum(lease.counted_ram_mib for lease in leases)
