"""A GPU at one moment: who has leased it, and what still fits."""

import math
from collections.abc import Iterable, Mapping
from fractions import Fraction
from functools import cached_property

from msgspec import Struct
from msgspec.structs import replace

from ..model.gpu import Gpu
from ..model.lease import Lease, Part
from ..model.request import WHOLE, Request
from ..model.waiting import Wait

CONTEXT_MIB = 512  # A process needs this much memory before it allocates anything.
UNSEEN = "unseen"  # This is the name of a GPU that we know of only from others' leases.


class GpuState(Struct, frozen=True, dict=True):
    """One GPU with all that is on it. It never changes: adding a lease makes a new state."""

    gpu: Gpu
    leases: tuple[Lease, ...] = ()  # This includes those on its siblings, which share its memory.
    driver_mib: int = 0
    standing_mib: int = 0  # Displays and tolerated processes hold this. Shares are cut from the rest.
    outside_mib: int = 0  # Outside processes hold this, and a share must fit beside it.
    has_outsider: bool = False  # Whether an outside process computes here, tolerated or not.
    busy_mib: int = 0  # A job must tolerate outside processes that hold this much.
    busy: Wait | None = None  # This names them, for a job that does not.
    used_mib: Mapping[str, int] = {}  # How much memory each lease's job really uses, by the lease's id.
    obstacle: Wait | None = None  # Why we may not use the GPU at all.
    is_doubtful: bool = False  # The GPU works as far as we know, but other GPUs are chosen first.
    opens: float = 0  # Staggering allows no start here before this time.

    @property
    def idle(self) -> bool:
        return not self.own_leases and not self.has_outsider

    @property
    def own_leases(self) -> tuple[Lease, ...]:
        """The leases on this GPU itself, without those on its siblings."""
        if not self.gpu.siblings:
            return self.leases
        return tuple(
            lease for lease in self.leases if any(part.uuid == self.gpu.uuid for part in lease.parts)
        )

    @cached_property
    def parts(self) -> list[Part]:
        """What each lease has of this GPU. A lease on a sibling takes memory here, but no slot."""
        return list(map(self._part_of, self.leases))

    @cached_property
    def load(self) -> float:
        return sum(map(self.weight, self.parts)) + self.outside_mib / (self.gpu.memory_mib or 1)

    @property
    def has_room(self) -> bool:
        """Whether any job could still fit. Only then must the GPU be reserved for a larger one."""
        slots, mib = self._taken
        if self.gpu.memory_mib is None or not self.leases:
            return slots < 1
        return slots <= 1 and self._room_mib - self.driver_mib - mib >= CONTEXT_MIB

    def is_used_by(self, run: str) -> bool:
        return any(lease.run == run for lease in self.leases)

    def weight(self, part: Part | Request) -> float:
        """Return how much of the GPU a lease or a request takes, from 0 to 1."""
        return max(float(part.share), (part.memory_mib or 0) / (self.gpu.memory_mib or 1e9))

    def memory_of(self, part: Part | Request) -> int:
        """Return the memory that a lease or a request books here, whether it names a size or a share."""
        usable = max(0, (self.gpu.memory_mib or 0) - self.driver_mib - self.standing_mib)
        room = usable // (1 + len(self.gpu.siblings))
        return part.memory_mib or room * part.share.numerator // part.share.denominator

    def part_for(self, request: Request) -> Part:
        """Return what a lease for this request would have of the GPU."""
        slots = {part.slot for part in self.parts}
        slot = min(set(range(len(slots) + 1)) - slots)
        share = WHOLE if self._taken_whole(request) else request.share
        mib = request.memory_mib
        if request.guessed and mib:  # A guess has headroom, which may be more than the GPU has.
            mib = min(mib, self.memory_of(Part(self.gpu.uuid)) or mib)
        return Part(self.gpu.uuid, slot, share, mib, self.gpu.index if self.gpu.index >= 0 else None)

    def fits(self, request: Request, run: str) -> bool:
        return self.memory_of(request) <= self.room_for(request, run)

    def room_for(self, request: Request, run: str) -> float:
        """Return the most memory that a request like this one could have here, or -1 if it finds no slot."""
        if request.busy_mib < self.busy_mib:
            return -1
        if not self.leases:
            return self._room_alone(request)
        if not self._has_slot_for(request, run):
            return -1
        _, taken_mib = self._taken
        return self._room_mib - self.driver_mib - taken_mib

    def plus(self, *leases: Lease) -> "GpuState":
        """Return the state with these leases added, leaving out those that are on other GPUs."""
        here = [lease for lease in leases if any(map(self._touches, lease.parts))]
        return self.only([*self.leases, *here]) if here else self

    def only(self, leases: Iterable[Lease]) -> "GpuState":
        return replace(self, leases=tuple(leases))

    def without_run(self, run: str) -> "GpuState":
        return self.only(lease for lease in self.leases if lease.run != run)

    @property
    def _room_mib(self) -> float:
        """The memory that is left for the driver and all leases together."""
        return (self.gpu.memory_mib or math.inf) - self.standing_mib - self.outside_mib

    def _room_alone(self, request: Request) -> float:
        takes_what_there_is = request.guessed or (self._taken_whole(request) and request.memory_mib is None)
        if not takes_what_there_is:
            # A lone job may count on the driver's reserve, or "16GB" would not fit a GPU of that size.
            return self._room_mib
        return -1 if self.outside_mib and self._room_mib < CONTEXT_MIB else math.inf

    def _has_slot_for(self, request: Request, run: str) -> bool:
        neighbours = self.own_leases
        slots, _ = self._taken
        if neighbours and (self._taken_whole(request) or slots + float(request.share) > 1 + 1e-9):
            return False
        for lease in neighbours:
            # A wrong guess of `auto` must cost no other run its job.
            if (request.guessed or lease.guessed) and lease.run != run:
                return False
            if request.company != lease.company:
                return False
        return True

    def _part_of(self, lease: Lease) -> Part:
        part = next(filter(self._touches, lease.parts))
        if part.uuid == self.gpu.uuid:
            return part
        return Part(part.uuid, slot=-1, share=Fraction(0), memory_mib=self.memory_of(part))

    @cached_property
    def _taken(self) -> tuple[float, int]:
        """The share and the memory that are taken. A whole lease counts as infinite, so none joins it."""
        shares = [float(part.share) for part in self.parts]
        pairs = zip(self.leases, self.parts, strict=True)
        mib = sum(max(self.used_mib.get(lease.id, 0), self.memory_of(part)) for lease, part in pairs)
        return math.inf if 1 in shares else sum(shares), mib

    def _touches(self, part: Part) -> bool:
        return part.uuid == self.gpu.uuid or part.uuid in self.gpu.siblings

    def _taken_whole(self, request: Request) -> bool:
        """Tell whether the request gets the whole GPU. It also does if sharing fails or can't be checked."""
        unmeasured = request.memory_mib is not None and self.gpu.memory_mib is None
        return self.gpu.one_context or unmeasured or request.share.numerator == request.share.denominator


States = Mapping[str, GpuState]  # The keys are the GPUs' UUIDs.
