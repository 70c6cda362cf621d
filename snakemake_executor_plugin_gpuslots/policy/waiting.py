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
    UNMANAGED = "unmanaged"
    TWIN = "twin"
    LOST = "lost"

    @property
    def outside(self) -> bool:
        """Whether something outside the run is to blame. Only such waits time out."""
        return self in (Cause.OTHERS, Cause.UNMANAGED, Cause.TWIN, Cause.LOST)


SUMMARIES: dict[str, str] = {
    Cause.CORES: "no free core or other Snakemake resource",
    Cause.OWN: "cards held by this run's jobs",
    Cause.LIMIT: "the limit of --gpuslots-max-gpus",
    Cause.STAGGER: "staggered starts",
    Cause.OTHERS: "cards held by other runs",
    Cause.UNMANAGED: "unmanaged processes or locks",
    Cause.TWIN: "an earlier start of the same job",
    Cause.LOST: "a card that stopped answering",
}


@dataclass(frozen=True)
class Wait:
    cause: Cause
    text: str
