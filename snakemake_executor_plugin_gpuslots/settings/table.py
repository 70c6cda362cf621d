"""The settings that the executor and the `gpuslots` command share: their help, and their parsing."""

import math
import os
import re
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from ..model.errors import Refusal, about
from ..model.text import MIB, plain
from .options import DEFAULT_LOCK_DIR, LOCK_DIR_VARIABLE, MAX_GPUS, MAX_JOBS_PER_GPU, Options


def parse_count(text: str, most: int, least: int = 1) -> int:
    if not re.fullmatch(r"[0-9]{1,6}", text) or not least <= int(text) <= most:
        raise Refusal(f"give a whole number from {least} to {most}.")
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


def parse_seconds(text: str) -> float:
    import humanfriendly

    try:
        return min(float(humanfriendly.parse_timespan(text)), 1e9)
    except (humanfriendly.InvalidTimespan, OverflowError):
        raise Refusal("it is not a duration. Write it like 30s, 10m or 1.5h.") from None


def parse_limit(text: str) -> float | None:
    """How long a job runs. A bare number could be Slurm's minutes or our seconds."""
    if re.fullmatch(r"[0-9.]*[1-9][0-9.]*", text):
        raise Refusal(f"it has no unit. Write it like {text}s, {text}m or {text}h.")
    return None if text.lower() == "none" else parse_seconds(text) or None


def _jobs_per_gpu(text: str) -> int | None:
    try:
        return None if text.lower() == "auto" else parse_count(text, MAX_JOBS_PER_GPU)
    except Refusal:
        raise Refusal(f"give a whole number from 1 to {MAX_JOBS_PER_GPU}, or auto.") from None


def _max_gpus(text: str) -> int | None:
    try:
        return None if text.lower() == "all" else parse_count(text, 1000)
    except Refusal:
        raise Refusal("give a whole number from 1 to 1000, or all.") from None


def _timeout(text: str) -> float | None:
    return None if text.lower() == "none" else parse_seconds(text)


def _devices(text: str) -> str:
    if not text.strip(" ,"):
        raise Refusal("it names no GPU. List indices or UUIDs, like 0,2.")
    return text


def _path(text: str) -> str:
    if not text:
        raise Refusal("it is empty. Give a path.")
    return os.path.expanduser(text)


def _lock_pattern(text: str) -> str | None:
    if text.lower() == "none":
        return None
    if "{gpu_id}" not in text:
        raise Refusal("it lacks {gpu_id}. Write it like '/dev/shm/gpu_lock_{gpu_id}.lock'.")
    return os.path.abspath(_path(text))


def _fallback(text: str) -> tuple[int, int]:
    match = re.fullmatch(r"([0-9]+)(?: *[xX] *(.+))?", text)
    if not match:
        raise Refusal("write the number of GPUs and their size, like 4x24GB.")
    return parse_count(match[1], MAX_GPUS), parse_mib(match[2] or "24GB")


class Setting(NamedTuple):
    metavar: str | None  # None for a switch
    parse: Callable[[str], Any]
    help: str


SETTINGS = {
    "devices": Setting(
        "LIST",
        _devices,
        "GPUs to choose from, as nvidia-smi's indices or as UUIDs, in order of preference (like 2,0). "
        "Default: all that your environment allows.",
    ),
    "max_gpus": Setting(
        "N|all", _max_gpus, "Hold at most N GPUs at a time, whichever are free. Default: all."
    ),
    "jobs_per_gpu": Setting(
        "N|auto",
        _jobs_per_gpu,
        "Jobs that may share each GPU. With auto, a rule's first jobs run alone and the rest are "
        "packed by the memory that those used. Default: 1.",
    ),
    "stagger": Setting(
        "TIME", parse_seconds, "Least time between two starts on one GPU (like 3s). Default: 0."
    ),
    "keep_for": Setting(
        "TIME",
        parse_seconds,
        "How long a large job may keep GPUs idle while it waits for a job whose end is unknown. "
        "Default: 10m.",
    ),
    "timeout": Setting(
        "TIME",
        _timeout,
        "Give up on a job that other runs or outside processes have kept waiting this long (like 1h). "
        "It limits only the wait, never a running job. Default: none.",
    ),
    "time_limit": Setting(
        "TIME",
        parse_limit,
        "End a GPU job that runs longer than this (like 4h), as a failure. Default: none.",
    ),
    "log_dir": Setting(
        "DIR",
        _path,
        "Send each GPU job's output to a log of its own in DIR, with its GPUs, command and exit code.",
    ),
    "hide_gpus": Setting(None, bool, "Hide all GPUs from jobs that ask for none."),
    "busy_mem": Setting(
        "SIZE",
        parse_mib,
        "Leave a GPU alone only while processes that gpuslots did not start hold more than this on it "
        "(like 1GB, to work beside an idle notebook). Default: 0.",
    ),
    "ignore_busy": Setting(
        None, bool, "Also use GPUs on which other processes compute, as far as their free memory allows."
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
        "Also honour and take another tool's flock files; {gpu_id} stands for the GPU's index. "
        "Take calls of that tool out of your commands, or a job will wait for its own lock.",
    ),
    "fallback_gpus": Setting(
        "NxSIZE",
        _fallback,
        "Only on a machine with no GPU: schedule on pretend GPUs (like 4x24GB), for laptops and CI.",
    ),
}


def parse_options(given: Mapping[str, object], prefix: str) -> Options:
    values = {}
    sources = {}
    for name, setting in SETTINGS.items():
        value = given.get(name)
        source = prefix + name.replace("_", "-")
        if name == "lock_dir" and value is None:
            value = os.environ.get(LOCK_DIR_VARIABLE) or None
            source = LOCK_DIR_VARIABLE
        if value is not None and value is not False:
            values[name] = parse_flag(source, str(value), setting.parse)
            sources[name] = source
    return Options(prefix, **values, sources=sources)


def parse_flag(flag: str, text: str, parse: Callable[[str], Any]) -> Any:
    with about(f"{flag} '{plain(text)}'"):
        return parse(text.strip())
