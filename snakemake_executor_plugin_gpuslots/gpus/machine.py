"""Which GPUs the machine has, and which of them this process may use."""

import math
import os
import re
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace

from ..model.errors import Refusal, about
from ..model.gpu import Gpu, labels, named
from ..model.messages import Messages
from ..model.text import MIB, counted, plain, size
from ..settings.options import Options
from . import amd, cuda
from .backend import Backend, GpuLost, NoGpu, Reading, Variables
from .deadline import Deadline
from .pretend import Unmeasured

NO_GPU: Variables = cuda.NO_GPU | amd.NO_GPU
CHOOSING_VARIABLES = (cuda.VISIBLE, amd.VISIBLE, amd.AMONG_THOSE)
_READ_SECONDS = 3


class Machine:
    def __init__(self, options: Options, messages: Messages) -> None:
        self._options = options
        self._warn = messages.warn
        self.backends = _backends(options)
        self.gpus = [gpu for backend in self.backends for gpu in backend.gpus]
        self.pretend = any(isinstance(backend, Unmeasured) and backend.pretend for backend in self.backends)
        self.measures = any(backend.measures for backend in self.backends)
        self.unusable = {index: why for backend in self.backends for index, why in backend.unusable.items()}
        self.lost: dict[str, str] = {}  # what is wrong with each, by UUID, as of the last reading
        self.ordered = False  # whether the user has put the pool in an order
        self._backend_of = {gpu.uuid: backend for backend in self.backends for gpu in backend.gpus}
        self._deadline = Deadline[Gpu](_READ_SECONDS)
        for index, why in self.unusable.items():
            self._warn(f"GPU {index} is left out: {why}.")
        if not self.gpus:
            raise Refusal("none of this machine's GPUs can be used. `gpuslots doctor` says more.")

    def backend(self, gpu: Gpu) -> Backend:
        return self._backend_of[gpu.uuid]

    def real_size(self, gpu: Gpu) -> int | None:
        """Inside a lease too."""
        return next(found.memory_mib for found in self._as_found() if found.uuid == gpu.uuid)

    def pool(self, built_in_too: bool = False) -> list[Gpu]:
        """The GPUs to choose from, in order of preference."""
        allowed = self._allowed()
        devices = self._options.devices
        self.ordered = devices is not None or allowed != [gpu for gpu in self.gpus if gpu in allowed]
        if devices is None:
            return [gpu for gpu in allowed if built_in_too or not gpu.built_in] or allowed
        with about(f"{self._options.prefix}devices '{plain(devices)}'"):
            chosen = named(devices, self.gpus)
            if outside := [gpu for gpu in chosen if gpu not in allowed]:
                raise Refusal(
                    f"it names GPU {labels(outside)}, but the inherited {self._inherited()} allows only "
                    f"{labels(allowed)}. Choose among those, or unset the variable."
                )
        return chosen

    def within_lease(self, pool: list[Gpu]) -> list[Gpu]:
        """Only the enclosing lease's GPUs. From now on, a GPU is as large as that lease's share of it."""
        granted = os.environ.get("GPUSLOTS_UUIDS", "").split(",")
        share = os.environ.get("GPUSLOTS_MEM_MB", "")
        if share.isdecimal():
            mib = math.ceil(int(share) * 1e6 / MIB)
            self.gpus = [replace(gpu, memory_mib=mib, siblings=()) for gpu in self.gpus]
        inside = [
            gpu for other in pool for gpu in self.gpus if gpu.uuid == other.uuid and gpu.uuid in granted
        ]
        if not inside:
            raise Refusal(
                f"this runs inside a lease, and {self._inherited()} names none of that lease's GPUs. "
                "Leave the variable as gpuslots set it."
            )
        return inside

    def read(self, load: bool = False) -> dict[str, Reading]:
        """A GPU that is lost is missing from the result."""
        if not self.measures:
            return {gpu.uuid: Reading() for gpu in self.gpus}
        readings = {}
        lost = {}
        found = self._deadline.each(lambda gpu: self.backend(gpu).read(gpu, load), self._as_found())
        for gpu, result in found.items():
            if isinstance(result, Reading):
                readings[gpu.uuid] = result
            elif isinstance(result, GpuLost | TimeoutError):
                lost[gpu.uuid] = f"GPU {gpu.label} " + (
                    f"{result}" if isinstance(result, GpuLost) else f"does not answer ({result})"
                )
                self._warn(f"{lost[gpu.uuid]}. It gets no jobs while that lasts.")
            else:
                raise result
        self.lost = lost
        return readings

    def variables(self, gpus: Sequence[Gpu], command: str) -> Variables:
        """What confines a job to these GPUs, which are of one maker."""
        own = self.backend(gpus[0])
        lost = [gpu for gpu in self._as_found() if gpu.uuid in self.lost]
        # Where AMD's runtime finds its variable empty, it sees no GPU.
        return {**(amd.NO_GPU if self.backends[1:] else {}), **own.variables(gpus, lost, command)}

    def missing_container_flag(self, gpu: Gpu, arguments: str) -> str | None:
        flag = self.backend(gpu).container_flag
        by_variable = any(f"{tool}_{flag[2:].upper()}" in os.environ for tool in ("APPTAINER", "SINGULARITY"))
        return None if by_variable or re.search(rf"{flag}(ccli)?\b", arguments) else flag

    def describe(self, gpus: list[Gpu]) -> str:
        kinds: dict[str, list[Gpu]] = {}
        for gpu in gpus:
            kinds.setdefault(gpu.name + (f", {size(gpu.memory_mib)}" if gpu.memory_mib else ""), []).append(
                gpu
            )
        listed = "; ".join(f"{labels(alike)} ({kind})" for kind, alike in kinds.items())
        return f"{'no GPU here, so ' if self.pretend else ''}{counted(len(gpus), 'GPU')}: {listed}"

    def _as_found(self) -> list[Gpu]:
        return [gpu for backend in self.backends for gpu in backend.gpus]

    def _allowed(self) -> list[Gpu]:
        """Whoever lists some of one maker's GPUs does not mean to add all of another's."""
        lists = [listed for backend in self.backends if (listed := backend.allowed(self._warn)) is not None]
        uuids = [gpu.uuid for listed in lists or [self.gpus] for gpu in listed]
        if not uuids:
            raise Refusal(
                f"the inherited {self._inherited()} allows no GPU. "
                f"Unset it, or set it to some of {labels(self.gpus)}."
            )
        return [gpu for uuid in uuids for gpu in self.gpus if gpu.uuid == uuid]

    def _inherited(self) -> str:
        names = [backend.variable for backend in self.backends] + [amd.AMONG_THOSE, cuda.VISIBLE]
        name = next((name for name in names if name in os.environ), names[0])
        return f"{name}='{plain(os.environ.get(name, ''))}'"


def _backends(options: Options) -> list[Backend]:
    backends: list[Backend] = []
    count = 0
    absence = NoGpu("")
    try:
        from .nvidia import Nvidia  # only now, so that a broken pynvml costs no workflow without GPU jobs

        backends.append(nvidia := Nvidia())
        count = nvidia.count
    except ImportError as error:
        raise Refusal(f"{error}. Run `pip install --force-reinstall nvidia-ml-py`.") from None
    except NoGpu as error:
        absence = error
    with suppress(NoGpu):
        found = amd.Amd(first_index=count)
        # A Ryzen's built-in GPU stands in neither for pretend ones nor for one whose driver failed to load.
        real = any(not gpu.built_in for gpu in found.gpus) or (found.unusable and not options.fallback_gpus)
        if real or (found.gpus and (backends or not (options.fallback_gpus or absence.installed))):
            backends.append(found)
    return backends or [Unmeasured(options, str(absence))]
