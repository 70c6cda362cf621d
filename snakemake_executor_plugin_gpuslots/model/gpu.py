"""What never changes about a GPU, and how users name GPUs."""

import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field

from .errors import Refusal
from .text import plain

# Distances between two GPUs. Those through the PCI tree lie between these two, from 0 to 50.
LINKED = -10
FAR = 60


@dataclass(frozen=True)
class Gpu:
    index: int  # as nvidia-smi shows it; -1 where only the UUID is known
    uuid: str
    name: str
    memory_mib: int | None = None
    mig: int | None = None  # which MIG instance of GPU `index` this is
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


def labels(gpus: Iterable[Gpu]) -> str:
    return ",".join(gpu.label for gpu in gpus)


def in_words(gpus: Sequence[Gpu]) -> str:
    return f"{'GPU' if len(gpus) == 1 else 'GPUs'} {labels(gpus)}"


def named(text: str, gpus: Sequence[Gpu]) -> list[Gpu]:
    """The GPUs in a list that a user typed, in its order."""
    chosen: list[Gpu] = []
    for entry in entries(text):
        found = find(entry, gpus)
        if not found:
            raise Refusal(
                f"'{plain(entry)}' names no single GPU that works here. Choose among {labels(gpus)}, "
                "by index or by UUID."
            )
        if any(gpu in chosen for gpu in found):
            raise Refusal(f"GPU {entry} is named twice. Name each GPU once.")
        chosen += found
    return chosen


def entries(text: str) -> list[str]:
    return re.split(r"\s*,\s*|\s+", text.strip(" ,"))


def find(entry: str, gpus: Sequence[Gpu]) -> list[Gpu]:
    """An index stands for all its MIG instances; the start of a UUID must be unique."""
    if entry.upper().startswith(("GPU-", "MIG-")):
        found = [gpu for gpu in gpus if gpu.uuid.lower().startswith(entry.lower())]
        return found if len(found) == 1 else []
    return [gpu for gpu in gpus if entry in (gpu.label, str(gpu.index))]


def _words(text: str) -> set[str]:
    return set(re.findall(r"[^\W_]+", text.lower()))
