"""`gpuslots submit`: queue a command, and return."""

import os
import time
from argparse import Namespace
from collections.abc import Mapping
from contextlib import suppress

from ..model.arguments import may_name_gpu_variable
from ..model.digests import digest
from ..model.errors import Refusal
from ..model.messages import SILENT, Messages
from ..model.text import plain
from ..plain_jobs import rewrites, waits
from ..plain_jobs.runner_lock import Notes
from ..plain_jobs.selection import as_ranges, by_ids, ids_in, no_such_job
from ..plain_jobs.submission import Asked, Submission
from ..plain_jobs.user_queue import UserQueue
from ..processes import procfs
from ..processes.nesting import outside_the_lease
from ..settings.table import Options
from . import messages, redirects
from .asking import cannot_start, command_in, program_file, read, wants_all
from .sbatch import check_script

_CHECK_SECONDS = 60  # A loop asks the driver the same question only once in this time.


def main(arguments: Namespace, options: Options) -> int:
    command = command_in(arguments.command, "submit")
    asked = read(arguments, options, command)
    if code := cannot_start(command[0], {**os.environ, **asked.assignments}):
        return code
    queue = UserQueue(options)
    submission = submission_of(command, asked, queue, options).replaced(after=_after(arguments.after, queue))
    submission, data = _with_streams(submission, arguments.log)
    files = rewrites.named_files(submission)
    check_script(submission, files, data, names_gpus=arguments.gpus is not None)
    return submit(submission, arguments, options, queue, files, data)


def submission_of(command: list[str], asked: Asked, queue: UserQueue, options: Options) -> Submission:
    """The job is to run as it would if it were typed here."""
    umask = os.umask(0o077)
    os.umask(umask)
    variables = outside_the_lease(os.environ).items()
    parent, parent_attempt = queue.enclosing_job()
    return Submission(
        **vars(asked),
        command=command,
        program=program_file(command[0], {**os.environ, **asked.assignments}) or command[0],
        directory=os.getcwd(),
        umask=umask,
        visible={name: value for name, value in variables if may_name_gpu_variable(name)},
        fallback_gpus=options.fallback_gpus,
        parent=parent,
        parent_attempt=parent_attempt,
    ).replaced(request=asked.request and {**asked.request, "devices": options.devices})


def submit(
    submission: Submission,
    arguments: Namespace,
    options: Options,
    queue: UserQueue,
    files: Mapping[str, bytes] = {},
    data: bytes | None = None,
) -> int:
    """The `files` are those that the job names, and `data` is its stdin."""
    # Whatever we printed into the job's own stdout would look like one of its results.
    notices = SILENT if submission.stdout and submission.stdout == submission.stderr else messages
    submission = _checked(submission, arguments, options, queue, notices)
    if submission.log:
        _prepare_log(submission.log)
    store = queue.store
    store.require_writable()
    with store.database.transaction():
        spoils = [entry for entry in rewrites.find_spoilt(store, files) if entry[0] not in submission.after]
        number = store.add(submission.replaced(spoils=spoils), outside_the_lease(os.environ), data)
        rewrites.record(store, number, files)
        waits.note_as_ours(store, [number])
    try:
        if not submission.stdout:
            print(number, flush=True)
    finally:
        _start_runner(queue)
    output = plain(submission.stdout or store.log(number, submission))
    notices.say(
        f"job {number} is queued. Its output goes to {output}, and `gpuslots logs {number}` shows it."
    )
    if spoils:
        notices.warn(
            f"{plain(spoils[0][1])} has been rewritten, so the earlier jobs that have yet to read it fail "
            f"(among {as_ranges({entry[0] for entry in spoils})}). Give each job a file of its own."
        )
    return 0


def _with_streams(submission: Submission, log: str | None) -> tuple[Submission, bytes | None]:
    """Give the job what this line's redirects mean. Also return its stdin, if we have copied that."""
    redirects.refuse_substitutions(submission.command)
    if log is None:
        redirects.refuse_pipe_into_file()
        stdout = redirects.output_file(1)
        inode = redirects.inode_if_of_this_line(1) if stdout else None
        submission = submission.replaced(stdout=stdout, stdout_inode=inode, stderr=redirects.output_file(2))
    else:
        submission = submission.replaced(log=os.path.abspath(os.path.expanduser(log)))
    taken = redirects.take_input(may_change=bool(submission.after))
    return (submission.replaced(stdin=taken), None) if isinstance(taken, str) else (submission, taken)


def _checked(
    submission: Submission, arguments: Namespace, options: Options, queue: UserQueue, notices: Messages
) -> Submission:
    """Refuse a job that can never run, or that would go to a runner which sees other GPUs than we do."""
    runner = queue.runners_notes() or Notes()
    if not submission.request and not runner.gpus:
        return submission
    # The answer depends on these. The first three decide which GPUs a process can see.
    place = procfs.read("self/cgroup"), procfs.link("self/ns/mnt"), os.environ.get("LD_LIBRARY_PATH")
    settings = options.fallback_gpus, options.max_gpus, options.max_gpus_per_user
    question = digest(ascii((place, settings, runner.gpus, submission.kind)))
    if (
        runner.gpus
        and not wants_all(arguments)
        and queue.store.last_check(question) > time.time() - _CHECK_SECONDS
    ):
        return submission
    from .submit_checks import checked  # To load the driver takes longer than all the rest.

    submission = checked(submission, arguments, options, runner, notices)
    if runner.gpus:
        queue.store.note_check(question)
    return submission


def _start_runner(queue: UserQueue) -> None:
    try:
        queue.ensure_runner()
    except OSError as error:
        messages.warn(
            f"the job is stored, but no runner starts ({error.strerror}). `gpuslots wait` tries again."
        )


def _after(texts: list[str], queue: UserQueue) -> list[int]:
    if not texts:
        return []
    ranges = ids_in(" ".join(texts).split())
    if not ranges:
        raise Refusal(
            f"--after '{plain(','.join(texts))}': give ids as `submit` printed them, like 3 or 3,5-9."
        )
    if not queue.exists:
        raise no_such_job(ranges[0])
    return [job.id for job in by_ids(queue.store, ranges)]


def _prepare_log(path: str) -> None:
    try:
        with suppress(FileExistsError):
            os.makedirs(os.path.dirname(path))
        os.close(os.open(path, os.O_WRONLY | os.O_CREAT | os.O_NONBLOCK, 0o600))
    except OSError as error:
        raise Refusal(
            f"--log '{plain(path)}': cannot write there ({error.strerror}). Choose another file."
        ) from None
