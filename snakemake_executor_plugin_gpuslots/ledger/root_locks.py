"""A second trace of each lease, which nobody can delete.

Records can vanish under live jobs, by an `rm -rf` in /tmp for one. So a lease also read-locks one
byte of the root directory for each of its GPUs, at an offset made of the ledger's path, the GPU
and the lease's id. One more byte tells whose it is, for `max-gpus-per-user`. Nothing can write-lock a
directory, so this disturbs no other program.
"""

import fcntl
import os
import sys
import zlib
from collections.abc import Collection, Iterable
from contextlib import suppress

from ..model.lease import Lease
from .locks import FLOCK

ID_DIGITS = 8  # So many hexadecimal digits of a lease's id choose its byte.
_SPAN = 1 << 4 * ID_DIGITS


def take(ledger: str, lease: Lease) -> int:
    """The locks belong to the descriptor, so a job inherits them as it does its record's."""
    fd = os.open("/", os.O_RDONLY)
    for key in [*(part.uuid for part in lease.parts), _our_user()]:
        _set(fd, fcntl.F_RDLCK, _base(ledger, key) + int(lease.id[:ID_DIGITS], 16), 1)
    return fd


def release(fd: int) -> None:
    _set(fd, fcntl.F_UNLCK, 0, 0)


def locked_by_leases(ledger: str, uuids: Iterable[str]) -> dict[str, list[str]]:
    """Return the start of each live lease's id, with the GPUs that it holds."""
    found: dict[str, list[str]] = {}
    fd = os.open("/", os.O_RDONLY)
    try:
        for uuid in uuids:
            base = _base(ledger, uuid)
            ranges = [(base, base + _SPAN)]
            while ranges:
                low, high = ranges.pop()
                if low < high and (byte := _locked_byte(fd, low, high)) is not None:
                    found.setdefault(f"{byte - base:0{ID_DIGITS}x}", []).append(uuid)
                    ranges += [(low, byte), (byte + 1, high)]
    finally:
        os.close(fd)
    return found


def of_our_user(ledger: str) -> Collection[str]:
    """Return the start of the id of each live lease of our user's."""
    return locked_by_leases(ledger, [_our_user()]).keys()


def _our_user() -> str:
    return f"user {os.geteuid()}"


def _base(ledger: str, key: str) -> int:
    return (zlib.crc32(os.fsencode(f"{ledger}\0{key}")) >> 2) * _SPAN


def _set(fd: int, kind: int, start: int, length: int) -> None:
    # Where such locks don't exist, the records alone guard the GPUs.
    if sys.platform == "linux":
        with suppress(OSError):
            fcntl.fcntl(fd, fcntl.F_OFD_SETLK, FLOCK.pack(kind, os.SEEK_SET, start, length, 0))


def _locked_byte(fd: int, low: int, high: int) -> int | None:
    if sys.platform == "linux":
        with suppress(OSError):
            query = FLOCK.pack(fcntl.F_WRLCK, os.SEEK_SET, low, high - low, 0)
            kind, _, start, length, _ = FLOCK.unpack(fcntl.fcntl(fd, fcntl.F_OFD_GETLK, query))
            if kind != fcntl.F_UNLCK and length == 1:
                return int(start)
    return None
