"""Which job should start first."""

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass
from graphlib import TopologicalSorter
from statistics import median
from typing import NamedTuple, TypeVar

Key = TypeVar("Key", bound=Hashable)


class Rank(NamedTuple):
    """The greatest starts first."""

    priority: float = 0  # the user's
    frees_disk: bool = False  # reads a temp() file; going by path alone would pile those up
    urgency: float = 0
    path: float = 0
    serial: int = 0  # makes ties repeatable


@dataclass(frozen=True, slots=True)
class Node:
    seconds: float | None
    gpus: float  # how much GPU it takes; 0 for a CPU job
    followers: Sequence[Hashable]


class Outlook(NamedTuple):
    urgency: float = 0
    path: float = 0  # seconds from the job's start to the end of the longest chain behind it
    feeds: bool = False


def outlooks(nodes: Mapping[Key, Node], pool_size: int) -> dict[Hashable, Outlook]:
    """Look ahead from each job that is still to run."""
    known = [node.seconds for node in nodes.values() if node.seconds]
    typical = median(known) if known else 1.0  # with nothing known, a path is a count of jobs
    seconds: dict[Hashable, float] = {
        key: typical if node.seconds is None else node.seconds for key, node in nodes.items()
    }
    graph: dict[Hashable, Node] = dict(nodes.items())
    gpu_work = sum(seconds[key] * node.gpus for key, node in graph.items()) / max(pool_size, 1)
    result: dict[Hashable, Outlook] = {}
    for key in TopologicalSorter({key: node.followers for key, node in graph.items()}).static_order():
        node = graph[key]
        # A job of N GPUs counts as N times as long: left for last, it has nothing to run beside it.
        own = seconds[key] * max(node.gpus, 1)
        path = own + max((result[follower].path for follower in node.followers), default=0)
        feeds = any(graph[follower].gpus or result[follower].feeds for follower in node.followers)
        # Whatever keeps the GPUs going stands before all of their work, not just its own chain.
        result[key] = Outlook(max(path, gpu_work) if node.gpus or feeds else path, path, feeds)
    return result
