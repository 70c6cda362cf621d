"""The process that serves a user's queue. plain_jobs/runner_lock.py starts it, and hands it the lock."""

import os
import signal
import sys
import threading
import time
from contextlib import suppress
from importlib import import_module
from pathlib import Path

from ..broker.broker import Broker
from ..engine.allowance import Allowance
from ..engine.loop import PATIENCE_FOR_A_GPU
from ..model.errors import Refusal
from ..model.messages import Messages
from ..model.names import RUNNER
from ..model.run import Kind
from ..model.terms import Terms
from ..processes.supervised import fork_server
from ..settings.machine_file import with_machine_settings
from ..settings.table import parse_options
from . import runner_lock
from .database import FILE, Damaged, StoreError
from .queue_front_end import QueueFrontEnd
from .store import Store


class Runner:
    """It keeps the queue's front end going for as long as there is work, and publishes its notes."""

    def __init__(self, queue: QueueFrontEnd, lock: int) -> None:
        self._queue = queue
        self._lock = lock
        self._notes = runner_lock.Notes()
        self._for_notes = Allowance(part=0.001)  # They cost as much as there are kinds of job.
        self._is_over = threading.Event()

    def serve(self) -> None:
        """The main thread waits here until nothing waits or runs, or the store has been moved away."""
        loop = self._queue.loop
        loop.start("queue", [], Kind.QUEUE, self._tick, self._queue.store.database.stamp)
        self._is_over.wait()
        if not loop.engine.attempts:
            loop.close(unstarted=lambda attempt: False)

    def _tick(self) -> None:
        queue = self._queue
        queue.loop.guarded(queue.catch_up)
        if self._for_notes.is_left():
            with self._for_notes.spending():
                queue.loop.guarded(self._publish)
        has_given_up = queue.stopping or isinstance(queue.trouble_with_store, Damaged)
        if queue.is_closed or (not queue.engine.attempts and (has_given_up or not queue.has_work)):
            queue.is_closed = True
            self._is_over.set()

    def _publish(self) -> None:
        broker = self._queue.engine.broker
        gpus = self._notes.gpus or (broker.machine.fingerprint() if broker.has_pool else None)
        notes = runner_lock.Notes(os.getpid(), gpus, self._queue.reasons(), self._queue.trouble)
        if notes != self._notes and not self._queue.is_closed:
            runner_lock.write_notes(self._lock, notes)
            self._notes = notes


def main(folder: str, lock: int) -> None:
    with suppress(OSError):
        Path("/proc/self/comm").write_text(RUNNER)
    # Our jobs must not inherit what the shell that started us ignores or blocks. A signal just ends us.
    for number in (signal.SIGINT, signal.SIGQUIT, signal.SIGHUP, signal.SIGTERM, signal.SIGCHLD):
        signal.signal(number, signal.SIG_DFL)
    signal.pthread_sigmask(signal.SIG_SETMASK, [])
    with suppress(OSError):  # Nor must its `taskset` decide how many threads they get.
        os.sched_setaffinity(0, range(os.sysconf("SC_NPROCESSORS_CONF")))
    _load_all_that_we_need()
    messages = Messages(_print)
    options = with_machine_settings(parse_options({}, Terms.COMMAND), messages.warn, strict=False)
    options.timeout = None  # Each job has its own.
    options.busy_mem = 0
    queue = QueueFrontEnd(Store(folder), Broker(options, messages, PATIENCE_FOR_A_GPU))
    Runner(queue, lock).serve()
    os.close(lock)
    with suppress(StoreError):
        # Jobs may have come as we were leaving.
        if not queue.stopping and os.path.exists(f"{folder}/{FILE}") and Store(folder).unfinished():
            runner_lock.ensure_runner(folder, options.lock_dir)


def _load_all_that_we_need() -> None:
    """Our environment may be deleted while we serve jobs from other ones."""
    fork_server.start()
    with suppress(ImportError, Refusal):
        import_module("..gpus.nvidia", __package__)


def _print(level: str, line: str) -> None:
    with suppress(OSError):
        os.write(2, f"{time.strftime('%F %T')} {line}\n".encode(errors="backslashreplace"))


if __name__ == "__main__":
    main(sys.argv[1], int(sys.argv[2]))
