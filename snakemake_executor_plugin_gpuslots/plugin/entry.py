"""What Snakemake loads for every command, with any executor. So it imports nothing that can fail."""

# No `from __future__ import annotations` here: Snakemake reads these types at run time.
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, Optional

from snakemake_interface_common.exceptions import ApiError
from snakemake_interface_executor_plugins.executors.base import AbstractExecutor
from snakemake_interface_executor_plugins.settings import CommonSettings, ExecutorSettingsBase

from ..model.errors import Refusal
from ..settings.options import Options
from ..settings.table import SETTINGS, parse_options

OLDEST = "8.30"
NEWEST = "9.27"  # the versions of Snakemake that we have tested

# As the local executor's, so that -j counts cores and no job starts a Snakemake of its own.
common_settings = CommonSettings(
    non_local_exec=False,
    implies_no_shared_fs=False,
    job_deploy_sources=False,
    pass_envvar_declarations_to_cmd=True,
    auto_deploy_default_storage_provider=False,
)


def _flag(name: str, **extra: bool) -> Any:
    metavar, _, text = SETTINGS[name]
    return field(default=None if metavar else False, metadata={"help": text, "metavar": metavar, **extra})


@dataclass
class ExecutorSettings(ExecutorSettingsBase):
    devices: Optional[str] = _flag("devices")
    max_gpus: Optional[str] = _flag("max_gpus")
    jobs_per_gpu: Optional[str] = _flag("jobs_per_gpu")
    stagger: Optional[str] = _flag("stagger")
    keep_for: Optional[str] = _flag("keep_for")
    timeout: Optional[str] = _flag("timeout")
    time_limit: Optional[str] = _flag("time_limit")
    log_dir: Optional[str] = _flag("log_dir")
    hide_gpus: bool = _flag("hide_gpus")
    busy_mem: Optional[str] = _flag("busy_mem")
    ignore_busy: bool = _flag("ignore_busy")
    lock_dir: Optional[str] = _flag("lock_dir", env_var=True)
    lock_pattern: Optional[str] = _flag("lock_pattern")
    fallback_gpus: Optional[str] = _flag("fallback_gpus")

    def __post_init__(self) -> None:
        # Checked now, so that a dry run finds a typo too. And Snakemake is about to change directory.
        options = options_of(self)
        self.lock_dir = self.lock_dir and options.lock_dir
        self.lock_pattern = options.lock_pattern or self.lock_pattern


@contextmanager
def as_api_error() -> Iterator[None]:
    """The one kind of error that Snakemake prints without lines of traceback."""
    try:
        yield
    except Refusal as refusal:
        raise ApiError(f"gpuslots: {refusal}") from None


def options_of(settings: Optional[ExecutorSettings]) -> Options:
    with as_api_error():
        return parse_options(vars(settings) if settings else {}, prefix="--gpuslots-")


def unsupported(what: str) -> ApiError:
    return ApiError(
        f"gpuslots: this Snakemake {what}. We support Snakemake {OLDEST} to {NEWEST}: "
        "install one of those, or a newer gpuslots."
    )


class Executor(AbstractExecutor):
    """Hands over to the real executor, which needs Snakemake's private parts."""

    def __new__(cls, workflow: Any, logger: Any) -> Any:
        try:
            from .executor import GpuExecutor

            return GpuExecutor(workflow, logger)
        except (ImportError, AttributeError) as error:
            raise unsupported(f"lacks a part that we need ({error})") from None
