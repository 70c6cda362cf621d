"""Measures the RAM of our running jobs, at a bounded cost."""

import time
from collections.abc import Sequence
from operator import attrgetter

from ..model.lease import LEAST_RAM_MIB
from ..processes import procfs
from .allowance import Allowance
from .watch import Watch

# Mapped files are left out, since the kernel can drop them.
_RESIDENT = ("RssAnon:", "RssShmem:", "VmSwap:")
_PROPORTIONAL = ("Pss_Anon:", "Pss_Shmem:", "SwapPss:")
_LONGEST_PAUSE = 2  # We look at a job at least this often, in seconds, and at a young one more often.


class RamGauge:
    """It belongs to the monitor's thread.

    A process's resident size is cheap to read, but it counts in full what forked workers share. The
    proportional size is right, but takes seconds for a job that maps tens of GB. So each has its allowance.
    """

    def __init__(self) -> None:
        self._for_resident = Allowance(part=0.005)
        self._for_proportional = Allowance(part=0.005)

    def sample(self, watches: Sequence[Watch]) -> None:
        now = time.monotonic()
        for watch in sorted(watches, key=attrgetter("ram_looked")):
            is_due = now - watch.ram_looked >= min(_LONGEST_PAUSE, (now - watch.since) / 8)
            if is_due and watch.lease.supervisor_pid and self._for_resident.is_left():
                watch.ram_looked = now
                with self._for_resident.spending():
                    tree = procfs.with_descendants(procfs.children(watch.lease.supervisor_pid))
                    sizes = {pid: _resident_kib(pid) for pid in tree}
                watch.note_ram(self._mib(watch, sizes, watches))

    def _mib(self, watch: Watch, sizes: dict[int, int], watches: Sequence[Watch]) -> int:
        least = max(sizes.values(), default=0) // 1024
        most = sum(sizes.values()) // 1024
        watch.shares_ram = most >= LEAST_RAM_MIB and most > 1.05 * least
        if not watch.shares_ram:
            return most
        is_next = watch is min(
            (own for own in watches if own.shares_ram), key=attrgetter("proportional_looked")
        )
        if is_next and self._for_proportional.is_left():
            watch.proportional_looked = time.monotonic()
            with self._for_proportional.spending():
                watch.proportional_mib = (
                    sum(_kib(f"{pid}/smaps_rollup", _PROPORTIONAL) for pid in sizes) // 1024
                )
        return min(most, max(least, watch.proportional_mib))


def _resident_kib(pid: int) -> int:
    """gVisor tells only the whole."""
    return _kib(f"{pid}/status", _RESIDENT) or _kib(f"{pid}/status", ("VmRSS:",))


def _kib(path: str, fields: tuple[str, ...]) -> int:
    lines = map(str.split, procfs.read(path).decode(errors="replace").splitlines())
    return sum(int(words[1]) for words in lines if words and words[0] in fields)
