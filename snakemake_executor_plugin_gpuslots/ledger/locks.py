"""File locks, as the ledger and other tools use them."""

import fcntl
import os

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


def is_at(fd: int, path: str) -> bool:
    """Whether the open file is still the one at `path`. A lock on a deleted file guards nothing."""
    try:
        return os.path.samestat(os.fstat(fd), os.lstat(path))
    except OSError:
        return False
