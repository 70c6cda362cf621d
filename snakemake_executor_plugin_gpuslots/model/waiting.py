"""Why a job waits."""

from enum import StrEnum
from typing import NamedTuple


class WaitCause(StrEnum):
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
        return self not in (WaitCause.CORES, WaitCause.OWN, WaitCause.LIMIT, WaitCause.STAGGER)


SUMMARIES: dict[str, str] = {
    WaitCause.CORES: "no free core or other Snakemake resource",
    WaitCause.OWN: "GPUs held or kept by this run's jobs",
    WaitCause.LIMIT: "a limit on how many GPUs may be held",
    WaitCause.STAGGER: "staggered starts",
    WaitCause.OTHERS: "GPUs held or kept by other runs",
    WaitCause.OUTSIDE: "outside processes or locks",
    WaitCause.EARLIER_START: "an earlier start of the same job",
    WaitCause.LOST: "a GPU that stopped answering",
    WaitCause.OUT_OF_SERVICE: "a GPU that was out of service",
}


class Wait(NamedTuple):
    cause: WaitCause
    text: str
    # What is in the way, for the report: a cause, who exactly, and that one's part of the blame.
    blame: tuple[tuple[WaitCause, str, float], ...] = ()

    @property
    def gist(self) -> object:
        """Stays the same while only counts and times change."""
        return frozenset(who for _, who, _ in self.blame) or self.text

    @property
    def public_text(self) -> str:
        """For a reader who is not looking at our run."""
        return self.text.replace("this run", "its own run")
