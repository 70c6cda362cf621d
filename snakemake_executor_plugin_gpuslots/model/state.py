"""The states of a job. `gpuslots submit` imports this file, so it must stay small."""

from enum import StrEnum


class State(StrEnum):
    """Where a job is in its life."""

    EXPECTED = "expected"  # its inputs are not ready
    WAITING = "waiting"
    RUNNING = "running"
    ENDED = "ended"  # its processes are gone, and the front end has yet to give its word
    DONE = "done"
    FAILED = "failed"
    CANCELLED = "cancelled"  # by the user, or since it needs a job that gave no results
    INTERRUPTED = "interrupted"  # the run stopped first

    @property
    def is_final(self) -> bool:
        return self in (State.DONE, State.FAILED, State.CANCELLED, State.INTERRUPTED)
