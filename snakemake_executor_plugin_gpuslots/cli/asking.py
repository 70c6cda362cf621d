"""What `run`, `submit` and `batch` ask for, from the options that they share."""

import os
import shutil
from collections.abc import Mapping, Sequence
from fractions import Fraction

from ..gpus.machine import CHOOSING_VARIABLES
from ..model.errors import Refusal
from ..model.gpu import Gpu
from ..model.request import Request
from ..model.text import plain
from ..settings.parsing import parse_count, parse_flag, parse_limit, parse_mib
from . import messages


def command_in(words: list[str], subcommand: str) -> list[str]:
    command = words[1:] if words[:1] == ["--"] else words
    if not command:
        raise Refusal(f"no command given. Write it last: gpuslots {subcommand} -- python train.py")
    return command


def cannot_start(program: str, environment: Mapping[str, str]) -> int | None:
    """The exit code that a shell would give, if the program is not there to run."""
    if shutil.which(program, path=environment.get("PATH")):
        return None
    if os.path.exists(program):
        messages.say(
            f"'{plain(program)}' is not a program that can be run. Put its interpreter first, like python."
        )
        return 126
    fix = "Give the program and each argument as separate words."
    if "=" in program.partition("/")[0]:
        fix = "Put a variable before `gpuslots`, or pass it with --env."
    messages.say(f"'{plain(program)}': command not found. {fix}")
    return 127


def assignment(text: str) -> tuple[str, str]:
    """For --env."""
    name, equals, value = text.partition("=")
    if not name or not equals:
        raise Refusal(f"--env '{plain(text)}': write it as NAME=VALUE.")
    if name in CHOOSING_VARIABLES:
        raise Refusal(f"--env {name} would send the job to GPUs that it has not leased. Use --devices.")
    return name, value


def count_of(flag: str, text: str | None, default: int, least: int = 1, most: int = 10_000) -> int:
    return default if text is None else parse_flag(flag, text, lambda own: parse_count(own, most, least))


def seconds_of(runtime: str | None) -> float | None:
    return None if runtime is None else parse_flag("--runtime", runtime, parse_limit)


def wants_all(gpus: str | None) -> bool:
    return (gpus or "").lower() == "all"


def all_of(pool: Sequence[Gpu], unavailable: Sequence[str]) -> int:
    """How many GPUs `--gpus all` stands for. A job never gets a mix."""
    working = [gpu for gpu in pool if gpu.uuid not in unavailable] or pool
    return sum(gpu.maker == working[0].maker for gpu in working)


def request_for(count: int, gpu_mem: str | None, jobs_per_gpu: int | None) -> Request:
    """A job that says how much memory it needs takes no slot, unless it asks for one too."""
    memory = None if gpu_mem is None else parse_flag("--gpu-mem", gpu_mem, parse_mib) or None
    share = Fraction(0) if memory and not jobs_per_gpu else Fraction(1, jobs_per_gpu or 1)
    return Request(count, (), share, memory, declared=gpu_mem.strip() if gpu_mem and memory else None)
