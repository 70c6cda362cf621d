"""The states of a job. `gpuslots submit` imports this file, so it must stay small."""

from enum import StrEnum


class State(StrEnum):
    EXPECTED = "expected"  # Its inputs are not ready.
    WAITING = "waiting"
    RUNNING = "running"
    ENDED = "ended"  # Its processes are gone, and the front end has yet to give its word.
    DONE = "done"
    FAILED = "failed"
    CANCELLED = "cancelled"  # The user cancelled it, or it needs a job that gave no results.
    INTERRUPTED = "interrupted"  # The run stopped first.

    @property
    def is_final(self) -> bool:
        return self in (State.DONE, State.FAILED, State.CANCELLED, State.INTERRUPTED)
