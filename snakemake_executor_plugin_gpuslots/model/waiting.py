"""Why a job waits."""

from collections.abc import Callable, Hashable
from enum import StrEnum
from typing import NamedTuple


class WaitCause(StrEnum):
    """The values are stored in the history."""

    CORES = "cores"
    RAM = "ram"
    OWN = "own"
    LIMIT = "limit"
    STAGGER = "stagger"
    OTHERS = "others"
    OUTSIDE = "unmanaged"
    EARLIER_START = "twin"
    LOST = "lost"
    OUT_OF_SERVICE = "out_of_service"
    LEDGER = "ledger"
    GIVING_WAY = "giving_way"


# A wait does not time out if the run itself is its cause, or if a job has been stopped for its sake.
_PATIENT = (WaitCause.CORES, WaitCause.OWN, WaitCause.LIMIT, WaitCause.STAGGER, WaitCause.GIVING_WAY)

SUMMARIES: dict[str, str] = {
    WaitCause.CORES: "no free core or other resource",
    WaitCause.RAM: "RAM that other jobs had booked or taken",
    WaitCause.OWN: "GPUs held or kept by this run's jobs",
    WaitCause.LIMIT: "a limit on how many GPUs may be held",
    WaitCause.STAGGER: "staggered starts",
    WaitCause.OTHERS: "GPUs held or kept by other runs",
    WaitCause.OUTSIDE: "outside processes or locks",
    WaitCause.EARLIER_START: "an earlier start of the same job",
    WaitCause.LOST: "a GPU that stopped answering",
    WaitCause.OUT_OF_SERVICE: "a GPU that was out of service",
    WaitCause.LEDGER: "a ledger that could not be used",
    WaitCause.GIVING_WAY: "preemptible jobs that were giving way",
}

THIS_RUN = "this run"


class Hold(StrEnum):
    """How somebody has a GPU that we want."""

    LEASED = "held by"
    PROMISED = "promised to"  # It is their turn, and they have yet to take it.
    RESERVED = "kept for"


class Blocker(NamedTuple):
    """One of the things that are in a job's way."""

    cause: WaitCause
    hold: Hold | None  # An obstacle, such as an outside process, has none.
    who: str

    @property
    def in_words(self) -> str:
        return f"{self.hold} {self.who}" if self.hold else self.who


class Wait(NamedTuple):
    cause: WaitCause
    text: str
    blame: tuple[tuple[Blocker, float], ...] = ()  # The report splits the wait among these, each by its part.
    text_for_others: str | None = None  # Other runs read this where `text` speaks of "this run".
    give_up_after: float | None = None  # After so many seconds the job fails, whatever its timeout.
    is_own: bool = False  # The ends of the run's own jobs would settle this wait for RAM.

    @classmethod
    def naming_our_run(
        cls, cause: WaitCause, text: Callable[[str], str], blame: tuple[tuple[Blocker, float], ...] = ()
    ) -> "Wait":
        """`text` is given what its reader would call the run."""
        return cls(cause, text(THIS_RUN), blame, text("its own run"))

    @property
    def times_out(self) -> bool:
        return self.cause not in _PATIENT and not self.is_own

    def is_like(self, other: "Wait") -> bool:
        return self.cause is other.cause and self.give_up_after == other.give_up_after

    @property
    def gist(self) -> Hashable:
        """This stays the same while only counts and times change."""
        return frozenset(blocker for blocker, _ in self.blame) or self.text

    @property
    def kind(self) -> Hashable:
        """This leaves out who holds what, which among several users changes with every job."""
        if not self.blame:
            return self.text
        obstacles = frozenset(blocker for blocker, _ in self.blame if blocker.hold is None)
        return obstacles, any(blocker.hold is Hold.RESERVED for blocker, _ in self.blame)
