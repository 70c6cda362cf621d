"""The machine during one round of planning: what is leased, and what is kept for whom."""

import math
from collections.abc import Sequence
from dataclasses import replace

from msgspec import structs

from ..model.lease import Lease, Ticket
from ..model.request import Request
from ..model.text import size
from ..model.waiting import Cause, Wait
from .occupancy import GpuState, States
from .placement import place

Requests = Sequence[Request]


def is_multi_gpu(requests: Requests) -> bool:
    return sum(request.count for request in requests) > 1


class Board:
    def __init__(self, gpus: States, me: Ticket, now: float) -> None:
        self.gpus = dict(gpus)
        self.kept: dict[str, tuple[Ticket, float]] = {}  # for whose job, which cannot start before when
        self._me, self._now = me, now

    def find(self, requests: Requests, run: Ticket, ends: float = math.inf) -> list[Lease] | None:
        """GPUs to start on now. A job that `ends` in time may use those that its own run keeps."""

        def is_open(uuid: str, state: GpuState) -> bool:
            keeper, until = self.kept.get(uuid, (run, math.inf))
            # Obstacles and staggering follow our settings; a rival's requests already reflect its own.
            usable = run is not self._me or (state.obstacle is None and state.opens <= self._now)
            return usable and keeper is run and ends <= until

        return place(requests, {u: s for u, s in self.gpus.items() if is_open(u, s)}, run, self._held(run))

    def take(self, leases: Sequence[Lease], opens: float = 0) -> None:
        filler = any(part.uuid in self.kept for lease in leases for part in lease.parts)
        for lease in leases:
            lease.filler = filler
            for part in lease.parts:
                self.gpus[part.uuid] = replace(self.gpus[part.uuid].plus(lease), opens=opens)

    def keep(self, requests: Requests, run: Ticket) -> list[GpuState]:
        """Keep the GPUs that will be free soonest. Keep none if draining would not be enough."""

        def soonest(uuid: str) -> tuple[float, float]:
            state = self.gpus[uuid]
            return max((lease.ends or math.inf for lease in state.leases), default=0), state.load

        drained = {
            uuid: replace(state.drained(), gpu=replace(state.gpu, links={}))
            for uuid, state in self.gpus.items()
            if uuid not in self.kept and (run is not self._me or state.obstacle is None)
        }
        by_time = [
            structs.replace(r, gpus=tuple(sorted(filter(drained.get, r.gpus), key=soonest))) for r in requests
        ]
        leases = place(by_time, drained, run, self._held(run)) or ()
        kept = [self.gpus[part.uuid] for lease in leases for part in lease.parts]
        until = max((lease.ends for state in kept for lease in state.leases if lease.ends), default=self._now)
        self.kept.update({state.gpu.uuid: (run, until) for state in kept})
        return kept

    def attainable(self, request: Request) -> Request:
        """The request as rivals should see it: without the GPUs that no job's end would give us."""
        states = (self.gpus[uuid] for uuid in request.gpus)
        usable = (s for s in states if s.obstacle is None and s.drained().fits(request, self._me.run))
        return structs.replace(request, gpus=tuple(state.gpu.uuid for state in usable))

    def explain(self, requests: Requests) -> Wait:
        """Why our job found no GPUs. The text changes only when the reason does."""
        me = self._me
        wanted = {uuid: self.gpus[uuid] for request in requests for uuid in request.gpus}
        obstacles = [wait for state in wanted.values() if (wait := _obstacle(state, requests, me.run))]
        notes = list(dict.fromkeys(wait.text for wait in obstacles))
        clear = {uuid: state for uuid, state in wanted.items() if state.obstacle is None}
        ours = {u: s for u, s in clear.items() if u not in self.kept or self.kept[u][0] is me}
        unkept = {uuid: state for uuid, state in ours.items() if uuid not in self.kept}

        def would_fit(gpus: States, run: Ticket = me, held: frozenset[str] = frozenset()) -> bool:
            return place(requests, gpus, run, held) is not None

        if would_fit(unkept, held=self._held(me)):
            cause, text = Cause.STAGGER, "starts on one GPU are staggered"
        elif would_fit(unkept, structs.replace(me, max_gpus=None)):
            cause, text = Cause.LIMIT, f"this run may hold only {me.max_gpus} of the GPUs at a time"
        elif would_fit({uuid: state.drained(me.run) for uuid, state in ours.items()}):
            cause, text = Cause.OWN, "the GPUs are taken by this run's other jobs"
        elif obstacles and not would_fit({u: replace(s, leases=()) for u, s in clear.items()}):
            mildest = min(obstacles, key=lambda wait: wait.cause is Cause.LOST)
            return Wait(mildest.cause, "; ".join(notes))
        else:
            holders = {lease.user for s in clear.values() for lease in s.leases if lease.run != me.run}
            ahead = {self.kept[uuid][0].user for uuid in clear.keys() - ours.keys()}
            users, verb = ", ".join(sorted(holders or ahead)), "taken by" if holders else "promised to"
            cause, text = Cause.OTHERS, f"the GPUs are {verb} other jobs of {users or me.user}"
        return Wait(cause, "; ".join([text, *notes]))

    def _held(self, run: Ticket) -> frozenset[str]:
        """The GPUs that count against the run's limit, if it has one."""
        if run.max_gpus is None:
            return frozenset()
        leased = (u for u, state in self.gpus.items() if any(lease.run == run.run for lease in state.leases))
        return frozenset(leased).union(u for u, (keeper, _) in self.kept.items() if keeper is run)


def _obstacle(state: GpuState, requests: Requests, run: str) -> Wait | None:
    empty = replace(state, leases=())
    if state.obstacle or any(empty.fits(request, run) for request in requests):
        return state.obstacle
    # Rounded, so that a display's small changes do not read as a new reason.
    held = size(round((state.standing_mib + state.outside_mib) / 100) * 100)
    text = f"GPU {state.gpu.label} lacks the memory while a display or outside processes hold about {held}"
    return Wait(Cause.OUTSIDE, text)
