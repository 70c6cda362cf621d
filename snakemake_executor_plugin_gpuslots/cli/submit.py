"""`gpuslots submit`: queue a command, and return."""

import os
import shutil
import threading
from argparse import Namespace
from collections.abc import Mapping
from contextlib import suppress

from msgspec.structs import replace

from ..broker.caps import Caps
from ..gpus.machine import CHOOSING_VARIABLES, GPU_VARIABLES, Machine
from ..model.errors import Refusal, about
from ..model.gpu import in_words
from ..model.lease import Ticket
from ..model.messages import Messages
from ..model.request import Request, resolve
from ..model.text import plain
from ..plain_jobs import presence
from ..plain_jobs.store import Store, folder_for
from ..plain_jobs.submission import Submission
from ..processes.nesting import SUBMITTED_JOB, outside_the_lease
from ..settings.table import Options
from . import messages
from .asking import all_of, assignment, cannot_start, command_in, count_of, request_for, seconds_of, wants_all

_DRIVER_SECONDS = 2  # after which we leave the check of the request to the runner


def main(arguments: Namespace, options: Options) -> int:
    command = command_in(arguments.command, "submit")
    assignments = dict(map(assignment, arguments.env))
    if code := cannot_start(command[0], os.environ | assignments):
        return code
    _refuse_choice_of_gpu(command)
    count = 1 if wants_all(arguments.gpus) else count_of("--gpus", arguments.gpus, 1, least=0, most=1000)
    submission = replace(
        plain_submission(command, assignments, arguments.label),
        runtime=seconds_of(arguments.runtime),
        timeout=options.timeout,
        grace=options.grace,
        on_fail=options.on_fail,
        retries=count_of("--retries", arguments.retries, 0, least=0),
        log=None if arguments.log is None else os.path.abspath(os.path.expanduser(arguments.log)),
    )
    if count:
        submission = _with_gpus(submission, count, arguments, options)
    else:
        submission = _without_gpus(submission, arguments, options)
    return submit(submission, options, wants_all(arguments.gpus))


def plain_submission(command: list[str], assignments: dict[str, str], label: str | None) -> Submission:
    """As it would run if it were typed here."""
    umask = os.umask(0o077)
    os.umask(umask)
    parent = os.environ.get(SUBMITTED_JOB, "")
    return Submission(
        command,
        program=shutil.which(command[0], path=assignments.get("PATH")) or command[0],
        directory=os.getcwd(),
        umask=umask,
        assignments=assignments,
        label=label,
        parent=int(parent) if parent.isdecimal() else None,
    )


def submit(submission: Submission, options: Options, takes_all: bool = False) -> int:
    folder = folder_for(options.lock_dir)
    environment = outside_the_lease(os.environ)
    runner = presence.of_runner(folder) if folder.is_absolute() else None
    needs_a_look = submission.request or (runner and runner.gpus)
    if needs_a_look and (machine := _machine(options, submission, is_needed=takes_all)):
        _require_same_gpus(machine, runner)
        if submission.request:
            submission = _checked(submission, submission.request, machine, options, environment, takes_all)
    if submission.log:
        _prepare_log(submission.log)
    store = Store(folder)
    number = store.add(submission, environment)
    try:
        print(number, flush=True)
    finally:
        _start_runner(store, options)
    log = plain(store.log(number, submission))
    messages.say(f"job {number} is queued. Its output goes to {log}, and `gpuslots logs {number}` shows it.")
    return 0


def _start_runner(store: Store, options: Options) -> None:
    try:
        presence.ensure_runner(store.folder, options.lock_dir)
    except OSError as error:
        messages.warn(
            f"the job is stored, but no runner starts ({error.strerror}). `gpuslots wait` tries again."
        )


def _refuse_choice_of_gpu(command: list[str]) -> None:
    if os.path.basename(command[0]) in ("env", "nohup", "time", "nice"):
        for word in command[1:]:
            if word.partition("=")[0] in CHOOSING_VARIABLES:
                raise Refusal(
                    f"'{plain(word)}' would send the job to GPUs that it has not leased. Use --devices."
                )


def _with_gpus(submission: Submission, count: int, arguments: Namespace, options: Options) -> Submission:
    slots = options.jobs_per_gpu if arguments.jobs_per_gpu else None
    request = replace(request_for(count, arguments.gpu_mem, slots), devices=options.devices)
    environment = outside_the_lease(os.environ)
    return replace(
        submission,
        request=request,
        visible={name: environment[name] for name in GPU_VARIABLES if name in environment},
        auto=options.jobs_per_gpu is None and count == 1 and not request.memory_mib,
        time_limit=options.time_limit,
        preemptible=options.preemptible,
        fallback_gpus=options.fallback_gpus,
    )


def _without_gpus(submission: Submission, arguments: Namespace, options: Options) -> Submission:
    for name in ("gpu_mem", "jobs_per_gpu", "devices", "preemptible"):
        if getattr(arguments, name):
            raise Refusal(
                f"{options.flag(name)} is for a job that holds GPUs. Leave it out, or with --gpus 0 pass it "
                f"to the workflow or batch that you submit."
            )
    # The machine's limit is for GPU jobs.
    return replace(submission, time_limit=options.time_limit if arguments.time_limit else None)


def _machine(options: Options, submission: Submission, is_needed: bool) -> Machine | None:
    """None if the driver is slow, unless we cannot do without it."""
    if is_needed:
        return Machine(options, messages)
    found: list[Machine | Exception] = []

    def look() -> None:
        try:
            found.append(Machine(options, Messages(lambda level, line: None)))
        except Exception as error:
            found.append(error)

    thread = threading.Thread(target=look, daemon=True)
    thread.start()
    thread.join(_DRIVER_SECONDS)
    if not found:
        messages.say("the driver is slow to answer, so the job's request will be checked later.")
    elif isinstance(found[0], Machine):
        return found[0]
    elif submission.request:
        raise found[0]
    return None


def _require_same_gpus(machine: Machine, runner: presence.Presence | None) -> None:
    ours = presence.gpus_seen(machine)
    if runner and runner.gpus and ours and runner.gpus != ours:
        raise Refusal(
            f"your queue's runner (PID {runner.pid}) sees other GPUs than this command does, as from another "
            "Slurm allocation or container. Submit from there, or wait until its jobs have ended, or set "
            "XDG_STATE_HOME to another folder for a second queue."
        )


def _checked(
    submission: Submission,
    request: Request,
    machine: Machine,
    options: Options,
    environment: Mapping[str, str],
    takes_all: bool,
) -> Submission:
    with about(f"{submission.name} cannot run"):
        pool = machine.pool(environ=environment)
        if takes_all:
            request = replace(request, count=all_of(pool, list(machine.out_of_service())))
        resolve(request, machine.gpus, pool, messages.warn, ordered=False)
        Caps(options, Ticket("", 0), messages).require(request.count)
    allowed = machine.allowed_by(environment)
    if len(allowed) < len(machine.gpus):
        messages.say(
            f"{machine.inherited(environment)} confines this job to {in_words(allowed)}. Unset it to use any."
        )
    return replace(submission, request=request, auto=submission.auto and request.count == 1)


def _prepare_log(path: str) -> None:
    try:
        with suppress(FileExistsError):
            os.makedirs(os.path.dirname(path))
        os.close(os.open(path, os.O_WRONLY | os.O_CREAT | os.O_NONBLOCK, 0o600))
    except OSError as error:
        raise Refusal(
            f"--log '{plain(path)}': cannot write there ({error.strerror}). Choose another file."
        ) from None
