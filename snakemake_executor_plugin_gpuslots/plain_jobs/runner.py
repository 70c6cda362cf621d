"""The process that serves a user's queue. plain_jobs/runner_lock.py starts it, and hands it the lock."""

import hashlib
import os
import signal
import sys
import threading
import time
from collections import defaultdict
from contextlib import suppress
from importlib import import_module
from pathlib import Path

from ..broker.broker import Broker
from ..engine.attempt import Attempt
from ..engine.engine import Offer
from ..engine.loop import PATIENCE_FOR_A_GPU
from ..gpus.backend import SILENCE_SECONDS
from ..history.file import History
from ..model.arguments import among, script_of
from ..model.errors import Refusal
from ..model.failure import Failure
from ..model.job import Job, Outcome, Spec, State
from ..model.messages import Messages
from ..model.names import RUNNER
from ..model.request import Request
from ..model.run import Kind
from ..model.terms import Terms
from ..model.text import plain, shortened
from ..planning.queue import Needs, Rank
from ..processes.end_file import EndFile
from ..processes.hook import tell_of_failure
from ..processes.nesting import ATTEMPT, SUBMITTED_JOB
from ..processes.supervised import fork_server
from ..report.words import what_happened
from ..settings.machine_file import with_machine_settings
from ..settings.table import parse_options
from . import runner_lock
from .database import Damaged, StoreError
from .front_end import Command, CommandFrontEnd
from .queue_steering import QueueSteering
from .store import Store, exists, run_id
from .submission import NO_RUNNER, Submission, Submitted

MOST_WITHOUT_GPUS = 16  # So many jobs with --gpus 0 run at once, and as many again that those have submitted.
_MOST_JOBS = 512  # at once, for the limit on open files
_RETRY_SECONDS = 1  # when the store, the ledger or the driver cannot be used
_TIDY_SECONDS = 3600
_MAX_ERROR = 300  # characters
_FORGOTTEN = dict.fromkeys(["ended", "reason", "error", "exit_code", "seconds"])


class Runner(CommandFrontEnd):
    """The engine has the jobs that have not ended. We add the store's new jobs, and record what happens.

    A job's `handle` is its row, as we took it in. A command that finds no runner makes one for itself.
    """

    def __init__(self, store: Store, broker: Broker, starts_jobs: bool = True) -> None:
        broker.me.run = run_id(store.folder)
        broker.ram.detach()
        super().__init__(broker, History(store.folder, broker.messages), _MOST_JOBS)
        self.store = store
        self.jobs: dict[int, Job] = {}  # by id
        self.last_id = 0  # of the jobs that we have taken in
        self.trouble_with_store: StoreError | None = None
        self.loop.steering = QueueSteering(self)
        self._broker = broker
        self._starts_jobs = starts_jobs
        self._ready: dict[Job, None] = {}  # We have yet to offer these to the engine.
        self._awaited: dict[Job, set[int]] = {}  # the jobs that each must run after, until they are done
        self._kinds: defaultdict[str, dict[Job, None]] = defaultdict(dict)  # of the jobs that we have offered
        self._requests: dict[str, Request] = {}  # resolved, by kind
        self._end_files: dict[Job, EndFile] = {}  # Each goes once its attempt's end is in the store.
        self._unwritten: defaultdict[int, dict[str, object]] = defaultdict(dict)
        self._notes: dict[Job, str | None] = {}  # as written, for the jobs that run
        self._trouble_with_gpus: tuple[str, float] | None = None  # and since when
        self._needs_round = False
        self._next_try = 0.0
        self._next_tidy = 0.0
        self._is_over = threading.Event()
        broker.set_limit(store.limit)

    def serve(self) -> None:
        """The main thread waits here until nothing waits or runs, or the store has been moved away."""
        self.loop.start("queue", [], Kind.QUEUE, self._tick)
        self._is_over.wait()
        if not self.engine.attempts:
            self.loop.close(unstarted=lambda attempt: False)

    def catch_up(self) -> None:
        """Take in the new jobs, write down what has happened, and start what can start."""
        if not self.store.database.is_in_place():
            self._is_over.set()
        if self._is_over.is_set() or time.monotonic() < self._next_try:
            return
        try:
            self._take_in_new_jobs()
            self._fold_in_ends()
            self._offer_ready_jobs()
            self._write()
        except StoreError as error:
            self._note_trouble(error)
            return
        self.trouble_with_store = None
        if self._needs_round and self._starts_jobs:
            self._needs_round = False
            super().next_round()

    # For steering

    def revive(self, ended: list[Submitted]) -> list[Submitted]:
        """Queue these again, with the jobs that were skipped for want of them. Return them all."""
        rows = {row.id: row for row in ended}
        for row in ended:
            if self.store.environment(row) is None:
                raise Refusal(
                    f"job {row.id} ended over 30 days ago, and its variables are gone. Submit it again."
                )
        for row in self.store.select("is_skipped AND id > ?", min(rows)):
            if not rows.keys().isdisjoint(row.submission.after):
                rows[row.id] = row
        self.store.change(
            {
                number: _FORGOTTEN | {"state": State.WAITING, "retries_spent": 0, "is_skipped": 0}
                for number in rows
            }
        )
        for number in sorted(rows):
            self._take_in(rows[number]._replace(state=State.WAITING, retries_spent=0))
        return [rows[number] for number in sorted(rows)]

    def with_their_jobs(self, scripts: list[Job]) -> list[Job]:
        """Return these, and after them the jobs that those with --gpus 0 have submitted, and so on."""
        found = dict.fromkeys(scripts)
        if any(not job.handle.submission.request for job in scripts):
            for number in sorted(self.jobs):
                parent = self.jobs.get(self.jobs[number].handle.submission.parent or 0)
                if parent in found and parent and not parent.handle.submission.request:
                    found[self.jobs[number]] = None
        return list(found)

    def record_priorities(self) -> None:
        priority = self.store.revision + 1  # It is greater than any earlier one.
        latest = max(job.boost for job in self.jobs.values())
        for number, job in self.jobs.items():
            if latest and job.boost == latest:
                self._unwritten[number]["priority"] = priority

    def why_unready(self, job: Job) -> str:
        if awaited := self._awaited.get(job):
            return f"it runs after job {min(awaited)}"
        return self._trouble_with_gpus[0] if self._trouble_with_gpus else NO_RUNNER

    # For the engine

    def next_round(self) -> None:
        self._needs_round = True
        self.catch_up()

    def prepare(self, attempt: Attempt) -> Command | None:
        return self.loop.inbox.call(self._record_start, attempt)

    def returned(self, attempt: Attempt) -> None:
        job = attempt.job
        self._cancel_its_jobs(job, attempt.outcome)
        note = attempt.outcome.note and f"its last attempt {what_happened(attempt.outcome)}"
        self._unwritten[job.handle.id] |= {
            "state": State.WAITING,
            "retries_spent": job.retries_spent,
            "reason": note,
        }
        self._ready[job] = None

    def settled(self, job: Job, outcome: Outcome | None) -> None:
        row: Submitted = job.handle
        if outcome:
            self._cancel_its_jobs(job, outcome)
        del self.jobs[row.id]
        self._ready.pop(job, None)
        self._kinds[row.submission.kind].pop(job, None)
        self._unwritten[row.id] |= _end_of(job, outcome, self._awaited.pop(job, set()).difference(self.jobs))
        for follower in self.engine.jobs.get(job, ()) if job.state is State.DONE else ():
            self._note_done(row.id, follower)
        if job.state is State.FAILED and outcome:
            self._tell_of_failure(row, outcome)

    # The steps of catching up

    def _tick(self) -> None:
        self.loop.guarded(self.catch_up)
        self.loop.guarded(self._publish)
        has_work = self.jobs or self._unwritten or self.trouble_with_store
        has_given_up = self.stopping or isinstance(self.trouble_with_store, Damaged)
        if not self.engine.attempts and (has_given_up or not has_work):
            self._is_over.set()

    def _take_in_new_jobs(self) -> None:
        last_id = self.store.last_id
        if last_id > self.last_id:
            for row in self.store.unfinished(after_id=self.last_id):
                self._take_in(row)
                last_id = max(last_id, row.id)
            self.last_id = last_id

    def _take_in(self, row: Submitted) -> None:
        job = self.jobs[row.id] = _job_of(row)
        after = row.submission.after
        self.engine.add(
            job, needed=[self.jobs[number] for number in after if self.jobs.get(number) in self.engine.jobs]
        )
        if row.state is State.RUNNING:
            self._end_files[job] = EndFile(self.store.end_file(row.id, row.attempts))
            self.engine.adopt(job, self._needs(row), self._end_files[job])
            return
        self._awaited[job] = {number for number in after if not self._is_done(number)}
        if any(self.jobs.get(number) not in self.engine.jobs for number in self._awaited[job]):
            self.engine.skip([job])
        elif not self._awaited[job]:
            self._ready[job] = None

    def _is_done(self, number: int) -> bool:
        if number in self.jobs or number in self._unwritten:
            return self._unwritten.get(number, {}).get("state") is State.DONE and number not in self.jobs
        row = self.store.find(number)
        return not row or row.state is State.DONE  # `clean` keeps a job that failed while another needs it.

    def _note_done(self, number: int, follower: Job) -> None:
        if follower in self._awaited:
            self._awaited[follower].discard(number)
            if not self._awaited[follower]:
                self._ready[follower] = None

    def _fold_in_ends(self) -> None:
        """Conclude the jobs that an earlier runner has started, as they end."""
        for attempt in list(self.engine.attempts.values()):
            end_file = self._end_files.get(attempt.job)
            if attempt.is_adopted and end_file and not end_file.is_alive():
                ending = end_file.ending()
                attempt.finish(failed=not (ending and ending.succeeded))
                self.conclude(attempt, is_done=self.engine.ended(attempt) and attempt.outcome.succeeded)
                self._needs_round = True

    def _offer_ready_jobs(self) -> None:
        if not self._starts_jobs:
            return
        offers = []
        for job in list(self._ready):
            row: Submitted = job.handle
            try:
                if job.state is State.EXPECTED and self._can_resolve(row.submission):
                    spec = _spec_of(row.submission, self._resolved(row.submission))
                    offers.append(Offer({job: spec}, self._needs(row), Rank(row.priority, serial=-row.id)))
                    self._kinds[row.submission.kind][job] = None
                    del self._ready[job]
            except Refusal as refusal:
                self.engine.refuse({job: f"cannot run: {refusal}"})
        if offers:
            self.engine.offer(offers)
            self._needs_round = True

    def _needs(self, row: Submitted) -> Needs:
        """Scripts that wait for the scripts which they submit must not take up all the room for those."""
        if row.submission.request:
            return ()
        depth = 0
        while parent := self.jobs.get(row.submission.parent or 0):
            depth += 1
            if parent.handle.id >= row.id:  # That id is of another queue.
                break
            row = parent.handle
        name = f"jobs without GPUs at depth {depth}"
        self.engine.capacity = {**self.engine.capacity, name: MOST_WITHOUT_GPUS}
        return ((name, 1),)

    def _resolved(self, asked: Submission) -> Request | None:
        if asked.request and asked.kind not in self._requests:
            self._requests[asked.kind] = self._broker.resolve(asked.request, asked.visible)
        return self._requests.get(asked.kind)

    def _can_resolve(self, asked: Submission) -> bool:
        """Return False while the ledger or the driver cannot be used. After some minutes of that, refuse."""
        if self._broker.has_pool or not asked.request:
            return True
        now = time.monotonic()
        if now >= self._next_try:
            self._broker.options.fallback_gpus = asked.fallback_gpus
            try:
                return bool(self._broker.pool)
            except Refusal as refusal:
                self._trouble_with_gpus = (
                    str(refusal),
                    self._trouble_with_gpus[1] if self._trouble_with_gpus else now,
                )
                self._next_try = now + _RETRY_SECONDS
        if self._trouble_with_gpus and now - self._trouble_with_gpus[1] > SILENCE_SECONDS:
            raise Refusal(self._trouble_with_gpus[0])
        return False

    def _write(self) -> None:
        for job, attempt in self.engine.attempts.items():
            if (note := attempt.note) != self._notes.get(job):
                self._unwritten[job.handle.id] |= {"reason": note, "gpus": ",".join(attempt.outcome.gpus)}
        self._notes = {job: attempt.note for job, attempt in self.engine.attempts.items()}
        if self._unwritten:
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
        row: Submitted = job.handle
        end_file = EndFile(self.store.end_file(row.id, row.attempts + 1))
        start = {"state": State.RUNNING, "attempts": row.attempts + 1, "started": time.time()}
        try:
            environment = self.store.environment(row) or {}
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
        job.handle = row._replace(attempts=row.attempts + 1)
        job.starts = row.attempts + 1
        return _command(job.handle, environment, self.store.log(row.id, row.submission), end_file)

    def _note_trouble(self, error: StoreError) -> None:
        """However long that lasts, the jobs that wait start when it is over."""
        self._broker.messages.warn(str(error))
        self.trouble_with_store = error
        self._next_try = time.monotonic() + _RETRY_SECONDS

    def _cancel_its_jobs(self, script: Job, outcome: Outcome) -> None:
        """A script may have submitted some more while it was being stopped."""
        if outcome.cause in (Failure.CANCELLED, Failure.REQUEUED) and outcome.seconds is not None:
            with suppress(StoreError):
                self._take_in_new_jobs()
            its_jobs = self.with_their_jobs([script])[1:]
            self.engine.cancel(job for job in its_jobs if job in self.engine.jobs)

    # Telling others

    def _publish(self) -> None:
        run = self.loop.bulletin.run
        run.reasons = {kind: why for kind, jobs in self._kinds.items() if (why := self._reason(jobs))}
        if trouble := self.trouble_with_store or (
            self._ready and self._trouble_with_gpus and self._trouble_with_gpus[0]
        ):
            run.reasons = {"": str(trouble)}
        if self._broker.has_pool and run.gpus is None:
            run.gpus = self._broker.machine.fingerprint()

    def _reason(self, jobs: dict[Job, None]) -> str | None:
        job = next((job for job in jobs if job.state is State.WAITING), None)
        if job and not job.spec.request:
            return f"at most {MOST_WITHOUT_GPUS} jobs with --gpus 0 run at once"
        return self.engine.why_waiting(job) if job else None

    def _tell_of_failure(self, row: Submitted, outcome: Outcome) -> None:
        asked = row.submission
        if not asked.on_fail:
            return
        directory = asked.directory if os.path.isdir(asked.directory) else None
        with suppress(StoreError):
            environment = self.store.environment(row) or {}
            log = self.store.log(row.id, asked)
            messages = self._broker.messages
            tell_of_failure(
                asked.on_fail, asked.name, outcome.exit_code, log, environment, directory, messages
            )


def _spec_of(asked: Submission, request: Request | None) -> Spec:
    return asked.spec(request, command=asked.as_typed, first_come=True)


def _job_of(row: Submitted) -> Job:
    asked = row.submission
    # Jobs are estimated by their directory and program, and by their options as wildcards.
    where = hashlib.sha256(os.fsencode(asked.directory)).hexdigest()[:6]
    options = asked.options
    return Job(
        f"{script_of(asked.command)}#{where}",
        among(options, options),
        _spec_of(asked, None),  # It gets its request once we have looked at the GPUs.
        handle=row,
        command=asked.as_typed,
        public_label=asked.name,
        title=row.title,
        id=row.id,
        starts=row.attempts,
        retries_spent=row.retries_spent,
    )


def _command(row: Submitted, environment: dict[str, str], log: str, end_file: EndFile) -> Command:
    asked = row.submission
    ours = {SUBMITTED_JOB: str(row.id), ATTEMPT: str(row.attempts)}
    options = {
        "overrides": asked.assignments,
        "executable": asked.program,
        "cwd": asked.directory,
        "umask": asked.umask,
        "own_session": True,
        "stops_as_by_ctrl_c": not asked.request,
    }
    return Command(asked.command, environment | ours, log, end_file, options)


def _end_of(job: Job, outcome: Outcome | None, missing: set[int]) -> dict[str, object]:
    """Return a row's columns once its job has ended. The `missing` jobs, which it needs, have ended too."""
    end: dict[str, object] = _FORGOTTEN | {"state": job.state, "ended": time.time()}
    if not outcome:
        which = f"job {min(missing)}" if missing else "a job"
        return end | {"is_skipped": 1, "reason": f"it was to run after {which}, which has not succeeded"}
    if outcome.exit_code is None:
        return end | {"reason": outcome.note and plain(outcome.note.removeprefix(f"{job.title}: "))}
    has_failed = job.state is State.FAILED
    last_line = outcome.last_lines.strip().rpartition("\n")[2].strip()
    return end | {
        "reason": what_happened(outcome) if has_failed else outcome.note and plain(outcome.note),
        "error": shortened(last_line, _MAX_ERROR) if has_failed and last_line else None,
        "exit_code": outcome.exit_code,
        "seconds": outcome.seconds,
        "ended": outcome.started + (outcome.seconds or 0),
        "gpus": ",".join(outcome.gpus),
    }


def main(folder: Path, lock: int) -> None:
    with suppress(OSError):
        Path("/proc/self/comm").write_text(RUNNER)
    # Our jobs must not inherit what the shell that started us ignores or blocks. A signal just ends us.
    for number in (signal.SIGINT, signal.SIGQUIT, signal.SIGHUP, signal.SIGTERM, signal.SIGCHLD):
        signal.signal(number, signal.SIG_DFL)
    signal.pthread_sigmask(signal.SIG_SETMASK, [])
    _load_all_that_we_need()
    messages = Messages(_print)
    options = with_machine_settings(parse_options({}, Terms.COMMAND), messages.warn, strict=False)
    options.timeout = None  # Each job has its own.
    options.busy_mem = 0
    runner = Runner(Store(folder), Broker(options, messages, PATIENCE_FOR_A_GPU))
    runner.serve()
    os.close(lock)
    with suppress(StoreError):
        if (
            not runner.stopping and exists(folder) and Store(folder).unfinished()
        ):  # They came as we were leaving.
            runner_lock.ensure_runner(folder, options.lock_dir)


def _load_all_that_we_need() -> None:
    """Our environment may be deleted while we serve jobs from other ones."""
    fork_server.start()
    for module in ("humanfriendly", "..gpus.nvidia"):
        with suppress(ImportError, Refusal):
            import_module(module, __package__)


def _print(level: str, line: str) -> None:
    with suppress(OSError):
        os.write(2, f"{time.strftime('%F %T')} {line}\n".encode(errors="backslashreplace"))


if __name__ == "__main__":
    main(Path(sys.argv[1]), int(sys.argv[2]))
