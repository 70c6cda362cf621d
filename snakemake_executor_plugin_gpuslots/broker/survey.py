"""The state of each GPU, from the ledger and from the driver together."""

import os
import time
from collections.abc import Mapping
from fractions import Fraction

from msgspec.structs import replace

from ..gpus.backend import Reading
from ..gpus.machine import Machine
from ..gpus.owners import Attribution, Outsider, state_of
from ..ledger.ledger import Snapshot
from ..ledger.other_locks import OtherLocks
from ..model.gpu import Gpu, find
from ..model.lease import Lease, Part
from ..model.messages import Messages
from ..model.text import plain
from ..model.waiting import Wait, WaitCause
from ..planning.occupancy import UNSEEN, GpuState
from ..settings.options import Options

# Up to this much memory in use by no listed process is taken for the driver's own.
_UNLISTED_MIB = 1024
# An outside process this small is probably an idle notebook.
_NOTEBOOK_MIB = 2500
# A driver shows a job's memory for a moment after the job has ended.
_SETTLE_SECONDS = 5


class Survey:
    def __init__(self, machine: Machine, options: Options, messages: Messages) -> None:
        self._machine = machine
        self._options = options
        self._warn = messages.warn
        self.other_locks = OtherLocks(options.lock_pattern, options) if options.lock_pattern else None
        self._seen: dict[str, tuple[float, Lease]] = {}  # each lease, and when we last saw it
        self._live: set[str] = set()

    def states(self, snapshot: Snapshot, readings: Mapping[str, Reading]) -> dict[str, GpuState]:
        for lease in snapshot.leases:
            lease.stuck |= lease.pid != os.getpid() and state_of(lease.pid) == "stopped"
        self._live = {lease.id for lease in snapshot.everything}
        states = {}
        ended = self._just_ended(snapshot)
        closed = self.out_of_service()
        for gpu in self._machine.gpus:
            state = GpuState(gpu).plus(*snapshot.leases)
            reading = readings.get(gpu.uuid)
            if reading is None:
                state = replace(
                    state,
                    obstacle=Wait(
                        WaitCause.LOST, self._machine.lost.get(gpu.uuid, f"GPU {gpu.label} does not answer")
                    ),
                )
            elif not snapshot.parents:  # an enclosing lease's part is ours to share out, whatever else runs
                state = self._with_other_locks(self._settled(state, reading, ended))
                if why := closed.get(gpu.uuid):
                    text = f"GPU {gpu.label} is out of service: {why}"
                    state = replace(state, obstacle=Wait(WaitCause.OUT_OF_SERVICE, text))
            unknown = next((lease for lease in state.leases if not lease.pid and lease.label), None)
            if unknown and not state.obstacle:
                text = f"GPU {gpu.label} is held by {unknown.label} (user {unknown.user})"
                state = replace(state, obstacle=Wait(WaitCause.OTHERS, text))
            states[gpu.uuid] = state
        # GPUs that only others can see, as from a container, still count for whose turn it is.
        unseen = {part.uuid for lease in snapshot.leases for part in lease.parts} - states.keys()
        return states | {uuid: GpuState(Gpu(-1, uuid, UNSEEN)).plus(*snapshot.leases) for uuid in unseen}

    def out_of_service(self) -> dict[str, str]:
        """The reasons, by UUID."""
        reasons = dict[str, str]()
        machine = self._machine
        for entry, why in self._options.out_of_service.items():
            found = find(entry, machine.gpus)
            reasons |= {gpu.uuid: why for gpu in found}
            if not found and entry not in map(str, machine.unusable):
                self._warn(
                    f"[out-of-service] in {self._options.config} has '{plain(entry)}', which is no GPU here."
                )
        return reasons

    def left_by(self, outsider: Outsider) -> str | None:
        """The job that has ended and left this process behind."""
        return None if outsider.lease in self._live else outsider.job

    def _just_ended(self, snapshot: Snapshot) -> list[Lease]:
        now = time.monotonic()
        recent = {key: seen for key, seen in self._seen.items() if now - seen[0] < _SETTLE_SECONDS}
        self._seen = recent | {lease.id: (now, lease) for lease in snapshot.leases}
        return [lease for when, lease in self._seen.values() if when != now]

    def _settled(self, state: GpuState, reading: Reading, ended: list[Lease]) -> GpuState:
        """A job keeps its lease until its memory is back. As an outsider, it would undo keeping GPUs."""
        measured = self._measured(state, reading)
        if measured.obstacle and (settling := state.plus(*ended)).leases != state.leases:
            living = tuple(process for process in reading.processes if state_of(process.pid) != "zombie")
            settling = self._measured(settling, replace(reading, processes=living))
            return measured if settling.obstacle else settling
        return measured

    def _measured(self, state: GpuState, reading: Reading) -> GpuState:
        usage = Attribution(reading, state.leases, state.leases)
        state = replace(state, driver_mib=reading.driver_mib, used_mib=usage.mib)
        # Memory of no listed process is put down to leases first, so as not to count it twice.
        pairs = zip(state.leases, state.parts, strict=True)
        unspent = sum(max(0, state.memory_of(part) - usage.mib.get(lease.id, 0)) for lease, part in pairs)
        unlisted = max(0, usage.unlisted_mib - unspent)
        unmeasured = any(outsider.mib is None for outsider in usage.outsiders)
        hidden = unlisted > _UNLISTED_MIB or unmeasured
        outside = sum(outsider.mib or 0 for outsider in usage.outsiders) + (unlisted if hidden else 0)
        busy = outside > self._options.busy_mem or (unmeasured and not outside)
        obstacle = self._busy(state.gpu, usage, outside) if busy and not self._options.ignore_busy else None
        contexts = [o.pid for o in usage.outsiders] + [p.pid for p in usage.displays if p.computes]
        if state.gpu.one_context and contexts:  # however small it is, ours could not start
            text = f"GPU {state.gpu.label} is in exclusive compute mode, and PID {contexts[0]} has it"
            obstacle = Wait(WaitCause.OUTSIDE, text)
        return replace(
            state,
            standing_mib=usage.display_mib
            + (0 if busy else outside)
            + (0 if hidden or state.leases else unlisted),
            outside_mib=outside if busy else 0,
            has_outsider=bool(usage.outsiders) or hidden,
            obstacle=obstacle,
        )

    def _busy(self, gpu: Gpu, usage: Attribution, mib: int) -> Wait:
        who = ", ".join(map(self._describe, usage.outsiders[:3]))
        text = f"GPU {gpu.label} is busy with {who or 'a process that cannot be seen from here'}"
        if 0 < mib < _NOTEBOOK_MIB and not any(outsider.job for outsider in usage.outsiders):
            text += f" (if that is an idle notebook, {self._options.prefix}busy-mem 3GB works beside it)"
        return Wait(WaitCause.OUTSIDE, text)

    def _describe(self, outsider: Outsider) -> str:
        origin = f", left by {self.left_by(outsider)}" if self.left_by(outsider) else ""
        origin = origin or (f", part of {outsider.job}, whose lease is elsewhere" if outsider.job else "")
        return f"{outsider.name} (PID {outsider.pid}, user {outsider.user}{origin})"

    def _with_other_locks(self, state: GpuState) -> GpuState:
        locks = self.other_locks
        gpu = state.gpu
        if locks is None or state.obstacle or any(part.share == 1 for part in state.parts):
            return state
        if not locks.is_open(gpu, exclusive=False):
            text = f"GPU {gpu.label} is locked by another tool ({locks.path(gpu)})"
            return replace(state, obstacle=Wait(WaitCause.OUTSIDE, text))
        if not state.leases and not locks.is_open(gpu, exclusive=True):
            part = Part(gpu.uuid, -1, Fraction(0))
            user = f"another tool ({locks.path(gpu)})"
            return state.plus(Lease((part,), "", "", 0, 0, user=user, stuck=True))
        return state
