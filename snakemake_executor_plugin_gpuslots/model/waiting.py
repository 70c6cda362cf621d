"""Why a job waits."""

from dataclasses import dataclass
from enum import StrEnum


class Cause(StrEnum):
    """The values are stored in the history."""

    CORES = "cores"
    OWN = "own"
    LIMIT = "limit"
    STAGGER = "stagger"
    OTHERS = "others"
    OUTSIDE = "unmanaged"
    EARLIER_START = "twin"
    LOST = "lost"

    @property
    def times_out(self) -> bool:
        """Whether something other than the run itself is to blame."""
        return self in (Cause.OTHERS, Cause.OUTSIDE, Cause.EARLIER_START, Cause.LOST)


SUMMARIES: dict[str, str] = {
    Cause.CORES: "no free core or other Snakemake resource",
    Cause.OWN: "GPUs held by this run's jobs",
    Cause.LIMIT: "the limit of --gpuslots-max-gpus",
    Cause.STAGGER: "staggered starts",
    Cause.OTHERS: "GPUs held by other runs",
    Cause.OUTSIDE: "outside processes or locks",
    Cause.EARLIER_START: "an earlier start of the same job",
    Cause.LOST: "a GPU that stopped answering",
}


@dataclass(frozen=True)
class Wait:
    cause: Cause
    text: str
