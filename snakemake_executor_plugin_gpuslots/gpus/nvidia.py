"""NVIDIA's GPUs."""

import glob
import os
import re
from collections.abc import Callable, Collection, Sequence
from dataclasses import replace
from itertools import combinations
from typing import Any

import psutil

from ..model.errors import Refusal
from ..model.gpu import FAR, LINKED, Gpu
from ..model.text import MIB, plain
from . import cuda, nvml
from .backend import Backend, GpuLost, GpuProcess, NoGpu, Reading, Unlisted, Variables
from .deadline import Deadline
from .nvml import api

_START_SECONDS = 30
_GPU_SECONDS = 5  # without persistence mode, each GPU takes seconds to wake


class Nvidia(Backend):
    variable = cuda.VISIBLE
    container_flag = "--nv"

    def __init__(self) -> None:
        try:
            self.count = Deadline[str](_START_SECONDS).one(self._start, "driver")
        except (api.NVMLError_LibraryNotFound, api.NVMLError_DriverNotLoaded) as error:
            raise NoGpu(str(error), installed=isinstance(error, api.NVMLError_DriverNotLoaded)) from None
        except (*nvml.ANY_ERROR, TimeoutError) as error:
            raise Refusal(
                f"the NVIDIA driver does not answer ({error}). Check that nvidia-smi works for you; "
                "after a driver update the machine needs a reboot."
            ) from None
        if not self.count:
            raise NoGpu("the NVIDIA driver lists no GPU")
        self.gpus = []
        self.unusable = {}
        self._unseen: list[int] = []  # by CUDA too, perhaps, which then counts the later ones differently
        self._handles: dict[str, Any] = {}
        self._health: dict[int, nvml.Health] = {}
        self._unlisted: dict[int, Unlisted] = {}
        self._minors: list[int | None] = []
        deadline = Deadline[int](_GPU_SECONDS)
        for index, found in deadline.each(self._gpus_at, range(self.count)).items():
            if isinstance(found, Exception):
                self.unusable[index] = str(found)
                self._unseen.append(index)
            else:
                self.gpus += found
        links = deadline.each(lambda _: self._links(), [-1])[-1]
        if not isinstance(links, Exception):
            self.gpus = [replace(gpu, links=links[gpu.uuid]) for gpu in self.gpus]
        self.renumbered = self._sees_only_some()

    def read(self, gpu: Gpu, load: bool) -> Reading:
        handle = self._handles[gpu.uuid]
        drawing = dict[int, Any]()
        computing = dict[int, Any]()
        try:
            memory = nvml.memory(handle)
            for own in (self._handles[uuid] for uuid in (gpu.uuid, *gpu.siblings)):
                drawing |= nvml.processes("Graphics", own)
                computing |= nvml.processes("Compute", own) | nvml.processes("MPSCompute", own)
        except api.NVMLError as error:
            raise GpuLost(f"does not answer ({error})") from None
        if fault := self._health[gpu.index].fault(fresh=load):
            raise GpuLost(f"is broken: {fault}")
        rates = nvml.tolerant("nvmlDeviceGetUtilizationRates", handle) if load else None
        loads = nvml.loads(handle) if load and len(computing) > 1 else None
        processes = tuple(
            GpuProcess(
                pid,
                # Some drivers garble the sizes.
                used // MIB if used is not None and used // MIB <= (gpu.memory_mib or -1) else None,
                pid in computing,
                pid in drawing,
                None if loads is None else loads.get(pid, 0),
            )
            for pid, used in (drawing | computing).items()
        )
        reserved = getattr(memory, "reserved", 0)
        used_mib = None
        if memory:  # not `used`: releases of nvml.h disagree on whether it includes the reserve
            used_mib = max(0, memory.total - memory.free - reserved) // MIB
        elif gpu.memory_mib:
            used_mib = max(0, gpu.memory_mib - psutil.virtual_memory().available // MIB)
        return Reading(
            used_mib, reserved // MIB, processes, rates and int(rates.gpu), self._unlisted[gpu.index]
        )

    def allowed(self, warn: Callable[[str], None]) -> list[Gpu] | None:
        return cuda.allowed(self.gpus, self.unusable, warn)

    def variables(self, gpus: Sequence[Gpu], lost: Collection[Gpu], command: str) -> Variables:
        """Indices, which every tool can read, unless CUDA may count these GPUs differently."""
        missing = min([*self._unseen, *(gpu.index for gpu in lost if gpu in self.gpus)], default=self.count)
        shifted = any(gpu.index > missing for gpu in gpus) or any(gpu.mig is not None for gpu in self.gpus)
        uuids = [gpu.uuid for gpu in gpus]
        names = uuids if shifted or cuda.mps_runs() else [gpu.label for gpu in gpus]
        return cuda.variables(gpus, names, uuids, command)

    def probe(self, gpu: Gpu) -> tuple[str, str]:
        return "cuda", gpu.uuid[4:]

    def remarks(self) -> dict[str, tuple[str, str]]:
        mps = "ok", "No MPS daemon runs."
        if cuda.mps_runs():
            mps = "ok", "An MPS daemon runs, so jobs get UUIDs, which vLLM 0.20 and older cannot read."
        elif os.path.exists(f"{cuda.mps_folder()}/control"):
            mps = (
                "ok",
                f"No MPS daemon runs. The files in {plain(cuda.mps_folder())} are left over, and ignored.",
            )
        return {"MPS": mps} | {
            f"GPU {index} memory errors": (
                "warning",
                f"It has had {health.old_ecc_errors} uncorrectable ECC errors since its last reset. "
                "If jobs fail on it, reset it with `nvidia-smi --gpu-reset`.",
            )
            for index, health in self._health.items()
            if health.old_ecc_errors
        }

    def _start(self) -> int:
        api.nvmlInit()
        self.description = f"NVIDIA {nvml.tolerant('nvmlSystemGetDriverVersion') or '(version unknown)'}"
        return int(api.nvmlDeviceGetCount())

    def _gpus_at(self, index: int) -> list[Gpu]:
        handle = api.nvmlDeviceGetHandleByIndex(index)
        mode = nvml.optional(api.nvmlDeviceGetComputeMode, handle)
        self._minors.append(nvml.tolerant("nvmlDeviceGetMinorNumber", handle))
        if mode == api.NVML_COMPUTEMODE_PROHIBITED:
            self.unusable[index] = "its compute mode is Prohibited; `nvidia-smi -c DEFAULT` changes that"
            return []
        whole = self._gpu(index, handle, mode)
        self._health[index] = nvml.Health(handle)
        self._unlisted[index] = Unlisted.WORK
        if re.search(r"\bG[HB][23]00\b", whole.name) or nvml.tolerant("nvmlDeviceGetNumaNodeId", handle):
            self._unlisted[index] = Unlisted.CACHE  # Linux manages its memory
        if whole.memory_mib is None and re.search(
            r"\bGB10\b", whole.name
        ):  # Jetsons lack even processes' sizes
            whole = replace(whole, memory_mib=psutil.virtual_memory().total // MIB)
            self._unlisted[index] = Unlisted.DISPLAY
        mig = nvml.optional(api.nvmlDeviceGetMigMode, handle)
        if not mig or mig[0] != api.NVML_DEVICE_MIG_ENABLE:
            return [whole]
        if not (instances := self._instances(whole, mode)):
            self.unusable[index] = "MIG is on, and it has no instance; make one, or turn MIG off"
            self._unseen.append(index)
        return instances

    def _instances(self, parent: Gpu, mode: int | None) -> list[Gpu]:
        handle = self._handles[parent.uuid]
        absent = (api.NVMLError_NotFound,)
        places = range(api.nvmlDeviceGetMaxMigDeviceCount(handle))
        found = (
            nvml.optional(api.nvmlDeviceGetMigDeviceHandleByIndex, handle, p, errors=absent) for p in places
        )
        # The compute instances of one GPU instance have its memory between them.
        within = {
            self._gpu(parent.index, own, mode): nvml.tolerant("nvmlDeviceGetGpuInstanceId", own)
            for own in found
            if own is not None
        }
        return [
            replace(
                gpu,
                mig=number,  # without gaps, as `nvidia-smi -L` has them
                parent=parent.uuid,
                siblings=tuple(
                    o.uuid for o in within if o != gpu and within[o] is not None and within[o] == within[gpu]
                ),
            )
            for number, gpu in enumerate(within)
        ]

    def _gpu(self, index: int, handle: Any, mode: int | None) -> Gpu:
        uuid = api.nvmlDeviceGetUUID(handle)
        memory = nvml.memory(handle)
        self._handles[uuid] = handle
        name = plain(nvml.tolerant("nvmlDeviceGetName", handle) or "NVIDIA GPU")
        # MPS's server is the one process, and admits many.
        alone = mode == api.NVML_COMPUTEMODE_EXCLUSIVE_PROCESS and not cuda.mps_runs()
        return Gpu(index, uuid, name, memory.total // MIB if memory else None, one_context=alone)

    def _links(self) -> dict[str, dict[str, int]]:
        whole = [gpu.uuid for gpu in self.gpus if gpu.mig is None]
        links: dict[str, dict[str, int]] = {gpu.uuid: {} for gpu in self.gpus}
        for a, b in combinations(whole if len(whole) > 2 else (), 2):
            pair = self._handles[a], self._handles[b]
            if (
                nvml.tolerant("nvmlDeviceGetP2PStatus", *pair, api.NVML_P2P_CAPS_INDEX_NVLINK)
                == api.NVML_P2P_STATUS_OK
            ):
                distance = LINKED
            else:
                distance = nvml.tolerant("nvmlDeviceGetTopologyCommonAncestor", *pair)
            links[a][b] = links[b][a] = FAR if distance is None else distance
        return links

    def _sees_only_some(self) -> bool:
        """As in a container, or in a Slurm job with device cgroups."""
        granted = os.environ.get("SLURM_STEP_GPUS") or os.environ.get("SLURM_JOB_GPUS", "")
        if "GPUSLOTS_LEASE" not in os.environ:
            granted += f",{os.environ.get(cuda.IN_CONTAINERS, '')}"
        numbers = [*self._minors, *(int(n) for n in granted.split(",") if n.isdecimal() and len(n) < 4)]
        return (
            max(filter(None, numbers), default=0) >= self.count
            or len(glob.glob("/proc/driver/nvidia/gpus/*")) > self.count
        )
