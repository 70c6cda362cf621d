"""The engine's front end for submitted jobs. Whoever has the runner's lock makes one."""

import time
from collections import defaultdict
from collections.abc import Collection
from contextlib import suppress

from ..broker.broker import Broker
from ..engine.attempt import Attempt
from ..engine.front_end import Offer
from ..model.errors import Refusal
from ..model.failure import Failure
from ..model.job import Job, Outcome, State
from ..model.text import plain
from ..planning.queue import Needs, Rank
from ..planning.reasons import NO_CORES
from ..processes.end_file import EndFile
from ..report.words import what_happened
from . import rewrites
from .database import StoreError
from .front_end import Command, CommandFrontEnd
from .queue_history import QueueHistory
from .queue_steering import QueueSteering
from .requests import RETRY_SECONDS, Requests
from .rows import NO_END, command_of, end_of, job_of, run_hook, spec_of, why_not_to_start
from .selection import jobs_of_scripts
from .store import Store, run_id
from .submission import NO_RUNNER, Submitted

MOST_WITHOUT_GPUS = 16  # So many jobs with --gpus 0 run at once, and as many again that those have submitted.
_TOO_MANY = f"at most {MOST_WITHOUT_GPUS} jobs with --gpus 0 run at once"
_MOST_JOBS = 512  # The limit on open files must allow for so many jobs at once.
_TIDY_SECONDS = 3600


class QueueFrontEnd(CommandFrontEnd):
    """The engine has the jobs that have not ended. We add the store's new jobs, and record what happens.

    A job's `handle` is its row, as we took it in. The methods are for the engine's thread.
    """

    def __init__(self, store: Store, broker: Broker, starts_jobs: bool = True) -> None:
        broker.me.run = run_id(store.folder)
        broker.ram.detach()
        self.history = QueueHistory(store.folder, broker.messages)
        super().__init__(broker, self.history, _MOST_JOBS)
        self.store = store
        self.jobs: dict[int, Job] = {}  # They are known by their ids.
        self.trouble_with_store: StoreError | None = None
        self.is_closed = False  # The runner is leaving, and takes in no more jobs.
        self.loop.steering = QueueSteering(self)
        self.loop.journal.sums_up = False
        self._messages = broker.messages
        self._starts_jobs = starts_jobs
        self._requests = Requests(broker)
        self._last_id = 0  # We have taken in the jobs up to this one.
        self._ready: dict[Job, None] = {}  # We have yet to offer these to the engine.
        self._awaited: dict[Job, set[int]] = {}  # Each must run after those jobs, which are not done yet.
        self._kinds: defaultdict[str, dict[Job, None]] = defaultdict(dict)  # We have offered these jobs.
        self._spoilt: list[tuple[int, str, float]] = []  # We have yet to act on these rewritten files.
        self._end_files: dict[Job, EndFile] = {}  # Each goes once its attempt's end is in the store.
        self._unwritten: defaultdict[int, dict[str, object]] = defaultdict(dict)
        self._notes: dict[Job, str | None] = {}  # The store has these for the jobs that run.
        self._needs_round = False
        self._next_try = 0.0
        self._next_tidy = 0.0
        broker.caps.set_limit(store.limit)

    @property
    def has_work(self) -> bool:
        return bool(self.jobs or self._unwritten or self.trouble_with_store)

    @property
    def trouble(self) -> str | None:
        """Say what keeps all jobs waiting, if anything does."""
        return str(self.trouble_with_store) if self.trouble_with_store else self._requests.trouble

    def catch_up(self) -> None:
        """Take in the new jobs, write down what has happened, and start what can start."""
        self.is_closed |= not self.store.database.is_in_place()
        if self.is_closed or time.monotonic() < self._next_try:
            return
        try:
            self._take_in_new_jobs()
            self._fold_in_ends()
            self._fail_spoilt_jobs()
            self._offer_ready_jobs()
            self._write()
        except StoreError as error:
            self._note_trouble(error)
            return
        self.trouble_with_store = None
        if self._needs_round and self._starts_jobs:
            self._needs_round = False
            super().next_round()

    def reasons(self) -> dict[str, str]:
        """Say why the jobs of each kind wait."""
        reasons = {}
        for kind, jobs in self._kinds.items():
            if job := next((job for job in jobs if job.state is State.WAITING), None):
                why = self.engine.why_waiting(job)
                is_at_most = not job.spec.request and why == NO_CORES.text
                reasons[kind] = _TOO_MANY if is_at_most else why
        return reasons

    # For steering

    def revive(self, ended: Collection[Submitted]) -> list[Submitted]:
        """Queue these again, with the jobs that were skipped for want of them. Return all that now wait."""
        rows = {row.id: row for row in ended}
        for row in self.store.select("is_skipped AND id > ?", min(rows)):
            if any(number in rows for number in row.submission.after) and self.store.has_variables(row):
                rows[row.id] = row
        anew = NO_END | {"state": State.WAITING, "retries_spent": 0, "is_skipped": 0}
        self.store.change(dict.fromkeys(rows, anew))
        unstarted = [job for job in self.jobs.values() if job not in self.engine.attempts]
        for number in sorted(rows):
            self._take_in(rows[number]._replace(state=State.WAITING, retries_spent=0))
        for job in unstarted:
            self._await_again(job, [number for number in job.handle.submission.after if number in rows])
        return [rows[number] for number in sorted(rows) if number in self.jobs]

    def cancel_jobs_of(self, scripts: Collection[Submitted]) -> list[Job]:
        """Cancel the jobs that those with --gpus 0 have submitted, and return them."""
        found = (self.jobs.get(row.id) for row in jobs_of_scripts(self.store, scripts))
        jobs = [job for job in found if job and job in self.engine.jobs]
        self.engine.cancel(jobs)
        return jobs

    def record_priorities(self) -> None:
        priority = self.store.revision + 1  # It is greater than any earlier one.
        latest = max(job.boost for job in self.jobs.values())
        for number, job in self.jobs.items():
            if latest and job.boost == latest:
                self._unwritten[number]["priority"] = priority

    def why_unready(self, job: Job) -> str:
        if awaited := self._awaited.get(job):
            return f"it runs after job {min(awaited)}"
        return self.trouble or NO_RUNNER

    # For the engine

    def next_round(self) -> None:
        self._needs_round = True
        self.catch_up()

    def prepare(self, attempt: Attempt) -> Command | None:
        return self.loop.inbox.call(self._record_start, attempt)

    def returned(self, attempt: Attempt) -> None:
        job = attempt.job
        self._cancel_its_jobs(job)  # It will submit them again.
        note = attempt.outcome.note and f"its last attempt {what_happened(attempt.outcome)}"
        self._unwritten[job.handle.id] |= {
            "state": State.WAITING,
            "retries_spent": job.retries_spent,
            "reason": note,
        }
        self._ready[job] = None

    def settled(self, job: Job, outcome: Outcome | None) -> None:
        row: Submitted = job.handle
        if outcome and outcome.cause is Failure.CANCELLED and outcome.seconds is not None:
            self._cancel_its_jobs(job)
        del self.jobs[row.id]
        self._ready.pop(job, None)
        self._forget_offer(job)
        missing = {
            number for number in self._awaited.pop(job, ()) if self.jobs.get(number) not in self.engine.jobs
        }
        self._unwritten[row.id] |= end_of(job, outcome, missing)
        for follower in self.engine.jobs.get(job, ()) if job.state is State.DONE else ():
            self._note_done(row.id, follower)
        if job.state is State.FAILED and outcome:
            run_hook(row, outcome.exit_code, self.store, self._messages)

    # The steps of catching up

    def _take_in_new_jobs(self) -> None:
        last_id = self.store.last_id
        if last_id <= self._last_id:
            return
        rows = self.store.unfinished(after_id=self._last_id)
        for row in rows:
            if row.id not in self.jobs:  # An earlier try may have been cut short.
                self._take_in(row)
                self._spoilt += row.submission.spoils
        self._last_id = max([last_id, *(row.id for row in rows)])

    def _take_in(self, row: Submitted) -> None:
        awaited = {number for number in row.submission.after if not self._is_done(number)}
        needed = [own for own in map(self.jobs.get, awaited) if own and own in self.engine.jobs]
        job = self.jobs[row.id] = job_of(row)
        self.engine.add(job, needed)
        if row.state is State.RUNNING:
            self._end_files[job] = EndFile(self.store.end_file(row.id, row.attempts))
            self.engine.adopt(job, self._needs(row), self._end_files[job])
            return
        self._awaited[job] = awaited
        if len(needed) < len(awaited):
            self.engine.skip([job])
        elif not awaited:
            self._ready[job] = None

    def _is_done(self, number: int) -> bool:
        if number in self.jobs:
            return False
        if state := self._unwritten.get(number, {}).get("state"):
            return state is State.DONE
        row = self.store.find(number)
        return not row or row.state is State.DONE  # `clean` keeps a job that failed while another needs it.

    def _note_done(self, number: int, follower: Job) -> None:
        if number in self._awaited.get(follower, ()):
            self._awaited[follower].remove(number)
            if not self._awaited[follower] and follower.state is State.EXPECTED:
                self._ready[follower] = None

    def _await_again(self, job: Job, numbers: list[int]) -> None:
        """These jobs were done and run again, so one that has not started must not read their files yet."""
        for number in filter(self.jobs.__contains__, numbers):
            self.engine.withdraw([job])
            self._ready.pop(job, None)
            self._awaited.setdefault(job, set()).add(number)
            self.engine.jobs[self.jobs[number]].append(job)

    def _fold_in_ends(self) -> None:
        """Conclude the jobs that an earlier runner has started, as they end."""
        for attempt in list(self.engine.attempts.values()):
            end_file = self._end_files.get(attempt.job)
            if attempt.is_adopted and end_file and not end_file.is_alive():
                ending = end_file.ending()
                attempt.finish(failed=not (ending and ending.succeeded))
                self.conclude(attempt, is_done=self.engine.ended(attempt) and attempt.outcome.succeeded)
                self._needs_round = True

    def _fail_spoilt_jobs(self) -> None:
        if self._spoilt:
            self._write()  # We go by the rows, so they must be up to date.
            self._spoilt = [entry for entry in self._spoilt if not self._spoil(*entry)]

    def _spoil(self, number: int, path: str, rewritten: float) -> bool:
        """Fail a job, unless it had surely read the file before. Return False if it is too early to tell."""
        job = self.jobs.get(number)
        if job and job.state is State.ENDED:
            return False
        row = self.store.find(number)
        if not row or row.rewritten or (row.ended and row.ended < rewritten):
            return True
        self._unwritten[number]["rewritten"] = plain(path)
        if job:
            job.handle = job.handle._replace(rewritten=plain(path))
        if row.state is not State.WAITING and (row.started or rewritten) + rewrites.SECONDS < rewritten:
            return True
        if job:
            self.engine.requeue([job])  # If it runs, it is refused when it comes back.
            self.engine.refuse({job: rewrites.reason(path)})
        elif row.state is State.DONE:
            self._unwritten[number] |= {"state": State.FAILED, "reason": rewrites.reason(path)}
            run_hook(row, row.exit_code, self.store, self._messages)
        return True

    def _offer_ready_jobs(self) -> None:
        if not self._starts_jobs or not self._ready:
            return
        offers = []
        for job in list(self._ready):
            row: Submitted = job.handle
            try:
                if row.rewritten:
                    self.engine.refuse({job: rewrites.reason(row.rewritten)})
                elif job.state is State.EXPECTED and self._requests.can_resolve(row.submission):
                    spec = spec_of(row.submission, self._requests.resolve(row.submission))
                    offers.append(Offer({job: spec}, self._needs(row), Rank(row.priority, serial=-row.id)))
                    self._kinds[row.submission.kind][job] = None
                    del self._ready[job]
            except Refusal as refusal:
                self.engine.refuse({job: f"cannot run: {refusal}"})
        if offers:
            self.engine.offer(offers)
            self._needs_round = True

    def _forget_offer(self, job: Job) -> None:
        kind = job.handle.submission.kind
        self._kinds[kind].pop(job, None)
        if not self._kinds[kind]:
            del self._kinds[kind]

    def _needs(self, row: Submitted) -> Needs:
        """Scripts that wait for the scripts which they submit must not take up all the room for those."""
        if row.submission.request:
            return ()
        depth = 0
        while (parent := self.jobs.get(row.submission.parent or 0)) and parent.handle.id < row.id:
            depth += 1
            row = parent.handle
        name = f"jobs without GPUs at depth {depth}"
        self.engine.capacity = {**self.engine.capacity, name: MOST_WITHOUT_GPUS}
        return ((name, 1),)

    def _write(self) -> None:
        for job, attempt in self.engine.attempts.items():
            if (note := attempt.note) != self._notes.get(job):
                self._unwritten[job.handle.id] |= {"reason": note, "gpus": ",".join(attempt.outcome.gpus)}
        if self._unwritten:
            self._notes = {job: attempt.note for job, attempt in self.engine.attempts.items()}
            self.store.change(self._unwritten)
            self._unwritten.clear()
            for job in self._end_files.keys() - self.engine.attempts.keys():
                self._end_files.pop(job).remove()
        if time.monotonic() >= self._next_tidy:
            self._next_tidy = time.monotonic() + _TIDY_SECONDS
            self.store.forget_old_variables()

    def _record_start(self, attempt: Attempt) -> Command | None:
        """A start is written down before it is made, so that no later runner can make it again."""
        job = attempt.job
        if why := why_not_to_start(job.handle):
            raise Refusal(why)
        row: Submitted = job.handle._replace(attempts=job.handle.attempts + 1)
        end_file = EndFile(self.store.end_file(row.id, row.attempts))
        start = {"state": State.RUNNING, "attempts": row.attempts, "started": time.time()}
        try:
            command = command_of(row, self.store, end_file)
            end_file.remove()  # A runner may have been killed before it could write the start down.
            end_file.create()
            self.store.change({row.id: {**start, "gpus": ",".join(attempt.outcome.gpus)}})
        except (StoreError, OSError) as error:
            end_file.remove()
            self._note_trouble(
                error if isinstance(error, StoreError) else StoreError(f"cannot record a start: {error}")
            )
            return None
        self._end_files[job] = end_file
        job.handle = row
        job.starts = row.attempts
        return command

    def _note_trouble(self, error: StoreError) -> None:
        """However long that lasts, the jobs that wait start when it is over."""
        self._messages.warn(str(error))
        self.trouble_with_store = error
        self._next_try = time.monotonic() + RETRY_SECONDS

    def _cancel_its_jobs(self, script: Job) -> None:
        """Call it at the end of an attempt, since a script may submit more while it is being stopped."""
        if not script.handle.submission.request:
            with suppress(StoreError):
                self._take_in_new_jobs()
                self.cancel_jobs_of([script.handle])
