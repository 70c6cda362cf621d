"""NVIDIA's GPUs, through NVML."""

import os
import time
from collections.abc import Callable, Sequence
from dataclasses import replace
from itertools import combinations
from typing import Any

import pynvml

from ..model.errors import Refusal
from ..model.gpu import FAR, LINKED, Gpu
from ..model.text import MIB
from . import cuda
from .backend import Backend, GpuLost, GpuProcess, NoGpu, Reading

if hasattr(pynvml, "__path__"):  # a folder, which Python prefers to the real module
    raise Refusal(
        "the old package `pynvml` hides NVIDIA's own `nvidia-ml-py`. "
        "Run `pip uninstall pynvml`, then `pip install --force-reinstall nvidia-ml-py`."
    )

# The unversioned process calls report a missing function by an error that is no NVMLError.
_MISSING = (pynvml.NVMLError_FunctionNotFound, pynvml.NVMLLibraryMismatchError)
_UNKNOWN = (*_MISSING, pynvml.NVMLError_NotSupported, pynvml.NVMLError_NoPermission)
_ANY = (*_MISSING, pynvml.NVMLError)


class Nvidia(Backend):
    variable = cuda.VISIBLE

    def __init__(self) -> None:
        try:
            pynvml.nvmlInit()
            count = pynvml.nvmlDeviceGetCount()
        except (pynvml.NVMLError_LibraryNotFound, pynvml.NVMLError_DriverNotLoaded) as error:
            raise NoGpu(str(error)) from None
        except _ANY as error:
            raise Refusal(
                f"the NVIDIA driver does not answer ({error}). Check that nvidia-smi works for you; "
                "after a driver update the machine needs a reboot."
            ) from None
        if not count:
            raise NoGpu("the NVIDIA driver lists no GPU")
        self.unusable, self._lost_one = {}, False
        self._handles: dict[str, Any] = {}
        found: list[Gpu] = []
        for index in range(count):
            try:
                found += self._gpus_at(index)
            except _ANY as error:
                self.unusable[index] = str(error)
        self.gpus = self._linked(found)

    def read(self, gpu: Gpu, load: bool) -> Reading:
        handle = self._handles[gpu.uuid]
        try:
            memory = _memory(handle)
            drawing = _processes("Graphics", handle)
            computing = _processes("Compute", handle) | _processes("MPSCompute", handle)
        except pynvml.NVMLError as error:
            self._lost_one = True
            raise GpuLost(str(error)) from None
        rates = _optional(pynvml.nvmlDeviceGetUtilizationRates, handle, errors=_ANY) if load else None
        loads = _loads(handle) if load and len(computing) > 1 else None
        processes = tuple(
            GpuProcess(
                pid,
                used // MIB if memory and used is not None and used <= memory.total else None,  # or garbled
                pid in computing,
                None if loads is None else loads.get(pid, 0),
            )
            for pid, used in (drawing | computing).items()
        )
        # Not `used`: releases of nvml.h disagree on whether it includes the reserve.
        reserved = getattr(memory, "reserved", 0)
        used_mib = max(0, memory.total - memory.free - reserved) // MIB if memory else None
        return Reading(used_mib, reserved // MIB, processes, int(rates.gpu) if rates else None)

    def allowed(self, warn: Callable[[str], None]) -> list[Gpu]:
        return cuda.allowed(self.gpus, self.unusable, warn)

    def variables(self, gpus: Sequence[Gpu]) -> dict[str, str]:
        """Indices, which every tool can read, unless CUDA may count the GPUs differently."""
        mps = os.path.exists(f"{os.environ.get('CUDA_MPS_PIPE_DIRECTORY', '/tmp/nvidia-mps')}/control")
        by_uuid = mps or self._lost_one or self.unusable or any(gpu.mig is not None for gpu in self.gpus)
        return cuda.variables(",".join(gpu.uuid if by_uuid else gpu.label for gpu in gpus))

    def _gpus_at(self, index: int) -> list[Gpu]:
        handle = pynvml.nvmlDeviceGetHandleByIndex(index)
        mode = _optional(pynvml.nvmlDeviceGetComputeMode, handle)
        if mode == pynvml.NVML_COMPUTEMODE_PROHIBITED:
            self.unusable[index] = "its compute mode is Prohibited"
            return []
        handles: dict[int | None, Any] = {None: handle}
        mig = _optional(pynvml.nvmlDeviceGetMigMode, handle)
        if mig and mig[0] == pynvml.NVML_DEVICE_MIG_ENABLE:
            get, absent = pynvml.nvmlDeviceGetMigDeviceHandleByIndex, (pynvml.NVMLError_NotFound,)
            places = range(pynvml.nvmlDeviceGetMaxMigDeviceCount(handle))
            instances = (_optional(get, handle, place, errors=absent) for place in places)
            # Numbered without gaps, as `nvidia-smi -L` does.
            handles = dict(enumerate(instance for instance in instances if instance is not None))
            if not handles:
                self.unusable[index] = "MIG is on, and it has no instance"
        gpus = []
        for number, own in handles.items():
            uuid, memory = pynvml.nvmlDeviceGetUUID(own), _memory(own)
            name = _optional(pynvml.nvmlDeviceGetName, own) or "NVIDIA GPU"
            alone = mode == pynvml.NVML_COMPUTEMODE_EXCLUSIVE_PROCESS
            gpus.append(Gpu(index, uuid, name, memory.total // MIB if memory else None, number, alone))
            self._handles[uuid] = own
        return gpus

    def _linked(self, gpus: list[Gpu]) -> list[Gpu]:
        whole = [gpu.uuid for gpu in gpus if gpu.mig is None]
        links: dict[str, dict[str, int]] = {gpu.uuid: {} for gpu in gpus}
        for a, b in combinations(whole if len(whole) > 2 else (), 2):
            pair = self._handles[a], self._handles[b]
            peer = _optional(
                pynvml.nvmlDeviceGetP2PStatus, *pair, pynvml.NVML_P2P_CAPS_INDEX_NVLINK, errors=_ANY
            )
            if peer == pynvml.NVML_P2P_STATUS_OK:
                distance = LINKED
            else:
                distance = _optional(pynvml.nvmlDeviceGetTopologyCommonAncestor, *pair, errors=_ANY)
            links[a][b] = links[b][a] = FAR if distance is None else distance
        return [replace(gpu, links=links[gpu.uuid]) for gpu in gpus]


def _optional(query: Callable[..., Any], *args: Any, errors: tuple[type[Exception], ...] = _UNKNOWN) -> Any:
    try:
        return query(*args)
    except errors:
        return None


def _memory(handle: Any) -> Any:
    """Only the second version tells the driver's reserve from memory in use."""
    query = pynvml.nvmlDeviceGetMemoryInfo
    return _optional(query, handle, pynvml.nvmlMemory_v2, errors=_ANY) or _optional(query, handle)


def _processes(kind: str, handle: Any) -> dict[int, int | None]:
    name = f"nvmlDeviceGet{kind}RunningProcesses"
    found = _optional(getattr(pynvml, name), handle)
    if found is None:
        found = _optional(getattr(pynvml, f"{name}_v2"), handle)
    return {process.pid: process.usedGpuMemory for process in found or ()}


def _loads(handle: Any) -> dict[int, int] | None:
    """Utilisation by PID, without idle processes. The driver samples each about once a second."""
    try:
        samples = pynvml.nvmlDeviceGetProcessUtilization(handle, int((time.time() - 2) * 1e6))
    except pynvml.NVMLError_NotFound:
        return {}
    except _ANY:
        return None
    # Some drivers pad the list with garbage.
    return {sample.pid: sample.smUtil for sample in samples if sample.smUtil <= 100}
