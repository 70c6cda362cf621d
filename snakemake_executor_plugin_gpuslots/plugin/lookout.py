"""The thread that works while Snakemake's scheduler sleeps."""

import math
import threading
import time

from ..broker.broker import POLL_SECONDS, Broker
from ..ledger.mailbox import Mailbox
from .admission import Admission
from .bulletin import Bulletin
from .internals import Scheduler
from .runner import Runner
from .steering import Steering

_BULLETIN_SECONDS = 0.2


class Lookout:
    def __init__(self, admission: Admission, broker: Broker, runner: Runner, bulletin: Bulletin) -> None:
        self._admission = admission
        self._broker = broker
        self._bulletin = bulletin
        self._runner = runner
        self._mailbox = Mailbox(broker.ledger.directory, broker.me.run)
        self._closed = threading.Event()
        self._thread: threading.Thread | None = None
        self._published = -math.inf

    def start(self, scheduler: Scheduler) -> None:
        """Does nothing the second time."""
        if not self._thread:
            self._thread = threading.Thread(target=self._run, args=(scheduler,), daemon=True)
            self._thread.start()

    def close(self) -> None:
        self._closed.set()
        if self._thread:
            self._thread.join()
        self._mailbox.close()
        self._bulletin.close()

    def _run(self, scheduler: Scheduler) -> None:
        admission = self._admission
        steering = Steering(self._admission, self._broker, self._runner, scheduler)
        while not self._closed.wait(POLL_SECONDS):
            with admission.lock:
                answers = [(order, steering.obey(order)) for order in self._mailbox.orders()]
                if answers or time.monotonic() - self._published >= _BULLETIN_SECONDS:
                    self._publish(scheduler, changed=any(answer.done for _, answer in answers))
                for order, answer in answers:
                    self._mailbox.answer(order, answer)
                admission.wake_if_due(scheduler)
            # Outside the lock, since printing may wait for a paused reader.
            for order, answer in answers:
                self._bulletin.tell_of(order, answer)
            if not scheduler.stopping:
                self._bulletin.tell_time_left()

    def _publish(self, scheduler: Scheduler, changed: bool) -> None:
        admission = self._admission
        progress = self._admission.progress
        self._published = time.monotonic()
        self._broker.caps.follow()
        if changed or progress.for_time_left.is_left():  # time alone changes it too, as jobs run late
            with progress.for_time_left.spending():
                admission.refresh(scheduler)
                progress.foretell()
        self._bulletin.update(
            progress, sum(not job.runs_nothing for job in list(admission.admitted.values()))
        )
