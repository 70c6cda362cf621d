"""What a user can ask of a live run, and how they name its jobs."""

import re
from collections.abc import Iterable, Sequence

from msgspec import Struct

from .job import Job
from .stored import Real, Whole

MAX_LISTED = 100  # running jobs in an answer, and as many waiting ones


class Order(Struct):
    command: str  # queue, cancel, prioritize or limit
    words: list[str] = []  # that name the jobs
    limit: Whole | None = None
    # So that a copy of the file under another name, or at a later time, is no order.
    name: str = ""
    expires: Real = 0


class Listed(Struct):
    """A line of `gpuslots queue`. The fields are the keys of its JSON."""

    label: str
    rule: str
    wildcards: dict[str, str]
    gpus: list[str]  # that it runs on
    seconds: Real | None  # for which it has run or waited
    seconds_left: Real | None  # an estimate: for a waiting job, its whole time
    reason: str | None  # why it waits


class Answer(Struct):
    done: list[str] = []  # sentences
    error: str | None = None
    matched: bool = True
    running: list[Listed] = []
    waiting: list[Listed] = []
    more_running: Whole = 0
    more_waiting: Whole = 0


def matching(words: Sequence[str], jobs: Iterable[Job]) -> list[Job]:
    """`train seed=3`, `seed=3`, or a label as printed, perhaps without some of its wildcards."""
    jobs = [job for job in jobs if not job.runs_nothing]
    text = " ".join(words)
    if exact := [job for job in jobs if job.label == text]:
        return exact
    if label := re.fullmatch(r"([^\[= ]+)\[(.*)\]", text):
        words = [label[1], *re.split(r", *(?=\w+=)", label[2])]
    elif len(words) == 1:
        words = re.split(r" +(?=\w+=)", text)
    rules = {word for word in words if "=" not in word}
    pairs = [w.partition("=") for w in words if "=" in w]
    return [
        job
        for job in jobs
        if rules <= {job.rule} and all(job.wildcards.get(name) == value for name, _, value in pairs)
    ]
