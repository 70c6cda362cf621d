"""What a user can ask of a live run, and how they name its jobs."""

import re
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import NamedTuple, TypeVar

from msgspec import Struct

from .arguments import abbreviated
from .job import Job, Outcome
from .stored import Real, Whole

MAX_LISTED = 100  # An answer lists at most so many running jobs, and as many waiting ones.

Named = TypeVar("Named", Job, Outcome)


class Order(Struct):
    command: str  # This is queue, cancel, requeue, prioritize, limit or clean.
    words: list[str] = []  # They name the jobs. With none, all jobs are meant.
    failed: bool = False  # Only jobs that have failed or were interrupted are meant.
    directory: str | None = None  # Only the jobs of this directory and below are meant.
    limit: Whole | None = None
    older_than: Real = 0  # Only jobs that ended so many seconds ago are cleaned.
    is_dry_run: bool = False
    # With these, a copy of the file under another name, or at a later time, is no order.
    name: str = ""
    expires: Real = 0


class Listed(Struct):
    """A line of `gpuslots queue`. The fields are the keys of its JSON."""

    label: str
    rule: str
    wildcards: dict[str, str]
    gpus: list[str]
    seconds: Real | None  # It has run or waited for this long.
    seconds_left: Real | None  # This is an estimate. A waiting job has all its time left.
    reason: str | None  # It says why the job waits, or what is unusual about one that runs.
    command: str | None = None


class Answer(Struct):
    done: list[str] = []  # These sentences say what was done.
    error: str | None = None
    hint: str = ""  # It helps to name a job, if none has matched.
    elsewhere: str = ""  # It names the jobs that match, but are in another directory.
    requeued: list[Whole] = []  # These are the ids of submitted jobs.
    running: list[Listed] = []
    waiting: list[Listed] = []
    more_running: Whole = 0
    more_waiting: Whole = 0


class Selection(NamedTuple):
    """Words name jobs as in `train seed=3` or `seed=3`, or by a label that may lack some wildcards.

    No words at all match every job.
    """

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

    def among(self, jobs: Iterable[Named]) -> list[Named]:
        jobs = list(jobs)
        exact = [job for job in jobs if job.label == self.text]
        return exact or list(filter(self._matches, jobs))

    def _matches(self, job: Named) -> bool:
        aliases = job.aliases if isinstance(job, Job) else ()
        return self.text in aliases or self.matches(job.rule, job.wildcards, bool(job.command))

    def could_match(self, rule: str, wildcards: Collection[str]) -> bool:
        return self.rules <= {rule} and all(name in wildcards for name, _ in self.values)

    def matches(self, rule: str, wildcards: Mapping[str, str], is_command: bool) -> bool:
        """A command is also known by each of its arguments."""
        names = {rule, *wildcards.values()} if is_command else {rule}
        has_names = all(name in names or abbreviated(name) in names for name in self.rules)
        has_values = all(wildcards.get(name) in (value, abbreviated(value)) for name, value in self.values)
        return has_names and has_values
