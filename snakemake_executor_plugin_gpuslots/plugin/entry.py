"""What Snakemake loads for every command, with any executor. So it imports nothing that can fail."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import field, make_dataclass
from typing import Any, Optional

from snakemake_interface_common.exceptions import ApiError
from snakemake_interface_executor_plugins.executors.base import AbstractExecutor
from snakemake_interface_executor_plugins.settings import CommonSettings, ExecutorSettingsBase

from ..model.errors import Refusal
from ..model.terms import Terms
from ..settings.table import Options, Setting, flags_of, parse_options

# The versions of Snakemake that we have tested.
OLDEST = "8.30"
NEWEST = "9.27"

# As the local executor's, so that -j counts cores and no job starts a Snakemake of its own.
common_settings = CommonSettings(
    non_local_exec=False,
    implies_no_shared_fs=False,
    job_deploy_sources=False,
    pass_envvar_declarations_to_cmd=True,
    auto_deploy_default_storage_provider=False,
)


@contextmanager
def as_api_error() -> Iterator[None]:
    """The one kind of error that Snakemake prints without lines of traceback."""
    try:
        yield
    except Refusal as refusal:
        raise ApiError(f"gpuslots: {refusal}") from None


def options_of(settings: object) -> Options:
    with as_api_error():
        return parse_options(vars(settings) if settings else {}, Terms.RULE)


def _as_field(name: str, setting: Setting) -> tuple[str, Any, Any]:
    metadata = {"help": setting.help, "metavar": setting.metavar, "env_var": bool(setting.variable)}
    if setting.metavar:
        return name, Optional[str], field(default=None, metadata=metadata)  # Snakemake cannot read `| None`
    return name, bool, field(default=False, metadata=metadata)


def _check(settings: object) -> None:
    """Now, so that a dry run finds a typo too. Paths are made whole before Snakemake changes directory."""
    options = options_of(settings)
    for name, setting in flags_of("snakemake").items():
        if setting.is_path and getattr(settings, name) and getattr(options, name):
            setattr(settings, name, getattr(options, name))


ExecutorSettings = make_dataclass(
    "ExecutorSettings",
    [_as_field(name, setting) for name, setting in flags_of("snakemake").items()],
    bases=(ExecutorSettingsBase,),
    namespace={"__post_init__": _check, "__module__": __name__},
)


class Unsupported(ApiError):
    def __init__(self, what: str) -> None:
        super().__init__(
            f"gpuslots: this Snakemake {what}. We support Snakemake {OLDEST} to {NEWEST}: "
            "install one of those, or a newer gpuslots."
        )


class Executor(AbstractExecutor):
    """Hands over to the real executor, which needs Snakemake's private parts and our own libraries."""

    def __new__(cls, workflow: Any, logger: Any) -> Any:
        try:
            from . import internals  # noqa: F401 (it alone imports Snakemake)
        except (ImportError, AttributeError) as error:
            raise Unsupported(f"lacks a part that we need ({error})") from None
        try:
            from .executor import GpuExecutor
        except ImportError as error:
            raise ApiError(
                f"gpuslots: a library that we need cannot be imported ({error}). "
                "Install gpuslots again in Snakemake's environment."
            ) from None
        try:
            return GpuExecutor(workflow, logger)
        except AttributeError as error:
            raise Unsupported(f"lacks a part that we need ({error})") from None
