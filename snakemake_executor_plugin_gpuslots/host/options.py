"""The settings that the executor and the `gpuslots` command share: their help, and their parsing."""

import math
import os
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

from ..policy.errors import Refusal
from ..policy.text import MIB, plain

DEFAULT_LOCK_DIR = "/tmp/gpuslots"  # never $TMPDIR, which differs between users
LOCK_DIR_VARIABLE = "SNAKEMAKE_GPUSLOTS_LOCK_DIR"
MAX_CARDS = 64
MAX_JOBS_PER_GPU = 1000


def parse_count(text: str, most: int) -> int:
    if not re.fullmatch(r"[0-9]{1,6}", text) or not 1 <= int(text) <= most:
        raise Refusal(f"give a whole number from 1 to {most}.")
    return int(text)


def parse_mib(text: str) -> int:
    """A bare number is in MB, like Snakemake's `mem`."""
    import humanfriendly  # here, to keep it out of the start of most commands

    if re.fullmatch(r"[0-9]{1,15}", text):
        if 0 < int(text) < 200:
            raise Refusal(f"it has no unit, and would mean {text} MB. Write {text}GB or {text}MB.")
        text += "MB"
    if not re.fullmatch(r"[0-9]{1,15}(\.[0-9]+)? *([KMGT]i?B?|B)", text, re.IGNORECASE):
        raise Refusal("it is not a size. Write it like 8GB, 500MB or 7.5GiB.")
    return math.ceil(humanfriendly.parse_size(re.sub("(?i)i$", "iB", text)) / MIB)


def _seconds(text: str) -> float:
    import humanfriendly

    try:
        return float(humanfriendly.parse_timespan(text))
    except (humanfriendly.InvalidTimespan, OverflowError):
        raise Refusal("it is not a duration. Write it like 30s, 10m or 1.5h.") from None


def _jobs_per_gpu(text: str) -> int | None:
    try:
        return None if text.lower() == "auto" else parse_count(text, MAX_JOBS_PER_GPU)
    except Refusal:
        raise Refusal(f"give a whole number from 1 to {MAX_JOBS_PER_GPU}, or auto.") from None


def _devices(text: str) -> str:
    if not text.strip(" ,"):
        raise Refusal("it names no card. List indices or UUIDs, like 0,2.")
    return text


def _path(text: str) -> str:
    if not text:
        raise Refusal("it is empty. Give a path.")
    return os.path.expanduser(text)


def _lock_pattern(text: str) -> str:
    if "{gpu_id}" not in text:
        raise Refusal("it lacks {gpu_id}. Write it like '/dev/shm/gpu_lock_{gpu_id}.lock'.")
    return os.path.abspath(_path(text))


def _fallback(text: str) -> tuple[int, int]:
    match = re.fullmatch(r"([0-9]+)(?: *[xX] *(.+))?", text)
    if not match:
        raise Refusal("write the number of cards and their size, like 4x24GB.")
    return parse_count(match[1], MAX_CARDS), parse_mib(match[2] or "24GB")


class Setting(NamedTuple):
    metavar: str | None  # None for a switch
    parse: Callable[[str], Any]
    help: str


SETTINGS = {
    "devices": Setting(
        "LIST",
        _devices,
        "Cards to choose from, as nvidia-smi's indices or as UUIDs, in order of preference (like 2,0). "
        "Default: all that CUDA_VISIBLE_DEVICES allows.",
    ),
    "max_gpus": Setting(
        "N", lambda text: parse_count(text, 1000), "Hold at most N cards at a time, whichever are free."
    ),
    "jobs_per_gpu": Setting(
        "N|auto",
        _jobs_per_gpu,
        "Jobs that may share each card. With auto, a rule's first jobs run alone and the rest are "
        "packed by the memory that those used. Default: 1.",
    ),
    "stagger": Setting("TIME", _seconds, "Least time between two starts on one card (like 3s). Default: 0."),
    "timeout": Setting(
        "TIME",
        _seconds,
        "Fail a job that other runs or unmanaged processes have kept waiting this long (like 1h). "
        "Default: wait.",
    ),
    "log_dir": Setting(
        "DIR",
        _path,
        "Send each GPU job's output to a log of its own in DIR, with its cards, command and exit code.",
    ),
    "hide_gpus": Setting(None, bool, "Give jobs that ask for no GPU an empty CUDA_VISIBLE_DEVICES."),
    "busy_mem": Setting(
        "SIZE",
        parse_mib,
        "Leave a card alone only while processes that gpuslots did not start hold more than this on it "
        "(like 1GB, to work beside an idle notebook). Default: 0.",
    ),
    "ignore_busy": Setting(
        None, bool, "Also use cards on which other processes compute, as far as their free memory allows."
    ),
    "lock_dir": Setting(
        "DIR",
        lambda text: os.path.abspath(_path(text)),
        "Where leases are recorded. Everyone on the machine must use the same directory. "
        f"Default: {LOCK_DIR_VARIABLE} if it is set, else {DEFAULT_LOCK_DIR}.",
    ),
    "lock_pattern": Setting(
        "PATTERN",
        _lock_pattern,
        "Also honour and take another tool's flock files; {gpu_id} stands for the card's index. "
        "Take calls of that tool out of your commands, or a job will wait for its own lock.",
    ),
    "fallback_gpus": Setting(
        "NxSIZE",
        _fallback,
        "Only on a machine with no GPU: schedule on pretend cards (like 4x24GB), for laptops and CI.",
    ),
}


@dataclass(frozen=True)
class Options:
    prefix: str = "--"  # of the flags, for messages
    devices: str | None = None
    max_gpus: int | None = None
    jobs_per_gpu: int | None = 1  # None: auto
    stagger: float = 0
    timeout: float | None = None
    log_dir: str | None = None
    hide_gpus: bool = False
    busy_mem: int = 0  # MiB
    ignore_busy: bool = False
    lock_dir: str = DEFAULT_LOCK_DIR
    lock_pattern: str | None = None
    fallback_gpus: tuple[int, int] | None = None  # how many, and their MiB

    @classmethod
    def parse(cls, given: Mapping[str, object], prefix: str) -> "Options":
        values = {}
        for name, setting in SETTINGS.items():
            value = given.get(name)
            if name == "lock_dir" and value is None:
                value = os.environ.get(LOCK_DIR_VARIABLE) or None
            if value is not None and value is not False:
                values[name] = parse_flag(prefix + name.replace("_", "-"), str(value), setting.parse)
        return cls(prefix, **values)


def parse_flag(flag: str, text: str, parse: Callable[[str], Any]) -> Any:
    try:
        return parse(text.strip())
    except Refusal as refusal:
        raise Refusal(f"{flag} '{plain(text)}': {refusal}") from None
