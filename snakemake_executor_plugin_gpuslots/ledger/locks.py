"""File locks, as the ledger and other tools use them."""

import fcntl
import os
import struct

# Anyone can plant a link or a FIFO in a shared directory.
SAFELY = os.O_NOFOLLOW | os.O_NONBLOCK | os.O_NOCTTY
FLOCK = struct.Struct("hhqqi4x")  # This is `struct flock` on 64-bit Linux.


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
    """Tell whether the open file is still the one at `path`. A lock on a deleted file guards nothing."""
    try:
        return os.path.samestat(os.fstat(fd), os.lstat(path))
    except OSError:
        return False


def try_to_own(fd: int) -> bool:
    """Take a lock that `is_owned` can test without taking it for a moment, as it would with flock."""
    try:
        fcntl.fcntl(fd, fcntl.F_OFD_SETLK, FLOCK.pack(fcntl.F_WRLCK, os.SEEK_SET, 0, 0, 0))
    except (BlockingIOError, PermissionError):
        return False
    return True


def is_owned(fd: int) -> bool:
    found = fcntl.fcntl(fd, fcntl.F_OFD_GETLK, FLOCK.pack(fcntl.F_WRLCK, os.SEEK_SET, 0, 0, 0))
    return bool(FLOCK.unpack(found)[0] != fcntl.F_UNLCK)
