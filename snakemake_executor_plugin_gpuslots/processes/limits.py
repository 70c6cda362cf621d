"""What `nice`, `taskset` and `ulimit` have set for a process. A submitted job gets its submitter's."""

import os
import resource
from collections.abc import Sequence
from contextlib import suppress
from typing import NamedTuple


class Limits(NamedTuple):
    nice: int
    cores: Sequence[int]
    resources: Sequence[Sequence[int]]  # Each has its number, its soft limit and its hard limit.

    @classmethod
    def ours(cls) -> "Limits":
        numbers = sorted({number for name, number in vars(resource).items() if name.startswith("RLIMIT_")})
        resources = [(number, *resource.getrlimit(number)) for number in numbers]
        return cls(os.getpriority(os.PRIO_PROCESS, 0), sorted(os.sched_getaffinity(0)), resources)

    def take_on(self) -> None:
        """Come as close as the kernel allows: only root may lower a nice value or raise a hard limit."""
        for number, soft, hard in self.resources:
            try:
                resource.setrlimit(number, (soft, hard))
            except (ValueError, OSError):
                _, most = resource.getrlimit(number)
                resource.setrlimit(number, (soft if 0 <= soft < most else most, most))
        with suppress(OSError):
            os.setpriority(os.PRIO_PROCESS, 0, self.nice)
        with suppress(OSError):
            os.sched_setaffinity(0, self.cores)
