"""Which job should start first, and when the last will end."""

import heapq
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import count

from ..model.job import Job

_SLACK = 1e-6  # With this, three thirds fit.


@dataclass(eq=False, slots=True)
class Node:
    """A job that has yet to end."""

    followers: Sequence[Job]
    gpus: float = 0  # It takes so many GPUs, or this part of one.
    host: float = 0  # It takes this part of the run's cores, or of whatever else limits it more.
    seconds: float | None = None  # It has this long left.
    weight: float = 0  # Ranking goes by this. It is never unknown, and more for a job that teaches us much.
    running: bool = False
    tail: float = 0  # The longest chain behind it has this weight.
    feeds: bool = False  # GPU jobs wait for it.

    @property
    def path(self) -> float:
        # A job of N GPUs counts as N times as long: left for last, it has nothing to run beside it.
        return self.weight * max(self.gpus, 1) + self.tail


Graph = Mapping[Job, Node]  # Each job comes after its followers.
_Heap = list[tuple[float, int, Node]]


def look_ahead(graph: Graph) -> None:
    for node in graph.values():
        if followers := [graph[job] for job in node.followers if job in graph]:
            node.tail = max(follower.path for follower in followers)
            node.feeds = any(follower.gpus or follower.feeds for follower in followers)


def play_out(graph: Graph, gpus: int) -> float:
    """Return the seconds until all have ended, if each starts once there is room, the longest path first."""
    awaited = Counter(job for node in graph.values() for job in node.followers)
    schedule = _ListSchedule(gpus)
    for job, node in graph.items():
        if node.running:
            schedule.start(node)
        elif not awaited[job]:
            schedule.offer(node)
    while node_that_ended := schedule.advance():
        for job in node_that_ended.followers:
            awaited[job] -= 1
            if not awaited[job] and job in graph and not graph[job].running:
                schedule.offer(graph[job])
    return schedule.now


class _ListSchedule:
    """A rough copy of the run, in which all GPUs are one pool."""

    def __init__(self, gpus: int) -> None:
        self.now = 0.0
        self._free_gpus = gpus + _SLACK
        self._free_host = 1 + _SLACK
        self._gpu_queue: _Heap = []
        self._cpu_queue: _Heap = []
        self._ending: _Heap = []
        self._serials = count()

    def offer(self, node: Node) -> None:
        queue = self._gpu_queue if node.gpus else self._cpu_queue
        heapq.heappush(queue, (-node.path, next(self._serials), node))

    def start(self, node: Node) -> None:
        self._free_gpus -= node.gpus
        self._free_host -= node.host
        heapq.heappush(self._ending, (self.now + (node.seconds or 0), next(self._serials), node))

    def advance(self) -> Node | None:
        """Start what fits, and go on to the next end."""
        for queue in (self._gpu_queue, self._cpu_queue):
            while queue and self._may_start(queue[0][-1]):
                self.start(heapq.heappop(queue)[-1])
        if not self._ending:
            return None
        self.now, _, node = heapq.heappop(self._ending)
        self._free_gpus += node.gpus
        self._free_host += node.host
        return node

    def _may_start(self, node: Node) -> bool:
        fits = node.gpus <= max(0, self._free_gpus) and node.host <= self._free_host
        return fits or not self._ending
