"""Samples our running jobs: their memory, their load, and whether they keep to their GPUs."""

import threading
import time
from dataclasses import dataclass, field
from statistics import fmean

from ..model.gpu import labels
from ..model.job import Job
from ..model.lease import Lease
from ..model.messages import Messages
from ..model.text import size
from .machine import Machine
from .owners import Usage, owner_among

_FAST_SECONDS, _SLOW_SECONDS = 0.2, 1.0
_YOUNG_SECONDS = 10  # short jobs need dense samples


@dataclass(eq=False)
class Watch:
    job: Job
    lease: Lease
    since: float = field(default_factory=time.monotonic)
    peak_mib: int | None = None
    shared: bool = False  # it had a neighbour at some time
    crowded: bool = False  # and that was our guess, not the user's wish
    greedy: set[str] = field(default_factory=set)  # neighbours seen beyond their share
    load: float = 0  # percent times seconds
    load_seconds: float = 0

    @property
    def utilisation(self) -> float | None:
        return round(self.load / self.load_seconds, 1) if self.load_seconds else None


class Monitor:
    def __init__(self, messages: Messages) -> None:
        self._warn = messages.warn
        self._started = False
        self._watches: dict[str, Watch] = {}
        self.cpu_jobs: dict[str, int] = {}  # label -> PID; they should use no GPU
        self._lock = threading.Lock()
        self._closed = threading.Event()

    def start(self, machine: Machine) -> None:
        """Does nothing the second time."""
        if machine.backend.measures and not self._started:
            self._started = True
            threading.Thread(target=self._run, args=(machine,), daemon=True).start()

    def watch(self, job: Job, lease: Lease) -> Watch:
        watch = Watch(job, lease)
        with self._lock:
            for other in self._watches.values():
                if set(other.job.gpus) & set(job.gpus):
                    watch.shared = other.shared = True
                    if lease.guessed or other.lease.guessed:
                        watch.crowded = other.crowded = True
            self._watches[lease.id] = watch
        return watch

    def forget(self, watch: Watch) -> None:
        with self._lock:
            del self._watches[watch.lease.id]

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
        loads: dict[Watch, list[int]] = {}
        for gpu in (gpu for gpu in machine.gpus if gpu.uuid in readings):
            usage = Usage(readings[gpu.uuid], (watch.lease for watch in watches.values()))
            for outsider in usage.outsiders:
                if label := owner_among(outsider.pid, self.cpu_jobs.copy()):
                    self._warn(
                        f"{label} computes on GPU {gpu.label}, but asked for none. Give its rule gpu=1."
                    )
            here = [watch for watch in watches.values() if gpu in watch.job.gpus]
            for lease_id, processes in usage.processes.items():
                watch = watches[lease_id]
                if watch in here:
                    self._note_memory(watch, usage, here)
                    alone = len(usage.processes) == 1 and not usage.outsiders
                    percents = (
                        [readings[gpu.uuid].utilisation] if alone else [p.utilisation for p in processes]
                    )
                    if None not in percents:
                        loads.setdefault(watch, []).append(min(100, sum(filter(None, percents))))
                elif any(process.computes for process in processes):
                    self._warn(
                        f"{watch.job.label} computes on GPU {gpu.label}, but its own is "
                        f"{labels(watch.job.gpus)}. Stop it from setting {machine.backend.variable} itself."
                    )
        for watch, per_gpu in loads.items():
            watch.load += fmean(per_gpu) * seconds
            watch.load_seconds += seconds

    def _note_memory(self, watch: Watch, usage: Usage, here: list[Watch]) -> None:
        job, mib = watch.job, usage.mib.get(watch.lease.id)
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
