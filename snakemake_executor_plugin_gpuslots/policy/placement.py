"""Which cards a job gets."""

from collections.abc import Iterator, Mapping, Sequence
from itertools import combinations, islice

from .card import Card, Party
from .device import FAR, NVLINK
from .request import Request

Cards = Mapping[str, Card]
Placement = tuple[tuple[str, ...], ...]  # the UUIDs for each request

# Bounds each search. It covers every choice of cards on a machine of up to 13.
MAX_TRIES = 2000


def place(requests: Sequence[Request], cards: Cards, party: Party, held: frozenset[str]) -> Placement | None:
    """Cards for all the requests at once, or None. `held` already counts against the party's limit."""
    # The most demanding goes first, so that the first try nearly always works.
    order = sorted(
        range(len(requests)),
        key=lambda i: (len(requests[i].cards), -requests[i].share, -(requests[i].memory_mib or 0)),
    )
    tries = iter(range(MAX_TRIES))

    def search(todo: list[int], cards: Cards, held: frozenset[str]) -> dict[int, tuple[str, ...]] | None:
        request, rest = requests[todo[0]], todo[1:]
        for chosen, _ in zip(_choices(request, cards, party, held), tries, strict=False):
            if not rest:
                return {todo[0]: chosen}
            booked = {**cards, **{uuid: cards[uuid].book(request, party) for uuid in chosen}}
            if found := search(rest, booked, held.union(chosen)):
                return {todo[0]: chosen, **found}
        return None

    found = search(order, cards, held)
    return tuple(found[i] for i in range(len(requests))) if found else None


def _choices(request: Request, cards: Cards, party: Party, held: frozenset[str]) -> Iterator[tuple[str, ...]]:
    """Every set of cards that fits, best first."""
    fitting = [cards[uuid] for uuid in request.cards if uuid in cards and cards[uuid].fits(request, party)]
    fitting.sort(key=lambda card: (not card.idle, card.load))
    if party.max_cards is not None:
        # No more new cards than the limit leaves, or the bounded search below could miss every legal set.
        spare = party.max_cards - len(held)
        if spare < request.count:
            fitting.sort(key=lambda card: card.device.uuid not in held)
    if request.count == 1:
        fitting = _sparing_pairs(fitting, cards)
    sets: Iterator[tuple[Card, ...]] = islice(combinations(fitting, request.count), MAX_TRIES)
    if request.count > 1 and any(card.device.links for card in fitting):
        sets = iter(sorted(sets, key=_spread))
    for chosen in sets:
        uuids = tuple(card.device.uuid for card in chosen)
        if party.max_cards is None or len(held.union(uuids)) <= party.max_cards:
            yield uuids


def _spread(chosen: tuple[Card, ...]) -> tuple[int, int, int]:
    """Idle cards first, then the set whose slowest link is fastest: it paces a collective."""
    distances = [a.device.links.get(b.device.uuid, FAR) for a, b in combinations(chosen, 2)]
    return sum(not card.idle for card in chosen), max(distances), sum(distances)


def _sparing_pairs(fitting: list[Card], cards: Cards) -> list[Card]:
    """Of the idle cards that are as fast as the first, put those first that break the fewest links."""

    def idle_partners(card: Card) -> int:
        links = card.device.links.items()
        return sum(distance == NVLINK and uuid in cards and cards[uuid].idle for uuid, distance in links)

    def alike(card: Card) -> bool:
        return card.idle and card.device.name == fitting[0].device.name

    return sorted(filter(alike, fitting), key=idle_partners) + [card for card in fitting if not alike(card)]
