"""The machine during one round of planning: what is leased, and what is kept for whom."""

from collections.abc import Callable, Container, Hashable, Iterable, Sequence

from msgspec.structs import replace

from ..model.lease import Lease, Reservation, Ticket
from ..model.request import Request
from .backoff import probable_end
from .occupancy import GpuState, States
from .placement import Limit, place

Requests = tuple[Request, ...]  # one for each of the jobs that must start together
Awaited = dict[str, list[Lease]]  # some GPUs, each with the leases that must end first


class Board:
    def __init__(self, gpus: States, me: Ticket, now: float) -> None:
        self.gpus = dict(gpus)
        self.me = me
        self.now = now
        self.kept: dict[str, tuple[Reservation, Ticket]] = {}

    def open_to(self, run: Ticket, seconds: float | None) -> States:
        """The GPUs on which a job of this length may start now."""
        return {
            uuid: state
            for uuid, state in self.gpus.items()
            if (uuid not in self.kept or self.kept[uuid][0].admits(seconds, self.now))
            # Obstacles and staggering follow our settings; a rival's requests already reflect its own.
            and (run is not self.me or (state.obstacle is None and state.opens <= self.now))
        }

    def find(self, requests: Requests, run: Ticket, seconds: float | None = None) -> list[Lease] | None:
        return place(requests, self.open_to(run, seconds), run, self.limits(run))

    def take(self, leases: Sequence[Lease], opens: float = 0) -> None:
        for lease in leases:
            lease.since = self.now
            for part in lease.parts:
                self.gpus[part.uuid] = state = replace(self.gpus[part.uuid].plus(lease), opens=opens)
                self.gpus |= {uuid: self.gpus[uuid].plus(lease) for uuid in state.gpu.siblings}

    def keep(self, keep: Reservation, run: Ticket) -> None:
        """An older keep stands."""
        self.kept = dict.fromkeys(self.gpus.keys() & keep.gpus, (keep, run)) | self.kept

    def soonest(
        self,
        requests: Requests,
        run: Ticket,
        lasting: Container[Hashable] = (),
        preferred: Container[str] = (),
        above_all: Container[str] = (),
    ) -> Awaited:
        """The GPUs that should be free first, if any will do while the `lasting` leases go on.

        After those that are free come the `preferred`: a job that kept changing its mind would never start.
        """
        awaited: Awaited = {}
        for uuid in {
            uuid for request in requests for uuid in request.gpus
        } & self.gpus.keys() - self.kept.keys():
            state = self.gpus[uuid]
            if run is not self.me or state.obstacle is None:
                awaited[uuid] = self._in_the_way(state, requests, run, lasting)

        def readiness(uuid: str) -> tuple[bool, bool, bool, float]:
            ends = max((probable_end(lease, self.now) for lease in awaited[uuid]), default=0)
            return uuid not in above_all, bool(awaited[uuid]), uuid not in preferred, ends

        ordered = [
            replace(r, gpus=tuple(sorted(filter(awaited.__contains__, r.gpus), key=readiness)))
            for r in requests
        ]
        drained = {uuid: _drained(self.gpus[uuid], requests, lasting) for uuid in awaited}
        leases = place(ordered, drained, run, self.limits(run), in_order=True) or ()
        return {part.uuid: awaited[part.uuid] for lease in leases for part in lease.parts}

    def has_room(self, uuids: Iterable[str]) -> bool:
        return any(uuid in self.gpus and self.gpus[uuid].has_room for uuid in uuids)

    def attainable(self, requests: Requests, lasting: Container[Hashable]) -> Requests | None:
        """Our requests as rivals should see them: without the GPUs that no job's end would give us."""

        def narrowed(request: Request) -> Request:
            states = (state for state in map(self.gpus.__getitem__, request.gpus) if state.obstacle is None)
            usable = (s for s in states if _drained(s, requests, lasting).fits(request, self.me.run))
            return replace(request, gpus=tuple(state.gpu.uuid for state in usable), declared=None)

        wanted = tuple(map(narrowed, requests))
        return (
            wanted
            if not self.exceeded(requests) and all(request.count <= len(request.gpus) for request in wanted)
            else None
        )

    def limits(self, run: Ticket) -> list[Limit]:
        def held(counts: Callable[[Lease | Ticket], bool]) -> frozenset[str]:
            leased = (uuid for uuid, state in self.gpus.items() if any(map(counts, state.own_leases)))
            return frozenset(leased).union(u for u, (_, keeper) in self.kept.items() if counts(keeper))

        limits = []
        if run.max_gpus is not None:
            limits.append(Limit(run.max_gpus, held(lambda holder: holder.run == run.run)))
        if run.user_max_gpus is not None:
            limits.append(
                Limit(run.user_max_gpus, held(lambda holder: holder.user == run.user), per_user=True)
            )
        return limits

    def exceeded(self, requests: Requests) -> Limit | None:
        """A limit of ours that these would break even if we held nothing else."""
        for limit in (own for own in self.limits(self.me) if own.most < sum(r.count for r in requests)):
            empty = {uuid: GpuState(state.gpu) for uuid, state in self.gpus.items()}
            if not place(requests, empty, self.me, [Limit(limit.most)], in_order=True):
                return limit
        return None

    def _in_the_way(
        self, state: GpuState, requests: Requests, run: Ticket, lasting: Container[Hashable]
    ) -> list[Lease]:
        """The fewest leases that must end, if they end in the order that we expect."""
        staying = _drained(state, requests, lasting).leases
        ending = [lease for lease in state.leases if not any(lease is other for other in staying)]
        if len(requests) == 1 and (requests[0].share < 1 or state.gpu.siblings):
            ending.sort(key=lambda lease: probable_end(lease, self.now))
            for count in range(len(ending)):
                if state.only([*staying, *ending[count:]]).fits(requests[0], run.run):
                    return ending[:count]
        return ending


def _drained(state: GpuState, requests: Requests, lasting: Container[Hashable]) -> GpuState:
    # To wait for the one GPU that a job holds whole leaves nothing idle, however long that job lasts.
    one_gpu = len(requests) == requests[0].count == 1
    pairs = zip(state.leases, state.parts, strict=True)
    return state.only(
        lease
        for lease, part in pairs
        if lease.stuck or (lease.id in lasting and not (one_gpu and part.share == 1))
    )
