"""The one path from a request to a lease and back, for the executor and `gpuslots run` alike."""

import os
import random
import time
from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from functools import cached_property

from msgspec.structs import replace

from ..gpus.machine import Machine
from ..ledger import usage
from ..ledger.directory import new_id
from ..ledger.lease import LeaseFile
from ..ledger.ledger import Ledger, Snapshot, user_name
from ..ledger.mounts import mount_of
from ..ledger.records import clock_offset
from ..model.errors import Refusal
from ..model.gpu import Gpu
from ..model.job import Job
from ..model.lease import Ticket
from ..model.messages import Messages
from ..model.request import Request, resolve
from ..model.text import counted
from ..model.waiting import Wait
from ..planning.occupancy import GpuState
from ..planning.placement import Limit, place
from ..planning.plan import Plan, RoundInput
from ..planning.queue import Lane, Queue, Task
from ..planning.reasons import explain
from ..planning.turns import Standing
from ..settings.options import Options
from .caps import Caps
from .claims import claim
from .survey import Survey
from .waitlist import Waitlist

POLL_SECONDS = 0.05  # between calls of `is_due`
_LOOK_SECONDS = 0.5  # killed holders and outside processes change no file, so we look anyway
_CLAIM_TRIES = 8


class Broker:
    """Touches neither the driver nor the ledger until a job asks for a GPU.

    Only one thread at a time may work on the queue; the methods that take a job suit any thread.
    """

    def __init__(self, options: Options, messages: Messages) -> None:
        self.options = options
        self._messages = messages
        self.me = Ticket(new_id(), os.getpid(), 0, (), (), user=user_name(os.geteuid()))
        self.caps = Caps(options, self.me, messages)
        self.queue = Queue()
        self.place = Standing(self.me)
        self.waitlist = Waitlist(self.queue, options, messages)
        self.files: dict[Job, LeaseFile] = {}  # of the leases that we hold
        self.ledger = Ledger(options, inside=os.environ.get("GPUSLOTS_LEASE"))
        self._starts: dict[str, float] = {}  # our last start on each GPU
        self._closed: set[str] = set()
        self._stamp = 0.0
        self._changed = 0.0
        self._next_look = 0.0

    @cached_property
    def machine(self) -> Machine:
        return Machine(self.options, self._messages)

    @cached_property
    def pool(self) -> list[Gpu]:
        pool = self.machine.pool()
        self.ledger.check()
        self._check_lock_pattern()
        self.me.parents = self.ledger.read(self.machine.gpus).parents
        self.caps.apply()
        return self.machine.within_lease(pool) if self.me.parents else pool

    @property
    def pool_size(self) -> int:
        """0 until a job has asked for a GPU."""
        return min(len(self.pool), self.caps.most or len(self.pool)) if "pool" in vars(self) else 0

    @property
    def gpus_open_to_us(self) -> int:
        """Without those that only others were using when we last waited for one."""
        if not self.pool_size or self.me.max_gpus == 0:
            return 0
        return min(self.pool_size, sum(gpu.uuid not in self._closed for gpu in self.pool))

    @property
    def unavailable(self) -> Collection[str]:
        """The UUIDs of GPUs that nobody can use for now."""
        return self.machine.lost.keys() | self._survey.out_of_service() if self.pool_size else ()

    def resolve(self, request: Request) -> Request:
        pool = self.pool  # first, since inside a lease it cuts the machine's GPUs down to size
        if request.devices and "GPUSLOTS_LEASE" not in os.environ:
            pool = self.machine.pool(built_in_too=True)
        request = resolve(request, self.machine.gpus, pool, self._messages.warn, self.machine.ordered)
        if len({gpu.maker for gpu in pool if gpu.uuid in request.gpus}) > 1:
            self._messages.warn(
                "a job may get NVIDIA's GPUs or AMD's. If your programs need one kind, choose it "
                f"with {self.options.prefix}devices, or with a rule's gpu_manufacturer."
            )
        self.caps.require(request.count)
        return request

    def could_fit(self, requests: Sequence[Request]) -> bool:
        limits = [Limit(most) for most in self.caps.ceilings.values()]
        return bool(place(requests, {gpu.uuid: GpuState(gpu) for gpu in self.machine.gpus}, self.me, limits))

    def require_together(self, requests: Sequence[Request]) -> None:
        if not self.could_fit(requests):
            raise Refusal(
                f"pipe() or service() makes these jobs run at once, and together they do not fit on "
                f"{counted(self.pool_size, 'GPU')}. Let them share GPUs (jobs_per_gpu or gpu_mem), or join "
                "them by ordinary files."
            )

    def admit(self, free: Mapping[str, int]) -> list[Task]:
        """Take from the queue what can start now, and lease its GPUs. `free` has the run's free cores."""
        for _ in range(_CLAIM_TRIES):
            snapshot, plan = self._look(free)
            leases = [lease for own in plan.starts.values() for lease in own]
            gpus = plan.given.gpus
            most = self.me.user_max_gpus
            files = (
                claim(self.ledger, leases, snapshot, gpus, self._survey.other_locks, most) if leases else {}
            )
            if files is not None:
                break
            time.sleep(random.SystemRandom().uniform(0, 0.01))  # both sides of a conflict may back off
        else:
            self._next_look = 0
            return []
        for task, own in plan.starts.items():
            for job, lease in zip(task.gpu_jobs, own, strict=True):
                job.lease = lease
                job.gpus = [gpus[part.uuid].gpu for part in lease.parts]
                job.weight = sum(min(1, gpus[part.uuid].weight(part)) for part in lease.parts)
                if any(part.share < 1 for part in lease.parts):
                    job.share_mib = min(gpus[part.uuid].memory_of(part) for part in lease.parts)
                self.files[job] = files[lease.id]
        self._carry_out(plan)
        return list(plan.starts)

    def is_due(self) -> bool:
        """Whether `review` could find anything new. Cheap enough to ask many times a second."""
        return time.monotonic() >= self._next_look or self.ledger.directory.stamp() != self._stamp

    def review(self, free: Mapping[str, int]) -> bool:
        """Keep our place in the queue, and tell whether there is now something to admit or to give up on."""
        _, plan = self._look(free)
        if not plan.starts:
            self._carry_out(plan)
        return bool(plan.starts or self.waitlist.timed_out())

    def started(self, job: Job, pid: int) -> None:
        if job.lease and (file := self.files.get(job)):
            if not job.lease.job_pid:
                self._starts.update({gpu.uuid: time.monotonic() for gpu in job.gpus})
            job.lease.job_pid = pid
            file.save()

    def release(self, job: Job) -> None:
        """The one place where a lease ends. Does nothing for a job that has none."""
        if file := self.files.pop(job, None):
            file.release()
            if (folder := self.usage_dir(job)) and job.lease and job.lease.job_pid:
                try:
                    usage.record(folder, job.lease, job.weight)
                except OSError as error:
                    self._messages.warn(
                        f"cannot record usage in {folder}: {error.strerror}. "
                        "Have root run `install -d -m 1777` on it."
                    )

    def usage_dir(self, job: Job) -> str | None:
        """A lease inside another is counted with that one."""
        return None if job.lease and job.lease.parents else self.options.usage_dir

    def greedy_neighbours(self, job: Job) -> set[str]:
        """The jobs, of any run, that are beyond their share on one of this job's GPUs just now."""
        _, states = self._read()
        return {
            lease.label
            for state in (states[gpu.uuid] for gpu in job.gpus)
            for lease, part in zip(state.leases, state.parts, strict=True)
            if state.used_mib.get(lease.id, 0) > state.memory_of(part)
        } - {job.label}

    def post(self, waits: Mapping[Lane, Wait], now: float) -> None:
        self.me.waiting = self.waitlist.note(waits, now)
        try:
            self.ledger.post(self.me if self.me.waiting else None)
        except Refusal as refusal:
            self._messages.warn(f"other runs cannot see that we wait, so we may lose our turn. We {refusal}")

    def set_limit(self, limit: int | None) -> None:
        self.caps.limit = limit
        self._next_look = 0
        self.caps.apply()

    def withdraw(self) -> None:
        """Give up our place in the queue."""
        self.place.leave()
        self.ledger.post(None)

    def close(self) -> None:
        self.ledger.close()

    @cached_property
    def _survey(self) -> Survey:
        return Survey(self.machine, self.options, self._messages)

    def _check_lock_pattern(self) -> None:
        pattern = self.options.lock_pattern
        flag = f"{self.options.prefix}lock-pattern"
        if pattern and mount_of(os.path.dirname(pattern)).is_network:
            self._messages.warn(
                f"{flag} is on a network file system such as NFS, where locks may fail and other machines' "
                "GPUs have the same names. Put the files on a local disk."
            )
        if pattern and any(backend.renumbered for backend in self.machine.backends):
            self._messages.warn(
                f"{flag} goes by index, but here only some GPUs are visible and they are renumbered from 0, "
                "so it may lock another GPU's file. Use it outside the container or the Slurm job."
            )

    def _look(self, free: Mapping[str, int]) -> tuple[Snapshot, Plan]:
        now = time.monotonic()
        snapshot = Snapshot()
        gpus: dict[str, GpuState] = {}
        if self.queue.gpu_lanes:
            self._pace()
            self.caps.follow()
            snapshot, gpus = self._read()
            self._stagger(gpus, snapshot, now)
        elif any(lane.feeds for lane in self.queue.lanes.values()):
            with suppress(Refusal):  # for CPU jobs, idle GPUs only decide the order
                snapshot, gpus = self._read()
        self._closed = {
            uuid
            for uuid, state in gpus.items()
            if (state.obstacle or not state.has_room) and all(le.run != self.me.run for le in state.leases)
        }
        self.me.parents = snapshot.parents
        line = f"{self.ledger.line}."
        options = self.options
        self.caps.apply()
        rivals = [t for t in snapshot.tickets if t.run != self.me.run and not t.id.startswith(line)]
        held_back = self.waitlist.behind_earlier_starts(snapshot, self.me.run)
        given = RoundInput(now, gpus, free, rivals, options.keep_for, options.stagger, held_back)
        return snapshot, Plan(self.queue, self.place, given)

    def _read(self) -> tuple[Snapshot, dict[str, GpuState]]:
        snapshot = self.ledger.read(self.machine.gpus)
        return snapshot, self._survey.states(snapshot, self.machine.read())

    def _pace(self) -> None:
        clock = time.monotonic()
        stamp = self.ledger.directory.stamp()
        if stamp != self._stamp:
            self._stamp = stamp
            self._changed = clock
        # Soon after a change, look again soon: time stamps are coarse, and drivers lag.
        self._next_look = clock + min(_LOOK_SECONDS, max(POLL_SECONDS, (clock - self._changed) / 2))

    def _stagger(self, gpus: dict[str, GpuState], snapshot: Snapshot, now: float) -> None:
        if not self.options.stagger:
            return
        # A lease is not yet a start: Snakemake may take a while to launch the job.
        starts = [
            (part.uuid, now if lease.run == self.me.run and not lease.job_pid else min(lease.since, now))
            for lease in snapshot.leases
            for part in lease.parts
        ]
        for uuid, start in [*starts, *self._starts.copy().items()]:
            opens = start + self.options.stagger
            if opens > max(now, gpus[uuid].opens):
                gpus[uuid] = replace(gpus[uuid], opens=opens)
                self._next_look = min(self._next_look, opens)

    def _carry_out(self, plan: Plan) -> None:
        """Tell the user and the other runs what we wait for."""
        waits = {
            lane: explain(task, plan.board, _wall_clock) for lane, task in plan.blocked.items() if lane.gpus
        }
        plan.carry_out()
        self.post(waits, plan.given.now)


def _wall_clock(moment: float) -> str:
    soon = moment - time.monotonic()
    form = "%H:%M:%S" if soon < 300 else "%H:%M" if soon < 43200 else "%Y-%m-%d %H:%M"
    return time.strftime(form, time.localtime(min(moment + clock_offset(), 2**35)))
