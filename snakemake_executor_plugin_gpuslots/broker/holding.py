"""A lease that this run owns. It joins the `Grant` that a job sees to the `LeaseFile` in the ledger."""

import time

from ..ledger import usage
from ..ledger.lease import LeaseFile
from ..model.job import Grant
from ..model.messages import Messages
from ..processes.protocol import LeaseLocks


class Holding:
    """Any thread may use it, so that nothing stands between a job's end and the release of its GPUs."""

    def __init__(self, grant: Grant, file: LeaseFile, usage_dir: str | None, messages: Messages) -> None:
        self.grant = grant
        self.file = file
        is_counted = grant.gpus and not grant.lease.parents  # A nested lease counts with its parent.
        self.locks = LeaseLocks(file.path, file.fds, usage_dir if is_counted else None, grant.weight)
        self.job_started: float | None = None
        self.is_released = False
        self._warn = messages.warn

    def started(self, pid: int, supervisor_pid: int) -> None:
        self.job_started = self.job_started or time.monotonic()
        self.grant.lease.job_pid = pid
        self.grant.lease.supervisor_pid = supervisor_pid
        self.file.save()

    def mark_as_stopping(self, killed_by: float) -> None:
        if self.grant.lease.stopping != killed_by:
            self.grant.lease.stopping = killed_by
            self.file.save()

    def leave_to(self, left_pid: int, supervisor_pid: int) -> None:
        """The job is over but has left processes, so its supervisor keeps the lease while they work."""
        self.grant.lease.left_pid = left_pid
        self.grant.lease.supervisor_pid = supervisor_pid
        self.grant.lease.ends = None
        self.file.save()
        self.file.close(releases=False)

    def release(self) -> None:
        self.is_released = True
        self.file.close()
        usage_dir = self.locks.usage_dir
        if not (usage_dir and self.job_started):
            return
        try:
            usage.record(usage_dir, self.grant.lease, self.grant.weight)
        except OSError as error:
            self._warn(
                f"cannot record usage in {usage_dir}: {error.strerror}. "
                "Have root run `install -d -m 1777` on it."
            )
