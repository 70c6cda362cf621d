"""The entries of the history: how a run began, and what became of each job."""

from dataclasses import dataclass, field

from .text import job_label


@dataclass(slots=True)
class Outcome:
    rule: str
    wildcards: dict[str, str]
    started: float
    cards: list[str] = field(default_factory=list)  # labels
    waits: dict[str, float] = field(default_factory=dict)  # seconds by cause
    runtime: float | None = None  # as declared, in minutes
    booked_mib: int | None = None  # its share of a shared card
    seconds: float | None = None  # None while it runs
    exit_code: int | None = None
    peak_mib: int | None = None  # on its fullest card
    utilisation: float | None = None  # percent
    shared: bool = False  # it had a neighbour at some time
    out_of_memory: bool = False

    @property
    def label(self) -> str:
        return job_label(self.rule, self.wildcards)


@dataclass(frozen=True)
class CardInfo:
    label: str
    name: str
    memory_mib: int | None = None


@dataclass(frozen=True)
class RunStart:
    started: float
    pid: int
    pid_started: float | None = None
    cards: tuple[CardInfo, ...] = ()
    max_cards: int | None = None
    pretend: bool = False
