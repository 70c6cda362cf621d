"""Samples our running jobs: their memory, their load, and whether they keep to their GPUs."""

import math
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from statistics import fmean

from ..model.gpu import Gpu, labels
from ..model.job import Job, Outcome
from ..model.lease import Lease
from ..model.messages import Messages
from ..model.text import size
from .backend import GpuProcess, Reading
from .machine import Machine
from .owners import Attribution, owner_among

_FAST_SECONDS = 0.2
_SLOW_SECONDS = 1.0
_REAL_MIB = 64  # merely to list the GPUs, a program that draws takes a few on each
_SAVE_SECONDS = 2
_YOUNG_SECONDS = 10  # short jobs need dense samples


@dataclass(eq=False)
class Watch:
    job: Job
    lease: Lease
    save: Callable[[], None]  # the lease
    since: float = field(default_factory=time.monotonic)
    saved: float = 0
    peak_mib: int | None = None
    shared: bool = False  # it had a neighbour at some time
    crowded: bool = False  # and that was our guess, not the user's wish
    greedy: set[str] = field(default_factory=set)  # neighbours seen beyond their share
    load: float = 0  # percent times seconds
    load_seconds: float = 0
    neighbour_seconds: float = (
        0  # the sum of the times at which neighbours left, less those at which they came
    )
    beside: set["Watch"] = field(default_factory=set)

    def fill_in(self, outcome: Outcome) -> None:
        now = time.monotonic()
        outcome.peak_mib = self.peak_mib
        outcome.utilisation = self.utilisation
        outcome.shared = self.shared
        company = self.neighbour_seconds + now * len(self.beside)
        outcome.neighbours = round(max(0, company) / max(now - self.since, 1e-3), 3) or None

    def note_idle(self, uuids: list[str]) -> None:
        """Only the time between two samples that both found a GPU idle counts."""
        lease = self.lease
        now = time.monotonic()
        lease.idle_gpu_seconds += (now - (lease.sampled or now)) * len(lease.idle_since.keys() & uuids)
        lease.idle_since = {uuid: lease.idle_since.get(uuid, now) for uuid in uuids}
        lease.sampled = now
        if now - self.saved >= _SAVE_SECONDS:
            self.saved = now
            self.save()

    @property
    def utilisation(self) -> float | None:
        return round(self.load / self.load_seconds, 1) if self.load_seconds else None


class Monitor:
    def __init__(self, messages: Messages) -> None:
        self._warn = messages.warn
        self._started = False
        self._watches: dict[str, Watch] = {}
        self.cpu_jobs: dict[str, int] = {}  # label -> PID; they should use no GPU
        self._first_seen: dict[int, float] = {}  # each process on a GPU
        self._lock = threading.Lock()
        self._closed = threading.Event()

    def start(self, machine: Machine) -> None:
        """Does nothing the second time."""
        if machine.measures and not self._started:
            self._started = True
            threading.Thread(target=self._run, args=(machine,), daemon=True).start()

    def watch(self, job: Job, lease: Lease, save: Callable[[], None]) -> Watch:
        watch = Watch(job, lease, save)
        with self._lock:
            for other in self._watches.values():
                if set(other.job.gpus) & set(job.gpus):
                    for one, another in ((watch, other), (other, watch)):
                        one.shared = True
                        one.neighbour_seconds = one.neighbour_seconds - watch.since
                        one.beside.add(another)
                    if lease.guessed or other.lease.guessed:
                        watch.crowded = other.crowded = True
            self._watches[lease.id] = watch
        return watch

    def forget(self, watch: Watch) -> None:
        with self._lock:
            del self._watches[watch.lease.id]
            for other in watch.beside:
                other.neighbour_seconds += time.monotonic()
                other.beside.remove(watch)

    def measure(self, watch: Watch, outcome: Outcome) -> None:
        with self._lock:
            watch.fill_in(outcome)

    def close(self) -> None:
        self._closed.set()

    def _run(self, machine: Machine) -> None:
        last = time.monotonic()
        while not self._closed.wait(_FAST_SECONDS):
            now = time.monotonic()
            with self._lock:
                watches = {lease_id: w for lease_id, w in self._watches.items() if w.lease.job_pid}
            if not watches and not self.cpu_jobs:
                last = now
            elif now - last >= _SLOW_SECONDS or any(now - w.since < _YOUNG_SECONDS for w in watches.values()):
                self._sample(machine, watches, now - last)
                last = now

    def _sample(self, machine: Machine, watches: dict[str, Watch], seconds: float) -> None:
        readings = machine.read(load=True)
        leases = [watch.lease for watch in watches.values()]
        loads: dict[Watch, list[int]] = {}
        idle: dict[Watch, list[str]] = {watch: [] for watch in watches.values()}
        for gpu in (gpu for gpu in machine.gpus if gpu.uuid in readings):
            reading = readings[gpu.uuid]
            here = [watch for watch in watches.values() if gpu in watch.job.gpus]
            # Beside other runs' jobs, a process that we cannot see may as well be theirs.
            alone = [w.lease for w in here if w.job.share_mib is None or w.lease.guessed]
            usage = Attribution(reading, leases, alone)
            self._name_strays(machine, gpu, usage, watches)
            for watch in (watch for watch in here if _is_idle(watch.lease, reading, usage)):
                idle[watch].append(gpu.uuid)
            for watch in (watch for watch in here if watch.lease.id in usage.processes):
                processes = usage.processes[watch.lease.id]
                if usage.guessed and any(
                    self._first_seen.get(p.pid, math.inf) < watch.since for p in processes
                ):
                    continue  # what the last job left, or an outside process
                self._note_memory(watch, usage, here)
                only = len(usage.processes) == 1 and not usage.outsiders
                percents = [reading.utilisation] if only else [process.utilisation for process in processes]
                if None not in percents:
                    loads.setdefault(watch, []).append(min(100, sum(filter(None, percents))))
        pids = (process.pid for reading in readings.values() for process in reading.processes)
        self._first_seen = {pid: self._first_seen.get(pid, time.monotonic()) for pid in pids}
        for watch, per_gpu in loads.items():
            watch.load += fmean(per_gpu) * seconds
            watch.load_seconds += seconds
        for watch, uuids in idle.items():
            watch.note_idle(uuids)

    def _name_strays(self, machine: Machine, gpu: Gpu, usage: Attribution, watches: dict[str, Watch]) -> None:
        def is_real(process: GpuProcess) -> bool:
            return process.computes or (process.mib or 0) >= _REAL_MIB

        pids = [outsider.pid for outsider in usage.outsiders] + [p.pid for p in usage.displays if is_real(p)]
        for label in filter(None, (owner_among(pid, self.cpu_jobs.copy()) for pid in pids)):
            self._warn(f"{label} uses GPU {gpu.label}, but asked for none. Give its rule gpu=1.")
        for lease_id, processes in usage.processes.items():
            job = watches[lease_id].job
            own = {uuid for leased in job.gpus for uuid in (leased.uuid, *leased.siblings)}
            if gpu.uuid not in own and any(map(is_real, processes)):
                computes = any(process.computes for process in processes)
                variable = machine.backend(gpu).variable
                fix = (
                    f"Stop it from setting {variable} itself"
                    if computes
                    else "OpenGL and Vulkan must be told which GPU to use"
                )
                self._warn(f"{job.label} uses GPU {gpu.label}, but its own is {labels(job.gpus)}. {fix}.")

    def _note_memory(self, watch: Watch, usage: Attribution, here: list[Watch]) -> None:
        job = watch.job
        mib = usage.mib.get(watch.lease.id)
        watch.shared |= bool(usage.outsiders)
        if mib is None:
            return
        watch.peak_mib = max(mib, watch.peak_mib or 0)
        if job.share_mib and mib > job.share_mib:
            for other in here:
                if other is not watch:
                    other.greedy.add(job.label)
            if not watch.lease.guessed:
                self._warn(
                    f"{job.label} exceeds its share of {watch.lease.declared or size(job.share_mib)} on GPU "
                    f"{labels(job.gpus)}, so its neighbours may run out of memory. Raise its gpu_mem."
                )


def _is_idle(lease: Lease, reading: Reading, usage: Attribution) -> bool:
    """In doubt it is not."""
    if reading.utilisation == 0:
        return True
    if own := usage.processes.get(lease.id):
        return all(process.utilisation == 0 for process in own)
    if usage.outsiders or usage.unlisted_mib > _REAL_MIB:  # that may be the job
        return False
    return bool(usage.processes) or reading.utilisation is None
