"""A job on its way through gpuslots, and what the history keeps of it and of its run."""

from dataclasses import dataclass, field
from typing import Any, NamedTuple

from msgspec import Struct

from .failure import Failure
from .gpu import Gpu
from .lease import LEAST_RAM_MIB, Lease
from .origin import Origin
from .request import Request
from .state import State as State
from .stored import Bytes, Real, Whole
from .terms import Terms
from .text import job_label


class Outcome(Struct, rename={"gpus": "cards"}):
    """The history stores this for each attempt. Times are in seconds, but `runtime` is in minutes."""

    rule: str
    wildcards: dict[str, str]
    started: Real
    gpus: list[str] = []  # These are their labels.
    waits: dict[str, Real] = {}  # It waited so long for each cause.
    runtime: Real | None = None
    booked_mib: Whole | None = None  # It had this share of a shared GPU.
    seconds: Real | None = None  # This is None while it runs.
    exit_code: Whole | None = None
    peak_mib: Whole | None = None  # It took this much on its fullest GPU.
    utilisation: Real | None = None  # This is in percent.
    shared: bool = False  # It had a neighbour at some time.
    out_of_memory: bool = False
    waited_for: dict[str, Real] = {}  # This is the part of `waits` that each other user or job caused.
    guessed: bool = False  # `auto` chose its share.
    cause: str | None = None  # This is a `Failure`. The histories of version 0.1 have none.
    note: str | None = None  # It says what we know beyond the cause.
    last_lines: str = ""
    log: str | None = None
    hardware_error: str | None = None  # It printed this, which points to a broken GPU.
    squeezed_by: list[str] = []  # These were beyond their share when it ran out of memory.
    input_bytes: Bytes | None = None
    neighbours: Real | None = None  # So many of the run's other jobs were on its GPU, on average.
    command: str | None = None  # Only a batch's job or a submitted one has it.
    time_limit: Real | None = None
    asked: dict[str, str] = {}  # These are its rule's resources that speak of GPUs, as written.
    undeclared: bool | None = None  # It showed whether its rule, which declares no GPU, uses one.
    job_id: Whole | None = None
    peak_ram_mib: Whole | None = None
    booked_ram_mib: Whole | None = None
    declared_ram_mib: Whole | None = None
    threads: Whole | None = None
    other_resources: dict[str, str] = {}  # The rule sets these too. The values are Python code.
    origin: Origin | None = None

    def add_note(self, text: str) -> None:
        if text not in (self.note or ""):
            self.note = f"{self.note}; {text}" if self.note else text

    @property
    def failure(self) -> str | None:
        if self.cause or not self.exit_code:
            return self.cause
        if self.out_of_memory:
            return Failure.OUT_OF_MEMORY
        return Failure.SIGNAL if 128 < self.exit_code <= 128 + 64 else Failure.ERROR

    @property
    def succeeded(self) -> bool:
        return self.exit_code == 0 and not self.cause

    @property
    def label(self) -> str:
        return job_label(self.rule, self.wildcards)


class Notice(Struct, frozen=True):
    """Something that happened to a run, such as the loss of a GPU."""

    time: Real
    text: str
    job_id: Whole | None = None  # It is about this submitted job.


class GpuInfo(Struct, frozen=True):
    label: str
    name: str
    memory_mib: Whole | None = None


class RunStart(Struct, frozen=True, rename={"gpus": "cards", "max_gpus": "max_cards"}):
    """The history stores this at the start of a run."""

    started: Real
    pid: Whole
    pid_started: Real | None = None
    gpus: tuple[GpuInfo, ...] = ()
    max_gpus: Whole | None = None
    pretend: bool = False
    lock_dir: str | None = None  # While it lives, it tells of its progress in this ledger.
    host: str | None = None
    terms: Terms = Terms.RULE
    rules: tuple[str, ...] = ()  # These are all of its Snakefile's rules that run something.
    ram_mib: Whole | None = None  # Its jobs could book this much together.
    end_files: str | None = None  # Its jobs have their end files in this folder.


GpuVariables = tuple[tuple[str, str | None], ...]


@dataclass(frozen=True, slots=True)
class Spec:
    """What a job asks for, and what its front end knows of it. Only `runtime` is in minutes, not seconds."""

    request: Request | None = None  # A CPU job has none.
    hidden: bool = False  # It is a CPU job that must see no GPU.
    auto: bool = False  # We may guess a share for it.
    runtime: float | None = None
    time_limit: float | None = None
    idle_limit: float | None = None
    timeout: float | None = None  # It may wait this long, whatever the run's own timeout is.
    grace: float | None = None  # Its user has given it this long from TERM to KILL.
    preemptible: bool = False
    ram_mib: int | None = None  # It declares this much.
    total_ram_mib: float | None = None  # A submitted job may have a `ram` setting of its own.
    threads: int | None = None  # For a command, None means its GPU's share of the cores.
    retries: int = 0  # Snakemake itself counts a rule's retries.
    asked: tuple[tuple[str, str], ...] = ()
    other_resources: tuple[tuple[str, str], ...] = ()
    output_key: str | None = None  # This is a digest of the paths that it writes.
    command: str = ""  # This is enough of it to tell what kind of container it starts.
    container_flag: str | None = None  # Its container lacks this flag, which lets it reach the GPU.
    input_bytes: int | None = None  # This is known once it is ready.
    in_order: bool = False  # Its user expects jobs to start as they are listed.
    first_come: bool = False  # It is a submitted job, so no estimate may change that order.
    runs_nothing: bool = False  # It has no work of its own, like `rule all`.
    adds_jobs: bool = False  # It is a checkpoint.
    is_service: bool = False  # It runs until it is told to stop.
    has_no_process: bool = False  # It runs inside the front end, so it cannot be stopped.
    is_learnt: bool = False  # It declares no GPU, and asks for what jobs like it were seen to take.
    variables: GpuVariables | None = None  # These replace the ones that would confine it to its GPUs.
    is_interactive: bool = False  # It is a `gpuslots run` on a terminal.
    starts_once: bool = False  # It is a `gpuslots run`, whose first start uses up its input.


@dataclass(frozen=True, slots=True)
class Grant:
    """What a lease gives one attempt."""

    lease: Lease
    gpus: tuple[Gpu, ...]
    share_mib: int | None = None  # It has this much of a shared GPU.
    weight: float = 0  # It counts as so many GPUs: half of one is 0.5.

    def covers(self, gpu: Gpu) -> bool:
        return any(gpu.uuid in (own.uuid, *own.siblings) for own in self.gpus)


class Setbacks(NamedTuple):
    """What a job's earlier attempts mean for the next. Each kind of bad luck gets one free rerun."""

    reruns_for_free: bool = False  # The attempt that has just ended costs no retry.
    must_run_alone: bool = False  # It has run out of memory in a share that we guessed.
    was_squeezed: bool = False  # It has had its rerun for memory that a neighbour took.
    was_moved: bool = False  # It has had its rerun for a broken GPU.
    least_ram_mib: int = 0  # It books this much, since the kernel has killed it for RAM.
    stops_for_straying: int = 0
    gpu_variables: GpuVariables = ()  # It had these when it chose other GPUs.
    sees_all_gpus: bool = False  # It has failed for want of a GPU that it could not see.

    def with_more_ram(self, killed: Outcome) -> "Setbacks":
        """The job was still growing when the kernel killed it, so it books twice as much."""
        mib = max(killed.booked_ram_mib or 0, killed.peak_ram_mib or 0, LEAST_RAM_MIB)
        return self._replace(least_ram_mib=2 * mib)


_ASKS_NOTHING = Spec()
_NO_SETBACKS = Setbacks()


@dataclass(eq=False, slots=True)
class Job:
    """The one record of a job, over all its attempts. In a run, only the engine changes its state."""

    rule: str
    wildcards: dict[str, str] = field(default_factory=dict)
    spec: Spec = _ASKS_NOTHING
    handle: Any = None  # The front end knows the job by this.
    partners: tuple["Job", ...] = field(default=(), repr=False)  # Pipes join these to it.
    command: str | None = None  # A plain command has this, as its user would type it.
    public_label: str = ""  # Colleagues see this. It defaults to `label`.
    title: str = ""  # Our messages use this. It defaults to `label`.
    id: int | None = None
    code_directory: str = "."  # We record the commit of the repository that this is in.
    aliases: tuple[str, ...] = ()  # Its user may name it by these words too.
    label: str = field(init=False)
    state: State = State.EXPECTED
    grant: Grant | None = None  # It has one from its start until the front end's word on its end.
    starts: int = 0
    retries_spent: int = 0
    boost: int = 0  # `gpuslots prioritize` gave it this priority.
    ram_mib: int = 0  # It books this much when it starts.
    setbacks: Setbacks = _NO_SETBACKS

    def __post_init__(self) -> None:
        self.label = job_label(self.rule, self.wildcards)
        self.title = self.title or self.label
        self.public_label = self.public_label or self.label

    @property
    def runtime(self) -> float | None:
        return self.spec.runtime

    @property
    def input_bytes(self) -> int | None:
        return self.spec.input_bytes

    def outcome(self, now: float, grant: Grant | None = None) -> Outcome:
        """Return the outcome as it stands at an attempt's start."""
        outcome = Outcome(self.rule, self.wildcards, now, runtime=self.runtime, input_bytes=self.input_bytes)
        outcome.command = self.command
        outcome.job_id = self.id
        outcome.time_limit = self.spec.time_limit
        outcome.asked = dict(self.spec.asked)
        outcome.other_resources = dict(self.spec.other_resources)
        outcome.declared_ram_mib = self.spec.ram_mib
        outcome.threads = self.spec.threads
        if grant:
            outcome.gpus = [gpu.label for gpu in grant.gpus]
            outcome.booked_mib = grant.share_mib
            outcome.guessed = grant.lease.guessed
        return outcome
