"""What a supervisor does in its owner's place, when the owner has been killed or is stopped."""

import os
import time
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from ..history.file import Entry, History
from ..ledger import usage
from ..ledger.lease import release
from ..ledger.records import MAX_BYTES, load_lease
from ..model.job import Failure, Outcome
from ..model.messages import Messages
from ..model.stored import from_json
from .causes import TERMINATED, explain, shell_code
from .output import Log


class Will(NamedTuple):
    """What an owner leaves with its supervisor. It travels through `marshal`, so it has plain types only."""

    lease_path: str
    usage_dir: str | None
    weight: float
    began: float
    history_dir: str | None
    opening: bytes | None  # the job's first entry in the history
    own_logs: list[str]

    def for_supervisor(self) -> tuple[str, object]:
        return __name__, tuple(self)


def give_back(details: Any, locks: list[int]) -> None:
    """The owner will do the rest when it wakes."""
    release(Will(*details).lease_path, locks)


def finish(details: Any, locks: list[int], returncode: int, timed_out: bool, tails: list[bytes]) -> None:
    will = Will(*details)
    try:
        if will.usage_dir and (lease := load_lease(os.pread(locks[0], MAX_BYTES, 0))):
            with suppress(OSError):
                usage.record(will.usage_dir, lease, will.weight)
        entry = from_json(will.opening, Entry) if will.opening else None
        if will.history_dir and entry and entry.job:
            _complete(entry.job, will, shell_code(returncode), timed_out, tails)
            History(Path(will.history_dir), Messages(lambda *_: None)).append(entry)
    finally:
        release(will.lease_path, locks)


def _complete(job: Outcome, will: Will, code: int, timed_out: bool, tails: list[bytes]) -> None:
    job.exit_code = TERMINATED if timed_out and not code else code
    job.seconds = round(time.monotonic() - will.began, 3)
    if job.log and job.log not in will.own_logs:
        Log(job.log).close(job)
    if job.exit_code:
        explain(job, tails, will.own_logs, Failure.TIME_LIMIT if timed_out else None)
