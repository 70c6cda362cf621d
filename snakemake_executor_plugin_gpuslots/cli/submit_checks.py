"""Asks the driver whether a job that is being submitted could ever run."""

import os
from argparse import Namespace
from contextlib import suppress

from ..broker.caps import Caps
from ..gpus.deadline import Deadline
from ..gpus.machine import Machine
from ..model.errors import Refusal, about
from ..model.gpu import in_words
from ..model.lease import Ticket
from ..model.messages import SILENT, Messages
from ..model.request import resolve
from ..plain_jobs.runner_lock import Notes
from ..plain_jobs.submission import Submission
from ..processes.nesting import outside_the_lease
from ..settings.table import Options
from .asking import counted_out, wants_all

_DRIVER_SECONDS = 2  # After this long, we leave the check of the request to the runner.


def checked(
    asked: Submission, arguments: Namespace, options: Options, runner: Notes, messages: Messages
) -> Submission:
    """Raise a Refusal, or return the submission with a number in place of `--gpus all`."""
    if not asked.request:
        machine = None
        with suppress(Refusal):  # The job needs no GPU.
            machine = _machine(options, messages)
        _require_same_gpus(machine, runner)
        return asked
    machine = Machine(options, messages) if wants_all(arguments) else _machine(options, messages)
    if not machine:
        return asked
    _require_same_gpus(machine, runner)
    environment = outside_the_lease(os.environ)
    with about(f"{asked.name} cannot run"):
        pool = machine.pool(environ=environment)
        request = counted_out(asked.as_request(), arguments, pool, machine.out_of_service())
        resolve(request, machine.gpus, pool, messages.warn, ordered=False)
        Caps(options, Ticket("", 0), messages).require(request.count)
    allowed = machine.allowed_by(environment)
    if len(allowed) < len(machine.gpus):
        messages.say(
            f"{machine.inherited(environment)} confines this job to {in_words(allowed)}. Unset it to use any."
        )
    return asked.replaced(request={**asked.request, "count": request.count})


def _machine(options: Options, messages: Messages) -> Machine | None:
    """Return None if the driver is slow."""
    (found,) = Deadline[Options](_DRIVER_SECONDS).each(lambda own: Machine(own, SILENT), [options]).values()
    if isinstance(found, TimeoutError):
        messages.say("the driver is slow to answer, so the job's request will be checked later.")
        return None
    if isinstance(found, Exception):
        raise found
    return found


def _require_same_gpus(machine: Machine | None, runner: Notes) -> None:
    ours = machine and machine.fingerprint()
    if runner.gpus and ours and runner.gpus != ours:
        raise Refusal(
            f"your queue's runner (PID {runner.pid}) sees other GPUs than this command does, as from another "
            "Slurm allocation or container. Submit from there, or wait until its jobs have ended, or set "
            "XDG_STATE_HOME to another folder for a second queue."
        )
