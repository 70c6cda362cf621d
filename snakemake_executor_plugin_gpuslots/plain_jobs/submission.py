"""A submitted job: what its user asked for, and what has become of it."""

import shlex
from enum import StrEnum
from typing import NamedTuple

from msgspec import Struct

from ..model.arguments import options_of, script_of
from ..model.job import State
from ..model.request import Request
from ..model.text import plain


class Submission(Struct, frozen=True, omit_defaults=True):
    """It never changes. Its environment is stored apart, since a sweep's jobs all have the same."""

    command: list[str]
    program: str  # the file that was found for its first word
    directory: str
    umask: int
    request: Request | None = None  # None for --gpus 0
    visible: dict[str, str] = {}  # the variables that confine it to some GPUs
    assignments: dict[str, str] = {}  # from --env
    auto: bool = False
    runtime: float | None = None  # seconds, as are the next three
    timeout: float | None = None
    time_limit: float | None = None
    grace: float | None = None
    preemptible: bool = False
    on_fail: str | None = None
    retries: int = 0
    label: str | None = None
    log: str | None = None  # from --log
    fallback_gpus: tuple[int, int] | None = None
    parent: int | None = None  # the submitted job that submitted it

    @property
    def name(self) -> str:
        """What colleagues see."""
        return plain(self.label or script_of(self.command))

    @property
    def options(self) -> dict[str, str]:
        return self.assignments | options_of(self.command, script_of(self.command))

    @property
    def as_typed(self) -> str:
        return shlex.join(self.command)


class Wish(StrEnum):
    """What its user wants of a job that runs. The values are stored."""

    CANCEL = "cancel"
    KILL = "kill"  # a second cancel of a job with --gpus 0, as a second Ctrl-C
    REQUEUE = "requeue"


class Submitted(NamedTuple):
    """A row of the store."""

    id: int
    revision: int  # of the store, when this row last changed
    state: State
    submission: Submission
    priority: int
    wish: Wish | None
    attempts: int
    retries_spent: int
    started: float | None  # its last attempt
    seconds: float | None
    gpus: list[str]
    exit_code: int | None
    reason: str | None  # for its end

    @property
    def title(self) -> str:
        return f"job {self.id} ({self.submission.name})"


class End(NamedTuple):
    """Of an attempt, or of a wait. The state is `WAITING` if another attempt follows."""

    state: State
    reason: str | None = None
    exit_code: int | None = None
    seconds: float | None = None
    spends_retry: bool = False
