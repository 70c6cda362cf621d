"""`gpuslots run`: lease GPUs for any command."""

import os
from argparse import Namespace
from contextlib import closing
from fractions import Fraction
from functools import partial

from ..broker.broker import Broker
from ..broker.line import Line
from ..engine.attempt import Attempt
from ..gpus.machine import CHOOSING_VARIABLES
from ..gpus.monitor import Monitor
from ..jobs.launcher import Launcher
from ..ledger.mailbox import Mailbox
from ..model.errors import Refusal, about
from ..model.gpu import in_words, labels
from ..model.job import Job, Spec
from ..model.lease import MAX_LABEL
from ..model.request import Request
from ..model.steering import Answer, Order
from ..model.text import duration, plain
from ..planning.queue import Task
from ..settings.parsing import parse_count, parse_flag, parse_limit, parse_mib
from ..settings.table import Options
from . import STARTED, messages
from .children import Children, cannot_start, command_in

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
    label = arguments.label or os.path.basename(command[0])
    request = _request(arguments, broker)
    seconds = None if arguments.runtime is None else parse_flag("--runtime", arguments.runtime, parse_limit)
    if code := cannot_start(command[0], {**os.environ, **overrides}):
        return code
    with about(f"{plain(label)} cannot run"):
        request = broker.resolve(request)
    job = Job(label, spec=Spec(request, time_limit=options.time_limit, command=" ".join(command)))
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
    children = Children()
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
    code, _ = children.wait(orders.have_cancelled)
    attempt.finish(failed=code != 0)
    if child.timed_out:
        messages.error(f"{job.label} was ended at its time limit of {duration(job.spec.time_limit or 0)}.")
        return TIMED_OUT
    if child.lost:
        messages.error(f"the supervisor of {job.label} was killed, so we ended the job.")
    return children.exit_like(code)


def assignment(text: str) -> tuple[str, str]:
    """For --env."""
    name, equals, value = text.partition("=")
    if not name or not equals:
        raise Refusal(f"--env '{plain(text)}': write it as NAME=VALUE.")
    if name in CHOOSING_VARIABLES:
        raise Refusal(f"--env {name} would send the job to GPUs that it has not leased. Use --devices.")
    return name, value


def gpu_count(text: str, broker: Broker) -> int:
    """For --gpus."""
    if text.lower() != "all":
        return parse_flag("--gpus", text, lambda text: parse_count(text, 1000))
    working = [gpu for gpu in broker.pool if gpu.uuid not in broker.unavailable] or broker.pool
    return sum(gpu.maker == working[0].maker for gpu in working)  # a job never gets a mix


def _request(arguments: Namespace, broker: Broker) -> Request:
    options = broker.options
    declared = arguments.gpu_mem
    if options.jobs_per_gpu is None:
        raise Refusal("--jobs-per-gpu auto learns from a workflow's jobs. Here, give a number or --gpu-mem.")
    memory = None if declared is None else parse_flag("--gpu-mem", declared, parse_mib) or None
    pool = broker.pool
    if arguments.gpus is None and options.devices and len(pool) > 1:
        raise Refusal(
            f"--devices {labels(pool)} could mean one of these GPUs or all of them. "
            "Add --gpus 1 or --gpus all."
        )
    count = gpu_count("1" if arguments.gpus is None else arguments.gpus, broker)
    takes_no_slot = memory and not arguments.jobs_per_gpu
    share = Fraction(0) if takes_no_slot else Fraction(1, options.jobs_per_gpu)
    return Request(count, (), share, memory, declared=declared.strip() if memory else None)
