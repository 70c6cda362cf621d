"""What the user has asked for a plain command, and what has become of a submitted one."""

import os
import shlex
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

from ..model.arguments import assignment, options_of, script_of, without_secrets
from ..model.digests import digest
from ..model.record import Record
from ..model.state import State
from ..model.text import plain
from ..settings.parsing import parse_ram

if TYPE_CHECKING:  # `gpuslots submit` and `gpuslots jobs` do without these, which are slow to import.
    from ..model.job import Spec
    from ..model.request import Request

NO_RUNNER = "no runner is serving the queue; `gpuslots wait` or `gpuslots submit` starts one"


class Asked(Record):
    """The options that `run`, `submit` and `batch` share. Times are in seconds."""

    request: Mapping[str, Any] | None = None  # These are the fields of a `Request`. --gpus 0 has none.
    assignments: Mapping[str, str] = {}  # They come from --env.
    auto: bool = False
    runtime: float | None = None
    timeout: float | None = None
    time_limit: float | None = None
    idle_limit: float | None = None
    grace: float | None = None
    preemptible: bool = False
    on_fail: str | None = None
    ram_mib: int | None = None  # It comes from --mem.
    total_ram: str | None = None  # It comes from --ram.
    threads: int | None = None
    retries: int = 0
    label: str | None = None

    def as_request(self) -> "Request":
        from ..model.request import Request
        from ..model.stored import converted

        return converted(self.request, Request)

    def spec(self, request: "Request | None", **more: Any) -> "Spec":
        """The `request` is ours, narrowed to the GPUs that suit it."""
        from ..model.job import Spec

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


class Submission(Asked):
    """A job as it was submitted. Its variables are stored apart, since a sweep's jobs all have the same."""

    command: Sequence[str]
    program: str  # This file was found for the command's first word.
    directory: str
    umask: int
    visible: Mapping[str, str] = {}  # These variables confine it to some GPUs.
    log: str | None = None  # It comes from --log.
    # Its streams were redirected to these files. An input that we have copied is in the store instead.
    stdin: str | None = None
    stdout: str | None = None
    stderr: str | None = None
    stdout_inode: int | None = None  # By this we notice that the script has moved the file meanwhile.
    fallback_gpus: tuple[int, int] | None = None
    parent: int | None = None  # That job has submitted this one.
    parent_attempt: int | None = None
    after: Sequence[int] = ()
    # A file that earlier jobs name was rewritten for this one. Each entry has an id, the path and the time.
    spoils: Sequence[tuple[int, str, float]] = ()

    @property
    def name(self) -> str:
        """Return all that colleagues see of it."""
        return plain(self.label or script_of(self.command))

    @property
    def options(self) -> dict[str, str]:
        return {**self.assignments, **options_of(self.command, script_of(self.command))}

    @property
    def shown(self) -> str:
        """Return its command as we print it."""
        return shlex.join(map(without_secrets, self.command))

    @property
    def shown_options(self) -> dict[str, str]:
        """Return its options as we print them."""
        assignments = (assignment(name, value).split("=", 1) for name, value in self.assignments.items())
        return dict(assignments) | options_of(map(without_secrets, self.command), script_of(self.command))

    @property
    def kind(self) -> str:
        """Jobs of one kind wait for the same reason."""
        return digest(ascii((self.request, self.visible, self.timeout, self.ram_mib, self.total_ram)))

    def is_below(self, directory: str | None) -> bool:
        """Tell whether it was submitted in this directory or below. None stands for any directory."""
        return directory is None or f"{self.directory}/".startswith(os.path.join(directory, ""))


class Submitted(NamedTuple):
    """A row of the store. Its times are in seconds since 1970."""

    id: int
    revision: int  # The store had this revision when the row last changed.
    state: State
    submission: Submission
    priority: int
    attempts: int
    retries_spent: int
    submitted: float | None
    started: float | None  # This is the start of its last attempt.
    ended: float | None
    seconds: float | None
    gpus: str  # Their labels are joined by commas.
    exit_code: int | None
    reason: str | None  # It says why the job ended as it did, or what was unusual about its last attempt.
    error: str | None  # The job printed this line last before it failed.
    is_skipped: int  # It was cancelled since a job that it needs gave no results.
    rewritten: str | None  # This file was rewritten for a later job, so this job must not start again.

    @property
    def title(self) -> str:
        return f"job {self.id} ({self.submission.name})"

    @property
    def has_failed(self) -> bool:
        return self.state in (State.FAILED, State.INTERRUPTED)
