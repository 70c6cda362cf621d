"""The one path from a waiting task to its lease: read the machine, plan, and claim."""

import random
import time
from collections.abc import Iterable, Mapping
from contextlib import suppress

from msgspec.structs import replace

from ..ledger.directory import LedgerError
from ..ledger.lease import LeaseFile
from ..ledger.ledger import Snapshot
from ..model.errors import Refusal
from ..model.job import Grant, Job
from ..model.lease import Lease, Ticket
from ..model.terms import Terms
from ..model.waiting import Wait, WaitCause
from ..planning.occupancy import GpuState, States
from ..planning.plan import Plan, RoundInput
from ..planning.queue import Lane, Queue, Task
from ..planning.ram import Ram, lease_of
from ..planning.reasons import NO_CORES, explain
from ..planning.turns import Standing
from .broker import Broker
from .claims import claim
from .holding import Holding
from .line import Line
from .waitlist import Waitlist

POLL_SECONDS = 0.05  # A waiting run asks `is_due` this often.
_LOOK_SECONDS = 0.5  # Killed holders and outside processes change no file, so we look this often.
_CLAIM_TRIES = 8
_LEDGER_SECONDS = 300  # Jobs wait this long for a ledger that cannot be used.


class Rounds:
    """Gets a run's waiting tasks their leases, and keeps its ticket. It belongs to the engine's thread."""

    def __init__(self, broker: Broker, queue: Queue) -> None:
        self.broker = broker
        self.queue = queue
        self.waitlist = Waitlist(queue, broker.options, broker.messages)
        self.standing = Standing(broker.me)
        self.line: Line | None = None  # Only a `gpuslots run` has one.
        self._me = broker.me
        self._ledger = broker.ledger
        self._options = broker.options
        self._held = broker.held
        self._last_starts: dict[str, float] = {}  # A forgotten job last started on each GPU then.
        self._with_others: set[str] = set()  # Only others had these GPUs when we last looked.
        self._stamp = 0.0
        self._changed = 0.0
        self._looked_for_waiters: object = None
        self._last_admit = 0.0
        self._next_look = 0.0
        self._next_read = 0.0
        self._snapshot = Snapshot()  # A run whose jobs book nothing keeps this for a while.

    @property
    def gpus_open_to_us(self) -> int:
        """Count our GPUs, without those that only others were using when we last waited for one."""
        if not self.broker.pool_size or self._me.max_gpus == 0:
            return 0
        return min(self.broker.pool_size, sum(gpu.uuid not in self._with_others for gpu in self.broker.pool))

    @property
    def has_waiters(self) -> bool:
        """Tell whether any job waits for something that other runs could give back."""
        lanes = self.queue.lanes.values()
        return bool(self.waitlist.held_back) or any(lane.gpus or lane.wait for lane in lanes)

    @property
    def pause(self) -> float:
        """Return how long we may sleep before we must look for news again."""
        return self.line.PAUSE_SECONDS if self.line and self.line.is_behind else POLL_SECONDS

    def admit(self, free: Mapping[str, int]) -> list[Task]:
        """Take from the queue what can start now, and lease it. `free` has the run's free cores."""
        if self.line and self.queue.gpu_lanes and self.line.follow():
            return []
        self._last_admit = time.monotonic()
        for _ in range(_CLAIM_TRIES):
            snapshot, plan = self._look(free)
            try:
                claimed = self._claim(plan, snapshot)
            except LedgerError as error:
                plan = self._plan_without_ledger(free, error)
                claimed = True
            if claimed:
                self._record_the_rest(plan)
                self._carry_out(plan)
                return list(plan.starts)
            time.sleep(random.SystemRandom().uniform(0, 0.01))  # Both sides of a conflict may back off.
        self.look_soon()
        return []

    def is_due(self) -> bool:
        """Tell whether `review` could find anything new. It is cheap enough to ask many times a second."""
        now = time.monotonic()
        if now - self._last_admit < POLL_SECONDS / 2:  # While jobs start in quick succession, `admit` looks.
            return False
        return now >= self._next_look or self._ledger.directory.stamp() != self._stamp

    def review(self, free: Mapping[str, int]) -> bool:
        """Keep our place in the queue, and tell whether there is now something to admit or to give up on."""
        if self.line and self.line.follow():
            return bool(self.waitlist.timed_out())
        _, plan = self._look(free)
        if not plan.starts:
            self._carry_out(plan)
        return bool(plan.starts or self.waitlist.timed_out())

    def forget(self, job: Job) -> None:
        """Others may have a GPU once it is released, but we plan as if we held it until this call.

        So our next job there can depend on how this one ended.
        """
        if holding := self._held.pop(job, None):
            self.look_soon()
            if holding.job_started:
                self._last_starts |= {gpu.uuid: holding.job_started for gpu in holding.grant.gpus}

    def asked_to_give_way(self) -> list[Job]:
        """Return our preemptible jobs that a waiter has named. It is cheap while the ledger is quiet."""
        marked = {own.grant.lease.id: job for job, own in self._held.items() if own.grant.lease.preemptible}
        if not marked:
            return []
        look = self._ledger.directory.stamp(), time.monotonic() // _LOOK_SECONDS
        if look == self._looked_for_waiters:
            return []
        self._looked_for_waiters = look
        try:
            tickets = self._ledger.read(()).tickets
        except LedgerError:
            return []
        named = {key for ticket in tickets for own in ticket.reservations for key in own.victims}
        return [job for key, job in marked.items() if key in named]

    def post(self, waits: Mapping[Lane, Wait], now: float) -> None:
        self._me.waiting = self.waitlist.note(waits, now)
        try:
            self._ledger.post(self._me if self._me.waiting else None)
        except LedgerError as error:
            if all(wait.cause is not WaitCause.LEDGER for wait in waits.values()):
                self.broker.messages.warn(
                    f"other runs cannot see that we wait, so we may lose our turn. We {error}"
                )

    def look_soon(self) -> None:
        self._next_look = 0

    def withdraw(self) -> None:
        """Give up our place in the queue."""
        self.standing.leave()
        self._ledger.post(None)

    # The steps of a round

    def _look(self, free: Mapping[str, int]) -> tuple[Snapshot, Plan]:
        self._pace()
        if not self.queue.gpu_lanes:
            return self._look_for_cpu_jobs(free)
        now = time.monotonic()
        self.broker.caps.follow()
        try:
            snapshot, gpus = self._read(uuid for lane in self.queue.gpu_lanes for uuid in lane.gpus)
        except LedgerError as error:
            return self._snapshot, self._plan_without_ledger(free, error)
        self._stagger(gpus, snapshot, now)
        return snapshot, self._plan(free, snapshot, gpus, self.broker.ram.state(snapshot))

    def _look_for_cpu_jobs(self, free: Mapping[str, int]) -> tuple[Snapshot, Plan]:
        """Read no more than they need. They start even if the ledger or the driver is broken."""
        now = time.monotonic()
        gpus: States = {}
        try:
            if any(lane.feeds for lane in self.queue.lanes.values()):  # Idle GPUs decide their order.
                self._snapshot, gpus = self._read(gpu.uuid for gpu in self.broker.pool)
            elif now >= self._next_read or self.waitlist.held_back or self.queue.contending_lanes:
                self._next_read = now + _LOOK_SECONDS
                self._snapshot = self.broker.snapshot()
        except Refusal:
            return self._snapshot, self._plan(free, Snapshot(parents=self._me.parents), {}, self._own_ram())
        return self._snapshot, self._plan(free, self._snapshot, gpus, self.broker.ram.state(self._snapshot))

    def _plan(self, free: Mapping[str, int], snapshot: Snapshot, gpus: States, ram: Ram) -> Plan:
        now = time.monotonic()
        self._with_others = {
            uuid
            for uuid, state in gpus.items()
            if (state.obstacle or not state.has_room) and not state.is_used_by(self._me.run)
        }
        self._me.parents = snapshot.parents
        self.broker.caps.apply()
        rivals = [ticket for ticket in snapshot.tickets if self._is_rival(ticket)]
        held_back = self.waitlist.behind_earlier_starts(snapshot, self._me.run)
        options = self._options
        given = RoundInput(
            now, gpus, free, rivals, options.keep_for, options.stagger, held_back, options.timeout, ram
        )
        return Plan(self.queue, self.standing, given)

    def _plan_without_ledger(self, free: Mapping[str, int], error: LedgerError) -> Plan:
        """CPU jobs go on, and GPU jobs wait."""
        obstacle = Wait(WaitCause.LEDGER, f"we {error.problem}", give_up_after=_LEDGER_SECONDS)
        known = self.broker.machine.gpus if self.broker.has_pool else ()
        gpus = {gpu.uuid: GpuState(gpu, obstacle=obstacle) for gpu in known}
        return self._plan(free, Snapshot(parents=self._me.parents), gpus, self._own_ram())

    def _own_ram(self) -> Ram:
        """Without a ledger, a run can still keep its own jobs within the RAM."""
        tasks = self.queue.running
        leases = (replace(lease_of(task.ram, self._me), id=task.label) for task in tasks if task.ram)
        return Ram().plus(*leases)

    def _is_rival(self, ticket: Ticket) -> bool:
        return ticket.run != self._me.run and not ticket.id.startswith(f"{self._ledger.line}.")

    def _read(self, uuids: Iterable[str]) -> tuple[Snapshot, dict[str, GpuState]]:
        tolerances = {request.busy_mib for lane in self.queue.gpu_lanes for request in lane.first.requests}
        return self.broker.read(uuids, tolerances)

    def _pace(self) -> None:
        now = time.monotonic()
        stamp = self._ledger.directory.stamp()
        if stamp != self._stamp:
            self._stamp = stamp
            self._changed = now
        # Soon after a change, look again soon: time stamps are coarse, and drivers lag.
        self._next_look = now + min(_LOOK_SECONDS, max(POLL_SECONDS, (now - self._changed) / 2))

    def _stagger(self, gpus: dict[str, GpuState], snapshot: Snapshot, now: float) -> None:
        """Close each GPU until `stagger` has passed since its last start."""
        if not self._options.stagger:
            return
        starts = list(self._last_starts.items())
        for lease in snapshot.leases:
            starts += [(part.uuid, min(lease.since, now)) for part in lease.parts]
        for holding in self._held.values():
            # A lease is not yet a start: Snakemake may take a while to launch the job.
            starts += [(gpu.uuid, holding.job_started or now) for gpu in holding.grant.gpus]
        for uuid, start in starts:
            opens = start + self._options.stagger
            if opens > max(now, gpus[uuid].opens):
                gpus[uuid] = replace(gpus[uuid], opens=opens)
                self._next_look = min(self._next_look, opens)

    def _claim(self, plan: Plan, snapshot: Snapshot) -> bool:
        """Return False if somebody else got in the way."""
        leases = self._leases_of(plan, [task for task in plan.starts if task.contends])
        if not leases:
            return True
        files = claim(self._ledger, plan, list(leases.values()), snapshot, self.broker.other_locks)
        for job, lease in leases.items() if files else ():
            self._hold(job, _grant(lease, plan.given.gpus), files[lease.id])
        return bool(files)

    def _record_the_rest(self, plan: Plan) -> None:
        """Jobs that book nothing need no claim. Their leases tell others what runs, and what it writes."""
        for job, lease in self._leases_of(plan, plan.starts).items():
            if job not in self._held and not job.spec.runs_nothing:
                with suppress(LedgerError):  # They run where the ledger cannot be used.
                    self._hold(job, Grant(lease, ()), LeaseFile(self._ledger, lease, is_claim=False))

    def _leases_of(self, plan: Plan, tasks: Iterable[Task]) -> dict[Job, Lease]:
        leases = {
            job: lease for task in tasks for job, lease in zip(task.jobs, plan.starts[task], strict=True)
        }
        for job, lease in leases.items():
            lease.job_id = job.id
            lease.parents = self._me.parents
            lease.is_undeclared = job.spec.is_learnt if lease.parts else self._options.terms is Terms.RULE
        return leases

    def _hold(self, job: Job, grant: Grant, file: LeaseFile) -> None:
        self._held[job] = Holding(grant, file, self._options.usage_dir, self.broker.messages)

    def _carry_out(self, plan: Plan) -> None:
        """Tell the user and the other runs what we wait for."""
        explained = {lane: explain(task, plan, _wall_clock) for lane, task in plan.blocked.items()}
        waits = {lane: wait for lane, wait in explained.items() if lane.gpus or wait is not NO_CORES}
        plan.carry_out()
        self.post(waits, plan.given.now)


def _grant(lease: Lease, gpus: States) -> Grant:
    pairs = [(gpus[part.uuid], part) for part in lease.parts]
    is_shared = any(part.share < 1 for part in lease.parts)
    return Grant(
        lease,
        gpus=tuple(state.gpu for state, _ in pairs),
        share_mib=min(state.memory_of(part) for state, part in pairs) if is_shared else None,
        weight=sum(min(1, state.weight(part)) for state, part in pairs),
    )


def _wall_clock(moment: float) -> str:
    ahead = moment - time.monotonic()
    if ahead < 300:
        form = "%H:%M:%S"
    elif ahead < 12 * 3600:
        form = "%H:%M"
    else:
        form = "%Y-%m-%d %H:%M"
    return time.strftime(form, time.localtime(min(time.time() + ahead, 2**35)))
