"""A card at one moment: who has booked it, and what still fits."""

from dataclasses import dataclass, replace
from fractions import Fraction
from functools import cached_property

from .device import Device
from .request import WHOLE, Request
from .waiting import Wait

# What a process needs before it allocates anything.
CONTEXT_MIB = 512


@dataclass(frozen=True)
class Party:
    """One Snakemake run or one wrapped command."""

    run: str
    user: str
    max_cards: int | None = None


@dataclass(frozen=True)
class Booking:
    party: Party
    share: Fraction
    memory_mib: int | None = None  # None: in proportion to `share`
    guessed: bool = False
    used_mib: int = 0
    ends: float | None = None  # an estimate
    filler: bool = False  # started in the gap before its run's wide job
    stuck: bool = False  # nothing suggests that it will end, so nobody keeps cards idle for it
    label: str = ""


@dataclass(frozen=True)
class Card:
    device: Device
    bookings: tuple[Booking, ...] = ()
    driver_mib: int = 0
    standing_mib: int = 0  # displays and tolerated processes: shares are cut from the rest
    foreign_mib: int = 0  # unmanaged work, which a share must fit beside
    unmanaged: bool = False  # an unmanaged process computes here, tolerated or not
    obstacle: Wait | None = None  # why we may not use the card at all
    opens: float = 0  # no start before this time

    @property
    def idle(self) -> bool:
        return not self.bookings and not self.unmanaged

    @cached_property
    def load(self) -> float:
        return sum(map(self.weight, self.bookings)) + self.foreign_mib / (self.device.memory_mib or 1)

    def weight(self, booking: Booking) -> float:
        """How much of the card a booking takes, from 0 to 1."""
        return max(float(booking.share), (booking.memory_mib or 0) / (self.device.memory_mib or 1e9))

    def share_of(self, request: Request) -> Fraction:
        """The slots that `request` books here: all, where sharing would fail or can't be checked."""
        unmeasured = request.memory_mib is not None and self.device.memory_mib is None
        return WHOLE if self.device.one_context or unmeasured else request.share

    def memory_of(self, share: Fraction, declared_mib: int | None) -> int:
        """The memory that a booking stands for."""
        room = max(0, (self.device.memory_mib or 0) - self.driver_mib - self.standing_mib)
        return declared_mib or room * share.numerator // share.denominator

    def fits(self, request: Request, party: Party) -> bool:
        share = self.share_of(request)
        for other in self.bookings:
            if WHOLE in (share, other.share):
                return False
            if (request.guessed or other.guessed) and other.party.run != party.run:
                return False
        if share + sum(other.share for other in self.bookings) > WHOLE:
            return False
        if self.device.memory_mib is None:
            return True
        room = self.device.memory_mib - self.standing_mib - self.foreign_mib
        if self.bookings:
            booked = sum(max(b.used_mib, self.memory_of(b.share, b.memory_mib)) for b in self.bookings)
            return self.memory_of(share, request.memory_mib) <= room - self.driver_mib - booked
        if request.guessed or (share == WHOLE and request.memory_mib is None):
            return not self.foreign_mib or room >= CONTEXT_MIB
        # A lone job may count on the driver's reserve, or "16GB" would not fit a card sold as that.
        return self.memory_of(share, request.memory_mib) <= room

    def book(self, request: Request, party: Party, ends: float | None = None, filler: bool = False) -> "Card":
        booking = Booking(party, self.share_of(request), request.memory_mib, request.guessed, 0, ends, filler)
        return replace(self, bookings=(*self.bookings, booking))

    def drained(self, run: str | None = None) -> "Card":
        """The card once the jobs on it have ended: all of them, or those of one run."""
        left = tuple(b for b in self.bookings if b.stuck or run not in (None, b.party.run))
        return replace(self, bookings=left, opens=0)
