"""The engine's thread: it handles what other threads hand it, and does the chores in between."""

import os
import signal
import threading
import time
import traceback
from collections.abc import Callable, Collection
from contextlib import suppress

from msgspec.structs import replace

from ..broker.broker import POLL_SECONDS, Broker
from ..gpus.monitor import Monitor
from ..history.file import History
from ..ledger.mailbox import Mailbox
from ..model.gpu import in_words
from ..model.job import Job, State
from ..model.text import shortened, size
from ..processes.supervised import room_for_jobs
from .attempt import Attempt, Logs
from .bulletin import Bulletin
from .engine import Engine, FrontEnd
from .inbox import Inbox
from .journal import Journal
from .steering import Steering

PATIENCE_FOR_A_GPU = 60  # seconds, if one hangs when a run starts: it would be left out for the whole run

_BULLETIN_SECONDS = 0.2
_START_SECONDS = 1  # for which the forecast gives way to a job that is about to start
_DIED_OF_TERMINAL = (128 + signal.SIGINT, 128 + signal.SIGHUP)

Body = Callable[[Callable[..., object]], object]  # does a job, and starts its processes by the given function


class NotItsFault(Exception):
    """An attempt was stopped, or will run again for free. All that is to be said of it has been."""


class Loop:
    """Puts one run's parts together. The public methods are for the front end's threads."""

    def __init__(self, front_end: FrontEnd, broker: Broker, history: History, most_jobs: int) -> None:
        self.inbox = Inbox()
        self.has_failed = False  # by an error of ours
        self._broker = broker
        self.journal = Journal(broker, history)
        self._monitor = Monitor(broker.messages, on_error=lambda error: self.inbox.post(self._fail, error))
        self.engine = Engine(front_end, broker, self.journal, self._monitor, room_for_jobs(most_jobs))
        self.bulletin = Bulletin(self.engine, self.journal)
        self._steering = Steering(self.engine)
        self._mailbox = Mailbox(broker.ledger.directory, broker.me.run)
        self._thread = threading.Thread(target=self._serve, name="gpuslots engine", daemon=True)
        self._is_closed = False
        self._has_sent_int = False  # to our process group, and so to ourselves
        self._next_bulletin = 0.0

    def start(self, own_chore: Callable[[], None] = lambda: None) -> None:
        """The front end's `own_chore` is done in the engine's thread, many times a second."""
        self._own_chore = own_chore
        self.inbox.post(self._learn_history)
        self._thread.start()

    def take_over_hangups(self) -> None:
        """A terminal that closes sends HUP to our jobs too. They must outlive that to get our INT."""
        self.engine.launcher.ignores_hangup = _has_terminal()

    def interrupt(self, number: int) -> bool:
        """For the handler of INT and HUP. True for the first of them."""
        launcher = self.engine.launcher
        # Both the shell and the kernel may send a hangup, which must not cut the jobs' grace short.
        if number == signal.SIGHUP and launcher.interrupts:
            return False
        if number == signal.SIGINT and self._has_sent_int:
            self._has_sent_int = False
            return False
        launcher.interrupt()
        if number == signal.SIGHUP and launcher.ignores_hangup:
            self._has_sent_int = True
            os.killpg(0, signal.SIGINT)
        return launcher.interrupts == 1

    def run(self, attempt: Attempt, body: Body, logs: Logs) -> None:
        """In a worker thread. Raises what the body raises, or NotItsFault."""
        if not attempt.claim():
            raise NotItsFault
        error = None
        try:
            self._open(attempt, logs)
            body(attempt.start)
        except BaseException as raised:
            error = raised
        attempt.finish(failed=error is not None, error=error)
        if attempt.outcome.exit_code in _DIED_OF_TERMINAL and not attempt.stopped_for:
            # Perhaps a moment before we hear of it.
            self.engine.launcher.await_interrupt()
        if not self.inbox.call(self.engine.ended, attempt):
            raise NotItsFault
        if error:
            raise error

    def dismiss(self, jobs: Collection[Job], succeeded: bool) -> None:
        """Returns once they have all ended."""
        if _any_runs(jobs):
            self.inbox.call(self.engine.dismiss, jobs, succeeded)
            _await(jobs)

    def close(self, unstarted: Callable[[Attempt], bool]) -> None:
        """Wait for the running jobs, and end the run. It may be called again after a KeyboardInterrupt.

        `unstarted` tells the attempts that no worker will take up.
        """
        if not self._thread.is_alive():
            return
        attempts = self.inbox.call(self._stop_waiting)
        self.inbox.call(self.engine.dismiss, [attempt.job for attempt in attempts if unstarted(attempt)])
        if self.engine.launcher.interrupts:
            self.engine.launcher.end_the_rest()
        _await([attempt.job for attempt in attempts])
        self.inbox.post(self._close)
        self._thread.join()

    def guarded(self, step: Callable[..., object], *arguments: object) -> None:
        """For any thread: an error of ours in `step` stops the run, and never ends the thread in silence."""
        try:
            step(*arguments)
        except Exception as error:
            self.inbox.post(self._fail, error)

    def _open(self, attempt: Attempt, logs: Logs) -> None:
        attempt.open(logs, self.journal.history.folder)
        if grant := attempt.grant:
            share = f", with {grant.lease.declared or size(grant.share_mib)} of it" if grant.share_mib else ""
            command = f": {shortened(attempt.job.command, 200)}" if attempt.job.command else ""
            self._broker.messages.say(f"{attempt.job.label} starts on {in_words(grant.gpus)}{share}{command}")
        if attempt.grant or attempt.outcome.log:
            self.inbox.post(self.journal.started, replace(attempt.outcome))

    # The rest runs in the engine's thread.

    def _serve(self) -> None:
        while not self._is_closed:
            for event in self.inbox.take(POLL_SECONDS):
                self.guarded(event)
            self.guarded(self._own_chore)
            # A run with no GPU job leaves the ledger alone.
            if self._broker.pool_size and not self._is_closed:
                for chore in (self._obey_orders, self.engine.give_way, self.engine.review, self._publish):
                    self.guarded(chore)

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
        for run in self.journal.history.runs(time.time()):
            self.engine.progress.forecast.estimates.learn_run(run.jobs, run.begin)

    def _obey_orders(self) -> None:
        for order in self._mailbox.orders():
            answer = self._steering.obey(order)
            self.bulletin.publish()  # first, so that `status` agrees with the answer
            self._mailbox.answer(order, answer)
            if answer.done:
                self.bulletin.tell_of(order, answer)
                self.engine.progress.hurry()
                self._next_bulletin = 0

    def _publish(self) -> None:
        self._monitor.start(self._broker.machine)
        if time.monotonic() < self._next_bulletin:
            return
        self._broker.caps.follow()
        if not any(attempt.is_starting(_START_SECONDS) for attempt in self.engine.attempts.values()):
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
        self._broker.close()
        self.journal.end()


def _has_terminal() -> bool:
    with suppress(OSError), open("/dev/tty", "rb", buffering=0):
        return True
    return False


def _any_runs(jobs: Collection[Job]) -> bool:
    return any(job.state is State.RUNNING for job in jobs)


def _await(jobs: Collection[Job]) -> None:
    """In short sleeps. Linux may hand Ctrl-C to another thread, and Python handles it only when we wake."""
    while _any_runs(jobs):
        time.sleep(0.02)
