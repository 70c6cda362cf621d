"""The one gateway to NVML. What it cannot tell is None, never zero."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from itertools import combinations
from typing import Any

import pynvml

from ..policy.device import FAR, NVLINK, Device
from ..policy.errors import Refusal
from ..policy.text import MIB

# The unversioned process calls report a missing function by an error that is no NVMLError.
_MISSING = (pynvml.NVMLError_FunctionNotFound, pynvml.NVMLLibraryMismatchError)
_UNKNOWN = (*_MISSING, pynvml.NVMLError_NotSupported, pynvml.NVMLError_NoPermission)
_ANY = (*_MISSING, pynvml.NVMLError)


class NoGpu(Exception):
    """The machine has no NVIDIA driver, or no card."""


class CardLost(Exception):
    """A card that was there does not answer."""


@dataclass(frozen=True)
class GpuProcess:
    pid: int
    mib: int | None
    computes: bool  # else it only draws


@dataclass(frozen=True)
class Reading:
    used_mib: int | None = None  # without the driver's reserve, where that is known
    driver_mib: int = 0
    processes: tuple[GpuProcess, ...] = ()


class Nvml:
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
            raise NoGpu("the NVIDIA driver lists no card")
        self.unusable: dict[int, str] = {}  # index -> why
        self._handles: dict[str, Any] = {}
        found: list[Device] = []
        for index in range(count):
            try:
                found += self._devices_at(index)
            except _ANY as error:
                self.unusable[index] = str(error)
        self.devices = self._linked(found)

    def read(self, device: Device) -> Reading:
        handle = self._handles[device.uuid]
        try:
            memory = _memory(handle)
            drawing = _processes("Graphics", handle)
            computing = _processes("Compute", handle) | _processes("MPSCompute", handle)
        except pynvml.NVMLError as error:
            raise CardLost(str(error)) from None
        processes = tuple(
            # Some drivers garble the sizes.
            GpuProcess(
                pid,
                used // MIB if memory and used is not None and used <= memory.total else None,
                pid in computing,
            )
            for pid, used in (drawing | computing).items()
        )
        if memory is None:
            return Reading(processes=processes)
        # Not `used`: releases of nvml.h disagree on whether it includes the reserve.
        reserved = getattr(memory, "reserved", 0)
        return Reading(max(0, memory.total - memory.free - reserved) // MIB, reserved // MIB, processes)

    def utilisation(self, device: Device) -> int | None:
        """Percent of the last second or less in which any kernel ran."""
        rates = _optional(pynvml.nvmlDeviceGetUtilizationRates, self._handles[device.uuid], errors=_ANY)
        return None if rates is None else int(rates.gpu)

    def utilisation_by_pid(self, device: Device, since: float) -> dict[int, int] | None:
        """Idle processes are left out."""
        try:
            samples = pynvml.nvmlDeviceGetProcessUtilization(self._handles[device.uuid], int(since * 1e6))
        except pynvml.NVMLError_NotFound:
            return {}
        except _ANY:
            return None
        # Some drivers pad the list with garbage.
        return {sample.pid: sample.smUtil for sample in samples if sample.smUtil <= 100}

    def _devices_at(self, index: int) -> list[Device]:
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
        devices = []
        for number, own in handles.items():
            uuid, memory = pynvml.nvmlDeviceGetUUID(own), _memory(own)
            name = _optional(pynvml.nvmlDeviceGetName, own) or "NVIDIA GPU"
            alone = mode == pynvml.NVML_COMPUTEMODE_EXCLUSIVE_PROCESS
            devices.append(Device(index, uuid, name, memory.total // MIB if memory else None, number, alone))
            self._handles[uuid] = own
        return devices

    def _linked(self, devices: list[Device]) -> list[Device]:
        whole = [device.uuid for device in devices if device.mig is None]
        links: dict[str, dict[str, int]] = {device.uuid: {} for device in devices}
        for a, b in combinations(whole if len(whole) > 2 else (), 2):
            pair = self._handles[a], self._handles[b]
            peer = _optional(
                pynvml.nvmlDeviceGetP2PStatus, *pair, pynvml.NVML_P2P_CAPS_INDEX_NVLINK, errors=_ANY
            )
            if peer == pynvml.NVML_P2P_STATUS_OK:
                distance = NVLINK
            else:
                distance = _optional(pynvml.nvmlDeviceGetTopologyCommonAncestor, *pair, errors=_ANY)
            links[a][b] = links[b][a] = FAR if distance is None else distance
        return [replace(device, links=links[device.uuid]) for device in devices]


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
