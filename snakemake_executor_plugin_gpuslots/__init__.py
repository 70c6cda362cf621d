"""The three names that Snakemake looks up.

They load on first use, because the `gpuslots` command lives in this package too and must
start without importing Snakemake.
"""


def __getattr__(name: str) -> object:
    if name not in ("Executor", "ExecutorSettings", "common_settings"):
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from .plugin import entry

    return getattr(entry, name)
