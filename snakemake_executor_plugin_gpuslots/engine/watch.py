"""What the monitor has seen of one attempt."""

import threading
import time
from collections.abc import Sequence
from dataclasses import dataclass, field

from ..broker.holding import Holding
from ..model.gpu import Gpu
from ..model.job import Job, Outcome
from ..model.lease import HANG_SECONDS
from ..processes.activity import trace_of_output

_SAVE_SECONDS = 2  # We rewrite a lease this often to show that its job is watched.
_NOTABLE_RAM = 0.02  # We rewrite a lease when its RAM has changed by this part.
_LOOKS_AT_OUTPUT = 100  # We look so often in the time for which a job may be quiet.


@dataclass(eq=False)
class Watch:
    """The monitor's thread writes the figures. Others read them, so no collection is changed in place."""

    job: Job
    holding: Holding
    since: float = field(default_factory=time.monotonic)
    grown: dict[Gpu, Holding] = field(default_factory=dict)  # It took these GPUs by itself.
    last_seen_on: dict[Gpu, float] = field(default_factory=dict)  # It last computed on each GPU then.
    samples: int = 0
    peak_mib: int | None = None
    shared: bool = False  # It had a neighbour at some time.
    crowded: bool = False  # It had a neighbour by our guess, not by the user's wish.
    greedy: frozenset[str] = frozenset()  # These neighbours went beyond their share.
    company: dict[int, str] = field(default_factory=dict)  # This names others on its GPUs, by PID.
    error_files: frozenset[str] = frozenset()  # Its processes have sent their stderr to these files.
    load: float = 0  # This is in percent times seconds.
    load_seconds: float = 0
    neighbour_seconds: float = 0  # Our other jobs that have left its GPUs were beside it for so long in all.
    beside: dict["Watch", float] = field(default_factory=dict)  # These have been on its GPUs since then.
    peak_ram_mib: int | None = None
    ram_looked: float = 0
    shares_ram: bool = False  # It has several large processes, which may share their memory.
    proportional_mib: int = 0
    proportional_looked: float = 0
    own_logs: Sequence[str] = ()
    is_copied: bool = True  # Its output passes through its supervisor.
    _output: object = None
    _output_looked: float = 0
    _saved: float = 0
    _is_closed: bool = False
    _lock: threading.Lock = field(default_factory=threading.Lock)

    def __post_init__(self) -> None:
        self.grant = self.holding.grant
        self.lease = self.grant.lease

    @property
    def gpus(self) -> list[Gpu]:
        return [*self.grant.gpus, *self.grown]

    def covers(self, gpu: Gpu) -> bool:
        return gpu in self.grown or self.grant.covers(gpu)

    def grow(self, gpu: Gpu, holding: Holding) -> bool:
        """Return False if the job has just ended."""
        with self._lock:
            if not self._is_closed:
                self.grown = self.grown | {gpu: holding}
            return not self._is_closed

    def shrink(self, gpu: Gpu) -> None:
        with self._lock:
            if not self._is_closed and gpu in self.grown:  # Another thread may have been quicker.
                self.grown[gpu].release()
                self.grown = {other: own for other, own in self.grown.items() if other != gpu}

    def close(self) -> list[Holding]:
        """Return all of its leases, for the caller to end."""
        with self._lock:
            self._is_closed = True
            return [self.holding, *self.grown.values()]

    def fill_in(self, outcome: Outcome) -> None:
        now = time.monotonic()
        neighbour_seconds = self.neighbour_seconds + sum(now - since for since in self.beside.values())
        outcome.peak_mib = self.peak_mib or outcome.peak_mib
        outcome.peak_ram_mib = self.peak_ram_mib
        outcome.booked_ram_mib = self.lease.ram_mib or None
        outcome.utilisation = round(self.load / self.load_seconds, 1) if self.load_seconds else None
        outcome.shared = self.shared
        outcome.neighbours = round(neighbour_seconds / max(now - self.since, 1e-3), 3) or None

    def meet(self, other: "Watch") -> None:
        self.shared = True
        self.crowded |= self.lease.guessed or other.lease.guessed
        self.beside = self.beside | {other: time.monotonic()}

    def part_from(self, other: "Watch") -> None:
        self.neighbour_seconds += time.monotonic() - self.beside[other]
        self.beside = {own: since for own, since in self.beside.items() if own is not other}

    def note_ram(self, mib: int) -> None:
        before = self.lease.used_ram_mib
        self.peak_ram_mib = max(mib, self.peak_ram_mib or 0)
        if before is None or abs(mib - before) > _NOTABLE_RAM * before:
            self.lease.used_ram_mib = mib
            self.holding.file.save()

    def note_quiet(self, is_idle: bool) -> None:
        """Keep track of how long the job has neither used its GPUs nor printed."""
        lease = self.lease
        now = time.monotonic()
        pause = min(HANG_SECONDS, self.job.spec.idle_limit or HANG_SECONDS) / _LOOKS_AT_OUTPUT
        if not is_idle:
            lease.quiet_since = None
        elif lease.supervisor_pid and (lease.quiet_since is None or now - self._output_looked >= pause):
            before = self._output
            self._output = trace_of_output(lease.supervisor_pid, self.is_copied, self.own_logs)
            self._output_looked = now
            if lease.quiet_since is None or self._output != before:
                lease.quiet_since = now

    @property
    def quiet_seconds(self) -> float:
        """Count only as far as our last look at its output."""
        return self._output_looked - (self.lease.quiet_since or self._output_looked)

    def note_idle(self, uuids: list[str]) -> None:
        """Only the time between two samples that both found a GPU idle counts."""
        lease = self.lease
        now = time.monotonic()
        lease.idle_gpu_seconds += (now - (lease.sampled or now)) * len(lease.idle_since.keys() & uuids)
        lease.idle_since = {uuid: lease.idle_since.get(uuid, now) for uuid in uuids}
        lease.sampled = now
        if now - self._saved >= _SAVE_SECONDS:
            self._saved = now
            self.holding.file.save()
