"""A run's cores during one round. Whatever else its front end counts is treated as cores are."""

from collections import Counter
from collections.abc import Collection, Container, Hashable, Iterable, Mapping

from ..model.lease import Lease, Reservation
from .backoff import probable_end
from .occupancy import States
from .queue import Needs, Task


class Cores:
    """A scratch copy of the run's free cores, from which a round takes and reserves."""

    def __init__(self, free: Mapping[str, int], running: Collection[Task], now: float) -> None:
        self._free = dict(free)
        self._running = running
        self._now = now
        self.reserved: list[tuple[Reservation, dict[str, int]]] = []  # Each has the amounts that it keeps.

    def fit(self, task: Task, coming_back: Iterable[Task] = ()) -> bool:
        """Tell whether the task has its cores, counting those of the tasks that are `coming_back`."""
        return not self._lack(task.needs, task.seconds, coming_back)

    def might_fit(self, needs: Mapping[str, int]) -> bool:
        """Tell whether a task with these needs would fit if it took no time at all."""
        return not self._lack(tuple(needs.items()), 0, ())

    def take(self, task: Task) -> None:
        for name, amount in task.needs:
            if name in self._free:
                self._free[name] -= amount

    def reserve(self, task: Task, reservation: Reservation, coming_back: Iterable[Task]) -> None:
        """Keep the cores that the task needs beyond those that are `coming_back`."""
        back = _total(coming_back)
        amounts = {name: max(0, amount - back[name]) for name, amount in task.needs}
        self.reserved.append((reservation, amounts))

    def coming_back(self, awaited: Iterable[Lease], gpus: States) -> list[Task]:
        """Return the running GPU tasks whose cores will be free once the awaited leases have ended."""
        staying = {lease.id for state in gpus.values() for lease in state.leases}
        staying -= {lease.id for lease in awaited}
        return [
            task
            for task in self._running
            if task.requests and staying.isdisjoint(lease.id for lease in task.leases)
        ]

    def in_the_way(
        self, task: Task, coming_back: list[Task], lasting: Container[Hashable]
    ) -> list[Task] | None:
        """Return the further tasks that must end for this one to fit, or None if a `lasting` one must."""
        lack = self._lack(task.needs, task.seconds, coming_back)
        found = []
        others = (other for other in self._running if other not in lasting and other not in coming_back)
        for other in sorted(others, key=lambda other: probable_end(other, self._now)):
            if any(name in lack for name, _ in other.needs):
                found.append(other)
                lack -= _total([other])
        return None if lack else found

    def _lack(self, needs: Needs, seconds: float | None, coming_back: Iterable[Task]) -> Counter[str]:
        lack: Counter[str] = Counter()
        for name, amount in needs:
            if name in self._free:
                missing = amount + self._reserved_against(seconds, name) - self._free[name]
                if missing > 0:
                    lack[name] = missing
        return lack - _total(coming_back) if lack and coming_back else lack

    def _reserved_against(self, seconds: float | None, name: str) -> int:
        return sum(
            amounts.get(name, 0)
            for reservation, amounts in self.reserved
            if not reservation.admits(seconds, self._now)
        )


def _total(tasks: Iterable[Task]) -> Counter[str]:
    total: Counter[str] = Counter()
    for task in tasks:
        total.update(dict(task.needs))
    return total
