"""Why a job did not succeed. The supervisor imports this file, so it must stay small."""

from enum import StrEnum


class Failure(StrEnum):
    """The values are stored in the history."""

    ERROR = "error"
    SIGNAL = "signal"
    OUT_OF_MEMORY = "out_of_memory"
    OUT_OF_RAM = "out_of_ram"
    TIME_LIMIT = "time_limit"
    IDLE_LIMIT = "idle_limit"
    BROKEN_GPU = "broken_gpu"
    STRAYED = "strayed"  # It computed on a GPU that it did not hold.
    CANCELLED = "cancelled"
    INTERRUPTED = "interrupted"
    REQUEUED = "requeued"


# These are no fault of the job's, so they do not count as failures.
STOPPED_BY_US = (Failure.CANCELLED, Failure.INTERRUPTED, Failure.REQUEUED)
