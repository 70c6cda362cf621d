"""This module makes NVML's calls, and smooths over the ways in which drivers differ."""

import time
from collections.abc import Callable
from typing import Any

import pynvml as api

from ..model.errors import Refusal

if hasattr(api, "__path__"):  # Then it is a folder, which Python prefers to the real module.
    raise Refusal(
        "the old package `pynvml` hides NVIDIA's own `nvidia-ml-py`. "
        "Run `pip uninstall pynvml`, then `pip install --force-reinstall nvidia-ml-py`."
    )

__all__ = ["ABSENT", "ANY_ERROR", "api", "loads", "memory", "optional", "processes", "tolerant"]

# The unversioned process calls report a missing function by an error that is no NVMLError.
_MISSING = (api.NVMLError_FunctionNotFound, api.NVMLLibraryMismatchError)
_UNKNOWN = (*_MISSING, api.NVMLError_NotSupported, api.NVMLError_NoPermission)
ANY_ERROR = (*_MISSING, api.NVMLError)
ABSENT = (api.NVMLError_NotFound,)


def optional(query: Callable[..., Any], *args: Any, errors: tuple[type[Exception], ...] = _UNKNOWN) -> Any:
    """Return the query's answer, or None if this driver cannot tell."""
    try:
        return query(*args)
    except errors:
        return None


def tolerant(name: str, *args: Any) -> Any:
    """Return the query's answer, or None after any error. Under WSL, a GPU's name may not even decode."""
    query = getattr(api, name, None)
    return query and optional(query, *args, errors=(*ANY_ERROR, UnicodeDecodeError))


def memory(handle: Any) -> Any:
    """Prefer the query's second version, which alone tells the driver's reserve from memory in use."""
    second = tolerant("nvmlDeviceGetMemoryInfo", handle, api.nvmlMemory_v2)
    return second or optional(api.nvmlDeviceGetMemoryInfo, handle)


def processes(kind: str, handle: Any) -> dict[int, int | None]:
    """Return the bytes that each PID in one of the driver's lists holds, or None where that is unknown."""
    name = f"nvmlDeviceGet{kind}RunningProcesses"
    found = optional(getattr(api, name), handle)
    if found is None:
        found = optional(getattr(api, f"{name}_v2"), handle)
    # In a sandbox a PID may have several rows. Each has that PID's total, so we keep the largest.
    rows = sorted(found or (), key=lambda process: process.usedGpuMemory or 0)
    return {process.pid: process.usedGpuMemory for process in rows}


def loads(handle: Any) -> dict[int, int] | None:
    """Return the utilisation by PID, without idle processes. The driver samples about once a second."""
    try:
        samples = api.nvmlDeviceGetProcessUtilization(handle, int((time.time() - 2) * 1e6))
    except api.NVMLError_NotFound:
        return {}
    except ANY_ERROR:
        return None
    # Some drivers pad the list with garbage.
    return {sample.pid: sample.smUtil for sample in samples if sample.smUtil <= 100}
