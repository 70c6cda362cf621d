"""What Snakemake loads for every command, with any executor. So it imports nothing that can fail."""

from typing import Any

from snakemake_interface_common.exceptions import ApiError
from snakemake_interface_executor_plugins.executors.base import AbstractExecutor
from snakemake_interface_executor_plugins.settings import CommonSettings

from .errors import Unsupported
from .flags import ExecutorSettings

__all__ = ["Executor", "ExecutorSettings", "common_settings"]

# As the local executor's, so that -j counts cores and no job starts a Snakemake of its own.
common_settings = CommonSettings(
    non_local_exec=False,
    implies_no_shared_fs=False,
    job_deploy_sources=False,
    pass_envvar_declarations_to_cmd=True,
    auto_deploy_default_storage_provider=False,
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
