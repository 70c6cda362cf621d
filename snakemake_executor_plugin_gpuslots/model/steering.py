"""What a user can ask of a live run, and how they name its jobs."""

import re
from collections.abc import Collection, Iterable, Sequence
from typing import NamedTuple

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


class Selection(NamedTuple):
    """`train seed=3`, `seed=3`, or a label as printed, perhaps without some of its wildcards."""

    text: str
    rules: frozenset[str]
    values: tuple[tuple[str, str], ...]

    @classmethod
    def of(cls, words: Sequence[str]) -> "Selection":
        text = " ".join(words)
        if label := re.fullmatch(r"([^\[= ]+)\[(.*)\]", text):
            words = [label[1], *re.split(r", *(?=[\w.-]+=)", label[2])]
        elif len(words) == 1:
            words = re.split(r" +(?=[\w.-]+=)", text)
        parts = [word.partition("=") for word in words]
        rules = frozenset(name for name, equals, _ in parts if not equals)
        return cls(text, rules, tuple((name, value) for name, equals, value in parts if equals))

    def among(self, jobs: Iterable[Job]) -> list[Job]:
        jobs = [job for job in jobs if not job.spec.runs_nothing]
        exact = [job for job in jobs if job.label == self.text]
        return exact or [job for job in jobs if self._matches(job)]

    def could_match(self, rule: str, wildcards: Collection[str]) -> bool:
        return bool(self.text) and self.rules <= {rule} and all(name in wildcards for name, _ in self.values)

    def _matches(self, job: Job) -> bool:
        has_values = all(job.wildcards.get(name) == value for name, value in self.values)
        return has_values and self.could_match(job.rule, job.wildcards)
