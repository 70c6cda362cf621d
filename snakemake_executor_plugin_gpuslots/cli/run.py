"""`gpuslots run`: lease GPUs for any command."""

import os
import time
from argparse import Namespace
from collections.abc import Callable
from contextlib import closing
from fractions import Fraction
from functools import partial

from ..broker.broker import Broker
from ..broker.line import Line
from ..gpus.machine import CHOOSING_VARIABLES
from ..gpus.monitor import Monitor
from ..jobs import orphan
from ..jobs.environment import for_containers_too, merged, variables_of
from ..ledger.mailbox import Mailbox
from ..model.errors import Refusal, about
from ..model.gpu import in_words, labels
from ..model.job import Job
from ..model.lease import MAX_LABEL
from ..model.request import Request
from ..model.steering import Answer
from ..model.text import duration, plain
from ..planning.queue import Task
from ..settings.options import Options
from ..settings.table import parse_count, parse_flag, parse_limit, parse_mib
from . import STARTED, messages
from .children import Children, cannot_start, command_in

TIMED_OUT = 124  # as timeout(1)
CANCELLED = 143  # as for TERM


def main(arguments: Namespace, options: Options) -> int:
    command = command_in(arguments.command, "run")
    extra = dict(map(_assignment, arguments.env))
    broker = Broker(options, messages)
    # Never an argument: others can read the ledger, and arguments hold tokens.
    job = Job(arguments.label or os.path.basename(command[0]), command=" ".join(command))
    request = _request(arguments, broker)
    seconds = None if arguments.runtime is None else parse_flag("--runtime", arguments.runtime, parse_limit)
    if code := cannot_start(command[0], {**os.environ, **extra}):
        return code
    with about(f"{job.label} cannot run"):
        job.request = broker.resolve(request)
    with closing(Mailbox(broker.ledger.directory, broker.me.run)) as mailbox:
        cancelled = partial(_obey, mailbox, job)
        _wait_for(broker, Task([job], seconds=seconds), cancelled)
        code = _run(command, extra, job, broker, cancelled) if job.lease else TIMED_OUT
    if job.cancelled:
        messages.error(f"{job.label} was cancelled.")
    return CANCELLED if job.cancelled else code


def _run(
    command: list[str], extra: dict[str, str], job: Job, broker: Broker, cancelled: Callable[[], bool]
) -> int:
    assert job.lease
    options = broker.options
    children = Children()
    file = broker.files[job]
    try:
        messages.say(f"{job.label} starts on {'pretend ' * broker.machine.pretend}{in_words(job.gpus)}")
        ours = variables_of(job, broker.machine, options)
        child = children.start(
            command,
            merged(
                os.environ, ours, extra, for_containers_too({n: v for n, v in extra.items() if n in ours})
            ),
            lease=job.lease,
            locks=file.fds,
            deadline=options.time_limit and time.monotonic() + options.time_limit,
            orphan=orphan.instructions(file.path, broker.usage_dir(job), job.weight),
        )
        broker.started(job, child.pid)
        monitor = Monitor(messages)
        monitor.watch(job, job.lease, file.save)
        monitor.start(broker.machine)
        code, _ = children.wait(cancelled)
    finally:
        # After an error of ours the command lives on, and its supervisor keeps the lease.
        if not children.running:
            broker.release(job)
    if child.timed_out:
        messages.error(f"{job.label} was ended at its time limit of {duration(options.time_limit or 0)}.")
        return TIMED_OUT
    if child.lost:
        messages.error(f"the supervisor of {job.label} was killed, so we ended the job.")
    return children.exit_like(code)


def _obey(mailbox: Mailbox, job: Job) -> bool:
    """Whether the job has just been cancelled."""
    before = job.cancelled
    for order in mailbox.orders():
        if order.command == "cancel" and plain(" ".join(order.words))[:MAX_LABEL] == job.label[:MAX_LABEL]:
            job.cancelled = True
            mailbox.answer(
                order,
                Answer([f"Ending {job.label}." if job.lease else f"Dropped {job.label}, which was waiting."]),
            )
        else:
            mailbox.answer(
                order, Answer(error=f"it is one command, and takes only `gpuslots cancel {job.label}`.")
            )
    return job.cancelled and not before


def _assignment(text: str) -> tuple[str, str]:
    name, equals, value = text.partition("=")
    if not name or not equals:
        raise Refusal(f"--env '{plain(text)}': write it as NAME=VALUE.")
    if name in CHOOSING_VARIABLES:
        raise Refusal(f"--env {name} would send the job to GPUs that it has not leased. Use --devices.")
    return name, value


def gpu_count(text: str, broker: Broker) -> int:
    """For --gpus."""
    if text.lower() != "all":
        return int(parse_flag("--gpus", text, lambda text: parse_count(text, 1000)))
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
    share = Fraction(0 if memory and not arguments.jobs_per_gpu else 1, options.jobs_per_gpu)
    return Request(count, (), share, memory, declared=memory and declared.strip())


def _wait_for(broker: Broker, task: Task, cancelled: Callable[[], bool]) -> None:
    line = Line(broker, task, STARTED)
    try:
        while not cancelled() and not line.step():
            for why in broker.waitlist.timed_out().values():
                return messages.error(why)
            line.sleep()
    finally:
        broker.withdraw()
    return None
