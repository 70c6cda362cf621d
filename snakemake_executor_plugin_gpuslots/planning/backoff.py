"""How long a waiting job may keep GPUs or cores idle."""

from collections.abc import Collection, Hashable, Iterable
from dataclasses import dataclass
from typing import Protocol

from ..model.lease import MAX_LABEL, Reservation


class Holder(Protocol):
    """A lease that has a GPU, or a running task that has cores."""

    @property
    def id(self) -> Hashable: ...
    @property
    def since(self) -> float: ...
    @property
    def ends(self) -> float | None: ...
    def idle_seconds(self, now: float) -> float: ...


def probable_end(holder: Holder, now: float) -> float:
    """Return the holder's estimated end. Without one, it will probably run as long again as it has run."""
    return holder.ends if holder.ends and holder.ends > now else 2 * now - holder.since


@dataclass
class _Outlaster:
    """A holder that was still running when a try ran out."""

    tried_since: float
    idle_before: float  # For how many seconds it had been idle when that try began.
    idle: float  # For how many seconds it had been idle when we last saw it.


class BackOff:
    """Decides how long each of a job's tries at a reservation may last.

    The first try is short, so that a notebook which never ends leaves no GPU idle for long.
    A holder that outlasts a try is not waited for again.
    Once it has ended, the next try may last twice as long as that holder went on working.
    So the job outwaits long jobs in the end.
    """

    def __init__(self) -> None:
        self.next_try_seconds = 0.0  # A try lasts for this long or for `keep-for`, whichever is longer.
        self.outlasted_by: dict[Hashable, _Outlaster] = {}

    def note_ends(self, running: Iterable[Holder], now: float) -> None:
        """Forget the holders that are no longer running, and lengthen the next try for each."""
        alive = {holder.id: holder for holder in running} if self.outlasted_by else {}
        for key, outlaster in list(self.outlasted_by.items()):
            if key in alive:
                outlaster.idle = alive[key].idle_seconds(now)
                continue
            del self.outlasted_by[key]
            worked_for = now - outlaster.tried_since - (outlaster.idle - outlaster.idle_before)
            self.next_try_seconds = max(self.next_try_seconds, 2 * worked_for)

    def wait_for(
        self,
        holders: Collection[Holder],
        label: str,
        gpus: Iterable[str],
        keep_for: float,
        now: float,
        before: Reservation | None,
    ) -> Reservation | None:
        """Begin a try, or go on with the one `before`. Return None if a holder has outlasted it."""
        since = before.since if before else now
        known_ends = [holder.ends for holder in holders if holder.ends and holder.ends > since]
        start = max([*known_ends, min(before.start, now) if before else now])

        def due(holder: Holder) -> float:
            """Return the time from which the holder's running counts against the try."""
            if holder.ends and holder.ends > since:
                return holder.ends
            fills_the_gap = holder.since > since
            return start if fills_the_gap else since

        seconds = max(keep_for, self.next_try_seconds)
        if late := [holder for holder in holders if now >= due(holder) + seconds]:
            for holder in late:
                idle = holder.idle_seconds(now)
                self.outlasted_by[holder.id] = _Outlaster(since, max(0, idle - (now - since)), idle)
            return None
        until = min(map(due, holders), default=now) + seconds
        is_open_ended = any(not holder.ends and holder.since <= since for holder in holders)
        return Reservation(label[:MAX_LABEL], tuple(gpus), since, start, until, keep_for, is_open_ended)
