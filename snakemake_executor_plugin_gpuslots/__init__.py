"""The three names that Snakemake looks up.

They load on first use, because the `gpuslots` command lives in this package too and must
start without importing Snakemake.
"""

from importlib import import_module

_HOMES = {"Executor": "executor", "ExecutorSettings": "settings", "common_settings": "settings"}


def __getattr__(name: str) -> object:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.plugin.{_HOMES[name]}"), name)
