"""Which job should start first, and when the last will end."""

import heapq
from collections import Counter
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass
from itertools import count


@dataclass(eq=False, slots=True)
class Node:
    """A job that has yet to end."""

    followers: Sequence[Hashable]
    gpus: float = 0  # how much GPU it takes; 0 for a CPU job
    host: float = 0  # its part of the run's cores, or of whatever else limits it more
    seconds: float | None = None  # that it has left
    weight: float = 0  # `seconds` for ranking: never unknown, and more for a job that will teach us much
    running: bool = False
    tail: float = 0  # the weight of the longest chain behind it
    feeds: bool = False  # GPU jobs wait for it

    @property
    def path(self) -> float:
        # A job of N GPUs counts as N times as long: left for last, it has nothing to run beside it.
        return self.weight * max(self.gpus, 1) + self.tail


Graph = Mapping[Hashable, Node]  # each job comes after its followers


def look_ahead(graph: Graph) -> None:
    for node in graph.values():
        if followers := [graph[key] for key in node.followers if key in graph]:
            node.tail = max(follower.path for follower in followers)
            node.feeds = any(follower.gpus or follower.feeds for follower in followers)


def play_out(graph: Graph, gpus: int) -> float:
    """The seconds until all have ended, if each starts as soon as there is room, the longest path first."""
    awaited = Counter(key for node in graph.values() for key in node.followers)
    queues: tuple[list[tuple[float, int, Node]], ...] = [], []  # of GPU jobs, and of CPU jobs
    ending: list[tuple[float, int, Node]] = []
    now = 0.0
    free_gpus = gpus + 1e-6
    free_host = 1 + 1e-6
    serial = count()

    def start(node: Node) -> None:
        nonlocal free_gpus, free_host
        free_gpus = free_gpus - node.gpus
        free_host = free_host - node.host
        heapq.heappush(ending, (now + (node.seconds or 0), next(serial), node))

    def offer(node: Node) -> None:
        heapq.heappush(queues[not node.gpus], (-node.path, next(serial), node))

    for key, node in graph.items():
        if node.running or not awaited[key]:
            (start if node.running else offer)(node)
    while ending or any(queues):
        for queue in queues:
            while queue and (
                not ending or (queue[0][2].gpus <= max(0, free_gpus) and queue[0][2].host <= free_host)
            ):
                start(heapq.heappop(queue)[2])
        now, _, node = heapq.heappop(ending)
        free_gpus = free_gpus + node.gpus
        free_host = free_host + node.host
        for key in node.followers:
            awaited[key] -= 1
            if not awaited[key] and key in graph and not graph[key].running:
                offer(graph[key])
    return now
