"""The lock whose holder alone may change a queue's jobs, and how a runner starts with it."""

import os
import sys
from contextlib import suppress
from pathlib import Path

from ..gpus.machine import CHOOSING_VARIABLES
from ..ledger.locks import is_owned, try_to_own
from ..model.names import RUNNER_MODULE
from ..processes import procfs
from ..processes.nesting import outside_the_lease
from ..settings.table import LOCK_DIR_VARIABLE

LOG = "runner.log"
_LOCK = "runner.lock"
_MAX_LOG_BYTES = 2**20


def take(folder: Path) -> int | None:
    """Return a descriptor that has the lock until it is closed, or None if another process has it."""
    lock = os.open(folder / _LOCK, os.O_RDWR | os.O_CREAT, 0o600)
    if try_to_own(lock):
        return lock
    os.close(lock)
    return None


def is_held(folder: Path) -> bool:
    with suppress(FileNotFoundError), open(folder / _LOCK, "rb") as lock:
        return is_owned(lock.fileno())
    return False


def holders(folder: Path) -> list[int]:
    path = os.path.realpath(folder / _LOCK)
    return [pid for pid in procfs.all_pids() if path in procfs.open_files(pid, for_writing=True)]


def ensure_runner(folder: Path, lock_dir: str) -> bool:
    """Start a runner if nobody has the lock, and tell whether we have.

    Call it after you have added a job. Whoever has the lock looks for new jobs again after letting go.
    """
    lock = take(folder)
    if lock is None:
        return False
    import subprocess  # Most submits find a runner, and need not pay for this.

    inherited = outside_the_lease(os.environ).items()
    environment = {name: value for name, value in inherited if name not in CHOOSING_VARIABLES}
    with open(lock), open(folder / LOG, "ab") as log:
        if log.tell() > _MAX_LOG_BYTES:
            log.truncate(0)
        subprocess.Popen(
            [sys.executable, "-P", "-m", RUNNER_MODULE, str(folder), str(lock)],
            env=environment | {LOCK_DIR_VARIABLE: lock_dir},
            cwd="/",
            stdin=subprocess.DEVNULL,
            stdout=log,
            stderr=log,
            pass_fds=[lock],
            start_new_session=True,
        )
    return True
