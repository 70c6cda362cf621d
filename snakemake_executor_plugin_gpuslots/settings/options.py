"""The settings in force. broker/settings.py has their help and their parsing."""

from dataclasses import dataclass, field

DEFAULT_LOCK_DIR = "/tmp/gpuslots"  # never $TMPDIR, which differs between users
LOCK_DIR_VARIABLE = "SNAKEMAKE_GPUSLOTS_LOCK_DIR"
MAX_GPUS = 64
MAX_JOBS_PER_GPU = 1000


@dataclass
class Options:
    prefix: str = "--"  # of the flags, for messages
    devices: str | None = None
    max_gpus: int | None = None
    jobs_per_gpu: int | None = 1  # None: auto
    stagger: float = 0
    keep_for: float = 600
    timeout: float | None = None
    time_limit: float | None = None
    log_dir: str | None = None
    hide_gpus: bool = False
    busy_mem: int = 0  # MiB
    ignore_busy: bool = False
    lock_dir: str = DEFAULT_LOCK_DIR
    lock_pattern: str | None = None
    fallback_gpus: tuple[int, int] | None = None  # how many, and their MiB
    # Only the machine's file sets these.
    max_gpus_per_user: int | None = None
    usage_dir: str | None = None
    out_of_service: dict[str, str] = field(default_factory=dict)  # the reason, by index or UUID
    config: str | None = None  # that file, once it has been looked for
    sources: dict[str, str] = field(default_factory=dict)  # the flag, variable or file that set each

    def origin(self, name: str) -> str:
        """For a message that tells the user what to change."""
        key = name.replace("_", "-")
        return f"{key} in {self.config}" if self.sources.get(name, "") == self.config else self.prefix + key
