"""A machine with several users' runs on it. Only the clock, the ledger and the jobs are made up."""

import heapq
import math
import random
from dataclasses import dataclass, field
from fractions import Fraction
from itertools import count
from typing import NamedTuple

from msgspec.structs import replace

from snakemake_executor_plugin_gpuslots.model.gpu import Gpu
from snakemake_executor_plugin_gpuslots.model.job import Grant, Job, Spec
from snakemake_executor_plugin_gpuslots.model.lease import Ticket
from snakemake_executor_plugin_gpuslots.model.request import WHOLE, Request
from snakemake_executor_plugin_gpuslots.model.waiting import Wait, WaitCause
from snakemake_executor_plugin_gpuslots.planning.occupancy import GpuState
from snakemake_executor_plugin_gpuslots.planning.plan import Plan, RoundInput
from snakemake_executor_plugin_gpuslots.planning.queue import CORES, Queue, Rank, Task
from snakemake_executor_plugin_gpuslots.planning.ram import Ram, book
from snakemake_executor_plugin_gpuslots.planning.turns import UNTAKEN_SECONDS, Standing

GPU_MIB = 24576


@dataclass(eq=False)
class Work:
    """A job as it really is. The scheduler sees what it asks for, and `estimate`."""

    seconds: float
    gpus: int = 1
    threads: int = 1
    share: Fraction = WHOLE
    mib: int | None = None
    only: tuple[int, ...] | None = None  # the GPUs that it may use
    piped: int = 1  # how many such jobs a pipe joins
    nested: tuple["Work", ...] = ()  # `gpuslots run`s inside its lease, which then decide its length
    estimate: float | None = None
    priority: int = 0
    rule: str = "job"
    arrived: float | None = None
    started: float | None = None
    uuids: tuple[str, ...] = ()
    stops_in: float | None = None  # how long it takes to give way, if it is preemptible
    saves_every: float = math.inf
    ram: int = 0  # the MiB that each of its jobs takes
    declared_ram: int | None = None

    def __post_init__(self):
        self.left = self.seconds


class Stop(NamedTuple):
    """A job has been told to give way."""

    moment: float
    victim: Work
    waiter: Work
    gpus: tuple[str, ...]  # that are reserved for the waiter
    all_named: list[Work]
    placed: list[tuple[Work, tuple[str, ...]]]  # the jobs that were running


@dataclass(eq=False)
class Run:
    """Has its `work` at once. `more`, if given, adds a job whenever one starts."""

    user: str
    work: list[Work]
    arrives: float = 0
    cores: int = 64
    more: object = None
    max_gpus: int | None = None
    queue: Queue = field(default_factory=Queue)

    def begin(self, world):
        for work in list(self.work):
            self.enqueue(work, world)

    def enqueue(self, work, world):
        spec = Spec(world.request(work), preemptible=work.stops_in is not None, ram_mib=work.declared_ram)
        jobs = [Job(work.rule, {"i": str(next(world.serials))}, spec) for _ in range(work.piped)]
        task = Task(jobs, ((CORES, work.threads),), seconds=work.estimate, handle=work)
        self.appraise(task)
        task.ram = book(jobs, [0] * len(jobs), world.ram_mib, world.places[self].me)
        work.arrived = world.now
        self.queue.add(task, world.now)

    def appraise(self, task):
        work = task.handle
        path = (work.estimate or 1) * max(work.gpus, 1)
        task.rank = Rank(work.priority, path=path, serial=-int(task.jobs[0].wildcards["i"]))

    def started(self, work, world):
        if self.more:
            self.work.append(self.more())
            self.enqueue(self.work[-1], world)

    def finished(self, task, world):
        pass


class World:
    def __init__(
        self,
        runs,
        gpus=4,
        keep_for=600,
        outsiders=(),
        seed=0,
        watch=None,
        names=None,
        user_max_gpus=None,
        ram_mib=math.inf,
    ):
        """`gpus` is a number or a list of sizes. An outsider is (GPU, from, to). `watch` sees each moment."""
        sizes = [GPU_MIB] * gpus if isinstance(gpus, int) else gpus
        self.gpus = {str(i): Gpu(i, str(i), names[i] if names else "GPU", mib) for i, mib in enumerate(sizes)}
        self.runs, self.keep_for, self.outsiders, self.watch = runs, keep_for, outsiders, watch
        self.now, self.rng, self.serials = 0.0, random.Random(seed), count()
        self.leases, self.tickets, self.places, self.starts = {}, {}, {}, []
        self.user_max_gpus, self.stops = user_max_gpus, []
        self.ram_mib = ram_mib
        self._events = []
        for run in runs:
            self.at(run.arrives, lambda run=run: self._arrive(run))
        for _, *moments in outsiders:
            for moment in moments:
                self.at(moment)

    def request(self, work):
        gpus = (gpu for gpu in self.gpus.values() if work.only is None or gpu.index in work.only)
        uuids = tuple(gpu.uuid for gpu in gpus if gpu.memory_mib >= (work.mib or 0))
        return Request(work.gpus, uuids, work.share, work.mib) if work.gpus else None

    def run(self, until=1e12):
        while self._events and self._events[0][0] <= until:
            self.now = self._events[0][0]
            while self._events and self._events[0][0] == self.now:
                if action := heapq.heappop(self._events)[2]:
                    action()
            self._settle()
            if self.watch:
                self.watch(self)
        return self

    def states(self):
        busy = {str(gpu) for gpu, start, end in self.outsiders if start <= self.now < end}
        return {
            uuid: GpuState(gpu, obstacle=Wait(WaitCause.OUTSIDE, "") if uuid in busy else None).plus(
                *self.leases.values()
            )
            for uuid, gpu in self.gpus.items()
        }

    def free_cores(self, run):
        return run.cores - sum(task.handle.threads for task in run.queue.running)

    def at(self, moment, action=None):
        heapq.heappush(self._events, (moment, next(self.serials), action))

    def _arrive(self, run):
        me = Ticket(f"run {len(self.places)}", 1, max_gpus=run.max_gpus, user=run.user)
        me.user_max_gpus = self.user_max_gpus
        self.places[run] = Standing(me)
        run.begin(self)

    def _settle(self):
        """Runs look in any order, and again whenever the ledger has changed."""
        self._looks = 0
        for _ in range(100):
            waiting = [run for run in self.places if run.queue.lanes]
            self.rng.shuffle(waiting)
            if not sum(map(self._look, waiting)) or (len(self.places) == 1 and not self._stirred):
                break
        else:
            raise AssertionError("the runs keep changing their minds")
        self._give_way()
        deadlines = [since + UNTAKEN_SECONDS for run in waiting for since in self.places[run].offers.values()]
        for lane in (lane for run in waiting for lane in run.queue.lanes.values()):
            deadlines += [lane.reservation.until] if lane.reservation else []
        soonest = min((moment for moment in deadlines if moment > self.now), default=math.inf)
        if soonest < min(self._events[0][0] if self._events else math.inf, 1e12):
            self.at(soonest + 1e-3)

    def _look(self, run):
        place, queue = self.places[run], run.queue
        rivals = [ticket for other, ticket in self.tickets.items() if other is not run]
        self._looks += 1  # so that a run can tell who has looked since it did
        given = RoundInput(
            self.now + self._looks * 1e-7,
            self.states(),
            {CORES: self.free_cores(run)},
            rivals,
            self.keep_for,
            ram=Ram().plus(*self.leases.values()),
        )
        plan, lanes = Plan(queue, place, given), len(queue.lanes)
        for task, leases in plan.starts.items():
            for job, lease in zip(task.jobs, leases, strict=True):
                lease.id = f"lease {next(self.serials)}"
                lease.used_ram_mib = task.handle.ram
                mib = lease.parts[0].memory_mib if lease.parts else None
                job.grant = Grant(lease, tuple(self.gpus[part.uuid] for part in lease.parts), mib)
                self.leases[lease.id] = lease
        plan.carry_out()
        self._stirred = len(queue.lanes) > lanes or bool(plan.starts and run.more)
        for task in plan.starts:
            self._start(run, task)
        before = self.tickets.pop(run, None)
        if queue.contending_lanes:
            self.tickets[run] = replace(place.me)
        changed = [_gist(ticket) for ticket in (before, self.tickets.get(run))]
        has_news = place.changed == given.now  # The others must look again, or this run guesses their moves.
        return bool(plan.starts) or self._stirred or has_news or changed[0] != changed[1]

    def _start(self, run, task):
        work = task.handle
        for job in task.jobs:
            job.starts += 1
        work.started = self.now
        work.uuids = tuple(part.uuid for lease in task.leases for part in lease.parts)
        if work.nested:  # the ledger lets them see only the lease, and each other
            sizes = [self.gpus[uuid].memory_mib for uuid in work.uuids]
            inside = World(
                [Run(run.user, [inner]) for inner in work.nested], sizes, self.keep_for, watch=self.watch
            )
            work.seconds = work.left = inside.run().now
        self.starts.append((run, work))
        self.schedule_end(run, task)
        run.started(work, self)

    def schedule_end(self, run, task):
        leases = task.leases

        def end():
            if not any(lease.stopping for lease in leases):
                self.finish(run, task)

        self.at(self.now + task.handle.left, end)

    def finish(self, run, task):
        task.handle.left = 0
        self.release(run, task)
        run.finished(task, self)

    def release(self, run, task):
        for lease in task.leases:
            del self.leases[lease.id]
        del run.queue.running[task]

    def _give_way(self):
        """Owners stop the jobs that waiters have named."""
        lanes = (lane for run in self.tickets for lane in run.queue.contending_lanes)
        for lane in [lane for lane in lanes if lane.reservation and lane.reservation.victims]:
            reservation = lane.reservation
            tasks = {task: run for run in self.places for task in run.queue.running}
            named = [task for task in tasks if any(lease.id in reservation.victims for lease in task.leases)]
            placed = [(task.handle, task.handle.uuids) for task in tasks]
            for task in (task for task in named if not task.leases[0].stopping):
                works = [own.handle for own in named]
                self.stops.append(
                    Stop(self.now, task.handle, lane.reserver.handle, reservation.gpus, works, placed)
                )
                self._stop(tasks[task], task)

    def _stop(self, run, task):
        """What it has done since it last saved is lost."""
        work = task.handle
        work.left -= (self.now - work.started) // work.saves_every * work.saves_every
        for lease in task.leases:
            lease.stopping = self.now + work.stops_in

        def requeue():
            self.release(run, task)
            run.queue.add(task, self.now)

        self.at(self.now + work.stops_in, requeue)


def _gist(ticket):
    return ticket and [
        (
            w.requests,
            w.ram,
            w.count,
            w.reservable,
            w.precedence,
            w.reservation
            and (w.reservation.gpus, w.reservation.ram, w.reservation.victims, round(w.reservation.start, 2)),
        )
        for w in ticket.wants
    ]
