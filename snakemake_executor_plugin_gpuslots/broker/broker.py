"""The one path from a request to a lease."""

import dataclasses
import os
import random
import time
from collections.abc import Collection, Iterable, Mapping, Sequence
from contextlib import suppress
from fractions import Fraction
from functools import cached_property
from typing import NamedTuple

from msgspec.structs import replace

from ..gpus.machine import Machine
from ..gpus.owners import Attribution, owner_among
from ..ledger.directory import LedgerError, new_id
from ..ledger.lease import LeaseFile
from ..ledger.ledger import Ledger, Snapshot, user_name
from ..ledger.mounts import mount_of
from ..ledger.other_locks import OtherLocks
from ..model.errors import Refusal
from ..model.gpu import Gpu
from ..model.job import Grant, Job, Spec
from ..model.lease import Booking, Lease, Part, Ticket
from ..model.messages import Messages
from ..model.request import Request, resolve
from ..model.terms import Terms
from ..model.text import counted
from ..model.waiting import Wait, WaitCause
from ..planning.occupancy import GpuState, States
from ..planning.placement import Limit, place
from ..planning.plan import Plan, RoundInput
from ..planning.queue import Lane, Queue, Task
from ..planning.ram import Ram, book, lease_of
from ..planning.reasons import NO_CORES, explain
from ..planning.turns import Standing
from ..settings.parsing import MAX_JOBS_PER_GPU
from ..settings.table import Options
from .caps import Caps
from .claims import claim
from .holding import Holding
from .line import Line
from .ram_pool import RamPool
from .survey import Survey
from .waitlist import Waitlist

POLL_SECONDS = 0.05  # A waiting run asks `is_due` this often.
_LOOK_SECONDS = 0.5  # Killed holders and outside processes change no file, so we look this often.
_CLAIM_TRIES = 8
_LEDGER_SECONDS = 300  # Jobs wait this long for a ledger that cannot be used.


class Neighbours(NamedTuple):
    """All else that computes on a job's GPUs."""

    names: dict[int, str]  # The keys are PIDs.
    greedy: set[str]  # These jobs are beyond their share.


class Broker:
    """Gets a run's waiting tasks their GPUs. It leaves the driver alone until one asks for a GPU.

    One thread works on its queue. Another may call `resolve` and `require_together`, which only read.
    """

    def __init__(self, options: Options, messages: Messages, patience: float = 0) -> None:
        """We wait `patience` seconds for a GPU that hangs at the start."""
        self._patience = patience
        self.options = options
        self.messages = messages
        self.me = Ticket(new_id(), os.getpid(), user=user_name(os.geteuid()))
        self.caps = Caps(options, self.me, messages)
        self.ram = RamPool(self.me, options.ram)
        self.standing = Standing(self.me)
        self.line: Line | None = None  # Only a `gpuslots run` has one.
        self.held: dict[Job, Holding] = {}  # Each stays until `forget`.
        self.ledger = Ledger(options, inside=os.environ.get("GPUSLOTS_LEASE"))
        self._other_locks = OtherLocks.of(options)
        # A job that we have forgotten last started on each GPU then.
        self._last_starts: dict[str, float] = {}
        self._with_others: set[str] = set()  # Only others had these GPUs when we last looked.
        self._stamp = 0.0
        self._changed = 0.0
        self._looked_for_waiters: object = None
        self._next_look = 0.0
        self._next_read = 0.0
        self._has_looked = False
        self._snapshot = Snapshot()  # A run whose jobs book nothing keeps this for a while.

    def serve(self, queue: Queue) -> None:
        self._queue = queue
        self.waitlist = Waitlist(queue, self.options, self.messages)

    @cached_property
    def machine(self) -> Machine:
        return Machine(self.options, self.messages, self._patience)

    @cached_property
    def pool(self) -> list[Gpu]:
        pool = self.machine.pool()
        self.ledger.check()
        self._check_lock_pattern()
        self.me.parents = self.ledger.read(self.machine.gpus).parents
        self.caps.apply()
        self.machine.find_links(pool)
        return self.machine.within_lease(pool) if self.me.parents else pool

    @property
    def has_pool(self) -> bool:
        """We look for the GPUs only once a job has asked for one."""
        return "pool" in vars(self)

    @property
    def pool_size(self) -> int:
        if not self.has_pool:
            return 0
        return min(len(self.pool), self.caps.most or len(self.pool))

    @property
    def gpus_open_to_us(self) -> int:
        """Count our GPUs, without those that only others were using when we last waited for one."""
        if not self.pool_size or self.me.max_gpus == 0:
            return 0
        return min(self.pool_size, sum(gpu.uuid not in self._with_others for gpu in self.pool))

    @property
    def unavailable(self) -> Collection[str]:
        """Return the UUIDs of the GPUs that nobody can use for now."""
        return self.machine.faults.keys() | self.machine.out_of_service() if self.pool_size else ()

    @property
    def has_waiters(self) -> bool:
        """Tell whether any job waits for something that other runs could give back."""
        lanes = self._queue.lanes.values()
        return bool(self.waitlist.held_back) or any(lane.gpus or lane.wait for lane in lanes)

    @property
    def pause(self) -> float:
        """Return how long we may sleep before we must look for news again."""
        return self.line.PAUSE_SECONDS if self.line and self.line.is_behind else POLL_SECONDS

    def snapshot(self) -> Snapshot:
        return self.ledger.read(())

    # Could a job ever run?

    def resolve(self, request: Request, environ: Mapping[str, str] | None = None) -> Request:
        """Narrow a request to the GPUs that suit it, or refuse it. A submitted job has its own `environ`."""
        pool = self.pool  # This comes first, since inside a lease it cuts the machine's GPUs down to size.
        if environ is not None or (request.devices and "GPUSLOTS_LEASE" not in os.environ):
            pool = self.machine.pool(built_in_too=bool(request.devices), environ=environ)
        ordered = self.machine.is_in_users_order(environ)
        request = resolve(request, self.machine.gpus, pool, self.messages.warn, ordered)
        if len({gpu.maker for gpu in pool if gpu.uuid in request.gpus}) > 1:
            self.messages.warn(
                "a job may get NVIDIA's GPUs or AMD's. If your programs need one kind, choose it "
                f"with {self.options.flag('devices')}, or with a rule's gpu_manufacturer."
            )
        self.caps.require(request.count)
        return replace(request, busy_mib=max(request.busy_mib, self.options.tolerated_mib))

    def book_ram(self, jobs: Sequence[Job], estimates: Sequence[int]) -> Booking | None:
        """Return the RAM that jobs should ask for which start together."""
        if self.ram.may_be_nested and not self._has_looked:
            with suppress(LedgerError):
                self.ram.follow(self.snapshot())
        self._has_looked = True
        total_mib = self.ram.total_mib(jobs[0].spec.total_ram_mib)
        booking = book(jobs, estimates, total_mib, self.me)
        if booking and booking.is_oversize:
            self.waitlist.tell_of_oversize(jobs, min(total_mib, self.ram.most_mib))
        return booking

    def may_use(self, gpus: Collection[Gpu], spec: Spec) -> bool:
        """A submitted job has a pool of its own, which its request lists."""
        allowed = {gpu.uuid for gpu in self.pool}
        if spec.request and spec.first_come:
            allowed = set(spec.request.gpus)
        is_within_caps = all(len(gpus) <= most for most in self.caps.ceilings.values())
        return is_within_caps and {gpu.uuid for gpu in gpus} <= allowed.difference(self.unavailable)

    def could_fit(self, requests: Sequence[Request]) -> bool:
        limits = [Limit(most) for most in self.caps.ceilings.values()]
        empty = {gpu.uuid: GpuState(gpu) for gpu in self.machine.gpus}
        return bool(place(requests, empty, self.me, limits))

    def require_together(self, requests: Sequence[Request]) -> None:
        if not self.could_fit(requests):
            raise Refusal(
                f"pipe() or service() makes these jobs run at once, and together they do not fit on "
                f"{counted(self.pool_size, 'GPU')}. Let them share GPUs (jobs_per_gpu or gpu_mem), or join "
                "them by ordinary files."
            )

    # Can it run now?

    def admit(self, free: Mapping[str, int]) -> list[Task]:
        """Take from the queue what can start now, with its leases in `held`. `free` has the run's cores."""
        if self.line and self._queue.gpu_lanes and self.line.follow():
            return []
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
        self._next_look = 0
        return []

    def is_due(self) -> bool:
        """Tell whether `review` could find anything new. It is cheap enough to ask many times a second."""
        return time.monotonic() >= self._next_look or self.ledger.directory.stamp() != self._stamp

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
        if holding := self.held.pop(job, None):
            self._next_look = 0
            if holding.job_started:
                self._last_starts |= {gpu.uuid: holding.job_started for gpu in holding.grant.gpus}

    def asked_to_give_way(self) -> list[Job]:
        """Return our preemptible jobs that a waiter has named. It is cheap while the ledger is quiet."""
        marked = {own.grant.lease.id: job for job, own in self.held.items() if own.grant.lease.preemptible}
        if not marked:
            return []
        look = self.ledger.directory.stamp(), time.monotonic() // _LOOK_SECONDS
        if look == self._looked_for_waiters:
            return []
        self._looked_for_waiters = look
        try:
            tickets = self.ledger.read(()).tickets
        except LedgerError:
            return []
        named = {key for ticket in tickets for own in ticket.reservations for key in own.victims}
        return [job for key, job in marked.items() if key in named]

    def grow(self, holding: Holding, gpu: Gpu, mib: int, share: Fraction) -> Holding:
        """Record that a running job is on a further GPU. It is there already, so this is no claim."""
        part = Part(gpu.uuid, MAX_JOBS_PER_GPU, share, mib, gpu.index)  # No ordinary lease has that slot.
        lease = replace(
            holding.grant.lease, parts=(part,), guessed=True, is_grown=True, since=time.monotonic()
        )
        lease = replace(lease, port=None, output_key=None, company=None, declared=None, preemptible=False)
        lease = replace(lease, ram_mib=0, used_ram_mib=None, is_oversize=False)  # Its first lease has those.
        grant = Grant(lease, (gpu,), weight=min(1, GpuState(gpu).weight(part)))
        grown = Holding(
            grant, LeaseFile(self.ledger, lease, is_claim=False), self.options.usage_dir, self.messages
        )
        grown.job_started = lease.since
        return grown

    def neighbours(self, grant: Grant) -> Neighbours:
        found = Neighbours({}, set())
        leases = [lease for lease in self.snapshot().everything if not lease.is_grown]
        for reading in self.machine.read(grant.gpus).values():
            for outsider in Attribution(reading, [grant.lease], [grant.lease]).outsiders:
                owner = owner_among(outsider.pid, leases)
                found.names[outsider.pid] = self._in_words(owner) if owner else outsider.in_words
        _, states = self._read(gpu.uuid for gpu in grant.gpus)
        for state in (states[gpu.uuid] for gpu in grant.gpus):
            for lease, part in zip(state.leases, state.parts, strict=True):
                if lease.id != grant.lease.id and state.used_mib.get(lease.id, 0) > state.memory_of(part):
                    found.greedy.add(lease.label)
        return found

    def others_with_ram(self, job: Job) -> list[str]:
        """Name the jobs beside this one that hold RAM, or whose ends we have yet to deal with."""
        own = self.held[job].grant.lease.id if job in self.held else None
        leases = [*self.snapshot().everything, *(holding.grant.lease for holding in self.held.values())]
        return sorted(
            {self._in_words(lease) for lease in leases if lease.counted_ram_mib and lease.id != own}
        )

    def post(self, waits: Mapping[Lane, Wait], now: float) -> None:
        self.me.waiting = self.waitlist.note(waits, now)
        try:
            self.ledger.post(self.me if self.me.waiting else None)
        except LedgerError as error:
            if all(wait.cause is not WaitCause.LEDGER for wait in waits.values()):
                self.messages.warn(f"other runs cannot see that we wait, so we may lose our turn. We {error}")

    def set_limit(self, limit: int | None) -> None:
        self.caps.limit = limit
        self.caps.apply()
        self._next_look = 0

    def withdraw(self) -> None:
        """Give up our place in the queue."""
        self.standing.leave()
        self.ledger.post(None)

    def close(self) -> None:
        self.ledger.close()

    @cached_property
    def _survey(self) -> Survey:
        return Survey(self.machine, self.options, self._other_locks)

    def _in_words(self, lease: Lease) -> str:
        return lease.label if lease.run == self.me.run else f"{lease.label} (user {lease.user})"

    def _check_lock_pattern(self) -> None:
        pattern = self.options.lock_pattern
        flag = self.options.flag("lock_pattern")
        if pattern and mount_of(os.path.dirname(pattern)).is_network:
            self.messages.warn(
                f"{flag} is on a network file system such as NFS, where locks may fail and other machines' "
                "GPUs have the same names. Put the files on a local disk."
            )
        if pattern and any(backend.is_renumbered() for backend in self.machine.backends):
            self.messages.warn(
                f"{flag} goes by index, but here only some GPUs are visible and they are renumbered from 0, "
                "so it may lock another GPU's file. Use it outside the container or the Slurm job."
            )

    def _look(self, free: Mapping[str, int]) -> tuple[Snapshot, Plan]:
        """Read as much of the ledger and the GPUs as the waiting tasks need, and plan."""
        now = time.monotonic()
        gpus: dict[str, GpuState] = {}
        if self._queue.gpu_lanes:
            self._pace()
            self.caps.follow()
            try:
                snapshot, gpus = self._read(uuid for lane in self._queue.gpu_lanes for uuid in lane.gpus)
            except LedgerError as error:
                return self._snapshot, self._plan_without_ledger(free, error)
            self._stagger(gpus, snapshot, now)
            return snapshot, self._plan(free, snapshot, gpus, self.ram.state(snapshot))
        try:
            self._pace()
            if any(lane.feeds for lane in self._queue.lanes.values()):  # Idle GPUs decide their order.
                self._snapshot, gpus = self._read(gpu.uuid for gpu in self.pool)
            elif now >= self._next_read or self.waitlist.held_back or self._queue.contending_lanes:
                self._next_read = now + _LOOK_SECONDS
                self._snapshot = self.snapshot()
        except Refusal:
            return self._snapshot, self._plan(free, Snapshot(parents=self.me.parents), {}, self._own_ram())
        return self._snapshot, self._plan(free, self._snapshot, gpus, self.ram.state(self._snapshot))

    def _plan(self, free: Mapping[str, int], snapshot: Snapshot, gpus: States, ram: Ram) -> Plan:
        now = time.monotonic()
        self._with_others = {
            uuid
            for uuid, state in gpus.items()
            if (state.obstacle or not state.has_room) and not state.is_used_by(self.me.run)
        }
        self.me.parents = snapshot.parents
        self.caps.apply()
        rivals = [ticket for ticket in snapshot.tickets if self._is_rival(ticket)]
        held_back = self.waitlist.behind_earlier_starts(snapshot, self.me.run)
        options = self.options
        given = RoundInput(
            now, gpus, free, rivals, options.keep_for, options.stagger, held_back, options.timeout, ram
        )
        return Plan(self._queue, self.standing, given)

    def _plan_without_ledger(self, free: Mapping[str, int], error: LedgerError) -> Plan:
        """CPU jobs go on, and GPU jobs wait."""
        obstacle = Wait(WaitCause.LEDGER, f"we {error.problem}", give_up_after=_LEDGER_SECONDS)
        known = self.machine.gpus if self.has_pool else ()
        gpus = {gpu.uuid: GpuState(gpu, obstacle=obstacle) for gpu in known}
        return self._plan(free, Snapshot(parents=self.me.parents), gpus, self._own_ram())

    def _own_ram(self) -> Ram:
        """Without a ledger, a run can still keep its own jobs within the RAM."""
        tasks = [task for task in self._queue.running if task.ram]
        leases = (replace(lease_of(task.ram, self.me), id=task.label) for task in tasks if task.ram)
        return Ram().plus(*leases)

    def _is_rival(self, ticket: Ticket) -> bool:
        return ticket.run != self.me.run and not ticket.id.startswith(f"{self.ledger.line}.")

    def _read(self, uuids: Iterable[str]) -> tuple[Snapshot, dict[str, GpuState]]:
        """Read the ledger, and ask the driver about these GPUs only."""
        wanted = set(uuids)
        snapshot = self.ledger.read(self.machine.gpus)
        listed = {lease.id for lease in snapshot.leases}
        released = (holding.grant.lease for holding in self.held.values() if holding.is_released)
        leases = [*snapshot.leases, *(lease for lease in released if lease.id not in listed)]
        snapshot = dataclasses.replace(snapshot, leases=leases)
        readings = self.machine.read(gpu for gpu in self.machine.in_service() if gpu.uuid in wanted)
        return snapshot, self._survey.states(snapshot, readings, self._tolerances())

    def _tolerances(self) -> set[int]:
        return {request.busy_mib for lane in self._queue.gpu_lanes for request in lane.first.requests}

    def _pace(self) -> None:
        now = time.monotonic()
        stamp = self.ledger.directory.stamp()
        if stamp != self._stamp:
            self._stamp = stamp
            self._changed = now
        # Soon after a change, look again soon: time stamps are coarse, and drivers lag.
        self._next_look = now + min(_LOOK_SECONDS, max(POLL_SECONDS, (now - self._changed) / 2))

    def _stagger(self, gpus: dict[str, GpuState], snapshot: Snapshot, now: float) -> None:
        """Close each GPU until `stagger` has passed since its last start."""
        if not self.options.stagger:
            return
        starts = list(self._last_starts.items())
        for lease in snapshot.leases:
            starts += [(part.uuid, min(lease.since, now)) for part in lease.parts]
        for holding in self.held.values():
            # A lease is not yet a start: Snakemake may take a while to launch the job.
            starts += [(gpu.uuid, holding.job_started or now) for gpu in holding.grant.gpus]
        for uuid, start in starts:
            opens = start + self.options.stagger
            if opens > max(now, gpus[uuid].opens):
                gpus[uuid] = replace(gpus[uuid], opens=opens)
                self._next_look = min(self._next_look, opens)

    def _claim(self, plan: Plan, snapshot: Snapshot) -> bool:
        """Return False if somebody else got in the way."""
        leases = self._leases_of(plan, [task for task in plan.starts if task.contends])
        if not leases:
            return True
        files = claim(self.ledger, plan, list(leases.values()), snapshot, self._other_locks)
        for job, lease in leases.items() if files else ():
            self._hold(job, _grant(lease, plan.given.gpus), files[lease.id])
        return bool(files)

    def _record_the_rest(self, plan: Plan) -> None:
        """Jobs that book nothing need no claim. Their leases tell others what runs, and what it writes."""
        for job, lease in self._leases_of(plan, plan.starts).items():
            if job not in self.held and not job.spec.runs_nothing:
                with suppress(LedgerError):  # They run where the ledger cannot be used.
                    self._hold(job, Grant(lease, ()), LeaseFile(self.ledger, lease, is_claim=False))

    def _leases_of(self, plan: Plan, tasks: Iterable[Task]) -> dict[Job, Lease]:
        leases = {
            job: lease for task in tasks for job, lease in zip(task.jobs, plan.starts[task], strict=True)
        }
        for job, lease in leases.items():
            lease.job_id = job.id
            lease.parents = self.me.parents
            lease.is_undeclared = job.spec.is_learnt if lease.parts else self.options.terms is Terms.RULE
        return leases

    def _hold(self, job: Job, grant: Grant, file: LeaseFile) -> None:
        self.held[job] = Holding(grant, file, self.options.usage_dir, self.messages)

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
