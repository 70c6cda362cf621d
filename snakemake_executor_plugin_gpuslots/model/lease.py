"""What runs tell each other through the ledger: leases and tickets. docs/internals.md has the format.

Times are on the monotonic clock, which all processes share and which never steps.
"""

from fractions import Fraction

from msgspec import Struct

from .request import WHOLE, Request
from .stored import Real, Whole

MAX_LABEL = 200
HANG_SECONDS = 600  # A job that has been quiet for this long may hang.
LEAST_RAM_MIB = 244  # This is 256 MB. A job that takes less, and declares nothing, books no RAM.
MOST_GRACE = 300  # A job that gives way has at most so many seconds to save its work.


class Part(Struct, frozen=True):
    """What a lease has of one GPU."""

    uuid: str
    slot: Whole = 0
    share: Fraction = WHOLE
    memory_mib: Whole | None = None  # With None, its memory is in proportion to `share`.
    index: Whole | None = None  # Runs that have no driver know a GPU only by this.


class Lease(Struct, rename={"parts": "cards"}):
    """A request that was granted. Every version stores its parts as `cards`, so all can read that much."""

    parts: tuple[Part, ...]
    run: str
    label: str
    pid: Whole  # This is its run's PID, or 0 if we know too little of the holder.
    since: Real
    parents: tuple[str, ...] = ()  # It is nested in these leases. The outermost is first.
    port: Whole | None = None
    output_key: str | None = None  # This is a digest of the paths that its job writes.
    guessed: bool = False
    declared: str | None = None  # This is its memory, as its user wrote it.
    company: str | None = None  # It shares a GPU only with leases that have the same.
    asked: Real = 0  # Since then, jobs of its kind had been waiting for a turn.
    is_undeclared: bool = False  # Its rule declares no GPU.
    is_grown: bool = False  # It covers a GPU that a running job has taken by itself.
    ram_mib: Whole = 0  # It books this much.
    declared_ram_mib: Whole | None = None  # This bounds the runs inside its job.
    is_oversize: bool = False  # Its job has declared more RAM than there is.
    ram_pool: str | None = None  # It books from the RAM of the enclosing lease that has this id.
    ram_bound: str | None = None  # This is the name of its run's `RamBound`.
    job_id: Whole | None = None
    preemptible: bool = False
    group: str | None = None  # Leases whose jobs a pipe joins have one group, and stop together.
    # These are rewritten in place. They come last so that a torn read cannot change the above.
    claimed: Real = 0
    confirmed: bool = True
    job_pid: Whole | None = None
    supervisor_pid: Whole | None = None
    left_pid: Whole | None = None  # The job is over, and has left this process and perhaps others running.
    ends: Real | None = None  # This is an estimate.
    sampled: Real | None = None  # Its run last looked at the job then.
    idle_since: dict[str, Real] = {}  # It has done nothing on each of these GPUs since then.
    idle_gpu_seconds: Real = 0
    used_ram_mib: Whole | None = None
    quiet_since: Real | None = None  # Since then its GPUs have been idle and it has printed nothing.
    stopping: Real | None = None  # Its job has been told to stop, and is killed by then.
    # These are not stored.
    id: str = ""
    uid: int = -1
    user: str = ""  # This is the file's owner, since a record could name anyone.
    stuck: bool = False  # Nothing suggests that it will end, so nobody reserves GPUs behind it.
    is_orphan: bool = False  # It is preemptible, but its run is gone.

    def idle_seconds(self, now: float) -> float:
        """Return for how long each of its GPUs has been idle, on average."""
        unsaved = len(self.idle_since) * max(0, now - (self.sampled or now))
        return (self.idle_gpu_seconds + unsaved) / (len(self.parts) or 1)

    @property
    def shown_pid(self) -> int:
        """Users know the lease by this process. Until its job has started, that is its run."""
        return self.left_pid or self.job_pid or self.pid

    @property
    def counted_ram_mib(self) -> int:
        """A job that takes more RAM than it has booked counts with what it takes."""
        used = self.used_ram_mib or 0
        return max(self.ram_mib, used if self.ram_mib or used >= LEAST_RAM_MIB else 0)

    def may_hang(self, now: float) -> bool:
        return self.quiet_since is not None and now - self.quiet_since >= HANG_SECONDS

    def on(self, uuid: str) -> Part:
        return next(part for part in self.parts if part.uuid == uuid)


class Booking(Struct, frozen=True, omit_defaults=True):
    """The RAM that a job asks for, or that the jobs ask for which must start together."""

    mib: Whole
    total_mib: Whole | None  # By their settings, all jobs may book this much together. None is no limit.
    is_oversize: bool = False  # They have declared more than there is, so `mib` is only an estimate.


class RamBound(Struct, frozen=True):
    """The limit of a cgroup or a Slurm allocation. All the jobs inside it share it."""

    mib: Whole
    name: str


class Reservation(Struct, frozen=True, omit_defaults=True):
    """GPUs or RAM that are left idle as they drain, so that small jobs cannot pass a large one for ever."""

    label: str  # This names the job that they are reserved for.
    gpus: tuple[str, ...]  # There are none while the job reserves only cores or RAM.
    since: Real
    start: Real  # The job cannot start sooner, as far as anyone knows.
    until: Real  # The job gives up at this time, unless it has started.
    lead: Real = 0  # The GPUs close to jobs of unknown length this many seconds before `start`.
    is_open_ended: bool = False  # Whether it waits for a job whose end is unknown.
    victims: tuple[str, ...] = ()  # The leases with these ids must give way.
    ram: Booking | None = None

    @property
    def closes(self) -> float:
        """A job that ends before this time may use the GPUs."""
        return max(self.start, self.until) if self.is_open_ended else self.start

    def admits(self, seconds: float | None, now: float) -> bool:
        """Tell whether a job of this length may use the GPUs in the meantime."""
        if seconds is None:
            return now + self.lead < self.start
        return now + seconds < self.closes


class Want(Struct, frozen=True, omit_defaults=True):
    """Waiting jobs of one kind that have all they need but GPUs or RAM."""

    requests: tuple[Request, ...]  # There is one for each of the jobs that must start together.
    count: Whole = 1  # The run could start this many such jobs.
    seconds: Real | None = None  # How long the first of them should take, if that is known.
    reservable: tuple[Request, ...] | None = None  # The requests without the GPUs that it has given up on.
    reservation: Reservation | None = None
    precedence: Real | None = None  # Since when the first of them has been overdue or had a reservation.
    ram: Booking | None = None


class Waiting(Struct, frozen=True):
    """A line of `gpuslots status`."""

    label: str
    reason: str
    jobs: Whole  # So many jobs wait alike.
    since: Real
    cause: str = "others"


class Ticket(Struct):
    """A run's public place in the queue. A `gpuslots run` is a run of one job."""

    run: str
    pid: Whole
    since: Real = 0  # When the run joined the queue, or was last served.
    waiting: tuple[Waiting, ...] = ()
    max_gpus: Whole | None = None
    parents: tuple[str, ...] = ()
    served: Real = 0  # When its user was last served.
    wants: tuple[Want, ...] = ()  # They are in the order in which the run would start them.
    looked: Real = 0  # When the run last read the ledger.
    user_max_gpus: Whole | None = None  # All of its user's runs together may hold this many GPUs.
    line_reason: str | None = None  # If this command is behind others in a line, why the first of them waits.
    ram_pool: str | None = None  # This is as in its leases.
    ram_bound: RamBound | None = None
    # These are not stored.
    id: str = ""
    uid: int = -1
    user: str = ""

    @property
    def reservations(self) -> list[Reservation]:
        return [want.reservation for want in self.wants if want.reservation]
