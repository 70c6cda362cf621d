"""The machine during one round of planning: what is leased, and what is reserved for whom."""

from collections.abc import Callable, Container, Hashable, Iterable, Sequence
from typing import NamedTuple

from msgspec.structs import replace

from ..model.lease import Booking, Lease, Reservation, Ticket
from ..model.request import Request
from .backoff import probable_end
from .occupancy import GpuState, States
from .placement import Limit, place
from .ram import Ram, lease_of

Requests = tuple[Request, ...]  # There is one for each of the jobs that must start together.
Awaited = dict[str, list[Lease]]  # Each of these GPUs has the leases that must end first.


class Reserved(NamedTuple):
    reservation: Reservation
    run: Ticket


class Board:
    """A scratch copy of the GPUs and the RAM, on which a round plays our rivals' moves and our own."""

    def __init__(self, gpus: States, ram: Ram, me: Ticket, now: float) -> None:
        self.gpus = dict(gpus)
        self.ram = ram
        self.me = me
        self.now = now
        self.reserved: dict[str, Reserved] = {}
        self.reserved_ram: dict[Reservation, Lease] = {}  # Each has a lease that stands for its booking.

    def open_to(self, run: Ticket, seconds: float | None) -> States:
        """Return the GPUs on which the run may start a job of this length now, if it fits."""
        return {uuid: state for uuid, state in self.gpus.items() if self._is_open(state, run, seconds)}

    def ram_open_to(self, seconds: float | None) -> Ram:
        """Return the RAM as a job of this length finds it, with the reservations that keep it out."""
        closed = (lease for own, lease in self.reserved_ram.items() if not own.admits(seconds, self.now))
        return self.ram.plus(*closed)

    def has_ram(self, booking: Booking | None, run: Ticket, seconds: float | None) -> bool:
        return not booking or run.ram_pool != self.me.ram_pool or self.ram_open_to(seconds).fits(booking, run)

    def find(
        self, requests: Requests, run: Ticket, seconds: float | None = None, ram: Booking | None = None
    ) -> list[Lease] | None:
        """Return a lease for each of the requests, or None unless they and the RAM all fit now."""
        if not self.has_ram(ram, run, seconds):
            return None
        return place(requests, self.open_to(run, seconds), run, self.limits(run)) if requests else []

    def book(self, booking: Booking | None, run: Ticket) -> None:
        if booking and run.ram_pool == self.me.ram_pool:
            self.ram = self.ram.plus(replace(lease_of(booking, run), since=self.now))

    def take(self, leases: Sequence[Lease], opens: float = 0) -> None:
        """Put new leases on their GPUs. No further job of ours starts there before `opens`."""
        for lease in leases:
            lease.since = self.now
            for part in lease.parts:
                state = replace(self.gpus[part.uuid].plus(lease), opens=opens)
                self.gpus[part.uuid] = state
                self.gpus |= {uuid: self.gpus[uuid].plus(lease) for uuid in state.gpu.siblings}

    def reserve(self, reservation: Reservation, run: Ticket) -> None:
        """Reserve for the run the reservation's RAM, and those of its GPUs that are not reserved yet."""
        uuids = self.gpus.keys() & reservation.gpus
        self.reserved = dict.fromkeys(uuids, Reserved(reservation, run)) | self.reserved
        if reservation.ram and run.ram_pool == self.me.ram_pool:
            self.reserved_ram[reservation] = replace(
                lease_of(reservation.ram, run, reservation.label), stuck=True
            )

    def unreserve(self, reservation: Reservation) -> None:
        self.reserved_ram.pop(reservation, None)
        self.reserved = {
            uuid: own for uuid, own in self.reserved.items() if own.reservation is not reservation
        }

    def without(self, leases: Container[str]) -> "Board":
        """Return the board as it will be once the leases with these ids have ended."""
        gpus = {
            uuid: state.only(lease for lease in state.leases if lease.id not in leases)
            for uuid, state in self.gpus.items()
        }
        board = Board(gpus, self.ram.without(leases), self.me, self.now)
        board.reserved = self.reserved
        board.reserved_ram = self.reserved_ram
        return board

    def soonest(
        self,
        requests: Requests,
        run: Ticket,
        lasting: Container[Hashable] = (),
        preferred: Container[str] = (),
    ) -> Awaited:
        """Choose the GPUs that should have room first, supposing that the `lasting` leases never end.

        Free GPUs come first, and then the `preferred`: a job that kept changing its mind would never start.
        """
        if not requests:
            return {}
        wanted = {uuid for request in requests for uuid in request.gpus}
        awaited = {
            uuid: self._in_the_way(state, requests, run, lasting)
            for uuid, state in self.gpus.items()
            if uuid in wanted and self._may_reserve(state, run)
        }

        def readiness(uuid: str) -> tuple[bool, bool, float]:
            ends = max((probable_end(lease, self.now) for lease in awaited[uuid]), default=0)
            return bool(awaited[uuid]), uuid not in preferred, ends

        def by_readiness(request: Request) -> Request:
            uuids = sorted((uuid for uuid in request.gpus if uuid in awaited), key=readiness)
            return replace(request, gpus=tuple(uuids))

        drained = {uuid: _drained(self.gpus[uuid], lasting) for uuid in awaited}
        leases = place(list(map(by_readiness, requests)), drained, run, self.limits(run), in_order=True)
        return {part.uuid: awaited[part.uuid] for lease in leases or () for part in lease.parts}

    def has_room(self, uuids: Iterable[str]) -> bool:
        return any(uuid in self.gpus and self.gpus[uuid].has_room for uuid in uuids)

    def attainable(self, requests: Requests, lasting: Container[Hashable]) -> Requests | None:
        """Return our requests with only the GPUs that jobs' ends would give us, or None if too few would."""

        def could_have(uuid: str, request: Request) -> bool:
            state = self.gpus[uuid]
            return state.obstacle is None and _drained(state, lasting).fits(request, self.me.run)

        def narrowed(request: Request) -> Request:
            uuids = tuple(uuid for uuid in request.gpus if could_have(uuid, request))
            return replace(request, gpus=uuids, declared=None)

        wanted = tuple(map(narrowed, requests))
        if self.exceeded(requests) or any(request.count > len(request.gpus) for request in wanted):
            return None
        return wanted

    def limits(self, run: Ticket) -> list[Limit]:
        """Return the caps on the run and on its user, each with the GPUs that count against it."""
        limits = []
        if run.max_gpus is not None:
            held = self._held(lambda holder: holder.run == run.run)
            limits.append(Limit(run.max_gpus, held))
        if run.user_max_gpus is not None:
            held = self._held(lambda holder: holder.user == run.user)
            limits.append(Limit(run.user_max_gpus, held, per_user=True))
        return limits

    def exceeded(self, requests: Requests) -> Limit | None:
        """Return a limit of ours that these requests would break even if we held nothing else."""
        count = sum(request.count for request in requests)
        for limit in self.limits(self.me):
            if limit.most >= count:
                continue
            empty = {uuid: GpuState(state.gpu) for uuid, state in self.gpus.items()}
            if not place(requests, empty, self.me, [Limit(limit.most)], in_order=True):
                return limit
        return None

    def _is_open(self, state: GpuState, run: Ticket, seconds: float | None) -> bool:
        reserved = self.reserved.get(state.gpu.uuid)
        if reserved and not reserved.reservation.admits(seconds, self.now):
            return False
        # Obstacles and staggering follow our settings. A rival's requests already reflect its own.
        return run is not self.me or (state.obstacle is None and state.opens <= self.now)

    def _may_reserve(self, state: GpuState, run: Ticket) -> bool:
        return state.gpu.uuid not in self.reserved and (run is not self.me or state.obstacle is None)

    def _held(self, counts: Callable[[Lease | Ticket], bool]) -> frozenset[str]:
        leased = (uuid for uuid, state in self.gpus.items() if any(map(counts, state.own_leases)))
        reserved = (uuid for uuid, (_, run) in self.reserved.items() if counts(run))
        return frozenset([*leased, *reserved])

    def _in_the_way(
        self, state: GpuState, requests: Requests, run: Ticket, lasting: Container[Hashable]
    ) -> list[Lease]:
        """Return the fewest leases that must end on this GPU, if they end in the order that we expect."""
        staying = _drained(state, lasting).leases
        ending = [lease for lease in state.leases if not any(lease is other for other in staying)]
        if len(requests) == 1 and (requests[0].share < 1 or state.gpu.siblings):
            ending.sort(key=lambda lease: probable_end(lease, self.now))
            for count in range(len(ending)):
                if state.only([*staying, *ending[count:]]).fits(requests[0], run.run):
                    return ending[:count]
        return ending


def _drained(state: GpuState, lasting: Container[Hashable]) -> GpuState:
    """Return the GPU as it will be once all the leases that are worth waiting for have ended."""
    return state.only(lease for lease in state.leases if lease.stuck or lease.id in lasting)
