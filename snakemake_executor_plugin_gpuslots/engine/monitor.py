"""Samples our running jobs: their memory, their load, and whether they keep to their GPUs."""

import math
import threading
import time
from collections.abc import Sequence
from contextlib import suppress
from functools import cached_property
from statistics import fmean

from ..broker.broker import Broker
from ..gpus.backend import Depth, Reading
from ..gpus.machine import Machine
from ..gpus.owners import ANY_PID, Attribution, Proof, stderr_file
from ..model.gpu import Gpu, labels
from ..model.lease import Lease
from ..model.messages import SILENT
from ..model.text import size
from .inbox import Inbox
from .oversight import Oversight
from .ram_gauge import RamGauge
from .watch import Watch

# Short jobs need dense samples. Up to each age of the youngest job, in seconds, we pause so long.
_PAUSES = {2: 0.2, 10: 0.5, math.inf: 1.0}
_TICK_SECONDS = 0.2
_GLANCE_SECONDS = 0.9  # We look this often at the GPUs that none of our jobs holds.
_REAL_MIB = 64  # Merely to list the GPUs, a program that draws takes a few MiB on each.
_LINGER_SECONDS = 2  # For this long, a driver may still list what the last job had.
_GONE_SECONDS = 5  # A job gives back a GPU that it took by itself once it has been off it for this long.


class Monitor:
    """It samples in a thread of its own, which starts with the first job. The engine's thread calls it."""

    def __init__(self, broker: Broker, inbox: Inbox, oversight: Oversight) -> None:
        self._broker = broker
        self._warn = broker.messages.warn
        self._inbox = inbox
        self._oversight = oversight
        self._watches: list[Watch] = []
        self._first_seen: dict[int, float] = {}  # We first saw each process on a GPU then.
        self._proof = Proof()
        self._ram = RamGauge()
        self._last_sample = self._last_glance = time.monotonic()
        self._closed = threading.Event()
        self._thread = threading.Thread(target=self._run, name="gpuslots monitor", daemon=True)

    @property
    def machine(self) -> Machine | None:
        return self._broker.machine if self._broker.has_pool else self._quiet_machine

    def add(self, watch: Watch) -> None:
        watch.since = time.monotonic()
        for other in self._watches:
            if set(other.gpus) & set(watch.gpus):
                watch.meet(other)
                other.meet(watch)
        self._watches = [*self._watches, watch]
        if not self._thread.ident:
            self._thread.start()

    def remove(self, watch: Watch) -> None:
        self._watches = [other for other in self._watches if other is not watch]
        for other in watch.beside:
            other.part_from(watch)

    def close(self) -> None:
        self._closed.set()

    @cached_property
    def _quiet_machine(self) -> Machine | None:
        """A run that asks for no GPU must work, and say nothing, whatever state the driver is in."""
        with suppress(Exception):
            return Machine(self._broker.options, SILENT)
        return None

    def _run(self) -> None:
        try:
            while not self._closed.wait(_TICK_SECONDS):
                self._tick(time.monotonic())
        except Exception as error:
            self._inbox.post(_raise, error)  # An error in the engine's thread stops the run.

    def _tick(self, now: float) -> None:
        watches = [watch for watch in self._watches if watch.lease.job_pid]
        self._ram.sample(watches)
        youngest = max((watch.since for watch in watches if watch.gpus), default=None)
        is_glance_due = now - self._last_glance >= _GLANCE_SECONDS
        if youngest is None:
            self._last_sample = now
        is_sample_due = youngest is not None and now - self._last_sample >= _pause(now - youngest)
        if not watches or not (is_glance_due or is_sample_due):
            return
        if (machine := self.machine) and machine.measures:
            self._sample(machine, watches, now - self._last_sample, is_glance_due)
        self._last_sample = now
        if is_glance_due:
            self._last_glance = now

    def _sample(self, machine: Machine, watches: list[Watch], seconds: float, glances: bool) -> None:
        """Read our jobs' GPUs. If it `glances`, also look whether one of our jobs is on any other GPU."""
        held = {gpu.uuid for watch in watches for gpu in watch.gpus}
        readings = machine.read((gpu for gpu in machine.gpus if gpu.uuid in held), Depth.LOAD)
        if glances:
            readings |= machine.read(
                (gpu for gpu in machine.in_service() if gpu.uuid not in held), Depth.GLANCE
            )
        by_gpu = {gpu: readings[gpu.uuid] for gpu in machine.gpus if gpu.uuid in readings}
        usages = {gpu: _attribution(gpu, reading, watches) for gpu, reading in by_gpu.items()}
        for watch in watches:
            self._measure(watch, by_gpu, usages, watches, seconds)
        pids = [process.pid for reading in readings.values() for process in reading.processes]
        if glances:
            self._proof.note(pids)
            self._first_seen = {pid: when for pid, when in self._first_seen.items() if pid in pids}
            for watch in watches:
                self._look_for_straying(watch, usages)
        self._first_seen = dict.fromkeys(pids, time.monotonic()) | self._first_seen

    def _measure(
        self,
        watch: Watch,
        readings: dict[Gpu, Reading],
        usages: dict[Gpu, Attribution],
        watches: list[Watch],
        seconds: float,
    ) -> None:
        loads = []
        idle = []
        for gpu in filter(readings.__contains__, watch.gpus):
            usage = usages[gpu]
            self._note_company(watch, gpu, usage, watches)
            if gpu not in watch.grown and _is_idle(watch.lease, readings[gpu], usage):
                idle.append(gpu.uuid)
            if self._has_own_processes(watch, usage):
                self._note_processes(watch, usage)
                loads += _load(watch.lease, readings[gpu], usage)
        if watch.grant.gpus:
            is_measured = all(gpu in readings and readings[gpu].utilisation is not None for gpu in watch.gpus)
            watch.note_quiet(is_measured and len(idle) == len(watch.gpus))
            watch.note_idle(idle)
        if loads:
            watch.load += fmean(loads) * seconds
            watch.load_seconds += seconds

    def _look_for_straying(self, watch: Watch, usages: dict[Gpu, Attribution]) -> None:
        now = time.monotonic()
        watch.samples += 1
        strays = {}
        for gpu, usage in usages.items():
            own = usage.processes.get(watch.lease.id, [])
            computing = [process for process in own if usage.computes(process)]
            if computing:
                watch.last_seen_on = watch.last_seen_on | {gpu: now}
            if watch.covers(gpu):
                continue
            if sure := [process for process in computing if self._proof.is_sure_of(process.pid)]:
                strays[gpu] = sure
            elif not computing and any((process.mib or 0) >= _REAL_MIB for process in own):
                self._warn_of_drawing(watch, gpu)
        if strays:
            self._inbox.post(self._oversight.strayed, watch, strays)
        for gpu in watch.grown:
            if gpu in usages and now - watch.last_seen_on[gpu] > _GONE_SECONDS:
                watch.shrink(gpu)

    def _warn_of_drawing(self, watch: Watch, gpu: Gpu) -> None:
        own = f"its own is {labels(watch.grant.gpus)}" if watch.grant.gpus else "asked for none"
        self._warn(
            f"{watch.job.title} uses GPU {gpu.label}, but {own}. OpenGL and Vulkan must be told which to use."
        )

    def _note_company(self, watch: Watch, gpu: Gpu, usage: Attribution, watches: list[Watch]) -> None:
        for other in watches:
            for process in usage.processes.get(other.lease.id, ()):
                if other is not watch and process.pid not in watch.company and usage.computes(process):
                    watch.company = watch.company | {process.pid: other.job.title}
                    watch.shared = True
        for outsider in usage.outsiders:
            if outsider.pid not in watch.company:
                watch.company = watch.company | {outsider.pid: outsider.in_words}
                self._inbox.post(self._oversight.visited, watch, gpu, outsider)

    def _has_own_processes(self, watch: Watch, usage: Attribution) -> bool:
        """Where we only guess that they are its own, they must not have been there before it."""
        processes = usage.processes.get(watch.lease.id, [])
        pids = {process.pid for process in processes}
        if time.monotonic() - watch.since > _LINGER_SECONDS:
            pids.discard(ANY_PID)
        is_older = usage.guessed and any(self._first_seen.get(pid, math.inf) < watch.since for pid in pids)
        return bool(processes) and not is_older

    def _note_processes(self, watch: Watch, usage: Attribution) -> None:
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
            self._note_greed(watch, share_mib)

    def _note_greed(self, watch: Watch, share_mib: int) -> None:
        for other in watch.beside:
            other.greedy |= {watch.job.public_label}
        if not watch.lease.guessed:
            self._warn(
                f"{watch.job.title} exceeds its share of {watch.lease.declared or size(share_mib)} on GPU "
                f"{labels(watch.grant.gpus)}, so its neighbours may run out of memory. "
                f"Raise its {self._broker.options.terms.spell('gpu_mem')}."
            )


def _raise(error: Exception) -> None:
    raise error


def _pause(age: float) -> float:
    """It is a little short of a whole number of ticks, which may come early."""
    return next(pause for most, pause in _PAUSES.items() if age < most) - 0.02


def _attribution(gpu: Gpu, reading: Reading, watches: Sequence[Watch]) -> Attribution:
    # Beside other runs' jobs, a process that we cannot see may as well be theirs.
    here = (watch for watch in watches if gpu in watch.grant.gpus)
    alone = [watch.lease for watch in here if watch.grant.share_mib is None or watch.lease.guessed]
    return Attribution(reading, [watch.lease for watch in watches], alone)


def _load(lease: Lease, reading: Reading, usage: Attribution) -> list[int]:
    """Return the job's utilisation of the GPU, or nothing where that is unknown."""
    is_alone = len(usage.processes) == 1 and not usage.outsiders
    percents = [reading.utilisation] if is_alone else [own.utilisation for own in usage.processes[lease.id]]
    return [] if None in percents else [min(100, sum(filter(None, percents)))]


def _is_idle(lease: Lease, reading: Reading, usage: Attribution) -> bool:
    """In doubt, a job is not idle."""
    if reading.utilisation == 0:
        return True
    if own := usage.processes.get(lease.id):
        return all(process.utilisation == 0 for process in own)
    if usage.outsiders or usage.unlisted_mib > _REAL_MIB:  # That may be the job.
        return False
    return bool(usage.processes) or reading.utilisation is None
