"""Why a job waits."""

from enum import StrEnum
from typing import NamedTuple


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
    OUT_OF_SERVICE = "out_of_service"

    @property
    def times_out(self) -> bool:
        """Whether something other than the run itself is to blame."""
        return self not in (Cause.CORES, Cause.OWN, Cause.LIMIT, Cause.STAGGER)


SUMMARIES: dict[str, str] = {
    Cause.CORES: "no free core or other Snakemake resource",
    Cause.OWN: "GPUs held or kept by this run's jobs",
    Cause.LIMIT: "a limit on how many GPUs may be held",
    Cause.STAGGER: "staggered starts",
    Cause.OTHERS: "GPUs held or kept by other runs",
    Cause.OUTSIDE: "outside processes or locks",
    Cause.EARLIER_START: "an earlier start of the same job",
    Cause.LOST: "a GPU that stopped answering",
    Cause.OUT_OF_SERVICE: "a GPU that was out of service",
}


class Wait(NamedTuple):
    cause: Cause
    text: str
    # What is in the way, for the report: a cause, who exactly, and that one's part of the blame.
    blame: tuple[tuple[Cause, str, float], ...] = ()

    @property
    def gist(self) -> object:
        """Stays the same while only counts and times change."""
        return frozenset(who for _, who, _ in self.blame) or self.text

    @property
    def public_text(self) -> str:
        """For a reader who is not looking at our run."""
        return self.text.replace("this run", "its own run")
