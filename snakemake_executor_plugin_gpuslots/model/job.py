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
    """What became of one attempt."""

    rule: str
    wildcards: dict[str, str]
    started: Real
    gpus: list[str] = []  # labels
    waits: dict[str, Real] = {}  # seconds by cause
    runtime: Real | None = None  # as declared, in minutes
    booked_mib: Whole | None = None  # its share of a shared GPU
    seconds: Real | None = None  # None while it runs
    exit_code: Whole | None = None
    peak_mib: Whole | None = None  # on its fullest GPU
    utilisation: Real | None = None  # percent
    shared: bool = False  # it had a neighbour at some time
    out_of_memory: bool = False
    waited_for: dict[str, Real] = {}  # the seconds of `waits` that other runs caused, by who exactly
    guessed: bool = False  # `auto` chose its share
    cause: str | None = None  # a `Failure`; the first release wrote none
    note: str | None = None  # what we know of the failure, beyond the cause
    last_lines: str = ""
    log: str | None = None
    hardware_error: str | None = None  # what it printed of one
    squeezed_by: list[str] = []  # neighbours that were beyond their share when it ran out of memory
    input_bytes: Bytes | None = None
    neighbours: Real | None = None  # the run's other jobs on its GPU, on average over its time
    command: str | None = None  # of a batch's job or a submitted one, whose history is private
    time_limit: Real | None = None  # seconds
    asked: dict[str, str] = {}  # a rule's resources that speak of GPUs, as it wrote them
    undeclared: bool | None = None  # whether it showed that its rule uses one GPU, though it declares none
    job_id: Whole | None = None  # of a submitted job
    peak_ram_mib: Whole | None = None
    booked_ram_mib: Whole | None = None
    declared_ram_mib: Whole | None = None
    threads: Whole | None = None  # of a rule
    other_resources: dict[str, str] = {}  # those that the rule sets itself, as Python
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
    job_id: Whole | None = None  # the submitted job that it is about


class GpuInfo(Struct, frozen=True):
    label: str
    name: str
    memory_mib: Whole | None = None


class RunStart(Struct, frozen=True, rename={"gpus": "cards", "max_gpus": "max_cards"}):
    started: Real
    pid: Whole
    pid_started: Real | None = None
    gpus: tuple[GpuInfo, ...] = ()
    max_gpus: Whole | None = None
    pretend: bool = False
    lock_dir: str | None = None  # where a live run tells of its progress
    host: str | None = None  # on which `pid` means something
    terms: Terms = Terms.RULE
    rules: tuple[str, ...] = ()  # all of its Snakefile's that run something
    ram_mib: Whole | None = None  # that its jobs could book together
    end_files: str | None = None  # the folder in which its jobs leave word of their ends


GpuVariables = tuple[tuple[str, str | None], ...]


@dataclass(frozen=True, slots=True)
class Spec:
    """What a job asks for, and what its front end knows of it."""

    request: Request | None = None  # None for a CPU job
    hidden: bool = False  # a CPU job that must see no GPU
    auto: bool = False  # we may guess a share for it
    runtime: float | None = None  # as declared, in minutes
    time_limit: float | None = None  # seconds
    idle_limit: float | None = None  # seconds
    timeout: float | None = None  # seconds of waiting, if it has its own
    grace: float | None = None  # seconds from TERM to KILL, if its user has said
    preemptible: bool = False
    ram_mib: int | None = None  # as declared
    total_ram_mib: float | None = None  # its own `ram` setting, if it has one
    threads: int | None = None  # For a command, None means its GPU's share of the cores.
    retries: int = 0  # for a plain command. Snakemake counts a rule's.
    asked: tuple[tuple[str, str], ...] = ()  # as in `Outcome`
    other_resources: tuple[tuple[str, str], ...] = ()
    output_key: str | None = None  # a digest of the files that it writes
    command: str = ""  # enough of it to tell what kind of container it starts
    container_flag: str | None = None  # Its container lacks this flag, which lets it reach the GPU.
    input_bytes: int | None = None  # known once it is ready
    in_order: bool = False  # its user expects jobs to start as they are listed
    first_come: bool = False  # and no estimate may change that order
    runs_nothing: bool = False  # as `rule all`
    adds_jobs: bool = False  # as a checkpoint does
    is_service: bool = False  # it runs until it is told to stop
    has_no_process: bool = False  # it runs inside the front end, so it cannot be stopped
    is_learnt: bool = False  # It declares no GPU, and asks for what jobs like it were seen to take.
    variables: GpuVariables | None = None  # These replace the ones that would confine it to its GPUs.
    is_interactive: bool = False  # It is a `gpuslots run` on a terminal.
    starts_once: bool = False  # as a `gpuslots run`, which has used up its input by then


@dataclass(frozen=True, slots=True)
class Grant:
    """What a lease gives one attempt."""

    lease: Lease
    gpus: tuple[Gpu, ...]
    share_mib: int | None = None  # on a shared GPU
    weight: float = 0  # how many GPUs it stands for: a half for half of one

    def covers(self, gpu: Gpu) -> bool:
        return any(gpu.uuid in (own.uuid, *own.siblings) for own in self.gpus)


class Setbacks(NamedTuple):
    """What a job's earlier attempts mean for the next. Each kind of bad luck gets one free rerun."""

    reruns_for_free: bool = False  # after the attempt that has just ended
    must_run_alone: bool = False  # since a share that `auto` guessed was too small
    was_squeezed: bool = False  # by a neighbour that took more than its share
    was_moved: bool = False  # off a broken GPU
    least_ram_mib: int = 0  # It books this much, since the kernel has killed it for RAM.
    stops_for_straying: int = 0
    gpu_variables: GpuVariables = ()  # those that it had when it chose other GPUs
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
    handle: Any = None  # what the front end calls it
    partners: tuple["Job", ...] = field(default=(), repr=False)  # that pipes join to it
    command: str | None = None  # as its user would type it, if it is a plain command
    public_label: str = ""  # what colleagues see. Default: `label`.
    title: str = ""  # what messages and `gpuslots queue` call it. Default: `label`.
    id: int | None = None  # of a submitted job
    code_directory: str = "."  # We record the commit of the repository that this is in.
    aliases: tuple[str, ...] = ()  # further words by which its user may name it
    label: str = field(init=False)
    state: State = State.EXPECTED
    grant: Grant | None = None  # from its start until the front end's word
    starts: int = 0
    retries_spent: int = 0
    boost: int = 0  # the priority that `gpuslots prioritize` gave it
    ram_mib: int = 0  # what it books when it starts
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
        """As it stands at an attempt's start."""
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
