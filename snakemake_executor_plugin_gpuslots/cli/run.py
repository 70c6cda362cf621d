"""`gpuslots run`: lease GPUs for any command."""

import os
from argparse import Namespace
from contextlib import closing
from functools import partial

from msgspec.structs import replace

from ..broker.broker import Broker
from ..broker.line import Line
from ..engine.attempt import Attempt
from ..gpus.monitor import Monitor
from ..ledger.mailbox import Mailbox
from ..model.arguments import script_of
from ..model.errors import Refusal, about
from ..model.gpu import in_words, labels
from ..model.job import Job, Spec
from ..model.lease import MAX_LABEL
from ..model.request import Request
from ..model.steering import Answer, Order
from ..model.text import duration, plain
from ..planning.queue import Task
from ..processes.launcher import Launcher
from ..processes.nesting import inherited_grace
from ..settings.table import Options
from . import STARTED, messages
from .asking import all_of, assignment, cannot_start, command_in, count_of, request_for, seconds_of, wants_all
from .children import Children, is_a_kernel

TIMED_OUT = 124  # as timeout(1)
CANCELLED = 143  # as for TERM


class _Orders:
    """What a single command makes of steering."""

    def __init__(self, broker: Broker, job: Job) -> None:
        self.cancelled = False
        self._broker = broker
        self._job = job
        self._mailbox = Mailbox(broker.ledger.directory, broker.me.run)

    def have_cancelled(self) -> bool:
        for order in self._mailbox.orders():
            self._mailbox.answer(order, self._obey(order))
        return self.cancelled

    def close(self) -> None:
        self._mailbox.close()

    def _obey(self, order: Order) -> Answer:
        label = self._job.label
        if order.command != "cancel" or plain(" ".join(order.words))[:MAX_LABEL] != label[:MAX_LABEL]:
            return Answer(error=f"it is one command, and takes only `gpuslots cancel {label}`.")
        self.cancelled = True
        if self._job in self._broker.held:
            return Answer([f"Ending {label}."])
        return Answer([f"Dropped {label}, which was waiting."])


def main(arguments: Namespace, options: Options) -> int:
    command = command_in(arguments.command, "run")
    overrides = dict(map(assignment, arguments.env))
    broker = Broker(options, messages)
    # Never an argument: others can read the ledger, and arguments hold tokens.
    label = arguments.label or script_of(command)
    request = _request(arguments, broker)
    seconds = seconds_of(arguments.runtime)
    if code := cannot_start(command[0], {**os.environ, **overrides}):
        return code
    with about(f"{plain(label)} cannot run"):
        request = broker.resolve(request)
    grace = inherited_grace(os.environ) if arguments.grace is None else None
    spec = Spec(
        request,
        time_limit=options.time_limit,
        grace=options.grace if grace is None else grace,
        command=" ".join(command),
    )
    job = Job(label, spec=spec)
    with closing(_Orders(broker, job)) as orders:
        _wait_for(broker, Task([job], seconds=seconds), orders)
        code = _run(command, overrides, job, broker, orders) if job in broker.held else TIMED_OUT
    if orders.cancelled:
        messages.error(f"{job.label} was cancelled.")
        return CANCELLED
    return code


def _wait_for(broker: Broker, task: Task, orders: _Orders) -> None:
    line = Line(broker, task, STARTED)
    try:
        while not orders.have_cancelled() and not line.step():
            if why := broker.waitlist.timed_out().get(task):
                messages.error(why)
                return
            line.sleep()
    finally:
        broker.withdraw()


def _run(command: list[str], overrides: dict[str, str], job: Job, broker: Broker, orders: _Orders) -> int:
    children = Children(is_a_kernel(command))
    monitor = Monitor(messages)
    attempt = Attempt(job, broker, Launcher(), monitor)
    attempt.open()
    where = in_words(broker.held[job].grant.gpus)
    messages.say(f"{job.label} starts on {f'pretend {where}' if broker.machine.pretend else where}")
    try:
        child = children.start(
            command, partial(attempt.start, overrides=overrides, copied=(), is_only_command=True)
        )
    except Refusal:
        attempt.finish(failed=True)
        raise
    # After an error of ours from here on, the command lives on, and its supervisor keeps the lease.
    monitor.start(broker.machine)

    def is_cancelled() -> bool:
        attempt.tell_if_stopping()
        return orders.have_cancelled()

    code, _ = children.wait(is_cancelled)
    attempt.finish(failed=code != 0)
    if child.timed_out:
        messages.error(f"{job.label} was ended at its time limit of {duration(job.spec.time_limit or 0)}.")
        return TIMED_OUT
    if child.lost:
        messages.error(f"the supervisor of {job.label} was killed, so we ended the job.")
    return children.exit_like(code)


def _request(arguments: Namespace, broker: Broker) -> Request:
    options = broker.options
    if options.jobs_per_gpu is None:
        raise Refusal("--jobs-per-gpu auto learns from many jobs. Here, give a number or --gpu-mem.")
    slots = options.jobs_per_gpu if arguments.jobs_per_gpu else None
    request = request_for(1, arguments.gpu_mem, slots)
    pool = broker.pool
    if arguments.gpus is None and options.devices and len(pool) > 1:
        raise Refusal(
            f"--devices {labels(pool)} could mean one of these GPUs or all of them. "
            "Add --gpus 1 or --gpus all."
        )
    if wants_all(arguments.gpus):
        return replace(request, count=all_of(pool, list(broker.unavailable)))
    return replace(request, count=count_of("--gpus", arguments.gpus, 1, most=1000))
