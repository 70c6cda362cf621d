"""File locks, as the ledger and other tools use them."""

import fcntl
import os
import resource
from contextlib import suppress

# Scripts close low descriptors without a thought, as in `exec 3>log`.
FIRST_INHERITED_FD = 300

# Anyone can plant a link or a FIFO in a shared directory.
SAFELY = os.O_NOFOLLOW | os.O_NONBLOCK | os.O_NOCTTY


def try_lock(fd: int, mode: int) -> bool:
    try:
        fcntl.flock(fd, mode | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True


def unlock(fd: int) -> None:
    """Closing alone would leave the lock to any child that still has the descriptor."""
    fcntl.flock(fd, fcntl.LOCK_UN)
    os.close(fd)


def moved_up(fd: int) -> int:
    """Renumber a descriptor that a job is to inherit."""
    try:
        with suppress(OSError):
            return fcntl.fcntl(fd, fcntl.F_DUPFD_CLOEXEC, FIRST_INHERITED_FD)
        # Hundreds of jobs at once, or a low limit. Only then is it raised, since jobs inherit it.
        _, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
        resource.setrlimit(resource.RLIMIT_NOFILE, (hard if 0 <= hard < 10_240 else 10_240, hard))
        return fcntl.fcntl(fd, fcntl.F_DUPFD_CLOEXEC, FIRST_INHERITED_FD)
    finally:
        os.close(fd)


def is_at(fd: int, path: str) -> bool:
    """Whether the open file is still the one at `path`. A lock on a deleted file guards nothing."""
    try:
        return os.path.samestat(os.fstat(fd), os.lstat(path))
    except FileNotFoundError:
        return False
