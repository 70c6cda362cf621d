"""The files and locks of a lease that this process owns."""

import fcntl
import os
import threading
import time
from collections.abc import Sequence
from contextlib import suppress

from ..model.gpu import Gpu
from ..model.lease import Lease
from . import root_locks
from .directory import new_id
from .ledger import STALE_SECONDS, Ledger
from .other_locks import OtherLocks
from .records import dump


class LeaseFile:
    """Starts as a claim, and counts for good once confirmed. Any thread may save or release it."""

    def __init__(self, ledger: Ledger, lease: Lease) -> None:
        lease.id = new_id()
        lease.claimed = time.monotonic()
        lease.confirmed = False
        self._lease = lease
        self._directory = ledger.directory
        self._lock = threading.Lock()
        self._released = False
        self._file = ledger.directory.publish(f"{lease.id}.lease", dump(lease))
        self.path = self._file.path
        # A job inherits these. Else a killed Snakemake would free a GPU that is still in use.
        self.fds = [self._file.fd]
        try:
            self.fds.append(root_locks.take(ledger.real_path, lease))
        except OSError:
            self._file.remove()
            with self._directory.explaining():
                raise

    def take(self, locks: OtherLocks, gpu: Gpu) -> bool:
        fd = locks.take(gpu, exclusive=self._lease.on(gpu.uuid).share == 1)
        if fd is not None:
            self.fds.append(fd)
        return fd is not None

    def confirm(self) -> bool:
        """False if we were held up so long that others may have taken the claim for lapsed."""
        self._lease.confirmed = True
        with self._directory.explaining():
            self._file.write(dump(self._lease))
        return time.monotonic() - self._lease.claimed < STALE_SECONDS - 1

    def save(self) -> None:
        with self._lock, suppress(OSError):  # such details are not worth a job's life
            if not self._released:
                self._file.write(dump(self._lease))

    def release(self) -> None:
        with self._lock:
            if self._released:
                return
            self._released = True
            release(self.path, self.fds)
            for fd in self.fds:
                os.close(fd)


def release(path: str, fds: Sequence[int]) -> None:
    """Frees the GPUs even if a stray child of the job still has the descriptors."""
    record, root, *others = fds
    for fd in others:
        fcntl.flock(fd, fcntl.LOCK_UN)
    root_locks.release(root)
    with suppress(OSError):
        os.unlink(path)
    fcntl.flock(record, fcntl.LOCK_UN)
