"""What never changes about a card, and how users name cards."""

import re
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field

from .errors import Refusal

# Distances between two cards. NVML's PCI levels lie between these two, from 0 to 50.
NVLINK = -10
FAR = 60


@dataclass(frozen=True)
class Device:
    index: int  # as nvidia-smi shows it; -1 where only the UUID is known
    uuid: str
    name: str
    memory_mib: int | None = None
    mig: int | None = None  # which MIG instance of card `index` this is
    one_context: bool = False  # exclusive compute mode: a second process would fail
    links: Mapping[str, int] = field(default_factory=dict, compare=False)  # UUID -> distance

    @property
    def label(self) -> str:
        if self.index < 0:
            return self.uuid
        return str(self.index) if self.mig is None else f"{self.index}:{self.mig}"

    def is_a(self, model: str) -> bool:
        """Match whole words, so that an A10 is not an A100. Older names leave out the maker."""
        return _words(model) <= _words(f"nvidia {self.name}")


def labels(devices: Iterable[Device]) -> str:
    return ",".join(device.label for device in devices)


def in_words(devices: Sequence[Device]) -> str:
    return f"{'card' if len(devices) == 1 else 'cards'} {labels(devices)}"


def named(text: str, devices: Sequence[Device]) -> list[Device]:
    """The cards in a list that a user typed, in its order."""
    chosen: list[Device] = []
    for entry in entries(text):
        found = _find(entry, devices)
        if not found:
            raise Refusal(
                f"'{entry}' names no single card that works here. Choose among {labels(devices)}, "
                "by index or by UUID."
            )
        if any(device in chosen for device in found):
            raise Refusal(f"card {entry} is named twice. Name each card once.")
        chosen += found
    return chosen


def entries(text: str) -> list[str]:
    return re.split(r"\s*,\s*|\s+", text.strip(" ,"))


def visible(
    inherited: str, devices: Sequence[Device], unusable: Collection[int] = ()
) -> tuple[list[Device], str | None]:
    """Read CUDA_VISIBLE_DEVICES as CUDA does: the cards, and the bad entry that ended the list."""
    chosen: list[Device] = []
    for entry in map(str.strip, inherited.rstrip(", ").split(",")):
        if entry in map(str, unusable):
            continue
        found = _find(entry, devices)
        if not found:
            return chosen, entry
        if any(device in chosen for device in found):
            raise Refusal(f"CUDA_VISIBLE_DEVICES={inherited} names card {entry} twice. Name each card once.")
        chosen += found
    return chosen, None


def _find(entry: str, devices: Sequence[Device]) -> list[Device]:
    """An index stands for all its MIG instances; the start of a UUID must be unique."""
    if entry.upper().startswith(("GPU-", "MIG-")):
        found = [device for device in devices if device.uuid.lower().startswith(entry.lower())]
        return found if len(found) == 1 else []
    return [device for device in devices if entry in (device.label, str(device.index))]


def _words(text: str) -> set[str]:
    return set(re.findall(r"[^\W_]+", text.lower()))
