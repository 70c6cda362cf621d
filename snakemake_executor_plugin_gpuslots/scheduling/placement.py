"""Which GPUs a job gets."""

from collections.abc import Iterator, Sequence
from itertools import combinations, islice

from ..model.gpu import FAR, LINKED
from ..model.lease import Lease, Ticket
from ..model.request import Request
from .occupancy import GpuState, States

# Bounds each search. It covers every choice of GPUs on a machine of up to 13.
MAX_TRIES = 2000


def place(
    requests: Sequence[Request], gpus: States, run: Ticket, held: frozenset[str], in_order: bool = False
) -> list[Lease] | None:
    """Leases for all the requests at once, or None.

    `held` already counts against the run's limit. `in_order` takes the first GPUs that fit, not the best.
    """
    # The most demanding goes first, so that the first try nearly always works.
    order = sorted(
        range(len(requests)),
        key=lambda i: (len(requests[i].gpus), -requests[i].share, -(requests[i].memory_mib or 0)),
    )
    tries = iter(range(MAX_TRIES))

    def search(todo: list[int], gpus: States, held: frozenset[str]) -> dict[int, Lease] | None:
        request, rest = requests[todo[0]], todo[1:]
        for chosen, _ in zip(_choices(request, gpus, run, held, in_order), tries, strict=False):
            parts = tuple(gpus[uuid].part_for(request) for uuid in chosen)
            lease = Lease(parts, run.run, "", run.pid, 0, guessed=request.guessed, user=run.user)
            lease.declared, lease.company = request.declared, request.company
            if not rest:
                return {todo[0]: lease}
            taken = {**gpus, **{uuid: gpus[uuid].plus(lease) for uuid in chosen}}
            if found := search(rest, taken, held.union(chosen)):
                return {todo[0]: lease, **found}
        return None

    found = search(order, gpus, held)
    return [found[i] for i in range(len(requests))] if found else None


def _choices(
    request: Request, gpus: States, run: Ticket, held: frozenset[str], in_order: bool
) -> Iterator[tuple[str, ...]]:
    """Every set of GPUs that fits, best first."""
    fitting = [gpus[uuid] for uuid in request.gpus if uuid in gpus and gpus[uuid].fits(request, run.run)]
    if len(fitting) < request.count:
        return
    if not in_order:
        fitting.sort(key=lambda state: (not state.idle, state.load))
    # No more new GPUs than the limit leaves, or the bounded search below could miss every legal set.
    if run.max_gpus is not None and run.max_gpus - len(held) < request.count:
        fitting.sort(key=lambda state: state.gpu.uuid not in held)
    if request.count == 1 and not in_order:
        fitting = _sparing_pairs(fitting, gpus)
    sets: Iterator[tuple[GpuState, ...]] = islice(combinations(fitting, request.count), MAX_TRIES)
    if request.count > 1 and not in_order and any(state.gpu.links for state in fitting):
        sets = iter(sorted(sets, key=_spread))
    for chosen in sets:
        uuids = tuple(state.gpu.uuid for state in chosen)
        if run.max_gpus is None or len(held.union(uuids)) <= run.max_gpus:
            yield uuids


def _spread(chosen: tuple[GpuState, ...]) -> tuple[int, int, int]:
    """Idle GPUs first, then the set whose slowest link is fastest: it paces a collective."""
    distances = [a.gpu.links.get(b.gpu.uuid, FAR) for a, b in combinations(chosen, 2)]
    return sum(not state.idle for state in chosen), max(distances), sum(distances)


def _sparing_pairs(fitting: list[GpuState], gpus: States) -> list[GpuState]:
    """Of the idle GPUs that are as fast as the first, put those first that break the fewest links."""

    def idle_partners(state: GpuState) -> int:
        links = state.gpu.links.items()
        return sum(distance == LINKED and uuid in gpus and gpus[uuid].idle for uuid, distance in links)

    def alike(state: GpuState) -> bool:
        return state.idle and state.gpu.name == fitting[0].gpu.name

    return sorted(filter(alike, fitting), key=idle_partners) + [s for s in fitting if not alike(s)]
