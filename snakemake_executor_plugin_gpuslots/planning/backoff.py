"""How long a waiting job may keep GPUs or cores idle."""

from collections.abc import Collection, Container, Hashable, Iterable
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


def probable_end(holder: Holder, now: float) -> float:
    """Without a good estimate, a job that has run for long will probably run as long again."""
    return holder.ends if holder.ends and holder.ends > now else 2 * now - holder.since


class BackOff:
    """The first try is short, so that a notebook freezes nothing. Later ones outwait long jobs."""

    def __init__(self) -> None:
        self.keep: Reservation | None = None  # of the try that is on
        self.learnt = 0.0  # how long the next try may last, if that is more than `keep-for`
        self.outlasted_by: dict[
            Hashable, float
        ] = {}  # holders, with the start of the try that they outlasted

    def note_ends(self, alive: Container[Hashable], now: float) -> None:
        for holder in [holder for holder in self.outlasted_by if holder not in alive]:
            self.learnt = max(self.learnt, 2 * (now - self.outlasted_by.pop(holder)))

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
        known = [holder.ends for holder in holders if holder.ends and holder.ends > since]
        start = max([*known, opens, min(before.start, now) if before else now])

        def due(holder: Holder) -> float:
            if holder.ends and holder.ends > since:
                return holder.ends
            return start if holder.since > since else since  # one that fills the gap has until it closes

        seconds = max(keep_for, self.learnt)
        if late := [holder.id for holder in holders if now >= due(holder) + seconds]:
            self.outlasted_by |= dict.fromkeys(late, since)
            self.keep = None
            return None
        until = min(map(due, holders), default=max(start, now)) + seconds
        return Reservation(label[:MAX_LABEL], tuple(gpus), since, start, until, keep_for)
