"""What runs tell each other through the ledger: leases and tickets. docs/sharing.md has the format."""

from fractions import Fraction

from msgspec import Struct

from .request import WHOLE, Request
from .stored import Real, Whole

MAX_LABEL = 200


class Part(Struct, frozen=True):
    """What a lease has of one GPU."""

    uuid: str
    slot: Whole = 0
    share: Fraction = WHOLE
    memory_mib: Whole | None = None  # None: in proportion to `share`


class Lease(Struct, rename={"parts": "cards", "output_key": "twin"}):
    """A request that was granted."""

    parts: tuple[Part, ...]
    run: str
    label: str
    pid: Whole  # the owner's; 0 for a holder of whom we know too little
    since: Real
    parents: tuple[str, ...] = ()  # the leases that it is nested in, outermost first
    port: Whole | None = None
    output_key: str | None = None  # a digest of the files that the job writes
    guessed: bool = False
    filler: bool = False  # it uses a gap on GPUs that are kept for another job
    declared: str | None = None
    # These are rewritten in place. They come last so that a torn read cannot change the above.
    claimed: Real = 0  # on the monotonic clock
    confirmed: bool = True
    job_pid: Whole | None = None
    ends: Real | None = None  # an estimate
    # These are not stored.
    id: str = ""
    user: str = ""  # the file's owner, since a record could name anyone
    stuck: bool = False  # nothing suggests that it will end, so nobody keeps GPUs idle for it

    def on(self, uuid: str) -> Part:
        return next(part for part in self.parts if part.uuid == uuid)


class Waiting(Struct, frozen=True):
    """A line of `gpuslots status`."""

    label: str
    reason: str
    jobs: Whole  # how many like it
    since: Real


class Ticket(Struct, rename={"max_gpus": "max_cards"}):
    """A run's public place in the queue. A `gpuslots run` is a run of one job."""

    run: str
    pid: Whole
    since: Real  # when it joined the queue, or was last served
    wants: tuple[tuple[Request, ...], ...]  # the jobs that it would start if it had GPUs, in order
    waiting: tuple[Waiting, ...]
    max_gpus: Whole | None = None
    parents: tuple[str, ...] = ()
    # These are not stored.
    id: str = ""
    user: str = ""
