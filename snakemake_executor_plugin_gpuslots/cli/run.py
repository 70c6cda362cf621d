"""`gpuslots run`: lease cards for any command."""

import os
import time
from argparse import Namespace
from fractions import Fraction

from ..host.broker import POLL_SECONDS, Broker
from ..host.environment import variables_of
from ..host.lease import Lease
from ..host.monitor import Monitor
from ..host.options import Options, parse_count, parse_flag, parse_mib
from ..policy.device import in_words, labels
from ..policy.errors import Refusal
from ..policy.queue import Kind, Task
from ..policy.request import Ask
from ..policy.text import plain
from .children import Children, cannot_start, command_in
from .messages import say, warn

TIMED_OUT = 124  # as timeout(1)


def main(arguments: Namespace, options: Options) -> int:
    command = command_in(arguments.command, "run")
    extra = dict(map(_assignment, arguments.env))
    broker = Broker(options, say, warn)
    # Never an argument: others can read the ledger, and arguments hold tokens.
    label = plain(arguments.label or os.path.basename(command[0]))
    ask = _ask(arguments, broker)
    if code := cannot_start(command[0], {**os.environ, **extra}):
        return code
    try:
        request = broker.request(ask)
    except Refusal as refusal:
        raise Refusal(f"{label} cannot run: {refusal}") from None
    lease = _wait_for(broker, Task(None, Kind(label, (request,)), (label,)))
    if lease is None:
        return TIMED_OUT
    children = Children(lease.id)
    try:
        pretend = "pretend " if broker.machine.pretend else ""
        say(f"{label} starts on {pretend}{in_words(lease.devices)}")
        environment = {**os.environ, **variables_of(lease, broker.machine), **extra}
        broker.started(lease, children.start(command, environment, lease.fds))
        monitor = Monitor(warn)
        monitor.watch(lease)
        monitor.start(broker.machine)
        code, _ = children.wait()
    finally:
        # After an error of ours the command lives on, and keeps the lease by its own descriptors.
        if not children.running:
            broker.release(lease)
    return children.exit_like(code)


def _assignment(text: str) -> tuple[str, str]:
    name, equals, value = text.partition("=")
    if not name or not equals:
        raise Refusal(f"--env '{plain(text)}': write it as NAME=VALUE.")
    if name == "CUDA_VISIBLE_DEVICES":
        raise Refusal(
            "--env CUDA_VISIBLE_DEVICES would send the job to cards that it has not leased. Use --devices."
        )
    return name, value


def _ask(arguments: Namespace, broker: Broker) -> Ask:
    options = broker.options
    if options.jobs_per_gpu is None:
        raise Refusal("--jobs-per-gpu auto learns from a workflow's jobs. Here, give a number or --gpu-mem.")
    memory = None if arguments.gpu_mem is None else parse_flag("--gpu-mem", arguments.gpu_mem, parse_mib)
    pool = broker.pool
    if arguments.gpus is None:
        if options.devices and len(pool) > 1:
            raise Refusal(
                f"--devices {labels(pool)} could mean one of these cards or all of them. "
                "Add --gpus 1 or --gpus all."
            )
        count = 1
    elif arguments.gpus.lower() == "all":
        count = len(pool)
    else:
        count = parse_flag("--gpus", arguments.gpus, lambda text: parse_count(text, 1000))
    return Ask(count, Fraction(1, options.jobs_per_gpu) if arguments.jobs_per_gpu else None, memory or None)


def _wait_for(broker: Broker, task: Task) -> Lease | None:
    broker.queue.add(task, time.time())
    try:
        while not (grants := broker.admit(free={})):
            for _, why in broker.waitlist.overdue():
                say(f"{task.labels[0]}: {why}")
                return None
            time.sleep(POLL_SECONDS)
            while not broker.is_due():
                time.sleep(POLL_SECONDS)
    finally:
        broker.withdraw()
    return grants[0].leases[0]
