"""A lease that this run owns."""

import time

from ..ledger import usage
from ..ledger.lease import LeaseFile
from ..model.job import Grant
from ..model.messages import Messages


class Holding:
    """Any thread may use it, so that nothing stands between a job's end and the release of its GPUs."""

    def __init__(self, grant: Grant, file: LeaseFile, usage_dir: str | None, messages: Messages) -> None:
        self.grant = grant
        self.file = file
        self.usage_dir = None if grant.lease.parents else usage_dir  # a nested lease counts with its parent
        self.job_started: float | None = None
        self.is_released = False
        self._warn = messages.warn

    def started(self, pid: int) -> None:
        self.job_started = self.job_started or time.monotonic()
        self.grant.lease.job_pid = pid
        self.file.save()

    def mark_as_stopping(self, killed_by: float) -> None:
        if self.grant.lease.stopping != killed_by:
            self.grant.lease.stopping = killed_by
            self.file.save()

    def release(self) -> None:
        """The one place where a lease of ours ends."""
        self.is_released = True
        self.file.release()
        if not (self.usage_dir and self.job_started):
            return
        try:
            usage.record(self.usage_dir, self.grant.lease, self.grant.weight)
        except OSError as error:
            self._warn(
                f"cannot record usage in {self.usage_dir}: {error.strerror}. "
                "Have root run `install -d -m 1777` on it."
            )
