"""What never changes about a GPU, and how users name GPUs."""

import math
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field

from .errors import Refusal
from .text import plain, size

# These are distances between two GPUs. Those through the PCI tree lie between them, from 0 to 50.
LINKED = -10
FAR = 60

BY_INDEX = "GPU-index-"  # With an index, this stands for a UUID that no driver has told us.
ANY_OUTSIDER = 2**30  # A job that tolerates so many MiB of outside processes tolerates any.
_MUCH_SMALLER = 0.8


@dataclass(frozen=True)
class Gpu:
    """Whatever can be leased counts as a GPU: a whole one, a MIG instance or one of AMD's partitions."""

    index: int  # It is nvidia-smi's or rocm-smi's, or -1 where only the UUID is known.
    uuid: str
    name: str
    memory_mib: int | None = None
    mig: int | None = None  # A MIG instance has this number within the GPU at `index`.
    one_context: bool = False  # In exclusive compute mode, a second process would fail.
    links: Mapping[str, int] = field(default_factory=dict, compare=False)  # These are distances, by UUID.
    maker: str = "nvidia"
    parent: str | None = None  # It is a part of the GPU that has this UUID.
    siblings: tuple[str, ...] = ()  # These share its memory, as MIG's compute instances do.
    built_in: bool = False  # It is the small GPU inside a processor.

    @property
    def label(self) -> str:
        if self.index < 0:
            return self.uuid
        return str(self.index) if self.mig is None else f"{self.index}:{self.mig}"

    @property
    def description(self) -> str:
        return f"{self.name}, {size(self.memory_mib)}" if self.memory_mib else self.name

    def is_a(self, model: str) -> bool:
        """Match whole words, so that an A10 is not an A100. They may be run together, as in `rtx3090`."""
        sold_as = f"{round(self.memory_mib / 1024)}gb" if self.memory_mib else ""
        name = _words(f"{self.maker} {self.name} {sold_as}")
        pattern = re.compile("".join(f"(?:{re.sub(r'(?<=[0-9])gb$', 'gb?', word)})?" for word in name))
        alternatives = map(_words, re.split(r"[|,]|\bor\b", model))
        # Clusters say `tesla` of models whose names no longer have it.
        return any(
            words and all(map(pattern.fullmatch, set(words) - {"tesla"} or words)) for words in alternatives
        )


def size_ranks(gpus: Iterable[Gpu]) -> dict[int | None, int]:
    """Rank the GPUs' sizes from the largest down. Sizes that differ little have one rank."""
    ranks: dict[int | None, int] = {None: 0}
    rank = -1
    top = math.inf
    for mib in sorted({gpu.memory_mib for gpu in gpus if gpu.memory_mib}, reverse=True):
        if mib < _MUCH_SMALLER * top:
            rank = rank + 1
            top = mib
        ranks[mib] = rank
    return ranks


def labels(gpus: Iterable[Gpu]) -> str:
    return ",".join(gpu.label for gpu in gpus)


def in_words(gpus: Sequence[Gpu]) -> str:
    return f"{'GPU' if len(gpus) == 1 else 'GPUs'} {labels(gpus)}"


def named(text: str, gpus: Sequence[Gpu]) -> list[Gpu]:
    """Return the GPUs in a list that a user typed, in its order."""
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
    """An index or a parent's UUID stands for all of its parts. The start of a UUID must be unique."""
    if "-" not in entry[1:]:  # A Jetson's UUID has no GPU- in front.
        return [gpu for gpu in gpus if entry in (gpu.label, str(gpu.index))]
    uuids = {
        uuid
        for gpu in gpus
        for uuid in (gpu.uuid, gpu.parent)
        if uuid and uuid.lower().startswith(entry.lower())
    }
    return [gpu for gpu in gpus if uuids & {gpu.uuid, gpu.parent}] if len(uuids) == 1 else []


def _words(text: str) -> list[str]:
    return re.findall(r"[^\W_]+", text.lower()[:200])
