"""This module asks NVIDIA's driver about a GPU's health."""

import math
import time
from typing import Any

from .backend import Symptom
from .nvml import api, tolerant

_RECOVERY_ACTION = 230  # Older bindings have no name for this field.
_RECOVERIES = {1: "a reset", 2: "a reboot", 4: "a reset", 6: "a reset", 7: "a reboot"}
# NVIDIA's catalog of Xids calls for a reset after these, and at most for a program's restart after others.
_SERIOUS_XIDS = {46, 48, 62, 64, 74, 79, 95, 110, 119, 120, 136, 140, 143, 155, 156, 158}
_PROGRAMS_XIDS = {13, 31, 43, 45, 68, 109}  # These are everyday bugs, which are not worth a word.
_MAX_EVENTS = 100  # We take at most so many events at one look.
_HEALTHY_SECONDS = 5  # We pause so long between two looks at a healthy GPU.
_BROKEN_SECONDS = 1


class Health:
    """This follows one GPU's health from the moment at which it is made. Old ECC errors harm no new work."""

    def __init__(self, handle: Any) -> None:
        self.fault: str | None = None  # This says why the GPU is broken, for as long as the driver does.
        self.symptom: Symptom | None = None  # This is the last thing that the driver has reported just once.
        self._handle = handle
        self._checked = -math.inf
        self.old_ecc_errors = self._ecc_errors = self._count_ecc_errors()
        self._events = tolerant("nvmlEventSetCreate")
        if self._events:
            tolerant("nvmlDeviceRegisterEvents", handle, api.nvmlEventTypeXidCriticalError, self._events)

    def check(self, at_once: bool) -> None:
        pause = _BROKEN_SECONDS if self.fault else _HEALTHY_SECONDS
        if not at_once and time.monotonic() - self._checked < pause:
            return
        self._checked = time.monotonic()
        self.symptom = self._new_ecc_error() or self._new_xid() or self.symptom
        self.fault = self._lasting_fault()

    def _new_ecc_error(self) -> Symptom | None:
        before = self._ecc_errors
        self._ecc_errors = self._count_ecc_errors()
        if self._ecc_errors <= before:
            return None
        return Symptom("the driver counted a new uncorrectable ECC error", True, time.monotonic())

    def _new_xid(self) -> Symptom | None:
        xids: list[int] = []
        while self._events and len(xids) < _MAX_EVENTS and (event := self._next_event()):
            xids.append(event.eventData)
        notable = [xid for xid in xids if xid not in _PROGRAMS_XIDS]
        if not notable:
            return None
        worst = max(notable, key=lambda xid: xid in _SERIOUS_XIDS)
        return Symptom(f"the driver reported Xid {worst}", worst in _SERIOUS_XIDS, time.monotonic())

    def _next_event(self) -> Any:
        return tolerant("nvmlEventSetWait_v2", self._events, 0)

    def _lasting_fault(self) -> str | None:
        for field in tolerant("nvmlDeviceGetFieldValues", self._handle, [_RECOVERY_ACTION]) or ():
            if field.nvmlReturn == api.NVML_SUCCESS and field.value.uiVal in _RECOVERIES:
                return f"the driver says that it needs {_RECOVERIES[field.value.uiVal]}"
        *_, has_failed = tolerant("nvmlDeviceGetRemappedRows", self._handle) or [False]
        return "the driver could not remap a bad row of its memory" if has_failed else None

    def _count_ecc_errors(self) -> int:
        kind = api.NVML_MEMORY_ERROR_TYPE_UNCORRECTED, api.NVML_VOLATILE_ECC
        return int(tolerant("nvmlDeviceGetTotalEccErrors", self._handle, *kind) or 0)
