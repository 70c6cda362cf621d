"""What the user has asked for a plain command, and what has become of a submitted one."""

import hashlib
import shlex
from typing import Annotated, Any, NamedTuple

from msgspec import Meta, Struct

from ..model.arguments import options_of, script_of
from ..model.job import Spec, State
from ..model.request import Request
from ..model.text import plain
from ..settings.parsing import parse_ram

NO_RUNNER = "no runner is serving the queue; `gpuslots wait` or `gpuslots submit` starts one"


class Asked(Struct, frozen=True, omit_defaults=True, kw_only=True):
    """The options that `run`, `submit` and `batch` share. Times are in seconds."""

    request: Request | None = None  # There is none for --gpus 0.
    assignments: dict[str, str] = {}  # from --env
    auto: bool = False
    runtime: float | None = None
    timeout: float | None = None
    time_limit: float | None = None
    idle_limit: float | None = None
    grace: float | None = None
    preemptible: bool = False
    on_fail: str | None = None
    ram_mib: int | None = None  # from --mem
    total_ram: str | None = None  # from --ram
    threads: int | None = None
    retries: int = 0
    label: str | None = None

    def spec(self, request: Request | None, **more: Any) -> Spec:
        """The `request` is ours, narrowed to the GPUs that suit it."""
        return Spec(
            request,
            auto=self.auto and request is not None and request.count == 1,
            runtime=self.runtime and self.runtime / 60,
            time_limit=self.time_limit,
            idle_limit=self.idle_limit,
            timeout=self.timeout,
            grace=self.grace,
            preemptible=self.preemptible,
            ram_mib=self.ram_mib,
            total_ram_mib=parse_ram(self.total_ram) if self.total_ram else None,
            threads=self.threads,
            retries=self.retries,
            in_order=True,
            **more,
        )


class Submission(Asked, frozen=True, omit_defaults=True, kw_only=True):
    """It never changes. Its environment is stored apart, since a sweep's jobs all have the same."""

    command: Annotated[list[str], Meta(min_length=1)]
    program: str  # the file that was found for its first word
    directory: str
    umask: int
    visible: dict[str, str] = {}  # the variables that confine it to some GPUs
    log: str | None = None  # from --log
    fallback_gpus: tuple[int, int] | None = None
    parent: int | None = None  # the submitted job that submitted it
    after: list[int] = []

    @property
    def name(self) -> str:
        """This is all that colleagues see of it."""
        return plain(self.label or script_of(self.command))

    @property
    def options(self) -> dict[str, str]:
        return self.assignments | options_of(self.command, script_of(self.command))

    @property
    def as_typed(self) -> str:
        return shlex.join(self.command)

    @property
    def kind(self) -> str:
        """Jobs of one kind wait for the same reason."""
        return hashlib.sha256(ascii((self.request, self.visible, self.timeout)).encode()).hexdigest()[:12]


class Submitted(NamedTuple):
    """A row of the store. Its times are in seconds since 1970."""

    id: int
    revision: int  # that of the store, when this row last changed
    state: State
    submission: Submission
    priority: int
    attempts: int
    retries_spent: int
    submitted: float | None
    started: float | None  # its last attempt
    ended: float | None
    seconds: float | None
    gpus: list[str]
    exit_code: int | None
    reason: str | None  # why it has ended as it has, or what was unusual about its last attempt
    error: str | None  # the last line that it printed before it failed
    is_skipped: bool  # It was cancelled since a job that it needs gave no results.

    @property
    def title(self) -> str:
        return f"job {self.id} ({self.submission.name})"

    @property
    def has_failed(self) -> bool:
        return self.state in (State.FAILED, State.INTERRUPTED)
