"""Whatever the order of requests and releases, no card is overbooked and what fits is placed."""

from dataclasses import replace
from fractions import Fraction
from itertools import combinations, product

from hypothesis import given
from hypothesis import strategies as st

from snakemake_executor_plugin_gpuslots.policy.card import Card, Party
from snakemake_executor_plugin_gpuslots.policy.device import Device
from snakemake_executor_plugin_gpuslots.policy.placement import place
from snakemake_executor_plugin_gpuslots.policy.request import Request

SIZES = {"a": 24000, "b": 24000, "c": 12000, "d": 48000}
EMPTY = {uuid: Card(Device(i, uuid, "card", mib)) for i, (uuid, mib) in enumerate(SIZES.items())}
ME = Party("mine", "me")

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


def sound(uuid, on_card):
    """The promise, written out independently of Card.fits."""
    memory = sum(r.memory_mib or int(SIZES[uuid] * r.share) for r in on_card)
    alone = len(on_card) == 1 or all(r.share < 1 for r in on_card)
    return alone and sum(r.share for r in on_card) <= 1 and memory <= SIZES[uuid]


def all_sound(held, limit=None):
    used = {uuid for _, uuids in held for uuid in uuids}
    within = limit is None or len(used) <= limit
    return within and all(sound(uuid, [r for r, uuids in held if uuid in uuids]) for uuid in used)


def cards_with(held):
    cards = dict(EMPTY)
    for request, uuids in held:
        cards |= {uuid: cards[uuid].book(request, ME) for uuid in uuids}
    return cards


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
        placement = place(step, cards_with(held), replace(ME, max_cards=limit), in_use)
        if placement is None:
            every_way = product(*(combinations(request.cards, request.count) for request in step))
            assert not any(all_sound([*held, *zip(step, way, strict=True)], limit) for way in every_way)
        else:
            for request, uuids in zip(step, placement, strict=True):
                assert len(set(uuids)) == request.count and set(uuids) <= set(request.cards)
            held += zip(step, placement, strict=True)
            assert all_sound(held, limit)


@given(st.integers(1, 40), st.integers(4000, 150_000), st.integers(0, 700), st.integers(0, 3000))
def test_n_jobs_always_fit_on_an_idle_card_and_no_more(n, total, driver, display):
    card, request = (
        Card(Device(0, "a", "card", total), (), driver, display),
        Request(1, ("a",), Fraction(1, n)),
    )
    for _ in range(n):
        assert card.fits(request, ME)
        card = card.book(request, ME)
    assert not card.fits(request, ME)


def test_idle_cards_go_first_in_order_of_preference_then_the_least_loaded():
    quarter, held = Request(1, ("b", "a"), Fraction(1, 4)), [(Request(1, ("a",), Fraction(1, 2)), ("a",))]
    assert place([quarter], EMPTY, ME, frozenset()) == (("b",),)
    assert place(
        [replace(quarter, cards=("a", "b"))], cards_with([*held, (quarter, ("b",))]), ME, frozenset()
    ) == (("b",),)


def test_a_card_sold_as_a_size_fits_that_size():
    t4 = Card(Device(0, "a", "Tesla T4", 15360), driver_mib=400)
    assert t4.fits(Request(1, ("a",), Fraction(0), 15259), ME)
