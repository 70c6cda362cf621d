"""The files and locks of a lease that this process owns."""

import fcntl
import os
import threading
import time
from collections.abc import Sequence
from contextlib import suppress

from ..model.gpu import Gpu
from ..model.lease import Lease
from . import root_locks, usage
from .directory import Directory, LedgerError, new_id
from .ledger import STALE_SECONDS, Ledger
from .other_locks import OtherLocks
from .records import MAX_BYTES, dump, file_name, load, load_lease


class LeaseFile:
    """A lease starts as a claim, and counts for good once confirmed. Any thread may save or release it."""

    def __init__(self, ledger: Ledger, lease: Lease, is_claim: bool = True) -> None:
        lease.id = new_id()
        lease.claimed = time.monotonic()
        lease.confirmed = not is_claim
        self._lease = lease
        self._directory = ledger.directory
        self._lock = threading.Lock()
        self._is_closed = False
        self._file = ledger.directory.publish(file_name(lease), dump(lease))
        self.path = self._file.path
        # The job inherits these, or a killed Snakemake would free a GPU that is still in use.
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
        """Return False if we were held up so long that others may have taken the claim for lapsed."""
        self._lease.confirmed = True
        with self._directory.explaining():
            self._file.write(dump(self._lease))
        return time.monotonic() - self._lease.claimed < STALE_SECONDS - 1

    def save(self) -> None:
        with self._lock, suppress(OSError):  # Such details are not worth a job's life.
            if not self._is_closed:
                self._file.write(dump(self._lease))

    def close(self, releases: bool = True) -> None:
        """Unless it `releases` the lease, that lasts for as long as its job's supervisor keeps it."""
        with self._lock:
            if self._is_closed:
                return
            self._is_closed = True
            if releases:
                _release(self.path, self.fds)
            for fd in self.fds:
                os.close(fd)


def name_job_for_owner(fd: int, job_pid: int, supervisor_pid: int) -> None:
    """An owner that was killed just as its job started has not put the job's PIDs into the lease."""
    data = os.pread(fd, MAX_BYTES, 0)
    lease = load(data, Lease)
    if lease and lease.supervisor_pid != supervisor_pid:
        lease.job_pid = job_pid
        lease.supervisor_pid = supervisor_pid
        with suppress(OSError):
            os.pwrite(fd, dump(lease).ljust(len(data)), 0)


def end_for_owner(path: str, fds: Sequence[int], usage_dir: str | None, weight: float) -> None:
    """A supervisor ends a lease whose owner has gone, or has left the lease to it."""
    is_live = os.fstat(fds[0]).st_nlink > 0
    if usage_dir and is_live and (lease := load_lease(os.pread(fds[0], MAX_BYTES, 0))):
        with suppress(OSError):
            usage.record(usage_dir, lease, weight)
    _release(path, fds)
    with suppress(LedgerError):
        Directory(os.path.dirname(path), "").sweep()


def _release(path: str, fds: Sequence[int]) -> None:
    """This frees the GPUs even if a stray child of the job still has the descriptors."""
    record, root, *others = fds
    for fd in others:
        fcntl.flock(fd, fcntl.LOCK_UN)
    root_locks.release(root)
    with suppress(OSError):
        os.unlink(path)
    fcntl.flock(record, fcntl.LOCK_UN)
