"""The process that serves a user's queue. plain_jobs/presence.py starts it, with the lock already taken."""

import hashlib
import os
import signal
import sys
import threading
import time
from collections import deque
from contextlib import suppress
from pathlib import Path

from ..broker.broker import Broker
from ..engine.attempt import Attempt
from ..engine.engine import Offer, Sequel
from ..engine.loop import PATIENCE_FOR_A_GPU
from ..gpus.backend import SILENCE_SECONDS
from ..gpus.owners import RUNNER
from ..history.file import History
from ..model.arguments import among, script_of
from ..model.errors import Refusal
from ..model.job import Job, Outcome, Spec, State
from ..model.messages import Messages
from ..model.request import Request
from ..model.terms import Terms
from ..planning.queue import Rank
from ..processes.hook import tell_of_failure
from ..processes.nesting import ATTEMPT, SUBMITTED_JOB
from ..processes.trace import Trace
from ..report.words import what_happened
from ..settings.machine_file import with_machine_settings
from ..settings.table import parse_options
from . import orphans, presence
from .front_end import Command, CommandFrontEnd
from .presence import Presence, kind_of
from .store import Store, StoreError
from .submission import End, Submission, Submitted, Wish

MOST_WITHOUT_GPUS = 16  # jobs at once
_WITHOUT_GPUS = "jobs without GPUs"
_MOST_JOBS = 512  # at once, for the limit on open files
_RETRY_SECONDS = 1  # when the store, the ledger or the driver cannot be used
_PRESENCE_SECONDS = 0.25
_TIDY_SECONDS = 3600


class Runner(CommandFrontEnd):
    """The store is the truth. This keeps the engine in step with it, and writes down what the engine does.

    A job's `handle` is its row, as we last read it.
    """

    def __init__(self, store: Store, broker: Broker) -> None:
        broker.me.run = store.run
        super().__init__(broker, History(store.folder, broker.messages), _MOST_JOBS)
        self.engine.capacity = {_WITHOUT_GPUS: MOST_WITHOUT_GPUS}
        self._store = store
        self._broker = broker
        self._revision = -1  # up to which we have followed the store
        self._jobs: dict[int, Job] = {}  # by id
        self._kinds: dict[str, dict[Job, None]] = {}  # the same, by `kind_of`
        self._requests: dict[str, Request] = {}  # resolved, by kind
        self._traces: dict[int, Trace] = {}
        self._orphans: dict[int, Submitted] = {}  # that an earlier runner has started
        self._deferred: dict[int, Submitted] = {}  # until the ledger and the driver can be used
        self._unwritten: deque[tuple[int, End]] = deque()
        self._trouble: tuple[str, float] | None = None  # with the store, the ledger or the driver, and since
        self._next_try = 0.0
        self._needs_round = False
        self._presence = Presence()
        self._next_presence = 0.0
        self._next_tidy = 0.0
        self._is_over = threading.Event()

    @property
    def has_given_up(self) -> bool:
        """After an error of ours, or minutes without its store."""
        return self.stopping or (self._has_lasted() and not self._deferred)

    def serve(self) -> None:
        """In the main thread, until nothing waits or runs."""
        self.loop.bulletin.introduce("queue", [])
        self.loop.start(own_chore=self._tick)
        self._is_over.wait()
        self.loop.close(unstarted=lambda attempt: False)

    # For the engine

    def next_round(self) -> None:
        self._needs_round = True
        self._catch_up()

    def prepare(self, attempt: Attempt) -> Command | None:
        """Its start is written down first, so that no later runner can start it again."""
        job: Submitted = attempt.job.handle
        trace = Trace(self._store.trace(job.id, job.attempts + 1))
        try:
            environment = self._store.environment(job)
            trace.remove()  # of a runner that was killed before it could write the start down
            trace.begin()
            if self._store.start(job, attempt.outcome.gpus):
                self._traces[job.id] = trace
                return self._command(job, environment, trace)
        except (StoreError, OSError) as error:
            self.loop.inbox.post(self._note_trouble, error)
        trace.remove()
        return None

    def judge(self, attempt: Attempt, exited_well: bool) -> bool:
        return exited_well

    def may_retry(self, attempt: Attempt) -> bool:
        job: Submitted = attempt.job.handle
        return not attempt.was_opened or job.retries_spent < job.submission.retries

    def returned(self, attempt: Attempt, sequel: Sequel) -> None:
        spends_retry = sequel is Sequel.RETRY and attempt.was_opened
        self._unwritten.append((attempt.job.handle.id, End(State.WAITING, spends_retry=spends_retry)))

    def settled(self, job: Job, outcome: Outcome | None) -> None:
        row: Submitted = job.handle
        del self._jobs[row.id]
        del self._kinds[kind_of(row.submission)][job]
        if not row.state.is_final and not self._is_over.is_set():
            self._unwritten.append((row.id, _end_of(job, outcome)))

    # Following the store

    def _tick(self) -> None:
        if not self._is_over.is_set():
            self.loop.guarded(self._look_around)
            self._end_if_idle()

    def _look_around(self) -> None:
        now = time.monotonic()
        for job in list(self._orphans.values()):
            if end := orphans.end_of(job, self._store):
                del self._orphans[job.id]
                self._traces[job.id] = orphans.trace_of(job, self._store)
                self._unwritten.append((job.id, end))
        self._catch_up()
        if now >= self._next_presence:
            self._next_presence = now + _PRESENCE_SECONDS
            self._publish()

    def _end_if_idle(self) -> None:
        has_work = self._jobs or self._orphans or self._deferred or self._unwritten or self._trouble
        if not self.engine.attempts and (not has_work or self.has_given_up):
            self._is_over.set()

    def _catch_up(self) -> None:
        """Write down what has happened, take in what the commands have changed, and start what can start."""
        if time.monotonic() < self._next_try or self._is_over.is_set():
            return
        try:
            self._write()
            self._follow()
        except StoreError as error:
            self._note_trouble(error)
            return
        if self._needs_round:
            self._needs_round = False
            super().next_round()

    def _write(self) -> None:
        while self._unwritten:
            number, end = self._unwritten[0]
            job = self._store.finish(number, end)
            self._unwritten.popleft()
            if trace := self._traces.pop(number, None):
                trace.remove()
            if job and job.state is State.FAILED:
                self._tell_of_failure(job)
        if time.monotonic() >= self._next_tidy:
            self._next_tidy = time.monotonic() + _TIDY_SECONDS
            self._store.forget_old_jobs()

    def _follow(self) -> None:
        revision = self._store.revision
        if revision == self._revision and not self._trouble:
            return
        changed = (
            self._store.unfinished() if self._revision < 0 else self._store.changed_since(self._revision)
        )
        self._broker.set_limit(self._store.limit)
        self._revision = revision
        self._needs_round = True
        rows = self._deferred | {row.id: row for row in changed}
        self._deferred = {}
        self.engine.offer(list(filter(None, map(self._take_in, rows.values()))))
        if not self._deferred:
            self._trouble = None

    def _take_in(self, row: Submitted) -> Offer | None:
        job = self._jobs.get(row.id)
        if job and job.state in (State.RUNNING, State.ENDED):
            self._pass_on_wish(job, row)
        elif job and row.state.is_final:
            job.handle = row
            self.engine.cancel([job])
        elif row.state is State.WAITING:
            return self._offer(row, job)
        elif row.state is State.RUNNING and not job:
            self._orphans[row.id] = row
            orphans.pass_on_wish(row, self._store)
        return None

    def _pass_on_wish(self, job: Job, row: Submitted) -> None:
        if row.wish is Wish.REQUEUE:
            self.engine.requeue([job])
        elif row.wish:
            self.engine.cancel([job])
        if row.wish is Wish.KILL:
            self.engine.attempts[job].kill()

    def _offer(self, row: Submitted, job: Job | None) -> Offer | None:
        if job:
            self.engine.withdraw([job])  # to give it its new priority
        elif job := self._new_job(row):
            self._jobs[row.id] = job
            self._kinds.setdefault(kind_of(row.submission), {})[job] = None
        else:
            return None
        job.handle = row
        needs = () if job.spec.request else ((_WITHOUT_GPUS, 1),)
        return Offer({job: job.spec}, needs, Rank(row.priority, serial=-row.id))

    def _new_job(self, row: Submitted) -> Job | None:
        asked = row.submission
        if asked.request and not self._can_use_gpus(asked):
            self._defer(row)
            return None
        try:
            request = self._resolved(asked)
        except Refusal as refusal:
            self._unwritten.append((row.id, End(State.FAILED, f"cannot run: {refusal}")))
            return None
        return _job_of(row, request)

    def _resolved(self, asked: Submission) -> Request | None:
        kind = kind_of(asked)
        if asked.request and kind not in self._requests:
            self._requests[kind] = self._broker.resolve(asked.request, asked.visible)
        return self._requests.get(kind)

    # When something that we need is out of order

    def _can_use_gpus(self, asked: Submission) -> bool:
        if self._broker.has_pool:
            return True
        if time.monotonic() < self._next_try:
            return False
        self._broker.options.fallback_gpus = asked.fallback_gpus
        try:
            return bool(self._broker.pool)
        except Refusal as refusal:
            self._note_trouble(refusal)
            return False

    def _defer(self, row: Submitted) -> None:
        if self._trouble and self._has_lasted():
            self._unwritten.append((row.id, End(State.FAILED, f"cannot run: {self._trouble[0]}")))
        else:
            self._deferred[row.id] = row

    def _note_trouble(self, error: Exception) -> None:
        now = time.monotonic()
        self._broker.messages.warn(str(error))
        self._trouble = str(error), self._trouble[1] if self._trouble else now
        self._next_try = now + _RETRY_SECONDS

    def _has_lasted(self) -> bool:
        return self._trouble is not None and time.monotonic() - self._trouble[1] > SILENCE_SECONDS

    # Telling others

    def _publish(self) -> None:
        self._kinds = {kind: jobs for kind, jobs in self._kinds.items() if jobs}
        reasons = {kind: why for kind, jobs in self._kinds.items() if (why := self._reason(jobs))}
        if self._trouble:
            reasons = {"": self._trouble[0]}
        gpus = presence.gpus_seen(self._broker.machine) if self._broker.has_pool else None
        if (now := Presence(os.getpid(), gpus, reasons)) != self._presence:
            self._presence = now
            presence.publish(self._store.folder, now)

    def _reason(self, jobs: dict[Job, None]) -> str | None:
        job = next((job for job in jobs if job.state is State.WAITING), None)
        if job and not job.spec.request:
            return f"at most {MOST_WITHOUT_GPUS} jobs with --gpus 0 run at once"
        return self._broker.waitlist.reason(self.engine.tasks[job]) if job else None

    def _tell_of_failure(self, job: Submitted) -> None:
        asked = job.submission
        if asked.on_fail:
            tell_of_failure(
                asked.on_fail,
                asked.name,
                job.exit_code,
                self._store.log(job.id, asked),
                self._store.environment(job),
                asked.directory if os.path.isdir(asked.directory) else None,
                self._broker.messages,
            )

    def _command(self, job: Submitted, environment: dict[str, str], trace: Trace) -> Command:
        asked = job.submission
        ours = {SUBMITTED_JOB: str(job.id), ATTEMPT: str(job.attempts + 1)}
        options = {
            "overrides": asked.assignments,
            "executable": asked.program,
            "cwd": asked.directory,
            "umask": asked.umask,
            "own_session": True,
            "stops_as_by_ctrl_c": not asked.request,
        }
        return Command(asked.command, environment | ours, self._store.log(job.id, asked), trace, options)


def _job_of(row: Submitted, request: Request | None) -> Job:
    asked = row.submission
    spec = Spec(
        request,
        auto=asked.auto,
        runtime=asked.runtime and asked.runtime / 60,
        time_limit=asked.time_limit,
        timeout=asked.timeout,
        grace=asked.grace,
        preemptible=asked.preemptible,
        command=asked.as_typed,
        in_order=True,
        first_come=True,
    )
    # Jobs are estimated by their directory and program, and by their options as wildcards.
    where = hashlib.sha256(os.fsencode(asked.directory)).hexdigest()[:6]
    options = asked.options
    return Job(
        f"{script_of(asked.command)}#{where}",
        among(options, options),
        spec,
        command=spec.command,
        public_label=asked.name,
        title=row.title,
        starts=row.attempts,
    )


def _end_of(job: Job, outcome: Outcome | None) -> End:
    if not outcome:
        return End(job.state)
    reason = None
    if job.state is State.FAILED:
        reason = outcome.note if outcome.seconds is None else what_happened(outcome)
    return End(
        job.state, reason and reason.removeprefix(f"{job.title}: "), outcome.exit_code, outcome.seconds
    )


def main(folder: Path, lock: int) -> None:
    with suppress(OSError):
        Path("/proc/self/comm").write_text(RUNNER)
    # Whatever the shell that started us ignores or blocks, our jobs must not. A signal just ends us.
    for number in (signal.SIGINT, signal.SIGQUIT, signal.SIGHUP, signal.SIGTERM, signal.SIGCHLD):
        signal.signal(number, signal.SIG_DFL)
    signal.pthread_sigmask(signal.SIG_SETMASK, [])
    messages = Messages(_print)
    options = with_machine_settings(parse_options({}, Terms.COMMAND), messages.warn, strict=False)
    options.timeout = None  # each job has its own
    store = Store(folder)
    runner = Runner(store, Broker(options, messages, PATIENCE_FOR_A_GPU))
    runner.serve()
    os.close(lock)
    if not runner.has_given_up and store.has_unfinished():  # submitted as we were leaving
        presence.ensure_runner(folder, options.lock_dir)


def _print(level: str, line: str) -> None:
    with suppress(OSError):
        os.write(2, f"{time.strftime('%F %T')} {line}\n".encode(errors="backslashreplace"))


if __name__ == "__main__":
    main(Path(sys.argv[1]), int(sys.argv[2]))
