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

# What a process needs before it allocates anything.
CONTEXT_MIB = 512
UNSEEN = "unseen"  # the name of a GPU that we know of only from others' leases


class GpuState(Struct, frozen=True, dict=True):
    """A value: adding a lease makes a new one."""

    gpu: Gpu
    leases: tuple[Lease, ...] = ()
    driver_mib: int = 0
    standing_mib: int = 0  # displays and tolerated processes: shares are cut from the rest
    outside_mib: int = 0  # outside processes, which a share must fit beside
    has_outsider: bool = False  # an outside process computes here, tolerated or not
    busy_mib: int = 0  # A job must tolerate outside processes that hold this much.
    busy: Wait | None = None  # This names them, for a job that does not.
    used_mib: Mapping[str, int] = {}  # by lease
    obstacle: Wait | None = None  # why we may not use the GPU at all
    is_doubtful: bool = False  # it works as far as we know, but others go first
    opens: float = 0  # no start before this time

    @property
    def idle(self) -> bool:
        return not self.own_leases and not self.has_outsider

    @property
    def own_leases(self) -> tuple[Lease, ...]:
        """Without those on its siblings."""
        if not self.gpu.siblings:
            return self.leases
        return tuple(
            lease for lease in self.leases if any(part.uuid == self.gpu.uuid for part in lease.parts)
        )

    @cached_property
    def parts(self) -> list[Part]:
        """For each lease. One on a sibling takes memory here, but no slot."""
        return list(map(self._part_of, self.leases))

    @cached_property
    def load(self) -> float:
        return sum(map(self.weight, self.parts)) + self.outside_mib / (self.gpu.memory_mib or 1)

    @property
    def has_room(self) -> bool:
        """For some job. Only then is there a need to keep the GPU for a larger one."""
        slots, mib = self._taken
        if self.gpu.memory_mib is None or not self.leases:
            return slots < 1
        return slots <= 1 and self._room_mib - self.driver_mib - mib >= CONTEXT_MIB

    def is_used_by(self, run: str) -> bool:
        return any(lease.run == run for lease in self.leases)

    def weight(self, part: Part | Request) -> float:
        """How much of the GPU a lease takes, from 0 to 1."""
        return max(float(part.share), (part.memory_mib or 0) / (self.gpu.memory_mib or 1e9))

    def memory_of(self, part: Part | Request) -> int:
        """The memory that a share stands for."""
        usable = max(0, (self.gpu.memory_mib or 0) - self.driver_mib - self.standing_mib)
        room = usable // (1 + len(self.gpu.siblings))
        return part.memory_mib or room * part.share.numerator // part.share.denominator

    def part_for(self, request: Request) -> Part:
        slots = {part.slot for part in self.parts}
        slot = min(set(range(len(slots) + 1)) - slots)
        share = WHOLE if self._taken_whole(request) else request.share
        mib = request.memory_mib
        if request.guessed and mib:  # our headroom may be more than the GPU has
            mib = min(mib, self.memory_of(Part(self.gpu.uuid)) or mib)
        return Part(self.gpu.uuid, slot, share, mib, self.gpu.index if self.gpu.index >= 0 else None)

    def fits(self, request: Request, run: str) -> bool:
        return self.memory_of(request) <= self.room_for(request, run)

    def room_for(self, request: Request, run: str) -> float:
        """The most memory that a request like this one could have here now, or -1 if it finds no slot."""
        if request.busy_mib < self.busy_mib:
            return -1
        if not self.leases:
            return self._room_alone(request)
        if not self._has_slot_for(request, run):
            return -1
        _, taken_mib = self._taken
        return self._room_mib - self.driver_mib - taken_mib

    def plus(self, *leases: Lease) -> "GpuState":
        """With those of the leases that are on this GPU."""
        here = [lease for lease in leases if any(map(self._touches, lease.parts))]
        return self.only([*self.leases, *here]) if here else self

    def only(self, leases: Iterable[Lease]) -> "GpuState":
        return replace(self, leases=tuple(leases))

    def without_run(self, run: str) -> "GpuState":
        return self.only(lease for lease in self.leases if lease.run != run)

    @property
    def _room_mib(self) -> float:
        """For all leases together, and the driver."""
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
        """Slots and memory. A whole GPU admits not even a neighbour that needs no slot."""
        shares = [float(part.share) for part in self.parts]
        pairs = zip(self.leases, self.parts, strict=True)
        mib = sum(max(self.used_mib.get(lease.id, 0), self.memory_of(part)) for lease, part in pairs)
        return math.inf if 1 in shares else sum(shares), mib

    def _touches(self, part: Part) -> bool:
        return part.uuid == self.gpu.uuid or part.uuid in self.gpu.siblings

    def _taken_whole(self, request: Request) -> bool:
        """Also where sharing would fail, or can't be checked."""
        unmeasured = request.memory_mib is not None and self.gpu.memory_mib is None
        return self.gpu.one_context or unmeasured or request.share.numerator == request.share.denominator


States = Mapping[str, GpuState]  # by UUID
