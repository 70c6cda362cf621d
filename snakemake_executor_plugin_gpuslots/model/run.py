"""What a live Snakemake run tells other commands of itself."""

from msgspec import Struct

from .stored import Real, Whole


class Run(Struct):
    pid: Whole
    name: str  # the last part of its directory
    suspects: dict[str, str] = {}  # why it avoids each GPU, by UUID
    jobs_done: Whole = 0
    jobs_running: Whole = 0
    jobs_total: Whole = 0
    ends: Real | None = None  # an estimate, on the monotonic clock
    untimed: list[str] = []  # the rules that `ends` leaves out, or for which it is unknown
    limit: Whole | None = None  # on the GPUs that it holds
    # These are not stored.
    id: str = ""
    user: str = ""

    def seconds_left(self, now: float) -> float | None:
        return None if self.ends is None else round(max(0, self.ends - now), 1)
