"""Reads a setting's value from its text. Each refusal says how to write it."""

import math
import os
import re
from collections.abc import Callable
from typing import TypeVar

from ..model.errors import Refusal, about
from ..model.text import MIB, plain

MAX_GPUS = 64
MAX_JOBS_PER_GPU = 1000

T = TypeVar("T")


def parse_flag(flag: str, text: str, parse: Callable[[str], T]) -> T:
    with about(f"{flag} '{plain(text)}'"):
        return parse(text.strip())


def parse_count(text: str, most: int, least: int = 1) -> int:
    if not re.fullmatch(r"[0-9]{1,6}", text) or not least <= int(text) <= most:
        raise Refusal(f"give a whole number from {least} to {most}.")
    return int(text)


def parse_mib(text: str, rounding: Callable[[float], int] = math.ceil) -> int:
    """A bare number is in MB, like Snakemake's `mem`."""
    import humanfriendly  # It would slow the start of every command.

    if re.fullmatch(r"[0-9]{1,15}", text):
        if 0 < int(text) < 200:
            raise Refusal(f"it has no unit, and would mean {text} MB. Write {text}GB or {text}MB.")
        text += "MB"
    if not re.fullmatch(r"[0-9]{1,15}(\.[0-9]+)? *([KMGT]i?B?|B)", text, re.IGNORECASE):
        raise Refusal("it is not a size. Write it like 8GB, 500MB or 7.5GiB.")
    return rounding(humanfriendly.parse_size(re.sub("(?i)i$", "iB", text)) / MIB)


def parse_declared_ram(text: str) -> int | None:
    """This rounds down, so that three jobs of 300MB fit into 900MB."""
    return parse_mib(text, math.floor) or None


def parse_ram(text: str) -> float:
    """With `none`, there is RAM for any job."""
    mib = math.inf if text.lower() == "none" else parse_mib(text)
    if not mib:
        raise Refusal("no job could run in that. Give a size like 200GB, or none to book no RAM.")
    return mib


def parse_seconds(text: str) -> float:
    import humanfriendly

    try:
        return min(float(humanfriendly.parse_timespan(text)), 1e9)
    except (humanfriendly.InvalidTimespan, OverflowError):
        raise Refusal("it is not a duration. Write it like 30s, 10m or 1.5h.") from None


def parse_limit(text: str) -> float | None:
    """Read how long a job runs. We refuse a bare number, which could be Slurm's minutes or our seconds."""
    if re.fullmatch(r"[0-9.]*[1-9][0-9.]*", text):
        raise Refusal(f"it has no unit. Write it like {text}s, {text}m or {text}h.")
    return None if text.lower() == "none" else parse_seconds(text) or None


def parse_grace(text: str) -> float | None:
    """`none` gives the default."""
    return None if text.lower() == "none" else parse_limit(text) or 0


def parse_jobs_per_gpu(text: str) -> int | None:
    try:
        return None if text.lower() == "auto" else parse_count(text, MAX_JOBS_PER_GPU)
    except Refusal:
        raise Refusal(f"give a whole number from 1 to {MAX_JOBS_PER_GPU}, or auto.") from None


def parse_max_gpus(text: str) -> int | None:
    try:
        return None if text.lower() == "all" else parse_count(text, 1000)
    except Refusal:
        raise Refusal("give a whole number from 1 to 1000, or all.") from None


def parse_timeout(text: str) -> float | None:
    return None if text.lower() == "none" else parse_seconds(text)


def parse_devices(text: str) -> str:
    if not text.strip(" ,"):
        raise Refusal("it names no GPU. List indices or UUIDs, like 0,2.")
    return text


def parse_path(text: str) -> str:
    if not text:
        raise Refusal("it is empty. Give a path.")
    return os.path.expanduser(text)


def parse_lock_pattern(text: str) -> str | None:
    if text.lower() == "none":
        return None
    if "{gpu_id}" not in text:
        raise Refusal("it lacks {gpu_id}. Write it like '/dev/shm/gpu_lock_{gpu_id}.lock'.")
    return os.path.abspath(parse_path(text))


def parse_fallback(text: str) -> tuple[int, int]:
    match = re.fullmatch(r"([0-9]+)(?: *[xX] *(.+))?", text)
    if not match:
        raise Refusal("write the number of GPUs and their size, like 4x24GB.")
    return parse_count(match[1], MAX_GPUS), parse_mib(match[2] or "24GB")
