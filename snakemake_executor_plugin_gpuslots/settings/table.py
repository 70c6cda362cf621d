"""The one table of settings. All flags, the machine's file and doctor's list follow from it."""

import math
import os
from collections.abc import Callable, Mapping
from enum import Enum
from typing import Any, NamedTuple

from ..model.record import Record
from ..model.terms import Terms
from ..model.text import duration, size
from . import parsing

DEFAULT_LOCK_DIR = "/tmp/gpuslots"  # We never follow $TMPDIR, which differs between users.
LOCK_DIR_VARIABLE = "SNAKEMAKE_GPUSLOTS_LOCK_DIR"

_RUNS = ("snakemake", "run", "batch")  # The queue is one run for all submitted jobs.
_JOBS = (*_RUNS, "submit")
_LOOKING = ("status", "doctor")
_RERUNNING = ("snakemake", "batch", "submit")  # A `gpuslots run` cannot start its command again.
_STEERING = ("queue", "cancel", "requeue", "prioritize", "limit", "jobs", "logs", "wait", "clean", "report")


class InFile(Enum):
    """Whether the machine's file may have a setting."""

    NO = "no"
    AT_START = "a run reads it when it starts"
    LIVE = "live runs follow it"


class Setting(NamedTuple):
    default: Any
    parse: Callable[[str], Any] = bool
    metavar: str | None = None  # A switch has none.
    help: str = ""
    commands: tuple[str, ...] = ()  # These have it as a flag. "snakemake" stands for the executor.
    in_file: InFile = InFile.NO
    is_path: bool = False
    variable: str | None = None  # This variable can set it too.
    show: Callable[[Any], str] = str
    unset: str = "none"  # We show this for None.


def _setting(default: Any, *arguments: Any, **more: Any) -> Any:
    return Setting(default, *arguments, **more)


class Options(Record):
    """The settings in force. Times are in seconds, and sizes in MiB."""

    terms: Terms = Terms.COMMAND
    devices: str | None = _setting(
        None,
        parsing.parse_devices,
        "LIST",
        "GPUs to choose from, as nvidia-smi's indices or as UUIDs, in order of preference (like 2,0). "
        "Default: all that your environment allows.",
        commands=(*_JOBS, *_LOOKING),
    )
    max_gpus: int | None = _setting(
        None,
        parsing.parse_max_gpus,
        "N|all",
        "Hold at most N GPUs at a time, whichever are free. Default: all.",
        commands=_RUNS,
        in_file=InFile.LIVE,
    )
    jobs_per_gpu: int | None = _setting(  # None stands for auto.
        1,
        parsing.parse_jobs_per_gpu,
        "N|auto",
        "Jobs that may share each GPU. With auto, the first jobs of a kind run alone and the rest are "
        "packed by the memory that those used. Default: 1.",
        commands=_JOBS,
    )
    stagger: float = _setting(
        0,
        parsing.parse_seconds,
        "TIME",
        "Least time between two starts on one GPU (like 3s). Default: 0.",
        commands=_RUNS,
        in_file=InFile.AT_START,
        show=duration,
    )
    keep_for: float = _setting(
        600,
        parsing.parse_seconds,
        "TIME",
        "How long a large job may keep GPUs idle while it waits for a job whose end is unknown. "
        "Default: 10m.",
        commands=_RUNS,
        in_file=InFile.AT_START,
        show=duration,
    )
    timeout: float | None = _setting(
        None,
        parsing.parse_timeout,
        "TIME",
        "Give up on a job that other runs or outside processes have kept waiting this long (like 1h). "
        "It limits only the wait, never a running job. Default: none.",
        commands=_JOBS,
        in_file=InFile.AT_START,
        show=duration,
    )
    time_limit: float | None = _setting(
        None,
        parsing.parse_limit,
        "TIME",
        "End a GPU job that runs longer than this (like 4h), as a failure. Default: none.",
        commands=_JOBS,
        in_file=InFile.AT_START,
        show=duration,
    )
    idle_limit: float | None = _setting(
        None,
        parsing.parse_limit,
        "TIME",
        "End a job, as a failure, whose GPUs have been idle and which has printed nothing for this long "
        "(like 30m). Default: none.",
        commands=_JOBS,
        in_file=InFile.AT_START,
        show=duration,
    )
    grace: float | None = _setting(
        None,
        parsing.parse_grace,
        "TIME",
        "How long a job that we stop has to save its work (like 2m), before it is killed. Default: 10s.",
        commands=_JOBS,
        in_file=InFile.AT_START,
        show=duration,
        unset="10 s",
    )
    preemptible: bool = _setting(
        False,
        help="Let GPU jobs be stopped, and started again later, when an ordinary job needs their GPUs.",
        commands=_RERUNNING,
    )
    on_fail: str | None = _setting(
        None,
        str,
        "CMD",
        "A shell command to run for each job that has failed for good. It gets GPUSLOTS_LABEL, "
        "GPUSLOTS_EXIT_CODE and GPUSLOTS_LOG.",
        commands=_JOBS,
    )
    log_dir: str | None = _setting(
        None,
        parsing.parse_path,
        "DIR",
        "Send each GPU job's output to a log of its own in DIR, with its GPUs, command and exit code.",
        commands=("snakemake", "batch"),
    )
    hide_gpus: bool = _setting(
        False, help="Hide all GPUs from jobs that ask for none.", commands=("snakemake",)
    )
    busy_mem: int = _setting(
        0,
        parsing.parse_mib,
        "SIZE",
        "Leave a GPU alone only while processes that gpuslots did not start hold more than this on it "
        "(like 1GB, to work beside an idle notebook). Default: 0.",
        commands=(*_JOBS, *_LOOKING),
        in_file=InFile.AT_START,
        show=size,
    )
    ignore_busy: bool = _setting(
        False,
        help="Also use GPUs on which other processes compute, as far as their free memory allows.",
        commands=_JOBS,
    )
    ram: float | None = _setting(
        None,
        parsing.parse_ram,
        "SIZE|none",
        "The RAM that all jobs on the machine may book together (like 200GB). With none, no job waits "
        "for RAM. Default: the machine's, less a reserve.",
        commands=(*_JOBS, *_LOOKING),
        in_file=InFile.AT_START,
        show=lambda mib: "none" if mib == math.inf else size(mib),
        unset="the machine's",
    )
    lock_dir: str = _setting(
        DEFAULT_LOCK_DIR,
        lambda text: os.path.abspath(parsing.parse_path(text)),
        "DIR",
        "Where leases are recorded. Everyone on the machine must use the same directory. "
        f"Default: {LOCK_DIR_VARIABLE} if it is set, else {DEFAULT_LOCK_DIR}.",
        commands=(*_JOBS, *_LOOKING, *_STEERING),
        in_file=InFile.AT_START,
        is_path=True,
        variable=LOCK_DIR_VARIABLE,
    )
    lock_pattern: str | None = _setting(
        None,
        parsing.parse_lock_pattern,
        "PATTERN",
        "Also honour and take another tool's flock files; {gpu_id} stands for the GPU's index. "
        "Take calls of that tool out of your commands, or a job will wait for its own lock.",
        commands=(*_RUNS, *_LOOKING),
        in_file=InFile.AT_START,
        is_path=True,
    )
    fallback_gpus: tuple[int, int] | None = _setting(
        None,
        parsing.parse_fallback,
        "NxSIZE",
        "Only on a machine with no GPU: schedule on pretend GPUs (like 4x24GB), for laptops and CI.",
        commands=(*_JOBS, *_LOOKING, "launch"),
    )
    max_gpus_per_user: int | None = _setting(
        None, lambda text: parsing.parse_count(text, 1000), in_file=InFile.LIVE
    )
    usage_dir: str | None = _setting(None, os.path.normpath, in_file=InFile.AT_START, is_path=True)
    # This has a reason for each GPU's index or UUID. machine_file.py reads it from a table of the file.
    out_of_service: Mapping[str, str] | None = _setting(
        None,
        in_file=InFile.LIVE,
        show=lambda reasons: ", ".join(f"{gpu}: {why}" for gpu, why in reasons.items()) or "none",
    )
    config: str | None = None  # This is the path of the machine's file, once we have looked for it.
    sources: dict[str, str]  # This names the flag, variable or file that gave each setting.

    def __init__(self, **given: Any) -> None:
        defaults = {name: setting.default for name, setting in SETTINGS.items()}
        super().__init__(**{**defaults, "sources": {}, **given})

    @property
    def tolerated_mib(self) -> int:
        """Return how much outside processes may hold on a GPU that a job starts on."""
        if not self.ignore_busy:
            return self.busy_mem
        from ..model.gpu import ANY_OUTSIDER  # That file would slow the start of every command.

        return ANY_OUTSIDER

    def flag(self, name: str) -> str:
        return self.terms.flag(name)

    def origin(self, name: str) -> str:
        """Name the flag or the file that gave a setting, so that the user knows what to change."""
        if self.sources.get(name, "") == self.config:
            return f"{name.replace('_', '-')} in {self.config}"
        return self.flag(name)


SETTINGS = {name: own for name, own in vars(Options).items() if isinstance(own, Setting)}


def flags_of(command: str) -> dict[str, Setting]:
    return {name: setting for name, setting in SETTINGS.items() if command in setting.commands}


def parse_options(given: Mapping[str, object], terms: Terms) -> Options:
    """`given` has the flags' texts, by the settings' names."""
    options = Options(terms=terms)
    for name, setting in SETTINGS.items():
        text = given.get(name)
        source = terms.flag(name)
        if text is None and setting.variable:
            text = os.environ.get(setting.variable) or None
            source = setting.variable
        if text is not None and text is not False:
            setattr(options, name, parsing.parse_flag(source, str(text), setting.parse))
            options.sources[name] = source
    return options
