"""Watches our running jobs through NVML: their memory, their load, and whether they keep to their cards."""

import threading
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from statistics import fmean

from ..policy.device import Device, labels
from ..policy.text import size
from .lease import Lease
from .machine import Machine
from .nvml import Nvml
from .usage import Usage, owner_among, usage

_FAST_SECONDS, _SLOW_SECONDS = 0.2, 1.0
_YOUNG_SECONDS = 10  # short jobs need dense samples


@dataclass(eq=False)
class Watch:
    lease: Lease
    since: float = field(default_factory=time.monotonic)
    peak_mib: int | None = None
    shared: bool = False  # it had a neighbour at some time
    crowded: bool = False  # and that was our guess, not the user's wish
    greedy: set[str] = field(default_factory=set)  # neighbours seen beyond their share
    _load: float = 0
    _loaded_seconds: float = 0

    @property
    def utilisation(self) -> float | None:
        return round(self._load / self._loaded_seconds, 1) if self._loaded_seconds else None

    def add_load(self, percent: float, seconds: float) -> None:
        self._load += percent * seconds
        self._loaded_seconds += seconds


class Monitor:
    def __init__(self, warn: Callable[[str], None]) -> None:
        self._warn = warn
        self._started = False
        self._watches: dict[str, Watch] = {}
        self.cpu_jobs: dict[str, int] = {}  # label -> PID; they should use no card
        self._lock = threading.Lock()
        self._closed = threading.Event()

    def start(self, machine: Machine) -> None:
        """Does nothing the second time."""
        if machine.nvml and not self._started:
            self._started = True
            threading.Thread(target=self._run, args=(machine, machine.nvml), daemon=True).start()

    def watch(self, lease: Lease) -> Watch:
        watch = Watch(lease)
        with self._lock:
            for other in self._watches.values():
                if not other.lease.released and set(other.lease.devices) & set(lease.devices):
                    watch.shared = other.shared = True
                    if lease.record.guessed or other.lease.record.guessed:
                        watch.crowded = other.crowded = True
            self._watches[lease.id] = watch
        return watch

    def forget(self, watch: Watch) -> None:
        with self._lock:
            del self._watches[watch.lease.id]

    def close(self) -> None:
        self._closed.set()

    def _run(self, machine: Machine, nvml: Nvml) -> None:
        last = time.monotonic()
        while not self._closed.wait(_FAST_SECONDS):
            now = time.monotonic()
            with self._lock:
                watches = {lease_id: w for lease_id, w in self._watches.items() if w.lease.record.job_pid}
            if not watches and not self.cpu_jobs:
                last = now
            elif now - last >= _SLOW_SECONDS or any(now - w.since < _YOUNG_SECONDS for w in watches.values()):
                self._sample(machine, nvml, watches, now - last)
                last = now

    def _sample(self, machine: Machine, nvml: Nvml, watches: dict[str, Watch], seconds: float) -> None:
        readings = machine.read()
        job_pids = {lease_id: watch.lease.record.job_pid for lease_id, watch in watches.items()}
        loads: dict[Watch, list[int]] = {}
        for device in (device for device in machine.devices if device.uuid in readings):
            used = usage(readings[device.uuid], job_pids)
            for stranger in used.strangers:
                if label := owner_among(stranger.pid, self.cpu_jobs.copy()):
                    self._warn(
                        f"{label} computes on card {device.label}, but asked for none. Give its rule gpu=1."
                    )
            here = [watch for watch in watches.values() if device in watch.lease.devices]
            for lease_id, processes in used.pids.items():
                watch = watches[lease_id]
                if watch in here:
                    self._note_memory(watch, used, here)
                    if (percent := _load(nvml, device, used, lease_id)) is not None:
                        loads.setdefault(watch, []).append(percent)
                elif any(process.computes for process in processes):
                    self._warn(
                        f"{watch.lease.record.label} computes on card {device.label}, but its own is "
                        f"{labels(watch.lease.devices)}. Stop it from setting CUDA_VISIBLE_DEVICES itself."
                    )
        for watch, percents in loads.items():
            watch.add_load(fmean(percents), seconds)

    def _note_memory(self, watch: Watch, used: Usage, here: list[Watch]) -> None:
        lease, mib = watch.lease, used.of(watch.lease.id)
        watch.shared |= bool(used.strangers)
        if mib is None:
            return
        watch.peak_mib = max(mib, watch.peak_mib or 0)
        if lease.memory_mib and mib > lease.memory_mib:
            for other in here:
                if other is not watch:
                    other.greedy.add(lease.record.label)
            if not lease.record.guessed:
                self._warn(
                    f"{lease.record.label} exceeds its share of {size(lease.memory_mib)} on card "
                    f"{labels(lease.devices)}, so its neighbours may run out of memory. Raise its gpu_mem."
                )


def _load(nvml: Nvml, device: Device, used: Usage, lease_id: str) -> int | None:
    if len(used.pids) == 1 and not used.strangers:
        return nvml.utilisation(device)
    # The driver samples each process about once a second.
    by_pid = nvml.utilisation_by_pid(device, since=time.time() - 2 * _SLOW_SECONDS)
    return None if by_pid is None else min(100, sum(by_pid.get(p.pid, 0) for p in used.pids[lease_id]))
