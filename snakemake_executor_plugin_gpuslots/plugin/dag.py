"""This is the engine's front end for a workflow."""

from collections.abc import Hashable, Iterable
from contextlib import suppress
from typing import Any

from ..broker.broker import Broker
from ..engine.attempt import Attempt
from ..engine.front_end import STARTS, FrontEnd, Offer
from ..engine.loop import Loop
from ..model.errors import Refusal
from ..model.job import Job, Outcome, Spec, State
from ..model.steering import Selection
from ..model.text import some_of
from ..planning.queue import CORES, Needs, Rank, Task
from . import internals
from .internals import Handle, Scheduler, members
from .rules import Rules, wildcards_of


class Dag(FrontEnd):
    """This keeps the engine in step with Snakemake's DAG.

    It belongs to Snakemake's scheduler thread, but the engine's thread calls the methods of `FrontEnd`.
    """

    scheduler: Scheduler  # The executor sets this in the first round.

    def __init__(self, dag: Any, broker: Broker) -> None:
        self._dag = dag
        self._rules = Rules(broker)
        self._wildcard_names = internals.wildcard_names(dag)
        self._code_directory = internals.code_directory(dag)
        self._foreseen: dict[Handle, Spec] = {}
        self._jobs: dict[Handle, Job] = {}  # The keys are single jobs, never groups.
        self._offered: dict[Handle, list[Job]] = {}  # Each job or group stays here until it starts.
        self._checkpoints: list[Job] = []  # The DAG changes when one of these is done.
        self._running_checkpoints: list[Handle] = []
        self._refused: set[Job] = set()  # The engine has refused these in this round.

    def preflight(self) -> None:
        """Refuse what can never run, before anything does."""
        self._foreseen = self._rules.foresee_jobs(self._dag)
        self._rules.foresee_later_rules(self._dag)

    def next_round(self, loop: Loop) -> dict[Task, list[Attempt]]:
        """Tell the engine what has become ready, and return what starts."""
        engine = loop.engine
        offers, refusals = self._read_offers(self._newly_ready(loop))
        self._rules.announce()
        starts_left = self.scheduler.starts_left()

        def play() -> dict[Task, list[Attempt]]:
            engine.refuse(refusals)
            engine.offer(offers)
            return engine.admit(starts_left)

        started = loop.inbox.call(play)
        for task in started:
            del self._offered[task.handle]
            if any(job.spec.adds_jobs for job in task.jobs):
                self._running_checkpoints.append(task.handle)
        self._fail_refused()
        self.scheduler.take([task.handle for task in started])
        return started

    # The engine's thread calls these.

    @property
    def stopping(self) -> bool:
        return self.scheduler.stopping

    def stop(self) -> None:
        self.scheduler.stop()

    def wake(self) -> None:
        self.scheduler.wake()

    def settled(self, job: Job, outcome: Outcome | None) -> None:
        if job.state is State.CANCELLED and job.handle in self._jobs:
            self.scheduler.cancel(job.handle)
        elif job.state is State.FAILED and outcome and outcome.seconds is None:
            self._refused.add(job)

    def may_add(self, selection: Selection) -> bool:
        if all(job.state.is_final for job in self._checkpoints):
            return False
        return any(selection.could_match(rule, names) for rule, names in self._wildcard_names.items())

    def why_not_to_requeue(self) -> str | None:
        if changed := internals.changed_snakefiles(self._dag):
            return (
                f"{some_of(changed)} has changed, and this run would start the job with its old rules. "
                "A new run is needed: cancel the job, and run Snakemake again."
            )
        return None

    # These are the steps of a round.

    def _newly_ready(self, loop: Loop) -> set[Handle]:
        ready = self.scheduler.ready()
        running = list(filter(self.scheduler.is_running, self._running_checkpoints))
        has_changed = running != self._running_checkpoints
        self._running_checkpoints = running
        # Most rounds need not look through the whole set.
        if not has_changed and not self.scheduler.cancelled and len(ready) == len(self._offered):
            return set()
        for handle in self._offered.keys() - ready:
            loop.inbox.post(loop.engine.withdraw, self._offered.pop(handle))
        new = ready.difference(self._offered)
        if has_changed or not all(map(self._is_expected, new)):
            self._lay_out(loop, ready)
            new &= self.scheduler.ready()
        return new

    def _is_expected(self, handle: Handle) -> bool:
        jobs = map(self._jobs.get, members(handle))
        return all(job and job.state not in (State.DONE, State.FAILED) for job in jobs)

    def _lay_out(self, loop: Loop, ready: set[Handle]) -> None:
        """Give the engine the whole graph, at the start and whenever a checkpoint has changed the DAG."""
        loop.inbox.wait_until_handled()  # The jobs' states must be up to date.
        ready_jobs = {member for handle in ready for member in members(handle)}
        graph = dict.fromkeys(ready_jobs, ()) | internals.jobs_to_run(self._dag)
        # After a checkpoint, Snakemake has new objects for some of the jobs that we know.
        known = {_identity(handle): job for handle, job in self._jobs.items() if job.state is not State.DONE}
        jobs = {}
        for handle in sorted(graph, key=lambda handle: handle.jobid):
            job = known.get(_identity(handle))
            if not job or (job.state is State.FAILED and handle in ready_jobs):
                job = Job(handle.rule.name, wildcards_of(handle), self._foresee(handle))
                job.code_directory = self._code_directory
            if job.state in (State.EXPECTED, State.FAILED, State.CANCELLED):
                job.handle = handle
            jobs[handle] = job
        self._adopt(jobs)
        followers = {job: [jobs[follower] for follower in graph[handle]] for handle, job in jobs.items()}
        loop.inbox.call(loop.engine.expect, followers)

    def _adopt(self, jobs: dict[Handle, Job]) -> None:
        self._jobs = jobs
        self._foreseen = {}
        self._checkpoints = [job for job in jobs.values() if job.spec.adds_jobs]
        for group in internals.groups_of(self._dag, jobs):
            joined = [jobs[handle] for handle in members(group) if handle in jobs]
            for job in joined:
                job.partners = tuple(other for other in joined if other is not job)
        for handle, job in jobs.items():
            if job.state is State.CANCELLED:
                self.scheduler.cancel(handle)

    def _foresee(self, handle: Handle) -> Spec:
        spec = self._foreseen.get(handle)
        if not spec:
            with suppress(Refusal):  # The job fails when its turn comes.
                spec = self._rules.foresee(handle, inputs_pending=True)
        return spec or Spec(adds_jobs=bool(handle.is_checkpoint))

    def _fail_refused(self) -> None:
        if self._refused:
            for handle in [handle for handle, jobs in self._offered.items() if jobs[0] in self._refused]:
                del self._offered[handle]
                self.scheduler.fail(handle)
            self._refused.clear()

    def _read_offers(self, handles: Iterable[Handle]) -> tuple[list[Offer], dict[Job, str]]:
        offers = []
        refusals: dict[Job, str] = {}
        for handle in handles:
            jobs = [self._jobs[member] for member in members(handle)]
            self._offered[handle] = jobs
            try:
                offers.append(self._offer(handle, jobs))
            except Refusal as refusal:
                refusals |= dict.fromkeys(jobs, str(refusal))
        return offers, refusals

    def _offer(self, handle: Handle, jobs: list[Job]) -> Offer:
        specs = self._rules.of_ready(members(handle))
        needs = self.scheduler.needs(handle)
        self._require_capacity(jobs, needs)
        frees_disk = any(map(internals.reads_temp_file, members(handle)))
        rank = Rank(handle.priority, frees_disk, serial=-members(handle)[0].jobid)
        return Offer(dict(zip(jobs, specs, strict=True)), needs, rank, handle)

    def _require_capacity(self, jobs: list[Job], needs: Needs) -> None:
        limits = self.scheduler.limits
        for name, amount in needs:
            if name != STARTS and amount > limits[name]:
                raise Refusal(
                    f"rule {' + '.join(job.label for job in jobs)} cannot run: it needs {amount} "
                    f"{name.strip('_')} at once, and the run has {limits[name]}. "
                    f"Raise {'-j' if name == CORES else '--resources'}."
                )


def _identity(handle: Handle) -> Hashable:
    return handle.rule.name, frozenset((handle.wildcards_dict or {}).items())
