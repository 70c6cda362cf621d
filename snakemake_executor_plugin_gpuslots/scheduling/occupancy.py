"""A GPU at one moment: who has leased it, and what still fits."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from fractions import Fraction
from functools import cached_property

from ..model.gpu import Gpu
from ..model.lease import Lease, Part
from ..model.request import WHOLE, Request
from ..model.waiting import Wait

# What a process needs before it allocates anything.
CONTEXT_MIB = 512


@dataclass(frozen=True)
class GpuState:
    gpu: Gpu
    leases: tuple[Lease, ...] = ()
    driver_mib: int = 0
    standing_mib: int = 0  # displays and tolerated processes: shares are cut from the rest
    outside_mib: int = 0  # outside processes, which a share must fit beside
    has_outsider: bool = False  # an outside process computes here, tolerated or not
    used_mib: Mapping[str, int] = field(default_factory=dict)  # by lease
    obstacle: Wait | None = None  # why we may not use the GPU at all
    opens: float = 0  # no start before this time

    @property
    def idle(self) -> bool:
        return not self.leases and not self.has_outsider

    @cached_property
    def parts(self) -> list[Part]:
        return [lease.on(self.gpu.uuid) for lease in self.leases]

    @cached_property
    def load(self) -> float:
        return sum(map(self.weight, self.parts)) + self.outside_mib / (self.gpu.memory_mib or 1)

    def weight(self, part: Part) -> float:
        """How much of the GPU a lease takes, from 0 to 1."""
        return max(float(part.share), (part.memory_mib or 0) / (self.gpu.memory_mib or 1e9))

    def memory_of(self, share: Part | Request) -> int:
        """The memory that a share stands for."""
        room = max(0, (self.gpu.memory_mib or 0) - self.driver_mib - self.standing_mib)
        return share.memory_mib or room * share.share.numerator // share.share.denominator

    def part_for(self, request: Request) -> Part:
        slots = {part.slot for part in self.parts}
        slot = min(set(range(len(slots) + 1)) - slots)
        return Part(self.gpu.uuid, slot, self._share_of(request), request.memory_mib)

    def fits(self, request: Request, run: str) -> bool:
        share = self._share_of(request)
        for lease, part in zip(self.leases, self.parts, strict=True):
            if WHOLE in (share, part.share) or ((request.guessed or lease.guessed) and lease.run != run):
                return False
        if share + sum(part.share for part in self.parts) > WHOLE:
            return False
        if self.gpu.memory_mib is None:
            return True
        room = self.gpu.memory_mib - self.standing_mib - self.outside_mib
        if self.leases:
            return self.memory_of(request) <= room - self.driver_mib - self._taken_mib
        if request.guessed or (share == WHOLE and request.memory_mib is None):
            return not self.outside_mib or room >= CONTEXT_MIB
        # A lone job may count on the driver's reserve, or "16GB" would not fit a GPU sold as that.
        return self.memory_of(request) <= room

    def plus(self, *leases: Lease) -> "GpuState":
        """With those of the leases that are on this GPU."""
        here = (lease for lease in leases if any(part.uuid == self.gpu.uuid for part in lease.parts))
        return replace(self, leases=(*self.leases, *here))

    def drained(self, run: str | None = None) -> "GpuState":
        """The GPU once the jobs on it have ended: all of them, or those of one run."""
        left = tuple(lease for lease in self.leases if lease.stuck or run not in (None, lease.run))
        return replace(self, leases=left, opens=0)

    @cached_property
    def _taken_mib(self) -> int:
        pairs = zip(self.leases, self.parts, strict=True)
        return sum(max(self.used_mib.get(lease.id, 0), self.memory_of(part)) for lease, part in pairs)

    def _share_of(self, request: Request) -> Fraction:
        """The slots that `request` takes here: all, where sharing would fail or can't be checked."""
        unmeasured = request.memory_mib is not None and self.gpu.memory_mib is None
        return WHOLE if self.gpu.one_context or unmeasured else request.share


States = Mapping[str, GpuState]  # by UUID
