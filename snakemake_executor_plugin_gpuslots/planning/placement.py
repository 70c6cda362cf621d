"""Which GPUs a job gets."""

from collections.abc import Iterable, Iterator, Sequence
from fractions import Fraction
from itertools import combinations, islice
from typing import NamedTuple

from ..model.gpu import FAR, LINKED, size_ranks
from ..model.lease import Lease, Ticket
from ..model.request import Request
from .occupancy import GpuState, States

# This bounds each search, and covers every choice of GPUs on a machine that has up to 13.
MAX_TRIES = 2000

GpuSet = tuple[GpuState, ...]


class Limit(NamedTuple):
    """A cap on how many GPUs a run may hold, or all the runs of its user together."""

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
    """Return a lease for each request, or None unless all fit at once.

    With `in_order`, a request gets the first of its GPUs that fit, rather than the best.
    """
    tries = iter(range(MAX_TRIES))

    def most_demanding_first(number: int) -> tuple[int, Fraction, int]:
        """Place the hardest request first, so that the first try nearly always works."""
        request = requests[number]
        return len(request.gpus), -request.share, -(request.memory_mib or 0)

    def search(todo: list[int], gpus: States, limits: Sequence[Limit]) -> dict[int, Lease] | None:
        number, *rest = todo
        request = requests[number]
        for chosen, _ in zip(_choices(request, gpus, run, limits, in_order), tries, strict=False):
            lease = _lease(request, [gpus[uuid] for uuid in chosen], run)
            if not rest:
                return {number: lease}
            gpus_after = {uuid: state.plus(lease) for uuid, state in gpus.items()}
            limits_after = [limit._replace(held=limit.held.union(chosen)) for limit in limits]
            if found := search(rest, gpus_after, limits_after):
                return {number: lease, **found}
        return None

    numbers = range(len(requests))
    found = search(sorted(numbers, key=most_demanding_first), gpus, limits)
    return [found[number] for number in numbers] if found else None


def _lease(request: Request, states: list[GpuState], run: Ticket) -> Lease:
    return Lease(
        parts=tuple(state.part_for(request) for state in states),
        run=run.run,
        label="",
        pid=run.pid,
        since=0,
        guessed=request.guessed,
        declared=request.declared,
        company=request.company,
        user=run.user,
    )


def _choices(
    request: Request, gpus: States, run: Ticket, limits: Sequence[Limit], in_order: bool
) -> Iterator[tuple[str, ...]]:
    """Yield every set of GPUs that fits the request within the limits, beginning with the best."""
    fitting = [gpus[uuid] for uuid in request.gpus if uuid in gpus and gpus[uuid].fits(request, run.run)]
    if len(fitting) < request.count:
        return
    sets: Iterable[GpuSet]
    if in_order:
        sets = _sets_of(request.count, _held_first(fitting, request.count, limits))
    else:
        sets = _best_first(fitting, request, limits, gpus)
    for chosen in sets:
        uuids = tuple(state.gpu.uuid for state in chosen)
        if all(len(limit.held.union(uuids)) <= limit.most for limit in limits):
            yield uuids


def _best_first(
    fitting: list[GpuState], request: Request, limits: Sequence[Limit], gpus: States
) -> Iterable[GpuSet]:
    ranks = size_ranks(state.gpu for state in fitting if request.largest_first)
    fitting = sorted(
        fitting,
        key=lambda state: (not state.idle, state.is_doubtful, ranks.get(state.gpu.memory_mib, 0), state.load),
    )
    fitting = _held_first(fitting, request.count, limits)
    if request.count == 1:
        return _sets_of(1, _sparing_pairs(fitting, gpus))
    sets = _sets_of(request.count, fitting)
    all_alike = all(not state.gpu.links and state.gpu.name == fitting[0].gpu.name for state in fitting)
    return sets if all_alike else sorted(sets, key=lambda chosen: _demerits(chosen, ranks))


def _held_first(fitting: list[GpuState], count: int, limits: Sequence[Limit]) -> list[GpuState]:
    """Near a limit, put the GPUs first that are held already, or the bounded search could miss them."""
    tight = [limit for limit in limits if limit.most - len(limit.held) < count]
    if not tight:
        return fitting
    return sorted(fitting, key=lambda state: sum(state.gpu.uuid not in limit.held for limit in tight))


def _sets_of(count: int, fitting: list[GpuState]) -> Iterator[GpuSet]:
    """Yield the sets of this many GPUs. No set mixes makers, since no job could use both kinds."""
    if count == 1:
        yield from zip(fitting)
        return
    for maker in dict.fromkeys(state.gpu.maker for state in fitting):
        own = [state for state in fitting if state.gpu.maker == maker]
        yield from islice(combinations(own, count), MAX_TRIES)


def _demerits(chosen: GpuSet, ranks: dict[int | None, int]) -> tuple[int, ...]:
    """Score a set of GPUs, where less is better. Its smallest GPU and its slowest link limit a job."""
    gpus = [state.gpu for state in chosen]
    distances = [a.links.get(b.uuid, FAR) for a, b in combinations(gpus, 2)]
    smallest = max(ranks.get(gpu.memory_mib, 0) for gpu in gpus)
    kinds = len({gpu.name for gpu in gpus})
    shared = sum(not state.idle for state in chosen)
    doubtful = sum(state.is_doubtful for state in chosen)
    return shared, doubtful, smallest, kinds, max(distances), sum(distances)


def _sparing_pairs(fitting: list[GpuState], gpus: States) -> list[GpuState]:
    """Among idle GPUs that are as fast as the best, prefer those that break up the fewest linked pairs."""
    first = fitting[0].gpu

    def idle_partners(state: GpuState) -> int:
        links = state.gpu.links.items()
        return sum(distance == LINKED and uuid in gpus and gpus[uuid].idle for uuid, distance in links)

    def alike(state: GpuState) -> bool:
        is_as_fast = (state.gpu.name, state.gpu.memory_mib) == (first.name, first.memory_mib)
        return state.idle and is_as_fast and not state.is_doubtful

    others = [state for state in fitting if not alike(state)]
    return sorted(filter(alike, fitting), key=idle_partners) + others
