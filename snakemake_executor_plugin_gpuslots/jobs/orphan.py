"""What a supervisor does in its owner's place, when the owner has been killed."""

import os
import time
from contextlib import suppress
from pathlib import Path
from typing import Any

from ..history.file import Entry, History
from ..ledger import usage
from ..ledger.lease import release
from ..ledger.records import MAX_BYTES, load_lease
from ..model.job import Failure, Outcome
from ..model.messages import Messages
from ..model.stored import fields_of, from_json, to_json
from .causes import explain, shell_code
from .output import Log


def instructions(
    lease_path: str,
    usage_dir: str | None,
    weight: float,
    line: Entry | None = None,
    logs: list[str] | None = None,
) -> tuple[str, object]:
    """For `Supervised`. `line` is the job's opening line in the history, and `logs` are its rule's."""
    opening = line and to_json(fields_of(line))
    return __name__, (lease_path, usage_dir, weight, str(Path.cwd()), opening, logs, time.monotonic())


def finish(details: Any, locks: list[int], returncode: int, timed_out: bool, tails: list[bytes]) -> None:
    lease_path, usage_dir, weight, workdir, opening, logs, began = details
    try:
        if usage_dir and (lease := load_lease(os.pread(locks[0], MAX_BYTES, 0))):
            with suppress(OSError):
                usage.record(usage_dir, lease, weight)
        if opening and (line := from_json(opening, Entry)) and line.job:
            _complete(line.job, shell_code(returncode), timed_out, tails, logs, began)
            History(Path(workdir), Messages(lambda *_: None)).append(line)
    finally:
        release(lease_path, locks)


def _complete(
    job: Outcome, code: int, timed_out: bool, tails: list[bytes], logs: list[str], began: float
) -> None:
    job.exit_code = code or 143 * timed_out
    job.seconds = round(time.monotonic() - began, 3)
    if job.log:
        Log(job.log).close(job)
    if job.exit_code:
        explain(job, tails, logs, Failure.TIME_LIMIT if timed_out else None)
