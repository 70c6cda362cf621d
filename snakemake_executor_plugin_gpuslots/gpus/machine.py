"""Which GPUs the machine has, and which of them this process may use."""

import math
import os
from dataclasses import replace

from ..model.errors import Refusal, about
from ..model.gpu import Gpu, labels, named
from ..model.messages import Messages
from ..model.options import Options
from ..model.text import MIB, counted, plain, size
from .backend import Backend, GpuLost, NoGpu, Reading
from .pretend import Unmeasured


class Machine:
    def __init__(self, options: Options, messages: Messages) -> None:
        self._options, self._warn = options, messages.warn
        self.backend = _backend(options)
        self.gpus = self.backend.gpus
        self.pretend = isinstance(self.backend, Unmeasured) and self.backend.pretend
        for index, why in self.backend.unusable.items():
            self._warn(f"GPU {index} is left out: {why}.")
        if not self.gpus:
            raise Refusal("none of this machine's GPUs can be used. See what nvidia-smi says of them.")

    @property
    def uuids(self) -> list[str]:
        return [gpu.uuid for gpu in self.gpus]

    def pool(self) -> list[Gpu]:
        """The GPUs to choose from, in order of preference."""
        allowed, devices = self.backend.allowed(self._warn), self._options.devices
        with about(f"{self._options.prefix}devices '{plain(devices or '')}'"):
            chosen = allowed if devices is None else named(devices, self.gpus)
            if outside := [gpu for gpu in chosen if gpu not in allowed]:
                raise Refusal(
                    f"it names GPU {labels(outside)}, but the inherited {self.backend.variable} allows only "
                    f"{labels(allowed)}. Choose among those, or unset the variable."
                )
        return chosen

    def within_lease(self, pool: list[Gpu]) -> list[Gpu]:
        """Only the enclosing lease's GPUs. From now on, a GPU is as large as that lease's share of it."""
        granted = os.environ.get("GPUSLOTS_UUIDS", "").split(",")
        share = os.environ.get("GPUSLOTS_MEM_MB", "")
        if share.isdecimal():
            mib = math.ceil(int(share) * 1e6 / MIB)
            self.gpus = [replace(gpu, memory_mib=mib) for gpu in self.gpus]
            pool = [replace(gpu, memory_mib=mib) for gpu in pool]
        inside = [gpu for gpu in pool if gpu.uuid in granted]
        if not inside:
            raise Refusal(
                f"this runs inside a lease, and {self.backend.variable} names none of that lease's GPUs. "
                "Leave the variable as gpuslots set it."
            )
        return inside

    def read(self, load: bool = False) -> dict[str, Reading]:
        """A GPU that does not answer is missing from the result."""
        readings = {}
        for gpu in self.gpus:
            try:
                readings[gpu.uuid] = self.backend.read(gpu, load)
            except GpuLost as error:
                self._warn(f"GPU {gpu.label} does not answer ({error}), and gets no jobs until it does.")
        return readings

    def describe(self, gpus: list[Gpu]) -> str:
        kinds: dict[str, list[Gpu]] = {}
        for gpu in gpus:
            kinds.setdefault(gpu.name + (f", {size(gpu.memory_mib)}" if gpu.memory_mib else ""), []).append(
                gpu
            )
        listed = "; ".join(f"{labels(alike)} ({kind})" for kind, alike in kinds.items())
        return f"{'no GPU here, so ' if self.pretend else ''}{counted(len(gpus), 'GPU')}: {listed}"


def _backend(options: Options) -> Backend:
    try:
        from .nvidia import Nvidia  # only now, so that a broken pynvml costs no workflow without GPU jobs

        return Nvidia()
    except ImportError as error:
        raise Refusal(f"{error}. Run `pip install --force-reinstall nvidia-ml-py`.") from None
    except NoGpu as absence:
        return Unmeasured(options, str(absence))
