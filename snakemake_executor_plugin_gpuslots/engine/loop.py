"""The engine's thread: it handles what other threads hand it, and does the chores in between."""

import math
import os
import signal
import threading
import time
import traceback
from collections.abc import Callable, Collection, Sequence
from contextlib import suppress
from functools import partial

from msgspec.structs import replace

from ..broker.broker import Broker
from ..broker.rounds import POLL_SECONDS
from ..history.file import History
from ..ledger.mailbox import Mailbox
from ..ledger.runs import directory_key
from ..model.gpu import in_words
from ..model.job import Grant, Job, State
from ..model.lease import MAX_LABEL
from ..model.run import Kind
from ..model.text import shortened, size
from ..processes.end_file import EndFile
from ..processes.supervised import room_for_jobs
from .attempt import Attempt, Logs
from .bulletin import Bulletin
from .engine import Engine
from .front_end import FrontEnd
from .inbox import Inbox
from .journal import Journal
from .monitor import Monitor
from .oversight import Oversight
from .steering import Steering

# We wait so many seconds for a GPU that hangs at a run's start, or it is left out for the whole run.
PATIENCE_FOR_A_GPU = 60

_BULLETIN_SECONDS = 0.2
_DOZING_SECONDS = 2  # A run that may doze still does its chores this often, or its ticket would go stale.
_START_SECONDS = 1  # For this long, the forecast gives way to a job that is about to start.
_SIGNAL_SECONDS = 2  # Ctrl-C reaches the jobs too, so one may die of it this long before we hear of it.
_DIED_OF_TERMINAL = (128 + signal.SIGINT, 128 + signal.SIGHUP)

# Such a function does a job, and starts its processes through the function that it is given.
Body = Callable[[Callable[..., object]], object]


class NotItsFault(Exception):
    """An attempt was stopped, or will run again for free. All that is to be said of it has been."""


class Loop:
    """Puts one run's parts together. A front end makes one, and its threads call the public methods."""

    def __init__(self, front_end: FrontEnd, broker: Broker, history: History | None, most_jobs: int) -> None:
        self.inbox = Inbox()
        self.has_failed = False  # An error of ours has stopped the run.
        self._broker = broker
        self.journal = Journal(broker, history)
        self.engine = Engine(front_end, broker, self.journal, room_for_jobs(most_jobs))
        self.bulletin = Bulletin(self.engine, self.journal)
        self.steering = Steering(self.engine)
        self._oversight = Oversight(self.engine, self.journal)
        self._monitor = Monitor(broker, self.inbox, self._oversight)
        self._mailbox = Mailbox(broker.ledger.directory, broker.me.run)
        self._thread = threading.Thread(target=self._serve, name="gpuslots engine", daemon=True)
        self._is_closed = False
        self._ignores_hangup = False  # Our jobs do, since we send them INT when the terminal closes.
        self._first_hangup = threading.Lock()
        self._has_sent_int = False  # We have sent one to our process group, and so to ourselves.
        self._last_chores = 0.0
        self._last_news = 0.0
        self._stamps: object = None
        self._next_bulletin = 0.0

    def start(
        self,
        name: str,
        directories: Sequence[str],
        kind: Kind = Kind.WORKFLOW,
        own_chore: Callable[[], None] = lambda: None,
        own_stamp: Callable[[], object] | None = None,
    ) -> None:
        """Start the engine's thread, which often does `own_chore`. Steering in `directories` means this run.

        A run that has an `own_stamp` dozes while nothing happens, and neither that nor the ledger changes.
        """
        self.bulletin.run.name = name[:MAX_LABEL]
        self.bulletin.run.kind = kind
        self.bulletin.run.directories = list(filter(None, map(directory_key, directories)))
        self.steering.directories = list(map(os.path.realpath, directories))
        self._own_chore = own_chore
        self._own_stamp = own_stamp
        self.inbox.post(self._learn_history)
        self._thread.start()
        if self.journal.checkouts:
            self.journal.checkouts.start()

    def take_over_hangups(self) -> None:
        """A terminal that closes sends HUP to our jobs too. They must outlive that to get our INT."""
        self._ignores_hangup = _has_terminal()

    def interrupt(self, number: int) -> bool:
        """The handler of INT and HUP calls this. It returns True for the first of them."""
        if number == signal.SIGINT and self._has_sent_int:
            self._has_sent_int = False
            return False
        # Both the shell and the kernel may send a hangup, and one handler may interrupt the other.
        if number == signal.SIGHUP and (
            self.engine.interrupts or not self._first_hangup.acquire(blocking=False)
        ):
            return False
        self.engine.interrupt()
        if number == signal.SIGHUP and self._ignores_hangup:
            self._has_sent_int = True
            os.killpg(0, signal.SIGINT)
        return self.engine.interrupts == 1

    def run(self, attempt: Attempt, body: Body, logs: Logs, end_file: EndFile | None) -> None:
        """A worker thread calls this. It raises what the body raises, or NotItsFault."""
        if not attempt.claim():
            raise NotItsFault
        error = None
        try:
            self._open(attempt, logs, end_file)
            body(partial(attempt.start, ignores_hangup=self._ignores_hangup))
        except BaseException as raised:
            error = raised
        attempt.finish(failed=error is not None, error=error)
        if attempt.watch:
            self.inbox.post(self._monitor.remove, attempt.watch)
        may_be_ctrl_c = attempt.outcome.exit_code in _DIED_OF_TERMINAL and not attempt.stopped_for
        if may_be_ctrl_c and not attempt.job.spec.starts_once:  # A `gpuslots run` takes its own signals.
            _await(lambda: self.engine.interrupts, _SIGNAL_SECONDS)
        if not self.inbox.call(self.engine.ended, attempt):
            raise NotItsFault
        if error:
            raise error

    def dismiss(self, jobs: Collection[Job], succeeded: bool) -> None:
        """End what still runs of these jobs, and wait until it has."""
        if _any_runs(jobs):
            self.inbox.call(self.engine.dismiss, jobs, succeeded)
            _await(lambda: not _any_runs(jobs))

    def close(self, unstarted: Callable[[Attempt], bool]) -> None:
        """Wait for the running jobs, and end the run. It may be called again after a KeyboardInterrupt.

        `unstarted` tells the attempts that no worker will take up.
        """
        if not self._thread.is_alive():
            return
        attempts = self.inbox.call(self._stop_waiting)
        self.inbox.call(self.engine.dismiss, [attempt.job for attempt in attempts if unstarted(attempt)])
        _await(lambda: not _any_runs([attempt.job for attempt in attempts]))
        self.inbox.post(self._close)
        self._thread.join()

    def guarded(self, step: Callable[..., object], *arguments: object) -> None:
        """Any thread may call it. An error of ours in `step` stops the run, and ends no thread in silence."""
        try:
            step(*arguments)
        except Exception as error:
            self.inbox.post(self._fail, error)

    def _open(self, attempt: Attempt, logs: Logs, end_file: EndFile | None) -> None:
        attempt.open(logs, end_file)
        if self.journal.checkouts and attempt.outcome.origin:
            self.journal.checkouts.note_start(attempt.job.code_directory, attempt.outcome.started)
        if attempt.watch:  # The monitor's thread must inherit the signal mask of the engine's.
            self.inbox.post(self._monitor.add, attempt.watch)
        if attempt.grant:
            self._broker.messages.say(
                f"{attempt.job.label} starts on {self._where(attempt.job, attempt.grant)}"
            )
        if attempt.grant or attempt.outcome.log:
            self.inbox.post(self.journal.started, replace(attempt.outcome))

    def _where(self, job: Job, grant: Grant) -> str:
        if job.spec.starts_once:  # The user has just typed the rest.
            return f"{'pretend ' if self._broker.machine.pretend else ''}{in_words(grant.gpus)}"
        share = f", with {grant.lease.declared or size(grant.share_mib)} of it" if grant.share_mib else ""
        command = f": {shortened(job.command, 200)}" if job.command else ""
        return f"{in_words(grant.gpus)}{share}{command}"

    # The rest runs in the engine's thread.

    def _serve(self) -> None:
        pause = 0.0
        while not self._is_closed:
            for event in self.inbox.take(max(self.engine.rounds.pause, pause / 10)):
                self.guarded(event)
                self._last_news = time.monotonic()
            pause = self._pause_between_chores()
            if not self._is_closed and time.monotonic() >= self._last_chores + pause:
                self._last_chores = time.monotonic()
                self._do_chores()

    def _do_chores(self) -> None:
        self.guarded(self._own_chore)
        self.guarded(self._obey_orders)
        self.guarded(self._oversight.give_way)
        self.guarded(self.engine.review)
        self.guarded(self._publish)

    def _pause_between_chores(self) -> float:
        """The longer nothing has happened, the longer a run that may doze pauses."""
        if not self._own_stamp:
            return POLL_SECONDS / 2
        stamps = self._own_stamp(), self._broker.ledger.directory.stamp()
        if stamps != self._stamps:
            self._stamps = stamps
            self._last_news = time.monotonic()
        return max(POLL_SECONDS / 2, min((time.monotonic() - self._last_news) / 10, _DOZING_SECONDS))

    def _fail(self, error: BaseException) -> None:
        if self.has_failed:
            return
        self.has_failed = True
        self.engine.front_end.stop()
        details = "".join(traceback.format_exception(error)).rstrip()
        self._broker.messages.error(
            f"an error of ours stops this run. Running jobs finish, and no others start. "
            f"Please report it:\n{details}"
        )

    def _learn_history(self) -> None:
        for run in self.journal.history.runs(time.time()) if self.journal.history else ():
            self.engine.progress.forecast.estimates.learn_run(run.jobs, run.begin)
            for outcome in run.jobs:
                self.engine.strays.learn(outcome)

    def _obey_orders(self) -> None:
        for order in self._mailbox.orders():
            answer = self.steering.obey(order)
            self.bulletin.publish()  # This comes first, so that `status` agrees with the answer.
            self._mailbox.answer(order, answer)
            if answer.done:
                self.bulletin.tell_of(order, answer)
                self.engine.progress.hurry()
                self._next_bulletin = 0

    def _publish(self) -> None:
        if time.monotonic() < self._next_bulletin:
            return
        self._broker.caps.follow()
        self._oversight.watch_for_hangs()
        starting = (own for own in self.engine.attempts.values() if own.is_starting)
        if self._broker.pool_size and not any(attempt.seconds < _START_SECONDS for attempt in starting):
            self.engine.progress.catch_up()
        self.bulletin.publish()
        if not self.engine.stopping:
            self.bulletin.tell_time_left()
        self._next_bulletin = time.monotonic() + _BULLETIN_SECONDS

    def _stop_waiting(self) -> list[Attempt]:
        self.engine.stop_waiting()
        return list(self.engine.attempts.values())

    def _close(self) -> None:
        self._is_closed = True
        self.engine.close()
        self._mailbox.close()
        self.bulletin.close()
        self._monitor.close()
        self.journal.tell_of_leftovers()
        self._broker.ledger.close()
        if self.journal.checkouts:
            self.journal.checkouts.close()
        self.journal.end()


def _has_terminal() -> bool:
    with suppress(OSError), open("/dev/tty", "rb", buffering=0):
        return True
    return False


def _any_runs(jobs: Collection[Job]) -> bool:
    return any(job.state is State.RUNNING for job in jobs)


def _await(condition: Callable[[], object], seconds: float = math.inf) -> None:
    """We wake often, since only then does Python handle a Ctrl-C that Linux gave to another thread."""
    deadline = time.monotonic() + seconds
    while not condition() and time.monotonic() < deadline:
        time.sleep(0.02)
