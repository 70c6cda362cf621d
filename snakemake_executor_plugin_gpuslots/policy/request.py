"""What a job asks for, and whether this machine can ever give it."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from fractions import Fraction

from .device import Device, labels, named
from .errors import Refusal
from .text import counted, size

WHOLE = Fraction(1)
_BEYOND_ANY_CARD_MIB = 2**30


@dataclass(frozen=True)
class Ask:
    """A job's needs as its author wrote them."""

    count: int = 1
    share: Fraction | None = None
    memory_mib: int | None = None
    models: tuple[str, ...] = ()
    devices: str | None = None


@dataclass(frozen=True)
class Request:
    """An ask in this machine's terms: `count` of `cards`, and so much of each."""

    count: int
    cards: tuple[str, ...]  # UUIDs, in order of preference
    share: Fraction = WHOLE  # of a card's slots; the whole admits no neighbour
    memory_mib: int | None = None  # None: in proportion to `share`
    guessed: bool = False  # by `auto`


def resolve(
    ask: Ask,
    machine: Sequence[Device],
    pool: Sequence[Device],
    jobs_per_gpu: int,
    warn: Callable[[str], None],
) -> Request:
    """Narrow `pool`, the cards that the run may use, to those that suit `ask`."""
    cards = list(pool)
    if ask.devices is not None:
        cards = [device for device in named(ask.devices, machine) if device in pool]
        if not cards:
            raise Refusal(
                f"it asks for cards {ask.devices}, and the run may use only {labels(pool)}. "
                "Change gpu_devices, or give the run those cards."
            )
    for model in ask.models:
        cards = _of_model(model, cards, machine, warn)
    if ask.count > 1 and any(device.mig is not None for device in cards):
        cards = [device for device in cards if device.mig is None]
        if len(cards) < ask.count:
            raise Refusal(
                f"it asks for {ask.count} cards, and only {len(cards)} are not split by MIG. "
                "A job can use just one MIG instance: ask for one card."
            )
    if ask.count > len(cards):
        raise Refusal(
            f"it asks for {ask.count} cards, and may use only {len(cards)} ({labels(cards)}). "
            f"Ask for {len(cards)} or fewer."
        )
    if ask.memory_mib is None:
        share = Fraction(1, jobs_per_gpu)
    else:
        share, cards = Fraction(0), _with_memory(ask.memory_mib, ask.count, cards)
    return Request(ask.count, tuple(device.uuid for device in cards), ask.share or share, ask.memory_mib)


def largest(devices: Sequence[Device]) -> str:
    mib = max(device.memory_mib or 0 for device in devices)
    return f"The largest card has {size(mib)} ({mib} MiB)." if mib else "The cards' sizes are unknown."


def _of_model(
    model: str, cards: list[Device], machine: Sequence[Device], warn: Callable[[str], None]
) -> list[Device]:
    matching = [device for device in machine if device.is_a(model)]
    if not matching:
        warn(f"no card here is a '{model}', so that part of the request is ignored.")
        return cards
    allowed = [device for device in cards if device in matching]
    if not allowed:
        raise Refusal(
            f"it asks for a '{model}', which is card {labels(matching)} here, and may use only "
            f"{labels(cards)}. Give it that card, or drop the model."
        )
    return allowed


def _with_memory(mib: int, count: int, cards: list[Device]) -> list[Device]:
    roomy = [device for device in cards if mib <= (device.memory_mib or _BEYOND_ANY_CARD_MIB)]
    if len(roomy) < count:
        raise Refusal(
            f"it asks for {size(mib)} ({mib} MiB) on {counted(count, 'card')}, and "
            f"{f'only {len(roomy)}' if roomy else 'none'} of those it may use is that large. "
            f"{largest(cards)} Ask for less memory."
        )
    return roomy
