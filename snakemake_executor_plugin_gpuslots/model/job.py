"""A job on its way through gpuslots, and what the history keeps of it and of its run."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from enum import StrEnum
from typing import Any

from msgspec import Struct

from .gpu import Gpu
from .lease import Lease
from .request import Request
from .stored import Bytes, Real, Whole
from .text import job_label


class Failure(StrEnum):
    """Why a job did not succeed. The values are stored in the history."""

    ERROR = "error"
    SIGNAL = "signal"
    OUT_OF_MEMORY = "out_of_memory"
    TIME_LIMIT = "time_limit"
    BROKEN_GPU = "broken_gpu"
    CANCELLED = "cancelled"
    INTERRUPTED = "interrupted"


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


@dataclass(eq=False, slots=True)
class Job:
    """One attempt at one of Snakemake's jobs, or the command of a `gpuslots run`."""

    rule: str
    wildcards: dict[str, str] = field(default_factory=dict)
    request: Request | None = None  # None for a CPU job
    hidden: bool = False  # a CPU job that must see no GPU
    auto: bool = False  # we may guess a share for it
    runtime: float | None = None  # as declared, in minutes
    time_limit: float | None = None  # seconds
    output_key: str | None = None  # a digest of the files that it writes
    command: str = ""  # enough of it to tell what kind of container it starts
    input_bytes: int | None = None  # known once it is ready
    runs_nothing: bool = False  # as `rule all`
    in_order: bool = False  # its user expects jobs to start as they are listed
    label: str = field(init=False)
    # From its start on:
    waits: dict[str, float] | None = None
    waited_for: dict[str, float] | None = None
    lease: Lease | None = None
    gpus: Sequence[Gpu] = ()
    share_mib: int | None = None  # on a shared GPU
    weight: float = 0  # how many GPUs its lease stands for: a half for half of one
    cancelled: bool = False
    handle: Any = None  # Snakemake's own job

    def __post_init__(self) -> None:
        self.label = job_label(self.rule, self.wildcards)

    def outcome(self, now: float) -> Outcome:
        """As it stands at the job's start."""
        outcome = Outcome(self.rule, self.wildcards, now, [gpu.label for gpu in self.gpus], self.waits or {})
        outcome.runtime = self.runtime
        outcome.booked_mib = self.share_mib
        outcome.input_bytes = self.input_bytes
        outcome.waited_for = self.waited_for or {}
        outcome.guessed = bool(self.lease and self.lease.guessed)
        return outcome
