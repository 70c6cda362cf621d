"""Snakemake loads this for every command and with any executor, so it imports nothing that can fail."""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

from snakemake_interface_common.exceptions import ApiError
from snakemake_interface_executor_plugins.executors.base import AbstractExecutor
from snakemake_interface_executor_plugins.registry import ExecutorPluginRegistry
from snakemake_interface_executor_plugins.settings import CommonSettings

from .errors import Unsupported
from .flags import ExecutorSettings, options_of

__all__ = ["Executor", "ExecutorSettings", "common_settings"]

# These are the local executor's, so that -j counts cores and no job starts a Snakemake of its own.
common_settings = CommonSettings(
    non_local_exec=False,
    implies_no_shared_fs=False,
    job_deploy_sources=False,
    pass_envvar_declarations_to_cmd=True,
    auto_deploy_default_storage_provider=False,
)


class Executor(AbstractExecutor):
    """This hands over to the real executor, which needs Snakemake's private parts and our own libraries."""

    def __new__(cls, workflow: Any, logger: Any) -> Any:
        with _explaining_missing_parts():
            from .executor import GpuExecutor

            return GpuExecutor(workflow, logger)


@contextmanager
def _explaining_missing_parts() -> Iterator[None]:
    try:
        from . import internals  # noqa: F401 (it alone imports Snakemake)
    except (ImportError, AttributeError) as error:
        raise Unsupported(f"lacks a part that we need ({error})") from None
    try:
        yield
    except ImportError as error:
        raise ApiError(
            f"gpuslots: a library that we need cannot be imported ({error}). "
            "Install gpuslots again in Snakemake's environment."
        ) from None
    except AttributeError as error:
        raise Unsupported(f"lacks a part that we need ({error})") from None


def _run_command(args_to_api: Callable[..., object], args: Any, *more: Any, **options: Any) -> object:
    """Snakemake gives a dry run to an executor of its own, so only its command line tells of ours."""
    if not (getattr(args, "dryrun", False) and getattr(args, "executor", None) == "gpuslots"):
        return args_to_api(args, *more, **options)
    with _explaining_missing_parts():
        from . import dry_run, internals
    settings = ExecutorPluginRegistry().get_plugin("gpuslots").get_settings(args)
    with internals.around_dry_run(partial(dry_run.prepare, options_of(settings))):
        return args_to_api(args, *more, **options)


def _add_flags(*arguments: Any, **options: Any) -> Any:
    """Snakemake loads us before it has defined `args_to_api`, so we hook that when it makes its parser."""
    cli: Any = sys.modules.get("snakemake.cli")
    if hasattr(cli, "args_to_api") and not isinstance(cli.args_to_api, partial):
        cli.args_to_api = partial(_run_command, cli.args_to_api)
    return _add_plugins_flags(*arguments, **options)


_add_plugins_flags: Any = getattr(ExecutorPluginRegistry, "register_cli_args", None)
ExecutorPluginRegistry.register_cli_args = _add_flags
