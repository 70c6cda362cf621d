"""Samples our running jobs: their memory, their load, and whether they keep to their GPUs."""

import math
import threading
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from statistics import fmean

from ..model.gpu import Gpu, labels
from ..model.job import Grant, Job, Outcome
from ..model.lease import Lease
from ..model.messages import Messages
from ..model.text import size
from .backend import Depth, GpuProcess, Reading
from .machine import Machine
from .owners import ANY_PID, Attribution, owner_among, stderr_file

# Short jobs need dense samples. Up to each age of the youngest job, in seconds, we pause so long.
_PAUSES = {2: 0.2, 10: 0.5, math.inf: 1.0}
_TICK_SECONDS = 0.1
_GLANCE_SECONDS = 2  # between looks at the other GPUs, for jobs that stray
_REAL_MIB = 64  # merely to list the GPUs, a program that draws takes a few on each
_SAVE_SECONDS = 2
_LINGER_SECONDS = 2  # for which a driver may list what the last job had


@dataclass(eq=False)
class Watch:
    """What the samples have shown of one attempt."""

    job: Job
    grant: Grant
    save: Callable[[], None]  # its lease
    since: float = field(default_factory=time.monotonic)
    saved: float = 0
    peak_mib: int | None = None
    shared: bool = False  # it had a neighbour at some time
    crowded: bool = False  # and that was our guess, not the user's wish
    greedy: set[str] = field(default_factory=set)  # neighbours seen beyond their share
    visitors: dict[str, str] = field(default_factory=dict)  # other jobs seen on its GPUs: labels by lease
    error_files: set[str] = field(default_factory=set)  # to which its processes have sent their stderr
    load: float = 0  # percent times seconds
    load_seconds: float = 0
    beside: dict["Watch", float] = field(default_factory=dict)  # our other jobs on its GPUs, and since when
    past_neighbour_seconds: float = 0

    @property
    def lease(self) -> Lease:
        return self.grant.lease

    def fill_in(self, outcome: Outcome) -> None:
        now = time.monotonic()
        neighbour_seconds = self.past_neighbour_seconds + sum(now - since for since in self.beside.values())
        outcome.peak_mib = self.peak_mib
        outcome.utilisation = round(self.load / self.load_seconds, 1) if self.load_seconds else None
        outcome.shared = self.shared
        outcome.neighbours = round(neighbour_seconds / max(now - self.since, 1e-3), 3) or None

    def meet(self, other: "Watch") -> None:
        self.shared = True
        self.crowded |= self.lease.guessed or other.lease.guessed
        self.beside[other] = time.monotonic()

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


class Monitor:
    """It samples in a thread of its own, which alone writes a watch's figures. Any thread may call it."""

    def __init__(self, messages: Messages, on_error: Callable[[Exception], object] | None = None) -> None:
        self.cpu_jobs: dict[str, int] = {}  # PIDs by label; they should use no GPU
        self._warn = messages.warn
        self._on_error = on_error or (lambda error: self._warn(f"cannot measure jobs any more ({error!r})."))
        self._started = False
        self._watches: dict[str, Watch] = {}  # by lease
        self._first_seen: dict[int, float] = {}  # each process on a GPU
        self._last_sample = time.monotonic()
        self._last_glance = time.monotonic()
        self._lock = threading.Lock()
        self._closed = threading.Event()

    def start(self, machine: Machine) -> None:
        """Does nothing the second time."""
        if machine.measures and not self._started:
            self._started = True
            self._machine = machine
            threading.Thread(target=self._run, name="gpuslots monitor", daemon=True).start()

    def watch(self, job: Job, grant: Grant, save: Callable[[], None]) -> Watch:
        watch = Watch(job, grant, save)
        with self._lock:
            for other in self._watches.values():
                if set(other.grant.gpus) & set(grant.gpus):
                    watch.meet(other)
                    other.meet(watch)
            self._watches[grant.lease.id] = watch
        return watch

    def forget(self, watch: Watch) -> None:
        with self._lock:
            del self._watches[watch.lease.id]
            for other in watch.beside:
                other.past_neighbour_seconds += time.monotonic() - other.beside.pop(watch)

    def measure(self, watch: Watch, outcome: Outcome) -> None:
        with self._lock:
            watch.fill_in(outcome)

    def close(self) -> None:
        self._closed.set()

    def _run(self) -> None:
        try:
            while not self._closed.wait(_TICK_SECONDS):
                self._tick(time.monotonic())
        except Exception as error:
            self._on_error(error)

    def _tick(self, now: float) -> None:
        with self._lock:
            watches = {key: watch for key, watch in self._watches.items() if watch.lease.job_pid}
        if not watches:
            self._last_sample = now
        elif now - self._last_sample >= _pause(now - max(watch.since for watch in watches.values())):
            self._sample(watches, now - self._last_sample)
            self._last_sample = now
        if (watches or self.cpu_jobs) and now - self._last_glance >= _GLANCE_SECONDS:
            self._glance(watches)
            self._last_glance = now

    def _sample(self, watches: Mapping[str, Watch], seconds: float) -> None:
        gpus = [gpu for gpu in self._machine.gpus if _on(gpu, watches)]
        readings = self._machine.read(gpus, Depth.LOAD)
        loads: dict[Watch, list[int]] = {watch: [] for watch in watches.values()}
        idle: dict[Watch, list[str]] = {watch: [] for watch in watches.values()}
        for gpu in gpus:
            if reading := readings.get(gpu.uuid):
                self._sample_gpu(gpu, reading, watches, loads, idle)
        pids = (process.pid for reading in readings.values() for process in reading.processes)
        self._first_seen = {pid: self._first_seen.get(pid, time.monotonic()) for pid in pids}
        for watch in watches.values():
            watch.note_idle(idle[watch])
            if loads[watch]:
                watch.load += fmean(loads[watch]) * seconds
                watch.load_seconds += seconds

    def _sample_gpu(
        self,
        gpu: Gpu,
        reading: Reading,
        watches: Mapping[str, Watch],
        loads: dict[Watch, list[int]],
        idle: dict[Watch, list[str]],
    ) -> None:
        here = _on(gpu, watches)
        # Beside other runs' jobs, a process that we cannot see may as well be theirs.
        alone = [watch.lease for watch in here if watch.grant.share_mib is None or watch.lease.guessed]
        usage = Attribution(reading, [watch.lease for watch in watches.values()], alone)
        self._name_strays(gpu, usage, watches)
        for watch in here:
            _note_visitors(watch, usage, watches)
            if _is_idle(watch.lease, reading, usage):
                idle[watch].append(gpu.uuid)
            if self._has_own_processes(watch, usage):
                self._note_processes(watch, usage, here)
                loads[watch] += _load(watch.lease, reading, usage)

    def _glance(self, watches: Mapping[str, Watch]) -> None:
        others = [gpu for gpu in self._machine.in_service() if not _on(gpu, watches)]
        readings = self._machine.read(others, Depth.GLANCE)
        leases = [watch.lease for watch in watches.values()]
        for gpu in others:
            if reading := readings.get(gpu.uuid):
                self._name_strays(gpu, Attribution(reading, leases, ()), watches)

    def _has_own_processes(self, watch: Watch, usage: Attribution) -> bool:
        """Where we only guess that they are its own, they must not have been there before it."""
        processes = usage.processes.get(watch.lease.id, [])
        pids = {process.pid for process in processes}
        if time.monotonic() - watch.since > _LINGER_SECONDS:
            pids.discard(ANY_PID)
        is_older = usage.guessed and any(self._first_seen.get(pid, math.inf) < watch.since for pid in pids)
        return bool(processes) and not is_older

    def _name_strays(self, gpu: Gpu, usage: Attribution, watches: Mapping[str, Watch]) -> None:
        pids = [outsider.pid for outsider in usage.outsiders]
        pids += [process.pid for process in usage.displays if _is_real(process)]
        for label in filter(None, (owner_among(pid, self.cpu_jobs.copy()) for pid in pids)):
            self._warn(f"{label} uses GPU {gpu.label}, but asked for none. Give its rule gpu=1.")
        for lease_id, processes in usage.processes.items():
            watch = watches[lease_id]
            if not watch.grant.covers(gpu) and any(map(_is_real, processes)):
                self._warn_of_stray(watch, gpu, computes=any(process.computes for process in processes))

    def _warn_of_stray(self, watch: Watch, gpu: Gpu, computes: bool) -> None:
        fix = "OpenGL and Vulkan must be told which GPU to use"
        if computes:
            fix = f"Stop it from setting {self._machine.backend(gpu).variable} itself"
        self._warn(
            f"{watch.job.label} uses GPU {gpu.label}, but its own is {labels(watch.grant.gpus)}. {fix}."
        )

    def _note_processes(self, watch: Watch, usage: Attribution, here: list[Watch]) -> None:
        watch.shared |= bool(usage.outsiders)
        if watch.crowded and not usage.guessed:
            pids = (process.pid for process in usage.processes[watch.lease.id])
            watch.error_files = watch.error_files.union(filter(None, map(stderr_file, pids)))
        mib = usage.mib.get(watch.lease.id)
        if mib is None:
            return
        watch.peak_mib = max(mib, watch.peak_mib or 0)
        share_mib = watch.grant.share_mib
        if share_mib and mib > share_mib:
            self._note_greed(watch, share_mib, here)

    def _note_greed(self, watch: Watch, share_mib: int, here: list[Watch]) -> None:
        for other in here:
            if other is not watch:
                other.greedy = other.greedy | {watch.job.public_label}
        if not watch.lease.guessed:
            self._warn(
                f"{watch.job.label} exceeds its share of {watch.lease.declared or size(share_mib)} on GPU "
                f"{labels(watch.grant.gpus)}, so its neighbours may run out of memory. "
                f"Raise its {self._machine.terms.spell('gpu_mem')}."
            )


def _pause(age: float) -> float:
    return next(pause for most, pause in _PAUSES.items() if age < most)


def _on(gpu: Gpu, watches: Mapping[str, Watch]) -> list[Watch]:
    return [watch for watch in watches.values() if any(own.uuid == gpu.uuid for own in watch.grant.gpus)]


def _is_real(process: GpuProcess) -> bool:
    return process.computes or (process.mib or 0) >= _REAL_MIB


def _note_visitors(watch: Watch, usage: Attribution, watches: Mapping[str, Watch]) -> None:
    visitors = {
        outsider.lease: outsider.job for outsider in usage.outsiders if outsider.lease and outsider.job
    }
    for lease_id, processes in usage.processes.items():
        other = watches[lease_id]
        if other is not watch and other not in watch.beside and any(map(_is_real, processes)):
            visitors[lease_id] = other.job.public_label
    watch.visitors = watch.visitors | visitors


def _load(lease: Lease, reading: Reading, usage: Attribution) -> list[int]:
    """The job's utilisation of the GPU, or nothing where that is unknown."""
    is_alone = len(usage.processes) == 1 and not usage.outsiders
    percents = [reading.utilisation] if is_alone else [own.utilisation for own in usage.processes[lease.id]]
    return [] if None in percents else [min(100, sum(filter(None, percents)))]


def _is_idle(lease: Lease, reading: Reading, usage: Attribution) -> bool:
    """In doubt it is not."""
    if reading.utilisation == 0:
        return True
    if own := usage.processes.get(lease.id):
        return all(process.utilisation == 0 for process in own)
    if usage.outsiders or usage.unlisted_mib > _REAL_MIB:  # that may be the job
        return False
    return bool(usage.processes) or reading.utilisation is None
