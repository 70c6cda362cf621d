"""What a live run tells other commands of itself."""

from enum import StrEnum

from msgspec import Struct

from .stored import Real, Whole
from .text import plain

SHORT_ID = 6


class Kind(StrEnum):
    WORKFLOW = "workflow"  # A batch counts as one.
    QUEUE = "queue"
    COMMAND = "command"  # This is a `gpuslots run`.


class Run(Struct):
    pid: Whole
    name: str  # For a workflow, this is the last part of its directory.
    kind: Kind = Kind.WORKFLOW
    suspects: dict[str, str] = {}  # It avoids the GPUs with these UUIDs, each for a reason.
    jobs_done: Whole = 0
    jobs_running: Whole = 0
    jobs_total: Whole = 0
    ends: Real | None = None  # This is an estimate, on the monotonic clock.
    untimed: list[str] = []  # The time of these rules is unknown, so `ends` leaves them out.
    limit: Whole | None = None  # It may hold so many GPUs.
    directories: list[str] = []  # These are digests of where it works and where it was started.
    program: str = ""  # Only a `gpuslots run` has one.
    job_id: Whole | None = None  # It runs inside this submitted job.
    # These are not stored.
    id: str = ""
    user: str = ""
    uid: int = -1

    @property
    def short_id(self) -> str:
        return plain(self.id[:SHORT_ID])

    def seconds_left(self, now: float) -> float | None:
        return None if self.ends is None else round(max(0, self.ends - now), 1)
