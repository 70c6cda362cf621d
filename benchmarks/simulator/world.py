"""A machine with several users' runs on it. Only the clock, the ledger and the jobs are made up."""

import heapq
import math
import random
from dataclasses import dataclass, field
from fractions import Fraction
from itertools import count

from msgspec.structs import replace

from snakemake_executor_plugin_gpuslots.model.gpu import Gpu
from snakemake_executor_plugin_gpuslots.model.job import Grant, Job, Spec
from snakemake_executor_plugin_gpuslots.model.lease import Ticket
from snakemake_executor_plugin_gpuslots.model.request import WHOLE, Request
from snakemake_executor_plugin_gpuslots.model.waiting import Wait, WaitCause
from snakemake_executor_plugin_gpuslots.planning.occupancy import GpuState
from snakemake_executor_plugin_gpuslots.planning.plan import Plan, RoundInput
from snakemake_executor_plugin_gpuslots.planning.queue import CORES, Queue, Rank, Task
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
        jobs = [
            Job(work.rule, {"i": str(next(world.serials))}, Spec(world.request(work)))
            for _ in range(work.piped)
        ]
        task = Task(jobs, ((CORES, work.threads),), seconds=work.estimate, handle=work)
        self.appraise(task)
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
    def __init__(self, runs, gpus=4, keep_for=600, outsiders=(), seed=0, watch=None, names=None):
        """`gpus` is a number or a list of sizes. An outsider is (GPU, from, to). `watch` sees each moment."""
        sizes = [GPU_MIB] * gpus if isinstance(gpus, int) else gpus
        self.gpus = {str(i): Gpu(i, str(i), names[i] if names else "GPU", mib) for i, mib in enumerate(sizes)}
        self.runs, self.keep_for, self.outsiders, self.watch = runs, keep_for, outsiders, watch
        self.now, self.rng, self.serials = 0.0, random.Random(seed), count()
        self.leases, self.tickets, self.places, self.starts = {}, {}, {}, []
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
        me = Ticket(f"run {len(self.places)}", 1, 0, (), (), run.max_gpus, user=run.user)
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
        deadlines = [since + UNTAKEN_SECONDS for run in waiting for since in self.places[run].offers.values()]
        for lane in (lane for run in waiting for lane in run.queue.lanes.values()):
            deadlines += [lane.back_off.reservation.until] if lane.back_off.reservation else []
        soonest = min((moment for moment in deadlines if moment > self.now), default=math.inf)
        if soonest < min(self._events[0][0] if self._events else math.inf, 1e12):
            self.at(soonest + 1e-3)

    def _look(self, run):
        place, queue = self.places[run], run.queue
        rivals = [ticket for other, ticket in self.tickets.items() if other is not run]
        self._looks += 1  # so that a run can tell who has looked since it did
        given = RoundInput(
            self.now + self._looks * 1e-7, self.states(), {CORES: self.free_cores(run)}, rivals, self.keep_for
        )
        plan, lanes = Plan(queue, place, given), len(queue.lanes)
        for task, leases in plan.starts.items():
            for job, lease in zip(task.gpu_jobs, leases, strict=True):
                lease.id = f"lease {next(self.serials)}"
                job.grant = Grant(
                    lease, tuple(self.gpus[part.uuid] for part in lease.parts), lease.parts[0].memory_mib
                )
                self.leases[lease.id] = lease
        plan.carry_out()
        self._stirred = len(queue.lanes) > lanes or bool(plan.starts and run.more)
        for task in plan.starts:
            self._start(run, task)
        for lane, task in plan.blocked.items():  # all that the queue needs of a reason
            lacks_only_cores = lane.lacks_cores and plan.board.find(task.requests, place.me)
            lane.note(Wait(WaitCause.CORES if lacks_only_cores else WaitCause.OTHERS, ""), self.now)
        before = self.tickets.pop(run, None)
        if queue.gpu_lanes:
            self.tickets[run] = replace(place.me)
        changed = [_gist(ticket) for ticket in (before, self.tickets.get(run))]
        return bool(plan.starts) or self._stirred or plan.turns.guessed or changed[0] != changed[1]

    def _start(self, run, task):
        work = task.handle
        work.started = self.now
        work.uuids = tuple(part.uuid for lease in task.leases for part in lease.parts)
        if work.nested:  # the ledger lets them see only the lease, and each other
            sizes = [self.gpus[uuid].memory_mib for uuid in work.uuids]
            inside = World(
                [Run(run.user, [inner]) for inner in work.nested], sizes, self.keep_for, watch=self.watch
            )
            work.seconds = inside.run().now
        self.starts.append((run, work))
        self.schedule_end(run, task)
        run.started(work, self)

    def schedule_end(self, run, task):
        self.at(self.now + task.handle.seconds, lambda: self.finish(run, task))

    def finish(self, run, task):
        for lease in task.leases:
            del self.leases[lease.id]
        del run.queue.running[task]
        run.finished(task, self)


def _gist(ticket):
    return ticket and [
        (
            w.requests,
            w.count,
            w.reservable,
            w.early,
            w.reservation and (w.reservation.gpus, round(w.reservation.start, 2)),
        )
        for w in ticket.wants
    ]
