"""Whether a queue has a runner, what that says of itself, and how one starts."""

import os
import sys
from contextlib import suppress
from pathlib import Path

from msgspec import Struct

from ..gpus.machine import CHOOSING_VARIABLES, Machine
from ..ledger.locks import is_owned, try_to_own
from ..model.stored import fields_of, from_json, to_json
from ..processes.nesting import outside_the_lease
from ..settings.table import LOCK_DIR_VARIABLE
from .submission import Submission

LOG = "runner.log"
_LOCK = "runner.lock"
_NOTICE = "runner.json"
_MAX_LOG_BYTES = 2**20


class Presence(Struct):
    """What a live runner tells the commands."""

    pid: int = 0
    gpus: list[str] | None = None  # that it sees, once it has looked
    reasons: dict[str, str] = {}  # why jobs wait, by `kind_of`


def kind_of(submission: Submission) -> str:
    """Jobs of one kind wait for the same reason."""
    return repr((submission.request, submission.visible, submission.timeout))


def gpus_seen(machine: Machine) -> list[str] | None:
    """None where a GPU does not answer, since two processes may then differ by chance."""
    return None if machine.unusable else sorted(f"{gpu.uuid} {gpu.memory_mib}" for gpu in machine.gpus)


def of_runner(folder: Path) -> Presence | None:
    """None if there is none."""
    try:
        with open(folder / _LOCK, "rb") as lock:
            if not is_owned(lock.fileno()):
                return None
    except FileNotFoundError:
        return None
    with suppress(OSError):
        return from_json((folder / _NOTICE).read_bytes(), Presence) or Presence()
    return Presence()


def publish(folder: Path, presence: Presence) -> None:
    with suppress(OSError):  # on a full disk
        draft = folder / f"{_NOTICE}.draft"
        draft.write_bytes(to_json(fields_of(presence)))
        draft.replace(folder / _NOTICE)


def ensure_runner(folder: Path, lock_dir: str) -> bool:
    """Call it after the change to the store: a runner looks there once more after it has let go of the lock.

    True if it has started one.
    """
    with open(os.open(folder / _LOCK, os.O_RDWR | os.O_CREAT, 0o600)) as lock:
        if not try_to_own(lock.fileno()):
            return False
        import subprocess  # here, since most submits find a runner

        (folder / _NOTICE).unlink(missing_ok=True)
        inherited = outside_the_lease(os.environ).items()
        environment = {name: value for name, value in inherited if name not in CHOOSING_VARIABLES}
        with open(folder / LOG, "ab") as log:
            if log.tell() > _MAX_LOG_BYTES:
                log.truncate(0)
            subprocess.Popen(
                [sys.executable, "-P", "-m", f"{__package__}.runner", str(folder), str(lock.fileno())],
                env=environment | {LOCK_DIR_VARIABLE: lock_dir},
                cwd="/",
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                pass_fds=[lock.fileno()],
                start_new_session=True,
            )
    return True
