"""What the engine needs of a front end, and what the two hand each other."""

from abc import ABC, abstractmethod
from enum import Enum
from typing import Any, NamedTuple

from ..model.job import Job, Outcome, Spec
from ..model.steering import Selection
from ..planning.queue import Needs, Rank

STARTS = "_job_count"  # This is Snakemake's name for the starts that its rate limit leaves.


class FrontEnd(ABC):
    """A front end knows which jobs exist, and how to start one. The engine's thread makes these calls."""

    @property
    @abstractmethod
    def stopping(self) -> bool:
        """Tell whether it will start no more jobs."""

    @abstractmethod
    def stop(self) -> None:
        """Let running jobs finish, start no others, and end as a failure."""

    @abstractmethod
    def wake(self) -> None:
        """Have `admit` called soon, since a waiting job could start."""

    @abstractmethod
    def settled(self, job: Job, outcome: Outcome | None) -> None:
        """A job has reached its final state. It has no outcome if nothing is to be said of it."""

    def may_add(self, selection: Selection) -> bool:
        """Tell whether such jobs may yet turn up."""
        return False

    def why_not_to_requeue(self) -> str | None:
        return None


class Offer(NamedTuple):
    """Jobs that are ready, and that must start together."""

    specs: dict[Job, Spec]  # Each job has its final spec, now that its inputs are known.
    needs: Needs
    rank: Rank
    handle: Any = None


class Sequel(Enum):
    """What follows an attempt."""

    NOTHING = "the job has reached a final state"
    RETRY = "it runs again, and spends one of its retries"
    FREE_RERUN = "it runs again, since the failure was not its own"
