"""From a submitted job's row to what the engine needs of it, and from its end back to its row."""

import os
import time
from contextlib import suppress

from ..model.arguments import among, script_of
from ..model.digests import digest
from ..model.job import Job, Outcome, Spec, State
from ..model.messages import Messages
from ..model.request import Request
from ..model.text import plain, shortened
from ..processes.end_file import EndFile
from ..processes.environment import for_containers_too, merged
from ..processes.hook import tell_of_failure
from ..processes.nesting import ATTEMPT, END_FILE, JOB_ID
from ..report.words import what_happened
from . import rewrites
from .database import StoreError
from .front_end import Command
from .store import Store
from .submission import Submission, Submitted

NO_END = dict.fromkeys(["ended", "reason", "error", "exit_code", "seconds"])
_MAX_ERROR = 300  # We keep this many characters of a failed job's last line.


def job_of(row: Submitted) -> Job:
    """Jobs are estimated by their directory and program, and by their options as wildcards."""
    asked = row.submission
    return Job(
        f"{script_of(asked.command)}#{digest(os.fsencode(asked.directory), 6)}",
        _wildcards(asked),
        spec_of(asked, None),  # It gets its request once we have looked at the GPUs.
        handle=row,
        command=asked.shown,
        public_label=asked.name,
        title=row.title,
        id=row.id,
        code_directory=asked.directory,
        starts=row.attempts,
        retries_spent=row.retries_spent,
    )


def spec_of(asked: Submission, request: Request | None) -> Spec:
    return asked.spec(request, command=" ".join(asked.command), first_come=True)


def command_of(row: Submitted, store: Store, end_file: EndFile) -> Command:
    asked = row.submission
    ours = {END_FILE: end_file.path, ATTEMPT: str(row.attempts), **for_containers_too({JOB_ID: str(row.id)})}
    options = {
        "overrides": asked.assignments,
        "executable": asked.program,
        "cwd": asked.directory,
        "umask": asked.umask,
        "limits": store.limits(row),
        "own_session": True,
        "stops_as_by_ctrl_c": not asked.request,
    }
    return Command(
        list(asked.command),
        merged(store.variables(row), ours),
        store.log(row.id, asked),
        end_file,
        options,
        stdin=asked.stdin or store.input(row),
        outputs={number: path for number, path in ((1, asked.stdout), (2, asked.stderr)) if path},
    )


def why_not_to_start(row: Submitted) -> str | None:
    """Name what a script has done to a job's files, as if that job had run at once."""
    asked = row.submission
    if row.rewritten:
        return rewrites.reason(row.rewritten)
    if not asked.stdout or not asked.stdout_inode or row.attempts:
        return None
    with suppress(OSError):
        if os.stat(asked.stdout).st_ino == asked.stdout_inode:
            return None
    return (
        f"{plain(asked.stdout)}, which was to get its output, was moved or deleted before it started. "
        "Use `gpuslots run` for a line whose output the script needs at once"
    )


def end_of(job: Job, outcome: Outcome | None, missing: set[int]) -> dict[str, object]:
    """Return a row's columns once its job has ended. The `missing` jobs, which it needs, have ended too."""
    end: dict[str, object] = NO_END | {"state": job.state, "ended": time.time()}
    if not outcome:
        which = f"job {min(missing)}" if missing else "a job"
        return end | {"is_skipped": 1, "reason": f"it was to run after {which}, which has not succeeded"}
    if outcome.exit_code is None:
        return end | {"reason": outcome.note and plain(outcome.note.removeprefix(f"{job.title}: "))}
    has_failed = job.state is State.FAILED
    last_line = outcome.last_lines.strip().rpartition("\n")[2].strip()
    return end | {
        "reason": what_happened(outcome) if has_failed else outcome.note and plain(outcome.note),
        "error": shortened(last_line, _MAX_ERROR) if has_failed and last_line else None,
        "exit_code": outcome.exit_code,
        "seconds": outcome.seconds,
        "ended": outcome.started + (outcome.seconds or 0),
        "gpus": ",".join(outcome.gpus),
    }


def run_hook(row: Submitted, exit_code: int | None, store: Store, messages: Messages) -> None:
    """Start the command of --on-fail, if the job has one."""
    asked = row.submission
    if not asked.on_fail:
        return
    directory = asked.directory if os.path.isdir(asked.directory) else None
    with suppress(StoreError):
        variables = store.variables(row) | {JOB_ID: str(row.id)}
        log = store.log(row.id, asked)
        tell_of_failure(asked.on_fail, asked.name, exit_code, log, variables, directory, messages)


def _wildcards(asked: Submission) -> dict[str, str]:
    """Labels get printed, so a value that may be a secret is known only by its digest."""
    shown = asked.shown_options
    options = {name: own if shown.get(name) == own else digest(own) for name, own in asked.options.items()}
    return among(options, options)
