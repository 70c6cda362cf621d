"""The lock whose holder alone may change a queue's jobs, and how a runner starts with it.

The runner also keeps its notes in the lock's file, where a command can read them at little cost.
"""

import json
import os
import sys
from collections.abc import Mapping
from contextlib import suppress
from typing import NamedTuple

from ..ledger.locks import is_owned, try_to_own
from ..model.names import RUNNER_MODULE
from ..processes import procfs
from ..processes.nesting import outside_the_lease
from ..settings.table import LOCK_DIR_VARIABLE

LOG = "runner.log"
_LOCK = "runner.lock"
_MAX_LOG_BYTES = 2**20


class Notes(NamedTuple):
    """What a live runner tells the user's commands."""

    pid: int = 0
    gpus: list[str] | None = None  # It sees these, once it has looked.
    reasons: Mapping[str, str] = {}  # They say why the jobs of each kind wait.
    trouble: str | None = None  # It keeps all jobs waiting.


def take(folder: str) -> int | None:
    """Return a descriptor that has the lock until it is closed, or None if another process has it."""
    lock = os.open(f"{folder}/{_LOCK}", os.O_RDWR | os.O_CREAT, 0o600)
    if try_to_own(lock):
        write_notes(lock, Notes())
        return lock
    os.close(lock)
    return None


def write_notes(lock: int, notes: Notes) -> None:
    """We overwrite the first line, which works on a full disk too."""
    with suppress(OSError):
        os.pwrite(lock, f"{json.dumps(notes)}\n".encode(), 0)


def read_notes(folder: str) -> Notes | None:
    """Return None if nobody has the lock."""
    with suppress(FileNotFoundError), open(f"{folder}/{_LOCK}", "rb") as lock:
        if is_owned(lock.fileno()):
            with suppress(ValueError, TypeError):  # They may be caught while they change.
                return Notes(*json.loads(lock.readline()))
            return Notes()
    return None


def holders(folder: str) -> list[int]:
    path = os.path.realpath(f"{folder}/{_LOCK}")
    return [pid for pid in procfs.all_pids() if path in procfs.open_files(pid, for_writing=True)]


def ensure_runner(folder: str, lock_dir: str) -> bool:
    """Start a runner if nobody has the lock, and tell whether we have.

    Call it after you have added a job. Whoever has the lock looks for new jobs again after letting go.
    """
    lock = take(folder)
    if lock is None:
        return False
    import subprocess  # Most submits find a runner, and need not pay for these.

    from ..gpus.machine import CHOOSING_VARIABLES

    inherited = outside_the_lease(os.environ).items()
    environment = {name: value for name, value in inherited if name not in CHOOSING_VARIABLES}
    with open(lock), open(f"{folder}/{LOG}", "ab") as log:
        if log.tell() > _MAX_LOG_BYTES:
            log.truncate(0)
        subprocess.Popen(
            [sys.executable, "-P", "-m", RUNNER_MODULE, folder, str(lock)],
            env=environment | {LOCK_DIR_VARIABLE: lock_dir},
            cwd="/",
            stdin=subprocess.DEVNULL,
            stdout=log,
            stderr=log,
            pass_fds=[lock],
            start_new_session=True,
        )
    return True
