"""Which GPUs a job gets."""

from collections.abc import Iterable, Iterator, Sequence
from itertools import chain, combinations, islice
from typing import NamedTuple

from ..model.gpu import FAR, LINKED, size_ranks
from ..model.lease import Lease, Ticket
from ..model.request import Request
from .occupancy import GpuState, States

# Bounds each search. It covers every choice of GPUs on a machine of up to 13.
MAX_TRIES = 2000


class Limit(NamedTuple):
    """On how many GPUs a run, or all the runs of its user, may hold."""

    most: int
    held: frozenset[str] = frozenset()
    per_user: bool = False


def place(
    requests: Sequence[Request],
    gpus: States,
    run: Ticket,
    limits: Sequence[Limit] = (),
    in_order: bool = False,
) -> list[Lease] | None:
    """Leases for all the requests at once, or None. `in_order` takes the first that fit, not the best."""
    # The most demanding goes first, so that the first try nearly always works.
    order = sorted(
        range(len(requests)),
        key=lambda i: (len(requests[i].gpus), -requests[i].share, -(requests[i].memory_mib or 0)),
    )
    tries = iter(range(MAX_TRIES))

    def search(todo: list[int], gpus: States, limits: Sequence[Limit]) -> dict[int, Lease] | None:
        request = requests[todo[0]]
        rest = todo[1:]
        for chosen, _ in zip(_choices(request, gpus, run, limits, in_order), tries, strict=False):
            parts = tuple(gpus[uuid].part_for(request) for uuid in chosen)
            lease = Lease(parts, run.run, "", run.pid, 0, guessed=request.guessed, user=run.user)
            lease.declared = request.declared
            lease.company = request.company
            if not rest:
                return {todo[0]: lease}
            taken = {uuid: state.plus(lease) for uuid, state in gpus.items()}
            if found := search(
                rest, taken, [limit._replace(held=limit.held.union(chosen)) for limit in limits]
            ):
                return {todo[0]: lease, **found}
        return None

    found = search(order, gpus, limits)
    return [found[i] for i in range(len(requests))] if found else None


def _choices(
    request: Request, gpus: States, run: Ticket, limits: Sequence[Limit], in_order: bool
) -> Iterator[tuple[str, ...]]:
    """Every set of GPUs that fits, best first."""
    fitting = [gpus[uuid] for uuid in request.gpus if uuid in gpus and gpus[uuid].fits(request, run.run)]
    if len(fitting) < request.count:
        return
    ranks = size_ranks(state.gpu for state in fitting if request.largest_first)
    if not in_order:
        fitting.sort(key=lambda state: (not state.idle, ranks.get(state.gpu.memory_mib, 0), state.load))
    # No more new GPUs than the limit leaves, or the bounded search below could miss every legal set.
    if tight := [limit for limit in limits if limit.most - len(limit.held) < request.count]:
        fitting.sort(key=lambda state: sum(state.gpu.uuid not in limit.held for limit in tight))
    sets: Iterable[tuple[GpuState, ...]]
    if request.count == 1:
        sets = zip(fitting if in_order else _sparing_pairs(fitting, gpus))
    else:
        makers = dict.fromkeys(state.gpu.maker for state in fitting)
        alike = ([state for state in fitting if state.gpu.maker == maker] for maker in makers)
        sets = chain.from_iterable(islice(combinations(own, request.count), MAX_TRIES) for own in alike)
        if not in_order and any(s.gpu.links or s.gpu.name != fitting[0].gpu.name for s in fitting):
            sets = sorted(sets, key=lambda chosen: _demerits(chosen, ranks))
    for chosen in sets:
        uuids = tuple(state.gpu.uuid for state in chosen)
        if all(len(limit.held.union(uuids)) <= limit.most for limit in limits):
            yield uuids


def _demerits(chosen: tuple[GpuState, ...], ranks: dict[int | None, int]) -> tuple[int, ...]:
    """The smallest GPU limits a job, and its slowest GPU and link pace it."""
    gpus = [state.gpu for state in chosen]
    distances = [a.links.get(b.uuid, FAR) for a, b in combinations(gpus, 2)]
    smallest = max(ranks.get(gpu.memory_mib, 0) for gpu in gpus)
    kinds = len({gpu.name for gpu in gpus})
    return sum(not state.idle for state in chosen), smallest, kinds, max(distances), sum(distances)


def _sparing_pairs(fitting: list[GpuState], gpus: States) -> list[GpuState]:
    """Of the idle GPUs that are as fast as the first, put those first that break the fewest links."""

    first = fitting[0].gpu

    def idle_partners(state: GpuState) -> int:
        links = state.gpu.links.items()
        return sum(distance == LINKED and uuid in gpus and gpus[uuid].idle for uuid, distance in links)

    def alike(state: GpuState) -> bool:
        return state.idle and (state.gpu.name, state.gpu.memory_mib) == (first.name, first.memory_mib)

    return sorted(filter(alike, fitting), key=idle_partners) + [s for s in fitting if not alike(s)]
