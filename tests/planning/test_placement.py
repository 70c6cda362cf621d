"""Whatever the order of requests and releases, no GPU is overbooked and what fits is placed."""

from fractions import Fraction
from itertools import combinations, product

from hypothesis import given
from hypothesis import strategies as st
from msgspec.structs import replace

from snakemake_executor_plugin_gpuslots.model.gpu import Gpu
from snakemake_executor_plugin_gpuslots.model.lease import Lease, Ticket
from snakemake_executor_plugin_gpuslots.model.request import Request
from snakemake_executor_plugin_gpuslots.planning import placement
from snakemake_executor_plugin_gpuslots.planning.occupancy import GpuState

SIZES = {"a": 24000, "b": 24000, "c": 12000, "d": 48000}
EMPTY = {uuid: GpuState(Gpu(i, uuid, "GPU", mib)) for i, (uuid, mib) in enumerate(SIZES.items())}
ME = Ticket("mine", 1)


def place(*arguments):
    leases = placement.place(*arguments)
    return leases and tuple(tuple(part.uuid for part in lease.parts) for lease in leases)


def plus(state, request):
    return state.plus(Lease((state.part_for(request),), ME.run, "", 1, 0))


pools = st.lists(st.sampled_from(list(SIZES)), min_size=1, unique=True).map(tuple)
by_slots = st.builds(
    Request, st.integers(1, 3), pools, st.sampled_from([Fraction(1, n) for n in (1, 2, 3, 4)])
)
by_memory = st.builds(
    Request,
    st.integers(1, 2),
    pools,
    st.sampled_from([Fraction(0), Fraction(1, 4)]),
    st.integers(1, 25000),
    st.just(False),
)
requests = by_slots | by_memory


def sound(uuid, on_gpu):
    """The promise, written out independently of GPU.fits."""
    memory = sum(r.memory_mib or int(SIZES[uuid] * r.share) for r in on_gpu)
    alone = len(on_gpu) == 1 or all(r.share < 1 for r in on_gpu)
    return alone and sum(r.share for r in on_gpu) <= 1 and memory <= SIZES[uuid]


def all_sound(held, limit=None):
    used = {uuid for _, uuids in held for uuid in uuids}
    within = limit is None or len(used) <= limit
    return within and all(sound(uuid, [r for r, uuids in held if uuid in uuids]) for uuid in used)


def gpus_with(held):
    gpus = dict(EMPTY)
    for request, uuids in held:
        gpus |= {uuid: plus(gpus[uuid], request) for uuid in uuids}
    return gpus


@given(
    st.lists(st.lists(requests, min_size=1, max_size=3) | st.integers(0), max_size=25),
    st.none() | st.integers(1, 4),
)
def test_nothing_is_overbooked_and_what_fits_is_placed(steps, limit):
    held = []
    for step in steps:
        if isinstance(step, int):
            held = [entry for number, entry in enumerate(held) if number != step % len(held)]
            continue
        in_use = frozenset(uuid for _, uuids in held for uuid in uuids)
        found = place(step, gpus_with(held), ME, [placement.Limit(limit, in_use)] * bool(limit))
        if found is None:
            every_way = product(*(combinations(request.gpus, request.count) for request in step))
            assert not any(all_sound([*held, *zip(step, way, strict=True)], limit) for way in every_way)
        else:
            for request, uuids in zip(step, found, strict=True):
                assert len(set(uuids)) == request.count and set(uuids) <= set(request.gpus)
            held += zip(step, found, strict=True)
            assert all_sound(held, limit)


@given(st.integers(1, 40), st.integers(4000, 150_000), st.integers(0, 700), st.integers(0, 3000))
def test_n_jobs_always_fit_on_an_idle_gpu_and_no_more(n, total, driver, display):
    gpu, request = (
        GpuState(Gpu(0, "a", "GPU", total), (), driver, display),
        Request(1, ("a",), Fraction(1, n)),
    )
    for _ in range(n):
        assert gpu.fits(request, ME.run)
        gpu = plus(gpu, request)
    assert not gpu.fits(request, ME.run)


def test_idle_gpus_go_first_in_order_of_preference_then_the_least_loaded():
    quarter, held = Request(1, ("b", "a"), Fraction(1, 4)), [(Request(1, ("a",), Fraction(1, 2)), ("a",))]
    assert place([quarter], EMPTY, ME) == (("b",),)
    assert place([replace(quarter, gpus=("a", "b"))], gpus_with([*held, (quarter, ("b",))]), ME) == (("b",),)


def test_a_gpu_sold_as_a_size_fits_that_size():
    t4 = GpuState(Gpu(0, "a", "Tesla T4", 15360), driver_mib=400)
    assert t4.fits(Request(1, ("a",), Fraction(0), 15259), ME.run)


def test_a_run_at_its_cap_finds_the_gpus_that_it_holds_among_very_many():
    gpus = {str(i): GpuState(Gpu(i, str(i), "GPU", 24000)) for i in range(32)}
    half = Request(4, tuple(gpus), Fraction(1, 2))
    held = ("28", "29", "30", "31")
    gpus |= {uuid: plus(gpus[uuid], half) for uuid in held}
    assert place([half], gpus, ME, [placement.Limit(4, frozenset(held))]) == (held,)
