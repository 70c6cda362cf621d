"""NVML's calls, with the ways in which drivers differ smoothed over."""

import time
from collections.abc import Callable
from typing import Any

import pynvml as api

from ..model.errors import Refusal

if hasattr(api, "__path__"):  # a folder, which Python prefers to the real module
    raise Refusal(
        "the old package `pynvml` hides NVIDIA's own `nvidia-ml-py`. "
        "Run `pip uninstall pynvml`, then `pip install --force-reinstall nvidia-ml-py`."
    )

__all__ = ["ANY_ERROR", "Health", "api", "loads", "memory", "optional", "processes", "tolerant"]

# The unversioned process calls report a missing function by an error that is no NVMLError.
_MISSING = (api.NVMLError_FunctionNotFound, api.NVMLLibraryMismatchError)
_UNKNOWN = (*_MISSING, api.NVMLError_NotSupported, api.NVMLError_NoPermission)
ANY_ERROR = (*_MISSING, api.NVMLError)

_RECOVERY_ACTION = 230  # a field that older bindings have no name for
_RECOVERIES = {1: "a reset", 2: "a reboot", 4: "a reset", 6: "a reset", 7: "a reboot"}
_PROGRAMS_XIDS = {13, 31, 43, 45, 68, 109}  # a program's own faults, as NVIDIA's device plugin has it
_HEALTH_SECONDS = 1.0


def optional(query: Callable[..., Any], *args: Any, errors: tuple[type[Exception], ...] = _UNKNOWN) -> Any:
    """None if this driver cannot tell."""
    try:
        return query(*args)
    except errors:
        return None


def tolerant(name: str, *args: Any) -> Any:
    """None after any error. Under WSL, a GPU's name may not even decode."""
    query = getattr(api, name, None)
    return query and optional(query, *args, errors=(*ANY_ERROR, UnicodeDecodeError))


def memory(handle: Any) -> Any:
    """Only the second version tells the driver's reserve from memory in use."""
    second = tolerant("nvmlDeviceGetMemoryInfo", handle, api.nvmlMemory_v2)
    return second or optional(api.nvmlDeviceGetMemoryInfo, handle)


def processes(kind: str, handle: Any) -> dict[int, int | None]:
    name = f"nvmlDeviceGet{kind}RunningProcesses"
    found = optional(getattr(api, name), handle)
    if found is None:
        found = optional(getattr(api, f"{name}_v2"), handle)
    return {process.pid: process.usedGpuMemory for process in found or ()}


def loads(handle: Any) -> dict[int, int] | None:
    """Utilisation by PID, without idle processes. The driver samples each about once a second."""
    try:
        samples = api.nvmlDeviceGetProcessUtilization(handle, int((time.time() - 2) * 1e6))
    except api.NVMLError_NotFound:
        return {}
    except ANY_ERROR:
        return None
    # Some drivers pad the list with garbage.
    return {sample.pid: sample.smUtil for sample in samples if sample.smUtil <= 100}


class Health:
    """What the driver says of one GPU. Old ECC errors and rows that await remapping harm no new work."""

    def __init__(self, handle: Any) -> None:
        self._handle = handle
        self._checked = -_HEALTH_SECONDS
        self._seen: str | None = None  # a fault that the driver tells only once
        self._fault: str | None = None
        self.old_ecc_errors = self._ecc_errors()
        self._events = tolerant("nvmlEventSetCreate")
        if self._events:
            tolerant("nvmlDeviceRegisterEvents", handle, api.nvmlEventTypeXidCriticalError, self._events)

    def fault(self, fresh: bool) -> str | None:
        if fresh or time.monotonic() - self._checked >= _HEALTH_SECONDS:
            self._checked = time.monotonic()
            while self._events and (event := tolerant("nvmlEventSetWait_v2", self._events, 0)):
                if event.eventData not in _PROGRAMS_XIDS:
                    self._seen = f"the driver reported Xid {event.eventData}"
                    break
            if self._ecc_errors() > self.old_ecc_errors:
                self._seen = "the driver counted a new uncorrectable ECC error"
            self._fault = self._lasting_fault()
        return self._fault or self._seen

    def _lasting_fault(self) -> str | None:
        for field in tolerant("nvmlDeviceGetFieldValues", self._handle, [_RECOVERY_ACTION]) or ():
            if field.nvmlReturn == api.NVML_SUCCESS and field.value.uiVal in _RECOVERIES:
                return f"the driver says that it needs {_RECOVERIES[field.value.uiVal]}"
        rows = tolerant("nvmlDeviceGetRemappedRows", self._handle)
        return "the driver could not remap a bad row of its memory" if rows and rows[3] else None

    def _ecc_errors(self) -> int:
        kind = api.NVML_MEMORY_ERROR_TYPE_UNCORRECTED, api.NVML_VOLATILE_ECC
        return int(tolerant("nvmlDeviceGetTotalEccErrors", self._handle, *kind) or 0)
