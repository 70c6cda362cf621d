"""What a live run tells other commands of itself."""

from enum import StrEnum

from msgspec import Struct

from .stored import Real, Whole
from .text import plain

SHORT_ID = 6


class Kind(StrEnum):
    WORKFLOW = "workflow"  # or a batch
    QUEUE = "queue"
    COMMAND = "command"  # a `gpuslots run`


class Run(Struct):
    pid: Whole
    name: str  # the last part of its directory
    kind: Kind = Kind.WORKFLOW
    suspects: dict[str, str] = {}  # why it avoids each GPU, by UUID
    jobs_done: Whole = 0
    jobs_running: Whole = 0
    jobs_total: Whole = 0
    ends: Real | None = None  # an estimate, on the monotonic clock
    untimed: list[str] = []  # the rules that `ends` leaves out, or for which it is unknown
    limit: Whole | None = None  # on the GPUs that it holds
    directories: list[str] = []  # digests of the one that it works in and the one where it was started
    program: str = ""  # of a `gpuslots run`
    job_id: Whole | None = None  # the submitted job that it runs in
    # These are not stored.
    id: str = ""
    user: str = ""
    uid: int = -1

    @property
    def short_id(self) -> str:
        return plain(self.id[:SHORT_ID])

    def seconds_left(self, now: float) -> float | None:
        return None if self.ends is None else round(max(0, self.ends - now), 1)
