"""Each job's life. docs/internals.md has the picture of its states."""

import math
import os
import sys
import time
from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import NamedTuple

from ..broker.broker import Broker
from ..broker.rounds import Rounds
from ..model.errors import Refusal
from ..model.failure import Failure
from ..model.job import Job, Outcome, State
from ..model.steering import Selection
from ..planning.queue import Needs, Queue, Task
from ..processes.end_file import EndFile
from ..processes.hook import tell_of_failure
from .attempt import Attempt
from .front_end import STARTS, FrontEnd, Offer, Sequel
from .journal import Journal
from .progress import Progress
from .reruns import Reruns
from .strays import Remark, Strays

_JOBS = "jobs"  # The limit on open files bounds how many run at once.
_CUT_SHORT = (None, Failure.INTERRUPTED, Failure.REQUEUED)  # With these causes, a job has not failed.

_NEXT_STATES = {
    State.EXPECTED: {State.WAITING, State.FAILED, State.CANCELLED, State.INTERRUPTED},
    State.WAITING: {State.RUNNING, State.EXPECTED},
    State.RUNNING: {State.ENDED},
    State.ENDED: {State.DONE, State.EXPECTED, State.FAILED, State.CANCELLED, State.INTERRUPTED},
}


class Cancelled(NamedTuple):
    running: list[Job]
    waiting: list[Job]
    skipped: list[Job]  # These would need the results of the others.


class Engine:
    """The one class that changes a job's record. It has one thread, and others reach it through the inbox.

    The front end calls `expect` for the jobs that exist, `offer` for those that are ready and `admit` for
    those to start. It runs each attempt in a worker, calls `ended`, and gives its word with `conclude`.
    """

    def __init__(self, front_end: FrontEnd, broker: Broker, journal: Journal, most_jobs: int) -> None:
        self.front_end = front_end
        self.broker = broker
        self.capacity: Mapping[str, int] = {}  # It has the cores, and all else that the front end counts.
        self.interrupts = 0  # The user has pressed Ctrl-C so often.
        # This is the graph: each job that is still to give results, with the jobs that need them.
        self.jobs: dict[Job, list[Job]] = {}
        self.queue = Queue()
        self.tasks: dict[Job, Task] = {}  # A job has one while it waits, runs or has ended.
        self.attempts: dict[Job, Attempt] = {}  # A job has one while it runs or has ended.
        self.counts: Counter[State] = Counter()  # Jobs that run nothing are not counted.
        self.rounds = Rounds(broker, self.queue)
        self.reruns = Reruns(broker, self.queue)
        self.strays = Strays(broker)
        self.progress = Progress(self.rounds, self.reruns, journal, self.attempts)
        self._journal = journal
        self._most_jobs = most_jobs
        self._offers: dict[Task, Offer] = {}  # A task has one while it waits.
        self._starts_left = sys.maxsize
        self._awaits_admit = False
        self._standing_cancels: list[Selection] = []

    @property
    def stopping(self) -> bool:
        return bool(self.interrupts) or self.front_end.stopping

    def why_waiting(self, job: Job) -> str:
        if self.stopping:
            return "the run is stopping"
        reasons = self.rounds.waitlist.reason(self.tasks[job]), self.strays.explain(job)
        return "; ".join(filter(None, reasons))

    # From the front end

    def expect(self, followers: Mapping[Job, Sequence[Job]]) -> None:
        """Replace the graph by all jobs that are left, each with those that need its results."""
        new = [job for job in followers if job not in self.jobs and job.state is State.EXPECTED]
        self._drop_all_but(followers)
        for job in new:
            self._count(job, 1)
        self.jobs = {job: [] for job in self.tasks if job in self.jobs}
        self.jobs |= {job: list(own) for job, own in followers.items()}
        self.progress.lay_out(self.jobs)
        lost = [job for job in followers if job.state.is_final or self._is_being_cancelled(job)]
        self.skip(lost)
        for selection in self._standing_cancels:
            self.cancel(selection.among(job for job in new if job in self.jobs and not job.spec.runs_nothing))

    def add(self, job: Job, needed: Iterable[Job] = ()) -> None:
        """Expect one more job, which needs the results of some that are still to give them."""
        self.jobs[job] = []
        self._count(job, 1)
        self.progress.forecast.add(job, self.jobs[job])
        for other in needed:
            self.jobs[other].append(job)

    def adopt(self, job: Job, needs: Needs, end_file: EndFile) -> Attempt:
        """Take an expected job for running, since an earlier run has started it."""
        task = self.tasks[job] = Task([job], needs)
        self.queue.running[task] = None
        attempt = self.attempts[job] = Attempt(job, self.broker)
        attempt.adopt(end_file)
        self._move(job, State.WAITING)
        self._move(job, State.RUNNING)
        return attempt

    def offer(self, offers: Iterable[Offer]) -> None:
        tasks = []
        for offer in offers:
            if any(job.state is not State.EXPECTED for job in offer.specs):
                continue  # It has been cancelled meanwhile.
            for job, spec in self.strays.adapt(offer.specs).items():
                if job not in self.jobs:
                    self.add(job)
                self._count(job, -1)
                job.spec = spec  # This may change whether the job is counted.
                self._count(job, 1)
                self._move(job, State.WAITING)
            needs = (*offer.needs, (_JOBS, len(offer.specs)))
            task = Task(list(offer.specs), needs, rank=offer.rank, handle=offer.handle)
            self.tasks |= dict.fromkeys(task.jobs, task)
            self._offers[task] = offer
            tasks.append(task)
        self._journal.expect(job for task in tasks for job in task.jobs)
        self.progress.enqueue(tasks, self.capacity)

    def withdraw(self, jobs: Iterable[Job]) -> None:
        """Take these jobs out of the queue, since they are no longer ready."""
        for job in jobs:
            if job.state is State.WAITING:
                self._leave_queue(self.tasks[job])

    def refuse(self, reasons: Mapping[Job, str]) -> None:
        """Fail jobs that have not started."""
        reasons = {job: why for job, why in reasons.items() if job.state in (State.EXPECTED, State.WAITING)}
        self._journal.tell_of_refusals(reasons.values())
        outcomes = self._take_out(reasons, Failure.ERROR)
        for job, outcome in outcomes.items():
            outcome.note = reasons[job]
        self._settle_unstarted(outcomes, State.FAILED)
        self.skip(reasons)

    def skip(self, jobs: Iterable[Job]) -> list[Job]:
        """These jobs will give no results. Cancel and return all that have not started or need those."""
        gone = list(jobs)
        for job in gone:
            if job in self.jobs:
                gone += [*self._remove(job), *job.partners]
        skipped = [job for job in dict.fromkeys(gone) if job.state in (State.EXPECTED, State.WAITING)]
        self.withdraw(skipped)
        for job in skipped:
            self._settle(job, State.CANCELLED, None)
        return skipped

    def admit(self, starts_left: int = sys.maxsize) -> dict[Task, list[Attempt]]:
        """Return the tasks that start now. They have leases, so the front end must run them at once."""
        self._awaits_admit = False
        self._starts_left = starts_left
        if self.stopping:
            return {}
        self._journal.begin()
        self.progress.prepare_round()
        try:
            tasks = self.rounds.admit(self._free())
            late = self.rounds.waitlist.timed_out()
        except Refusal as refusal:
            tasks = []
            late = {task: str(refusal) for task in self.queue if task.gpu_jobs}
        started = {task: [self._begin(job, task) for job in task.jobs] for task in tasks}
        self._starts_left -= len(tasks)
        self.refuse({job: why for task, why in late.items() for job in task.jobs})
        return started

    def ended(self, attempt: Attempt) -> bool:
        """Take note of an attempt's end. Return False if we have stopped it, or will run it again."""
        job = attempt.job
        self._move(job, State.ENDED)
        # A job that saves and exits with 0 when it is told to stop has not done its work.
        if cause := attempt.stopped_for or (Failure.INTERRUPTED if self.interrupts else None):
            attempt.fail(cause)
        if remark := self.strays.judge(attempt):
            self.remark(attempt, remark)
        if attempt.outcome.cause:
            verdict = self.reruns.judge(attempt)
            job.setbacks = verdict.setbacks
            self._record(attempt, verdict.text)
        elif attempt.grant and attempt.was_opened:
            self.reruns.clear(attempt.grant)
        if job.partners:  # They may go on for hours.
            self.rounds.forget(job)
        return not (cause or job.setbacks.reruns_for_free)

    def dismiss(self, jobs: Iterable[Job], succeeded: bool = False) -> None:
        """End what still runs of these, as when their pipe has failed. What has not begun never will."""
        for job in jobs:
            if job.state is not State.RUNNING:
                continue
            attempt = self.attempts[job]
            attempt.stop()
            if attempt.claim():
                attempt.finish(failed=not succeeded)
                self.ended(attempt)

    def conclude(
        self, jobs: Sequence[Job], succeeded: bool, may_retry: bool = False, why: str = ""
    ) -> Sequel:
        """Take the front end's word on a task that has ended. `why` explains a failure after exit code 0."""
        attempts = [self.attempts[job] for job in jobs]
        state, sequel = self._fate(attempts, succeeded, may_retry)
        del self.queue.running[self.tasks[jobs[0]]]
        for attempt in attempts:
            self._close(attempt, state, why)
        if state in (State.FAILED, State.CANCELLED, State.INTERRUPTED):
            self.skip(jobs)
        return sequel

    # From the user

    def cancel(self, jobs: Iterable[Job], standing: Selection | None = None) -> Cancelled:
        """Cancel these jobs and their partners. A `standing` selection holds for later jobs too."""
        if standing:
            self._standing_cancels.append(standing)
        jobs = [job for job in _with_partners(jobs) if not job.state.is_final]
        running = [job for job in jobs if job in self.attempts]
        waiting = [job for job in jobs if job not in self.attempts]
        for job in running:
            self.attempts[job].stop(Failure.CANCELLED)
        self._settle_unstarted(self._take_out(waiting, Failure.CANCELLED), State.CANCELLED)
        skipped = [job for job in self.skip(jobs) if not job.spec.runs_nothing]
        self._journal.cancelled(running + waiting, skipped)
        return Cancelled(running, waiting, skipped)

    def requeue(self, jobs: Iterable[Job], most_grace: float = math.inf) -> list[Job]:
        """Stop those that run, with their partners, to start them again later. Return them all."""
        running = [job for job in _with_partners(jobs) if job.state is State.RUNNING]
        for job in running:
            self.attempts[job].stop(Failure.REQUEUED, most_grace)
        return running

    def prioritize(self, jobs: Iterable[Job]) -> list[Job]:
        """Put these jobs first, even before earlier such jobs. Return them with all that they need."""
        return self.progress.boost(_with_partners(jobs))

    def interrupt(self) -> None:
        """A signal handler may call this. The second call kills the jobs at once."""
        self.interrupts += 1
        for attempt in self.attempts.copy().values():
            attempt.interrupt(self.interrupts)

    # For the oversight of running jobs too

    def remark(self, attempt: Attempt, remark: Remark) -> None:
        attempt.outcome.add_note(f"it {remark.text}")
        self._journal.remark(attempt.job, remark.text, remark.fix)

    @contextmanager
    def learning(self, rule: str) -> Iterator[None]:
        """If we learn what a rule's jobs take, those that wait ask anew."""
        before = self.strays.lesson(rule)
        yield
        if self.strays.lesson(rule) != before:
            offers = [offer for offer in self._offers.values() if rule in (job.rule for job in offer.specs)]
            self.withdraw([job for offer in offers for job in offer.specs])
            self.offer(offers)
            self.front_end.wake()

    # From the loop

    def review(self) -> None:
        """Keep our place among the other runs, and wake the front end when a waiting job could start."""
        if self.stopping or not self.rounds.has_waiters:
            self.rounds.withdraw()
        # Until the front end answers, our ticket goes stale and so holds nobody up.
        elif not self._awaits_admit and self.rounds.is_due():
            self.progress.follow_setbacks()
            try:
                self._awaits_admit = self.rounds.review(self._free())
            except Refusal:
                self._awaits_admit = True  # `admit` meets it again, and fails the jobs.
            if self._awaits_admit:
                self.front_end.wake()

    def stop_waiting(self) -> None:
        """End all jobs that have not started, since the run is ending."""
        self.rounds.withdraw()
        unstarted = [job for job in self.jobs if job not in self.attempts]
        wanted_gpus = [job for job in unstarted if job.state is State.WAITING and job.spec.request]
        self._settle_unstarted(self._take_out(wanted_gpus), State.INTERRUPTED)
        self.withdraw(unstarted)
        for job in unstarted:
            if not job.state.is_final:
                self._settle(job, State.INTERRUPTED, None)

    def close(self) -> None:
        """Call it once nothing runs. A job of which the front end has said nothing is not done."""
        self.stop_waiting()
        for attempt in list(self.attempts.values()):
            if self._is_being_cancelled(attempt.job):
                state = State.CANCELLED
            elif attempt.outcome.cause in _CUT_SHORT:
                state = State.INTERRUPTED
            else:
                state = State.FAILED
            self._close(attempt, state)
        self.queue.running.clear()

    # The steps of the above

    def _move(self, job: Job, state: State) -> None:
        assert state in _NEXT_STATES[job.state], f"{job.label} cannot go from {job.state} to {state}"
        self._count(job, -1)
        job.state = state
        self._count(job, 1)

    def _drop_all_but(self, still_expected: Collection[Job]) -> None:
        for job in self.jobs:
            if job not in still_expected and job.state is State.EXPECTED:
                self._settle(job, State.CANCELLED, None, is_counted=False)

    def _count(self, job: Job, change: int) -> None:
        if not job.spec.runs_nothing:
            self.counts[job.state] += change

    def _settle(self, job: Job, state: State, outcome: Outcome | None, is_counted: bool = True) -> None:
        self._move(job, state)
        if not is_counted:
            self._count(job, -1)
        self.front_end.settled(job, outcome)
        if state is State.FAILED and outcome and (hook := self.broker.options.on_fail):
            log = outcome.log and os.path.abspath(outcome.log)
            tell_of_failure(hook, job.label, outcome.exit_code, log, os.environ, None, self.broker.messages)

    def _free(self) -> dict[str, int]:
        free = Counter({**self.capacity, _JOBS: self._most_jobs})
        for task in self.queue.running:
            free.subtract({name: amount for name, amount in task.needs if name in free})
        return {**free, STARTS: self._starts_left}

    def _begin(self, job: Job, task: Task) -> Attempt:
        attempt = Attempt(job, self.broker)
        attempt.outcome.note = self.strays.explain(job)
        attempt.outcome.waits = task.waits
        attempt.outcome.waited_for = task.waited_for
        self.attempts[job] = attempt
        self._move(job, State.RUNNING)
        job.grant = attempt.grant
        job.starts += 1
        self._offers.pop(task, None)
        attempt.interrupt(self.interrupts)  # A Ctrl-C may have come during this round.
        return attempt

    def _fate(self, attempts: list[Attempt], succeeded: bool, may_retry: bool) -> tuple[State, Sequel]:
        """Decide the next state of a task's jobs. A job that is to run again is expected anew."""
        if succeeded:
            return State.DONE, Sequel.NOTHING
        if any(attempt.stopped_for is Failure.CANCELLED for attempt in attempts):
            return State.CANCELLED, Sequel.NOTHING
        is_interrupted = self.interrupts or any(own.stopped_for is Failure.INTERRUPTED for own in attempts)
        if is_interrupted and any(own.outcome.cause in _CUT_SHORT for own in attempts):
            return State.INTERRUPTED, Sequel.NOTHING
        if any(own.job.setbacks.reruns_for_free or own.stopped_for is Failure.REQUEUED for own in attempts):
            return State.EXPECTED, Sequel.FREE_RERUN
        if may_retry and not any(own.stopped_for is Failure.STRAYED for own in attempts):
            return State.EXPECTED, Sequel.RETRY
        return State.FAILED, Sequel.NOTHING

    def _close(self, attempt: Attempt, state: State, why: str = "") -> None:
        """Forget an attempt that has ended, and move its job on to this state."""
        job = attempt.job
        if not attempt.outcome.cause:  # Otherwise it was recorded when it ended.
            if state is State.INTERRUPTED:
                attempt.fail(Failure.INTERRUPTED)
            elif state is not State.DONE:
                attempt.fail(attempt.stopped_for or Failure.ERROR, why)
            self._record(attempt)
        del self.attempts[job]
        del self.tasks[job]
        self.rounds.forget(job)
        job.grant = None
        job.setbacks = job.setbacks._replace(reruns_for_free=False)
        if state is State.EXPECTED:
            self._move(job, state)
            return
        self._settle(job, state, attempt.outcome)
        if state is State.DONE:
            self._remove(job)

    def _record(self, attempt: Attempt, verdict: str | None = None) -> None:
        if attempt.was_opened and not attempt.job.spec.runs_nothing:
            self.progress.learn(attempt.outcome)
            with self.learning(attempt.job.rule):
                self.strays.learn(attempt.outcome)
            self._journal.ended(attempt.job, attempt.outcome, verdict)

    def _is_being_cancelled(self, job: Job) -> bool:
        return job in self.attempts and self.attempts[job].stopped_for is Failure.CANCELLED

    def _leave_queue(self, task: Task) -> None:
        self.queue.remove(task, time.monotonic())
        del self._offers[task]
        for job in task.jobs:
            del self.tasks[job]
            self._move(job, State.EXPECTED)

    def _take_out(self, jobs: Collection[Job], cause: Failure | None = None) -> dict[Job, Outcome]:
        """Remove these jobs from the queue, if they are in it. Return what the history should say of each."""
        tasks = {job: self.tasks.get(job) for job in jobs}
        self.withdraw(jobs)
        return {job: self._journal.outcome_of_unstarted(job, task, cause) for job, task in tasks.items()}

    def _settle_unstarted(self, outcomes: Mapping[Job, Outcome], state: State) -> None:
        self._journal.never_started(outcomes)
        for job, outcome in outcomes.items():
            self._settle(job, state, outcome)

    def _remove(self, job: Job) -> list[Job]:
        """Take a job out of the graph, and return its followers."""
        self.progress.remove(job)
        return self.jobs.pop(job, [])


def _with_partners(jobs: Iterable[Job]) -> list[Job]:
    jobs = list(jobs)
    return list(dict.fromkeys([*jobs, *(partner for job in jobs for partner in job.partners)]))
