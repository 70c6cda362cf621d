"""How long a waiting job may keep GPUs or cores idle."""

from collections.abc import Collection, Hashable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any, Protocol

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
    """Without a good estimate, a job that has run for long will probably run as long again."""
    return holder.ends if holder.ends and holder.ends > now else 2 * now - holder.since


@dataclass
class _Outlaster:
    """A holder that has outlasted a try."""

    tried_since: float
    idle_before: float  # its idle seconds when that try began
    idle: float  # and when we last saw it


class BackOff:
    """One job's tries at a reservation.

    The first try is short, so that a notebook which never ends leaves no GPU idle for long. A holder that
    outlasts a try is not waited for again. Once it has ended, the next try may last twice as long as that
    holder went on working, so the job outwaits long jobs in the end.
    """

    def __init__(self) -> None:
        self.reservation: Reservation | None = None  # of the try that is on
        self.next_try_seconds = 0.0  # counts if it is more than `keep-for`
        self.outlasted_by: dict[Hashable, _Outlaster] = {}

    def note_ends(self, alive: Mapping[Any, Holder], now: float) -> None:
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
        opens: float = 0,
    ) -> Reservation | None:
        """Begin a try, or go on with the one `before`. None if it has lasted too long."""
        since = before.since if before else now
        known_ends = [holder.ends for holder in holders if holder.ends and holder.ends > since]
        start = max([*known_ends, opens, min(before.start, now) if before else now])

        def due(holder: Holder) -> float:
            """When its time begins to count against the try."""
            if holder.ends and holder.ends > since:
                return holder.ends
            backfills = holder.since > since
            return start if backfills else since

        seconds = max(keep_for, self.next_try_seconds)
        if late := [holder for holder in holders if now >= due(holder) + seconds]:
            self._give_up(late, since, now)
            return None
        until = min(map(due, holders), default=max(start, now)) + seconds
        is_open_ended = any(not holder.ends and holder.since <= since for holder in holders)
        return Reservation(label[:MAX_LABEL], tuple(gpus), since, start, until, keep_for, is_open_ended)

    def _give_up(self, holders: Iterable[Holder], since: float, now: float) -> None:
        self.reservation = None
        for holder in holders:
            idle = holder.idle_seconds(now)
            self.outlasted_by[holder.id] = _Outlaster(since, max(0, idle - (now - since)), idle)
