"""The state of each GPU, from the ledger and from the driver together."""

import os
import time
from collections.abc import Collection, Mapping, Sequence
from fractions import Fraction

from msgspec.structs import replace

from ..gpus.backend import SILENCE_SECONDS, Reading
from ..gpus.machine import Fault, Machine
from ..gpus.owners import Attribution, Outsider, owner_among
from ..ledger.ledger import Snapshot
from ..ledger.other_locks import OtherLocks
from ..model.gpu import ANY_OUTSIDER, Gpu
from ..model.lease import Lease, Part
from ..model.waiting import Wait, WaitCause
from ..planning.occupancy import UNSEEN, GpuState
from ..processes import procfs
from ..settings.table import Options

# Up to this much memory in use by no listed process is taken for the driver's own.
_UNLISTED_MIB = 1024
# An outside process this small is probably an idle notebook.
_NOTEBOOK_MIB = 2500
# A driver shows a job's memory for a moment after the job has ended.
_SETTLE_SECONDS = 5
# Jobs that need a GPU which the driver calls broken fail after this long.
_BROKEN_SECONDS = 15


class Survey:
    """It remembers the leases that have just ended, so one thread should use it, round after round."""

    def __init__(self, machine: Machine, options: Options, other_locks: OtherLocks | None) -> None:
        self._machine = machine
        self._options = options
        self._other_locks = other_locks
        self._seen: dict[str, tuple[float, Lease]] = {}  # Each lease has the time when we last saw it.
        self._live: Sequence[Lease] = ()
        self._tolerances: set[int] = set()

    def states(
        self, snapshot: Snapshot, readings: Mapping[str, Reading], tolerances: Collection[int] = ()
    ) -> dict[str, GpuState]:
        """A GPU is closed if its outside processes exceed all `tolerances`, which are our waiting jobs'."""
        self._tolerances = {self._options.busy_mem, self._options.tolerated_mib, *tolerances}
        for lease in snapshot.leases:
            lease.stuck |= lease.pid != os.getpid() and procfs.state_of(lease.pid) == "T"
        self._live = snapshot.everything
        ended = self._just_ended(snapshot)
        states = {
            gpu.uuid: _with_odd_holder(self._state(gpu, snapshot, readings.get(gpu.uuid), ended))
            for gpu in self._machine.gpus
        }
        # GPUs that only others can see, as from a container, still count for whose turn it is.
        unseen = {part.uuid for lease in snapshot.leases for part in lease.parts} - states.keys()
        return states | {uuid: GpuState(Gpu(-1, uuid, UNSEEN)).plus(*snapshot.leases) for uuid in unseen}

    def left_by(self, outsider: Outsider) -> str | None:
        """Name the job that has ended and left this process behind, if there is one."""
        return None if owner_among(outsider.pid, self._live) else outsider.job

    def _state(self, gpu: Gpu, snapshot: Snapshot, reading: Reading | None, ended: list[Lease]) -> GpuState:
        state = GpuState(gpu).plus(*snapshot.leases)
        if not snapshot.parents and (why := self._machine.out_of_service().get(gpu.uuid)):
            obstacle = Wait(WaitCause.OUT_OF_SERVICE, f"GPU {gpu.label} is out of service: {why}")
            return replace(self._settled(state, reading or Reading(), ended), obstacle=obstacle)
        if reading is None:  # It has a fault, or is of no interest to us.
            fault = self._machine.faults.get(gpu.uuid)
            return replace(state, obstacle=_wait_for(fault, state)) if fault else state
        state = replace(state, is_doubtful=gpu.uuid in self._machine.symptoms)
        if snapshot.parents:  # The enclosing lease's part is ours to share out, whatever else runs.
            return state
        return self._with_other_locks(self._settled(state, reading, ended))

    def _just_ended(self, snapshot: Snapshot) -> list[Lease]:
        now = time.monotonic()
        recent = {key: seen for key, seen in self._seen.items() if now - seen[0] < _SETTLE_SECONDS}
        self._seen = recent | {lease.id: (now, lease) for lease in snapshot.leases}
        return [lease for when, lease in self._seen.values() if when != now]

    def _settled(self, state: GpuState, reading: Reading, ended: list[Lease]) -> GpuState:
        """A job keeps its lease until its memory is back. As an outsider it would undo reservations."""
        measured = self._measured(state, reading)
        if measured.obstacle and (settling := state.plus(*ended)).leases != state.leases:
            living = tuple(own for own in reading.processes if procfs.state_of(own.pid) != "Z")
            settling = self._measured(settling, replace(reading, processes=living))
            return measured if settling.obstacle else settling
        return measured

    def _measured(self, state: GpuState, reading: Reading) -> GpuState:
        """Add what the driver sees: the memory that each lease uses, displays and outside processes."""
        usage = Attribution(reading, state.leases, state.leases)
        state = replace(state, driver_mib=reading.driver_mib, used_mib=usage.mib)
        unlisted_mib = _beyond_leases(usage.unlisted_mib, state)
        is_unmeasured = any(outsider.mib is None for outsider in usage.outsiders)
        has_hidden_process = is_unmeasured or unlisted_mib > _UNLISTED_MIB
        outside_mib = sum(outsider.mib or 0 for outsider in usage.outsiders)
        standing_mib = usage.display_mib
        if has_hidden_process:
            outside_mib += unlisted_mib
        elif not state.leases:
            standing_mib += unlisted_mib
        obstacle = _exclusive_mode(state.gpu, usage)
        if not (usage.outsiders or has_hidden_process):
            return replace(state, standing_mib=standing_mib, obstacle=obstacle)
        busy_mib = ANY_OUTSIDER if is_unmeasured and not outside_mib else outside_mib
        busy = self._busy(state.gpu, usage, outside_mib)
        state = replace(state, has_outsider=True, busy=busy, busy_mib=busy_mib, obstacle=obstacle)
        if busy_mib <= max(self._tolerances - {ANY_OUTSIDER}, default=0):
            return replace(state, standing_mib=standing_mib + outside_mib)
        state = replace(state, standing_mib=standing_mib, outside_mib=outside_mib)
        return state if ANY_OUTSIDER in self._tolerances else replace(state, obstacle=obstacle or busy)

    def _busy(self, gpu: Gpu, usage: Attribution, mib: int) -> Wait:
        who = ", ".join(map(self._describe, usage.outsiders[:3]))
        text = f"GPU {gpu.label} is busy with {who or 'a process that cannot be seen from here'}"
        if 0 < mib < _NOTEBOOK_MIB and not any(outsider.job for outsider in usage.outsiders):
            text += f" (if that is an idle notebook, {self._options.flag('busy_mem')} 3GB works beside it)"
        return Wait(WaitCause.OUTSIDE, text)

    def _describe(self, outsider: Outsider) -> str:
        origin = ""
        if lease := owner_among(outsider.pid, self._live):
            origin = f", part of {lease.label}, whose lease is elsewhere"
        elif outsider.job:
            origin = f", left by {outsider.job}"
        return f"{outsider.name} (PID {outsider.pid}, user {outsider.user}{origin})"

    def _with_other_locks(self, state: GpuState) -> GpuState:
        locks = self._other_locks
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


def _wait_for(fault: Fault, state: GpuState) -> Wait:
    if fault.is_proven:
        return Wait(WaitCause.LOST, fault.text, give_up_after=_BROKEN_SECONDS)
    runs_our_job = any(lease.pid == os.getpid() for lease in state.leases)  # Then the GPU is not dead.
    return Wait(WaitCause.LOST, fault.text, give_up_after=None if runs_our_job else SILENCE_SECONDS)


def _with_odd_holder(state: GpuState) -> GpuState:
    """A holder that is no ordinary job is named, since nobody can tell when it will end."""
    for lease, part in zip(state.leases, state.parts, strict=True):
        if not lease.pid and lease.label:
            who = f"{lease.label} (user {lease.user})"
        elif lease.left_pid and part.share == 1:
            who = f"a process (PID {lease.left_pid}, user {lease.user}) left by {lease.label}"
        else:
            continue
        text = f"GPU {state.gpu.label} is held by {who}"
        return replace(state, obstacle=state.obstacle or Wait(WaitCause.OTHERS, text))
    return state


def _beyond_leases(unlisted_mib: int, state: GpuState) -> int:
    """Memory of no listed process is put down to leases first, so as not to count it twice."""
    pairs = zip(state.leases, state.parts, strict=True)
    unspent = sum(max(0, state.memory_of(part) - state.used_mib.get(lease.id, 0)) for lease, part in pairs)
    return max(0, unlisted_mib - unspent)


def _exclusive_mode(gpu: Gpu, usage: Attribution) -> Wait | None:
    """However small the process that has such a GPU, ours could not start."""
    pids = [outsider.pid for outsider in usage.outsiders]
    pids += [process.pid for process in usage.displays if process.computes]
    if not gpu.one_context or not pids:
        return None
    return Wait(WaitCause.OUTSIDE, f"GPU {gpu.label} is in exclusive compute mode, and PID {pids[0]} has it")
