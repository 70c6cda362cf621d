"""This module knows which GPUs the machine has, which of them this process may use, and which work."""

import math
import os
import re
import time
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import NamedTuple

from ..model.errors import Refusal, about
from ..model.gpu import Gpu, find, labels, named
from ..model.messages import SILENT, Messages
from ..model.text import MIB, counted, plain
from ..settings.table import Options
from . import amd, cuda
from .backend import Backend, Depth, GpuLost, NoGpu, Reading, Symptom, Variables
from .deadline import Deadline
from .pretend import Unmeasured

NO_GPU: Variables = cuda.NO_GPU | amd.NO_GPU
CHOOSING_VARIABLES = (cuda.VISIBLE, amd.VISIBLE, amd.AMONG_THOSE)
# A back end reads these to tell which GPUs are allowed, or sets them for a job.
GPU_VARIABLES = (*CHOOSING_VARIABLES, cuda.ORDER, cuda.IN_CONTAINERS, amd.ORDINAL, cuda.OLLAMA_VULKAN)
DOUBT_SECONDS = 600  # After so long with no further symptom, a GPU is trusted again.
_READ_SECONDS = 3


class Fault(NamedTuple):
    """This says why a GPU gets no jobs for now."""

    text: str
    is_proven: bool  # The driver has said so, and has not just been silent.


class Machine:
    """This joins all back ends. Any thread may read the GPUs, and each reading updates their health."""

    def __init__(self, options: Options, messages: Messages, patience: float = 0) -> None:
        """We wait `patience` seconds for a GPU that hangs at the start, before we go on without it."""
        self.terms = options.terms
        self._options = options
        self._messages = messages
        self.backends = _backends(options, messages, patience)
        self.gpus = self._as_found()
        self.pretend = any(isinstance(backend, Unmeasured) and backend.pretend for backend in self.backends)
        self.measures = any(backend.measures for backend in self.backends)
        self.unusable = {index: why for backend in self.backends for index, why in backend.unusable.items()}
        self._faults: dict[str, Fault] = {}
        self._symptoms: dict[str, Symptom] = {}
        self._backend_of = {gpu.uuid: backend for backend in self.backends for gpu in backend.gpus}
        self._deadline = Deadline[Gpu](_READ_SECONDS)
        for index, why in self.unusable.items():
            messages.warn_of_gpu(f"GPU {index} is left out: {why}.")
        if not self.gpus:
            raise Refusal("none of this machine's GPUs can be used. `gpuslots doctor` says more.")

    @property
    def faults(self) -> dict[str, Fault]:
        """Return the fault of each GPU that has one, by UUID."""
        return self._faults.copy()

    @property
    def symptoms(self) -> dict[str, Symptom]:
        """Return the recent symptoms, by UUID. Those GPUs work, but for a while we prefer others."""
        now = time.monotonic()
        return {uuid: own for uuid, own in self._symptoms.copy().items() if now - own.time < DOUBT_SECONDS}

    def backend(self, gpu: Gpu) -> Backend:
        return self._backend_of[gpu.uuid]

    def real_size(self, gpu: Gpu) -> int | None:
        """Return the GPU's whole size, even inside a lease that has only a share of it."""
        return next(found.memory_mib for found in self._as_found() if found.uuid == gpu.uuid)

    def out_of_service(self) -> dict[str, str]:
        """Return why the machine's file has taken each GPU out of service, by UUID."""
        reasons: dict[str, str] = {}
        for entry, why in (self._options.out_of_service or {}).items():
            found = find(entry, self.gpus)
            reasons |= {gpu.uuid: why for gpu in found}
            if not found and entry not in map(str, self.unusable):
                self._messages.warn(
                    f"[out-of-service] in {self._options.config} has '{plain(entry)}', which is no GPU here."
                )
        return reasons

    def in_service(self) -> list[Gpu]:
        closed = self.out_of_service()
        return [gpu for gpu in self.gpus if gpu.uuid not in closed]

    def pool(self, built_in_too: bool = False, environ: Mapping[str, str] | None = None) -> list[Gpu]:
        """Return the GPUs to choose from, in order of preference. `environ` replaces our own variables."""
        environ = os.environ if environ is None else environ
        if self._options.devices is not None:
            return self.chosen(self._options.devices, environ)
        allowed = self.allowed_by(environ)
        return [gpu for gpu in allowed if built_in_too or not gpu.built_in] or allowed

    def is_in_users_order(self, environ: Mapping[str, str] | None = None) -> bool:
        """Tell whether the user has put the pool in an order of preference."""
        allowed = self.allowed_by(os.environ if environ is None else environ)
        return self._options.devices is not None or allowed != [gpu for gpu in self.gpus if gpu in allowed]

    def allowed_by(self, environ: Mapping[str, str]) -> list[Gpu]:
        """Return the GPUs that these variables allow. A list of one maker's GPUs adds none of another's."""
        lists = (backend.allowed(environ, self._messages.warn) for backend in self.backends)
        given = [listed for listed in lists if listed is not None]
        by_uuid = {gpu.uuid: gpu for gpu in self.gpus}
        if allowed := [by_uuid[gpu.uuid] for listed in given or [self.gpus] for gpu in listed]:
            return allowed
        raise Refusal(
            f"the inherited {self.inherited(environ)} allows no GPU. "
            f"Unset it, or set it to some of {labels(self.gpus)}."
        )

    def chosen(self, devices: str, environ: Mapping[str, str]) -> list[Gpu]:
        allowed = self.allowed_by(environ)
        with about(f"{self._options.flag('devices')} '{plain(devices)}'"):
            chosen = named(devices, self.gpus)
            if outside := [gpu for gpu in chosen if gpu not in allowed]:
                raise Refusal(
                    f"it names GPU {labels(outside)}, but the inherited {self.inherited(environ)} allows "
                    f"only {labels(allowed)}. Choose among those, or unset the variable."
                )
        return chosen

    def find_links(self, pool: Sequence[Gpu]) -> None:
        """Find the links among these GPUs alone, since that takes a call for each pair."""

        def of_backend(backend: Backend) -> dict[str, dict[str, int]]:
            return backend.links([gpu for gpu in pool if self.backend(gpu) is backend])

        for links in Deadline[Backend](_READ_SECONDS).each(of_backend, self.backends).values():
            if not isinstance(links, Exception):
                self.gpus = [replace(gpu, links=links.get(gpu.uuid, gpu.links)) for gpu in self.gpus]

    def within_lease(self, pool: list[Gpu]) -> list[Gpu]:
        """Return the enclosing lease's GPUs. From now on, a GPU is as large as that lease's share of it."""
        granted = os.environ.get("GPUSLOTS_UUIDS", "").split(",")
        share = os.environ.get("GPUSLOTS_MEM_MB", "")
        if share.isdecimal():
            mib = math.ceil(int(share) * 1e6 / MIB)
            self.gpus = [replace(gpu, memory_mib=mib, siblings=()) for gpu in self.gpus]
        by_uuid = {gpu.uuid: gpu for gpu in self.gpus}
        if inside := [by_uuid[gpu.uuid] for gpu in pool if gpu.uuid in granted]:
            return inside
        raise Refusal(
            f"this runs inside a lease, and {self.inherited(os.environ)} names none of that lease's GPUs. "
            "Leave the variable as gpuslots set it."
        )

    def read(self, gpus: Iterable[Gpu] | None = None, depth: Depth = Depth.PLAN) -> dict[str, Reading]:
        """Read these GPUs, or all. One that has a fault is missing from the result."""
        uuids = {gpu.uuid for gpu in (self.gpus if gpus is None else gpus)}
        if not self.measures:
            return dict.fromkeys(uuids, Reading())
        wanted = (gpu for gpu in self._as_found() if gpu.uuid in uuids)
        results = self._deadline.each(lambda gpu: self.backend(gpu).read(gpu, depth), wanted)
        for gpu, result in results.items():
            if not isinstance(result, Reading | GpuLost | TimeoutError):
                raise result
            if depth is not Depth.GLANCE:
                self._note_health(gpu, result)
        return {gpu.uuid: result for gpu, result in results.items() if isinstance(result, Reading)}

    def variables(self, gpus: Sequence[Gpu], command: str) -> Variables:
        """Return the variables that confine a job to these GPUs, which are of one maker."""
        lost = [gpu for gpu in self._as_found() if gpu.uuid in self._faults]
        # Where AMD's runtime finds its variable empty, it sees no GPU.
        of_other_maker = amd.NO_GPU if len(self.backends) > 1 else {}
        return {**of_other_maker, **self.backend(gpus[0]).variables(gpus, lost, command)}

    def missing_container_flag(self, gpu: Gpu, arguments: str) -> str | None:
        flag = self.backend(gpu).container_flag
        by_variable = any(f"{tool}_{flag[2:].upper()}" in os.environ for tool in ("APPTAINER", "SINGULARITY"))
        return None if by_variable or re.search(rf"{flag}(ccli)?\b", arguments) else flag

    def fingerprint(self) -> list[str] | None:
        """Return a value that is equal for processes which see the same GPUs, or None if one is unusable."""
        return None if self.unusable else sorted(f"{gpu.uuid} {gpu.memory_mib}" for gpu in self.gpus)

    def describe(self, gpus: list[Gpu]) -> str:
        kinds: dict[str, list[Gpu]] = {}
        for gpu in gpus:
            kinds.setdefault(gpu.description, []).append(gpu)
        listed = "; ".join(f"{labels(alike)} ({kind})" for kind, alike in kinds.items())
        return f"{'no GPU here, so ' if self.pretend else ''}{counted(len(gpus), 'GPU')}: {listed}"

    def _as_found(self) -> list[Gpu]:
        return [gpu for backend in self.backends for gpu in backend.gpus]

    def _note_health(self, gpu: Gpu, result: Reading | GpuLost | TimeoutError) -> None:
        warn = self._messages.warn_of_gpu
        if isinstance(result, Reading):
            self._faults.pop(gpu.uuid, None)
            if result.symptom:
                self._symptoms[gpu.uuid] = result.symptom
                warn(f"on GPU {gpu.label}, {result.symptom.text}. For a while, jobs prefer other GPUs.")
            return
        if isinstance(result, GpuLost):
            fault = Fault(f"GPU {gpu.label} {result}", result.is_proven)
        else:
            fault = Fault(f"GPU {gpu.label} does not answer ({result})", is_proven=False)
        self._faults[gpu.uuid] = fault
        warn(f"{fault.text}. It gets no jobs while that lasts.")

    def inherited(self, environ: Mapping[str, str]) -> str:
        names = [backend.variable for backend in self.backends] + [amd.AMONG_THOSE, cuda.VISIBLE]
        name = next((name for name in names if name in environ), names[0])
        return f"{name}='{plain(environ.get(name, ''))}'"


def computing_pids() -> Iterator[set[int]]:
    """Yield the processes that compute on any GPU, again and again. With no GPU, yield nothing."""
    with suppress(Refusal):
        machine = Machine(Options(), SILENT)
        while True:
            readings = machine.read(depth=Depth.GLANCE).values()
            yield {process.pid for reading in readings for process in reading.processes if process.computes}


def _backends(options: Options, messages: Messages, patience: float) -> list[Backend]:
    try:
        from .nvidia import Nvidia  # We import it late, so that a broken pynvml stops only GPU jobs.

        nvidia = Nvidia(messages.say, options.devices, patience)
    except ImportError as error:
        raise Refusal(f"{error}. Run `pip install --force-reinstall nvidia-ml-py`.") from None
    except NoGpu as absence:
        return [_without_nvidia(options, absence)]
    found = _amd(first_index=nvidia.count)
    if found and found.why_rocm_fails:
        if _has_real_gpu(found):
            messages.warn(f"{found.why_rocm_fails}. Until then we leave them out.")
        return [nvidia]
    return [nvidia, found] if found else [nvidia]


def _without_nvidia(options: Options, absence: NoGpu) -> Backend:
    found = _amd(first_index=0)
    if found and found.why_rocm_fails and options.fallback_gpus:
        found = None
    # A Ryzen's built-in GPU stands in neither for pretend ones nor for one whose driver failed to load.
    if not found or (not _has_real_gpu(found) and (options.fallback_gpus or absence.installed)):
        return Unmeasured(options, str(absence))
    if found.why_rocm_fails:
        raise Refusal(f"{found.why_rocm_fails}.")
    return found


def _amd(first_index: int) -> amd.Amd | None:
    try:
        return amd.Amd(first_index)
    except NoGpu:
        return None


def _has_real_gpu(backend: Backend) -> bool:
    return any(not gpu.built_in for gpu in backend.gpus)
