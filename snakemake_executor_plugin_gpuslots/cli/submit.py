"""`gpuslots submit`: queue a command, and return."""

import os
import shutil
import threading
from argparse import Namespace
from collections.abc import Mapping
from contextlib import suppress

from msgspec.structs import asdict, replace

from ..broker.caps import Caps
from ..gpus.machine import GPU_VARIABLES, Machine
from ..ledger.directory import Directory
from ..ledger.runs import live_runs
from ..model.errors import Refusal, about
from ..model.gpu import in_words
from ..model.lease import Ticket
from ..model.messages import SILENT
from ..model.request import Request, resolve
from ..model.run import Run
from ..model.steering import ids_in
from ..model.text import plain
from ..plain_jobs import runner_lock
from ..plain_jobs.selection import by_ids, no_such_job
from ..plain_jobs.store import Store, exists, folder_for, run_id
from ..plain_jobs.submission import Asked, Submission
from ..processes.nesting import outside_the_lease, submitted_job
from ..settings.table import Options
from . import messages
from .asking import cannot_start, command_in, counted_out, read, wants_all

_DRIVER_SECONDS = 2  # after which we leave the check of the request to the runner


def main(arguments: Namespace, options: Options) -> int:
    command = command_in(arguments.command, "submit")
    asked = read(arguments, options, command)
    if code := cannot_start(command[0], os.environ | asked.assignments):
        return code
    log = None if arguments.log is None else os.path.abspath(os.path.expanduser(arguments.log))
    submission = replace(submission_of(command, asked), log=log, after=_after(arguments.after, options))
    if asked.request:
        submission = _with_gpus(submission, asked.request, arguments, options)
    return submit(submission, options)


def submission_of(command: list[str], asked: Asked) -> Submission:
    """The job is to run as it would if it were typed here."""
    umask = os.umask(0o077)
    os.umask(umask)
    return Submission(
        command=command,
        program=shutil.which(command[0], path=asked.assignments.get("PATH")) or command[0],
        directory=os.getcwd(),
        umask=umask,
        parent=submitted_job(),
        **asdict(asked),
    )


def submit(submission: Submission, options: Options) -> int:
    if not submission.request and (runner := _runner(options)) and runner.gpus:
        machine = None
        with suppress(Refusal):  # The job needs no GPU.
            machine = _machine(options)
        _require_same_gpus(machine, runner)
    if submission.log:
        _prepare_log(submission.log)
    store = Store(folder_for(options.lock_dir))
    number = store.add(submission, outside_the_lease(os.environ))
    try:
        print(number, flush=True)
    finally:
        _start_runner(store, options)
    log = plain(store.log(number, submission))
    messages.say(f"job {number} is queued. Its output goes to {log}, and `gpuslots logs {number}` shows it.")
    return 0


def _start_runner(store: Store, options: Options) -> None:
    try:
        runner_lock.ensure_runner(store.folder, options.lock_dir)
    except OSError as error:
        messages.warn(
            f"the job is stored, but no runner starts ({error.strerror}). `gpuslots wait` tries again."
        )


def _after(texts: list[str], options: Options) -> list[int]:
    words = ",".join(texts).replace(",", " ").split()
    ranges = ids_in(words)
    if texts and not ranges:
        raise Refusal(
            f"--after '{plain(','.join(texts))}': give ids as `submit` printed them, like 3 or 3,5-9."
        )
    folder = folder_for(options.lock_dir)
    if ranges and not exists(folder):
        raise no_such_job(ranges[0])
    return [job.id for job in by_ids(Store(folder), ranges)] if ranges else []


def _with_gpus(
    submission: Submission, request: Request, arguments: Namespace, options: Options
) -> Submission:
    environment = outside_the_lease(os.environ)
    request = replace(request, devices=options.devices)
    if machine := Machine(options, messages) if wants_all(arguments) else _machine(options):
        _require_same_gpus(machine, _runner(options))
        with about(f"{submission.name} cannot run"):
            request = _checked(request, arguments, machine, options, environment)
    visible = {name: environment[name] for name in GPU_VARIABLES if name in environment}
    return replace(submission, request=request, visible=visible, fallback_gpus=options.fallback_gpus)


def _runner(options: Options) -> Run | None:
    wanted = run_id(folder_for(options.lock_dir)), os.geteuid()
    with suppress(Refusal):
        runs = live_runs(Directory(options.lock_dir, options.flag("lock_dir")))
        return next((run for run in runs if (run.id, run.uid) == wanted), None)
    return None


def _machine(options: Options) -> Machine | None:
    """Return None if the driver is slow."""
    found: list[Machine | Exception] = []

    def look() -> None:
        try:
            found.append(Machine(options, SILENT))
        except Exception as error:
            found.append(error)

    thread = threading.Thread(target=look, daemon=True)
    thread.start()
    thread.join(_DRIVER_SECONDS)
    if not found:
        messages.say("the driver is slow to answer, so the job's request will be checked later.")
    elif isinstance(found[0], Machine):
        return found[0]
    else:
        raise found[0]
    return None


def _require_same_gpus(machine: Machine | None, runner: Run | None) -> None:
    ours = machine and machine.fingerprint()
    if runner and runner.gpus and ours and runner.gpus != ours:
        raise Refusal(
            f"your queue's runner (PID {runner.pid}) sees other GPUs than this command does, as from another "
            "Slurm allocation or container. Submit from there, or wait until its jobs have ended, or set "
            "XDG_STATE_HOME to another folder for a second queue."
        )


def _checked(
    request: Request, arguments: Namespace, machine: Machine, options: Options, environment: Mapping[str, str]
) -> Request:
    pool = machine.pool(environ=environment)
    request = counted_out(request, arguments, pool, machine.out_of_service())
    resolve(request, machine.gpus, pool, messages.warn, ordered=False)
    Caps(options, Ticket("", 0), messages).require(request.count)
    allowed = machine.allowed_by(environment)
    if len(allowed) < len(machine.gpus):
        messages.say(
            f"{machine.inherited(environment)} confines this job to {in_words(allowed)}. Unset it to use any."
        )
    return request


def _prepare_log(path: str) -> None:
    try:
        with suppress(FileExistsError):
            os.makedirs(os.path.dirname(path))
        os.close(os.open(path, os.O_WRONLY | os.O_CREAT | os.O_NONBLOCK, 0o600))
    except OSError as error:
        raise Refusal(
            f"--log '{plain(path)}': cannot write there ({error.strerror}). Choose another file."
        ) from None
