"""`gpuslots run`: lease GPUs for any command."""

import os
import shlex
import traceback
from argparse import Namespace
from collections.abc import Callable
from functools import partial
from typing import Any

from ..broker.broker import Broker
from ..model.arguments import options_of, script_of
from ..model.errors import Refusal, about
from ..model.failure import Failure
from ..model.gpu import labels
from ..model.job import Job, Outcome, State
from ..model.text import duration, plain
from ..plain_jobs.foreground import Foreground
from ..processes.nesting import inherited_grace
from ..settings.table import Options
from . import STARTED, TIMED_OUT, messages
from .asking import cannot_start, command_in, read, resolved
from .children import Children, is_a_kernel

CANCELLED = 143  # A shell gives this exit code after TERM.


def main(arguments: Namespace, options: Options) -> int:
    command = command_in(arguments.command, "run")
    asked = read(arguments, options, command)
    if code := cannot_start(command[0], {**os.environ, **asked.assignments}):
        return code
    if arguments.grace is None and (grace := inherited_grace(os.environ)) is not None:
        asked = asked.replaced(grace=grace)
    broker = Broker(options, messages)
    _refuse_what_is_unclear(arguments, broker)
    # The label is never an argument, since others can read the ledger and arguments hold tokens.
    label = asked.label or script_of(command)
    with about(f"{plain(label)} cannot run"):
        request = resolved(asked, arguments, broker)
    spec = asked.spec(request, command=" ".join(command), starts_once=True, is_interactive=os.isatty(0))
    job = Job(label, spec=spec, command=shlex.join(command), aliases=(os.path.basename(command[0]),))
    # Its options name it for steering, but are no part of its label.
    job.wildcards = options_of(command, script_of(command))
    children = Children(is_a_kernel(command))

    def body(start: Callable[..., Any]) -> int:
        children.start(command, partial(start, overrides=asked.assignments, copied=(), is_only_command=True))
        try:
            return children.wait()[0]
        except Exception:  # An error of ours must not end the command. Its supervisor keeps the lease.
            traceback.print_exc()
            os._exit(1)

    outcome = Foreground(job, broker, STARTED).run(body)
    if job.state is State.CANCELLED:
        messages.error(f"{job.label} was cancelled.")
        return CANCELLED
    return _exit_code(job, outcome, children) if outcome else TIMED_OUT


def _refuse_what_is_unclear(arguments: Namespace, broker: Broker) -> None:
    if broker.options.jobs_per_gpu is None:
        raise Refusal("--jobs-per-gpu auto learns from many jobs. Here, give a number or --gpu-mem.")
    if arguments.gpus is None and broker.options.devices and len(broker.pool) > 1:
        raise Refusal(
            f"--devices {labels(broker.pool)} could mean one of these GPUs or all of them. "
            "Add --gpus 1 or --gpus all."
        )


def _exit_code(job: Job, outcome: Outcome, children: Children) -> int:
    if outcome.cause is Failure.TIME_LIMIT:
        messages.error(f"{job.label} was ended at its time limit of {duration(job.spec.time_limit or 0)}.")
        return TIMED_OUT
    if outcome.cause is Failure.IDLE_LIMIT:
        messages.error(f"{job.label} was ended, since {outcome.note}.")
        return TIMED_OUT
    if outcome.cause is Failure.STRAYED:
        return outcome.exit_code or 1
    if outcome.cause and outcome.note:
        messages.error(f"{job.label}: {outcome.note}.")
    return children.exit_like(children.exit_code)
