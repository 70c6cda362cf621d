"""This is the back end for NVIDIA's GPUs."""

import glob
import os
import re
import time
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import replace
from itertools import combinations
from typing import Any

from msgspec.structs import replace as replace_fields

from ..model.errors import Refusal
from ..model.gpu import FAR, LINKED, Gpu, entries
from ..model.text import MIB, duration, plain
from . import cuda, nvml
from .backend import SILENCE_SECONDS, Backend, Depth, GpuLost, GpuProcess, NoGpu, Reading, Unlisted, Variables
from .deadline import Deadline
from .health import Health
from .nvml import api

_GPU_SECONDS = 5  # One GPU has so long to describe itself.
_SLOW_START_SECONDS = 3
_WSL_DESKTOP_MIB = 3500  # Windows' own programs hold up to so much, under no process that we can see.
_SLOW_START = (
    "waiting for the NVIDIA driver, which is slow to answer. Without persistence mode "
    f"(`nvidia-smi -pm 1`) its start can take half a minute. We wait up to {duration(SILENCE_SECONDS)}."
)


class Nvidia(Backend):
    """This finds the GPUs once, and reads each when it is asked to."""

    variable = cuda.VISIBLE
    container_flag = "--nv"

    def __init__(self, say: Callable[[str], None], devices: str | None, patience: float) -> None:
        """We wait `patience` seconds for a GPU that hangs, and minutes for one among `devices`."""
        self.gpus = []
        self.unusable = {}
        self._say = say
        self._unseen: list[int] = []  # CUDA may miss these too, and then counts the later ones differently.
        self._handles: dict[str, Any] = {}  # The keys are UUIDs.
        self._parents: dict[int, Any] = {}  # These are the handles of whole GPUs, by index.
        self._health: dict[int, Health] = {}  # A GPU gets its entry when we first read it.
        self._unlisted: dict[int, Unlisted] = {}
        self._is_wsl = os.path.exists("/dev/dxg")
        began = time.monotonic()
        self.count = self._start_driver()
        self._start_seconds = time.monotonic() - began
        named = entries(devices or os.environ.get(cuda.VISIBLE, ""))
        for index, found in sorted(self._find_gpus(named, patience).items()):
            if isinstance(found, Exception):
                self.unusable[index] = str(found)
                self._unseen.append(index)
            else:
                self.gpus += found

    def read(self, gpu: Gpu, depth: Depth) -> Reading:
        handle = self._handles[gpu.uuid]
        try:
            reading = self._read_memory(gpu, handle)
            if depth is Depth.GLANCE and reading.used_mib == 0:
                return reading
            processes = self._processes(gpu, with_load=depth.has_load)
        except (api.NVMLError_GpuIsLost, api.NVMLError_ResetRequired) as error:
            raise GpuLost(f"does not answer ({error})", is_proven=True) from None
        except api.NVMLError as error:
            raise GpuLost(f"does not answer ({error})", is_proven=False) from None
        reading = replace_fields(reading, processes=processes)
        if depth is Depth.GLANCE:
            return reading
        health = self._checked_health(gpu, at_once=depth is Depth.HEALTH)
        rates = nvml.tolerant("nvmlDeviceGetUtilizationRates", handle) if depth.has_load else None
        return replace_fields(reading, utilisation=rates and int(rates.gpu), symptom=health.symptom)

    def links(self, gpus: Sequence[Gpu]) -> dict[str, dict[str, int]]:
        whole = [gpu.uuid for gpu in gpus if gpu.mig is None]
        links: dict[str, dict[str, int]] = {uuid: {} for uuid in whole}
        if len(whole) > 2:  # Among fewer there is nothing to choose.
            for one, other in combinations(whole, 2):
                links[one][other] = links[other][one] = _distance(self._handles[one], self._handles[other])
        return links

    def allowed(self, environ: Mapping[str, str], warn: Callable[[str], None]) -> list[Gpu] | None:
        return cuda.allowed(self.gpus, self.unusable, environ, warn)

    def variables(self, gpus: Sequence[Gpu], lost: Collection[Gpu], command: str) -> Variables:
        """Name the GPUs by index, which every tool can read, unless CUDA may count them differently."""
        first_missing = min(
            [*self._unseen, *(gpu.index for gpu in lost if gpu in self.gpus)], default=self.count
        )
        may_be_shifted = any(gpu.index > first_missing for gpu in gpus)
        has_mig = any(gpu.mig is not None for gpu in self.gpus)
        uuids = [gpu.uuid for gpu in gpus]
        names = uuids if may_be_shifted or has_mig or cuda.mps_runs() else [gpu.label for gpu in gpus]
        return cuda.variables(names, uuids, command)

    def defaults(self) -> Mapping[str, str]:
        return {cuda.OLLAMA_VULKAN: "0"}  # Through Vulkan, Ollama would take the GPUs that we have hidden.

    def probe(self, gpu: Gpu) -> tuple[str, str]:
        return "cuda", re.sub("^(GPU|MIG)-", "", gpu.uuid)

    def remarks(self) -> dict[str, tuple[str, str]]:
        remarks = {"MPS": ("ok", _of_mps())}
        if self._start_seconds > _SLOW_START_SECONDS:
            remarks["persistence mode"] = (
                "warning",
                f"The driver took {duration(self._start_seconds)} to start, and each command waits for it. "
                "Have root turn on persistence mode: `nvidia-smi -pm 1`, or the service nvidia-persistenced.",
            )
        for index, health in self._health.items():
            if health.old_ecc_errors:
                remarks[f"GPU {index} memory errors"] = (
                    "warning",
                    f"It has had {health.old_ecc_errors} uncorrectable ECC errors since its last reset. "
                    "If jobs fail on it, reset it with `nvidia-smi --gpu-reset`.",
                )
        return remarks

    def is_renumbered(self) -> bool:
        """GPUs are renumbered in a container, and in a Slurm job with device cgroups."""
        granted = os.environ.get("SLURM_STEP_GPUS") or os.environ.get("SLURM_JOB_GPUS", "")
        if "GPUSLOTS_LEASE" not in os.environ:
            granted += f",{os.environ.get(cuda.IN_CONTAINERS, '')}"
        numbers = [int(entry) for entry in granted.split(",") if entry.isdecimal() and len(entry) < 4]
        numbers += [nvml.tolerant("nvmlDeviceGetMinorNumber", own) or 0 for own in self._parents.values()]
        on_host = len(glob.glob("/proc/driver/nvidia/gpus/*"))
        return max(numbers, default=0) >= self.count or on_host > self.count

    # These methods find the GPUs.

    def _start_driver(self) -> int:
        try:
            count = Deadline[str](SILENCE_SECONDS).one(self._start, "driver", self._tell_if_slow)
        except (api.NVMLError_LibraryNotFound, api.NVMLError_DriverNotLoaded) as error:
            raise NoGpu(str(error), installed=isinstance(error, api.NVMLError_DriverNotLoaded)) from None
        except (*nvml.ANY_ERROR, TimeoutError) as error:
            raise Refusal(
                f"the NVIDIA driver does not answer ({error}). Check that nvidia-smi works for you; "
                "after a driver update the machine needs a reboot."
            ) from None
        if not count:
            raise NoGpu("the NVIDIA driver lists no GPU")
        return count

    def _start(self) -> int:
        api.nvmlInit()
        self.description = f"NVIDIA {nvml.tolerant('nvmlSystemGetDriverVersion') or '(version unknown)'}"
        return int(api.nvmlDeviceGetCount())

    def _tell_if_slow(self, seconds: float) -> None:
        if seconds == _SLOW_START_SECONDS:
            self._say(_SLOW_START)

    def _find_gpus(self, named: list[str], patience: float) -> dict[int, list[Gpu] | Exception]:
        began = time.monotonic()
        deadline = Deadline[int](_GPU_SECONDS)
        found = deadline.each(self._gpus_at, range(self.count))
        has_said = False
        while silent := [index for index, result in found.items() if isinstance(result, TimeoutError)]:
            is_needed = len(silent) == self.count or any(str(index) in named for index in silent)
            if time.monotonic() - began > (SILENCE_SECONDS if is_needed else patience):
                break
            if not has_said:
                self._say(f"waiting for GPU {','.join(map(str, silent))}, whose driver is slow to answer.")
                has_said = True
            time.sleep(0.2)
            found |= deadline.each(self._gpus_at, silent)
        return found

    def _gpus_at(self, index: int) -> list[Gpu]:
        handle = api.nvmlDeviceGetHandleByIndex(index)
        mode = nvml.optional(api.nvmlDeviceGetComputeMode, handle)
        if mode == api.NVML_COMPUTEMODE_PROHIBITED:
            self.unusable[index] = "its compute mode is Prohibited; `nvidia-smi -c DEFAULT` changes that"
            return []
        whole = self._with_kind_of_memory(self._gpu(index, handle, mode), handle)
        self._parents[index] = handle
        mig = nvml.optional(api.nvmlDeviceGetMigMode, handle)
        if not mig or mig[0] != api.NVML_DEVICE_MIG_ENABLE:
            return [whole]
        if not (instances := self._instances(whole, mode)):
            self.unusable[index] = "MIG is on, and it has no instance; make one, or turn MIG off"
            self._unseen.append(index)
        return instances

    def _with_kind_of_memory(self, gpu: Gpu, handle: Any) -> Gpu:
        self._unlisted[gpu.index] = Unlisted.WORK
        # A GB10 uses the host's memory. So does a Jetson, but it tells no process's size, so none can share.
        if gpu.memory_mib is None and re.search(r"\bGB10\b", gpu.name):
            self._unlisted[gpu.index] = Unlisted.DISPLAY
            return replace(gpu, memory_mib=_host_memory().total // MIB)
        if re.search(r"\bG[HB][23]00\b", gpu.name) or nvml.tolerant("nvmlDeviceGetNumaNodeId", handle):
            self._unlisted[gpu.index] = Unlisted.CACHE  # Linux manages this GPU's memory.
        return gpu

    def _instances(self, parent: Gpu, mode: int | None) -> list[Gpu]:
        handle = self._handles[parent.uuid]
        # The compute instances of one GPU instance have its memory between them.
        gpu_instances: dict[Gpu, int | None] = {}
        for place in range(api.nvmlDeviceGetMaxMigDeviceCount(handle)):
            own = nvml.optional(api.nvmlDeviceGetMigDeviceHandleByIndex, handle, place, errors=nvml.ABSENT)
            if own is not None:
                gpu = self._gpu(parent.index, own, mode)
                gpu_instances[gpu] = nvml.tolerant("nvmlDeviceGetGpuInstanceId", own)

        def siblings(gpu: Gpu) -> tuple[str, ...]:
            alike = (other for other, within in gpu_instances.items() if within == gpu_instances[gpu])
            return () if gpu_instances[gpu] is None else tuple(other.uuid for other in alike if other != gpu)

        return [
            replace(gpu, mig=number, parent=parent.uuid, siblings=siblings(gpu))
            for number, gpu in enumerate(gpu_instances)  # Like `nvidia-smi -L`, we leave no gaps.
        ]

    def _gpu(self, index: int, handle: Any, mode: int | None) -> Gpu:
        uuid = api.nvmlDeviceGetUUID(handle)
        memory = nvml.memory(handle)
        self._handles[uuid] = handle
        name = plain(nvml.tolerant("nvmlDeviceGetName", handle) or "NVIDIA GPU")
        # MPS's server is the one process, and admits many.
        alone = mode == api.NVML_COMPUTEMODE_EXCLUSIVE_PROCESS and not cuda.mps_runs()
        return Gpu(index, uuid, name, memory.total // MIB if memory else None, one_context=alone)

    # These methods read one GPU.

    def _read_memory(self, gpu: Gpu, handle: Any) -> Reading:
        memory = nvml.memory(handle)
        reserved = getattr(memory, "reserved", 0)
        used_mib = None
        if memory:  # We avoid `used`, since releases of nvml.h disagree on whether it includes the reserve.
            used_mib = max(0, memory.total - memory.free - reserved) // MIB
        elif gpu.memory_mib:
            used_mib = max(0, gpu.memory_mib - _host_memory().available // MIB)
        is_windows_desktop = self._is_wsl and (used_mib or 0) <= _WSL_DESKTOP_MIB
        unlisted = Unlisted.DISPLAY if is_windows_desktop else self._unlisted[gpu.index]
        return Reading(used_mib, reserved // MIB, unlisted=unlisted)

    def _processes(self, gpu: Gpu, with_load: bool) -> tuple[GpuProcess, ...]:
        drawing: dict[int, int | None] = {}
        computing: dict[int, int | None] = {}
        for uuid in (gpu.uuid, *gpu.siblings):
            drawing |= self._listed("Graphics", uuid)
            computing |= self._listed("Compute", uuid) | self._listed("MPSCompute", uuid)
        loads = nvml.loads(self._handles[gpu.uuid]) if with_load and len(computing) > 1 else None
        return tuple(
            GpuProcess(
                pid,
                mib=_believable_mib(used, gpu),
                computes=pid in computing,
                draws=pid in drawing,
                utilisation=None if loads is None else loads.get(pid, 0),
            )
            for pid, used in (drawing | computing).items()
        )

    def _listed(self, kind: str, uuid: str) -> dict[int, int | None]:
        try:
            return nvml.processes(kind, self._handles[uuid])
        except api.NVMLError_Unknown:
            if self._is_wsl:  # There the lists may fail on a GPU that works.
                return {}
            raise

    def _checked_health(self, gpu: Gpu, at_once: bool) -> Health:
        if gpu.index not in self._health:
            self._health[gpu.index] = Health(self._parents[gpu.index])
        health = self._health[gpu.index]
        health.check(at_once)
        if health.fault:
            raise GpuLost(f"is broken: {health.fault}", is_proven=True)
        return health


def _host_memory() -> Any:
    import psutil  # We import it late, so that `gpuslots submit` starts quickly.

    return psutil.virtual_memory()


def _believable_mib(used: int | None, gpu: Gpu) -> int | None:
    """Some drivers garble the sizes."""
    if used is None or used // MIB > (gpu.memory_mib or -1):
        return None
    return used // MIB


def _distance(one: Any, other: Any) -> int:
    status = nvml.tolerant("nvmlDeviceGetP2PStatus", one, other, api.NVML_P2P_CAPS_INDEX_NVLINK)
    if status == api.NVML_P2P_STATUS_OK:
        return LINKED
    distance: int | None = nvml.tolerant("nvmlDeviceGetTopologyCommonAncestor", one, other)
    return FAR if distance is None else distance


def _of_mps() -> str:
    if cuda.mps_runs():
        return "An MPS daemon runs, so jobs get UUIDs, which vLLM 0.20 and older cannot read."
    if os.path.exists(f"{cuda.mps_folder()}/control"):
        return f"No MPS daemon runs. The files in {plain(cuda.mps_folder())} are left over, and ignored."
    return "No MPS daemon runs."
