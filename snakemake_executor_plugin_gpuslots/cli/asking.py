"""The one way from the options of `run`, `submit` and `batch` to what their jobs ask for."""

import os
import shutil
from argparse import Namespace
from collections.abc import Collection, Mapping, Sequence
from fractions import Fraction
from typing import TYPE_CHECKING

from msgspec.structs import replace

from ..gpus.machine import CHOOSING_VARIABLES
from ..model.errors import Refusal
from ..model.gpu import Gpu
from ..model.request import Request
from ..model.text import plain
from ..plain_jobs.submission import Asked
from ..processes.escapes import check_command
from ..settings.parsing import parse_count, parse_declared_ram, parse_flag, parse_limit, parse_mib
from ..settings.table import Options
from . import messages

if TYPE_CHECKING:
    from ..broker.broker import Broker

_ONLY_WITH_GPUS = ("gpu_mem", "jobs_per_gpu", "devices", "preemptible", "busy_mem", "ignore_busy")


def read(arguments: Namespace, options: Options, command: list[str]) -> Asked:
    check_command(command)
    request = _request(arguments, options)
    return Asked(
        request=request,
        assignments=dict(map(_assignment, arguments.env)),
        auto=options.jobs_per_gpu is None and not (request and request.memory_mib),
        runtime=None
        if arguments.runtime is None
        else parse_flag("--runtime", arguments.runtime, parse_limit),
        timeout=options.timeout,
        time_limit=options.time_limit
        if request or arguments.time_limit
        else None,  # The machine's is for GPU jobs.
        idle_limit=options.idle_limit if request else None,
        grace=options.grace,
        preemptible=options.preemptible,
        on_fail=options.on_fail,
        ram_mib=None if arguments.mem is None else parse_flag("--mem", arguments.mem, parse_declared_ram),
        total_ram=arguments.ram and arguments.ram.strip(),
        threads=count_of("--threads", arguments.threads, 0) or None,
        retries=count_of("--retries", vars(arguments).get("retries"), 0, least=0),
        label=arguments.label,
    )


def resolved(asked: Asked, arguments: Namespace, broker: "Broker") -> Request | None:
    if not asked.request:
        return None
    return broker.resolve(counted_out(asked.request, arguments, broker.pool, broker.unavailable))


def wants_all(arguments: Namespace) -> bool:
    return (arguments.gpus or "").lower() == "all"


def counted_out(
    request: Request, arguments: Namespace, pool: Sequence[Gpu], unavailable: Collection[str]
) -> Request:
    """Give `--gpus all` its number. A job never gets a mix of makers."""
    if not wants_all(arguments):
        return request
    working = [gpu for gpu in pool if gpu.uuid not in unavailable] or pool
    return replace(request, count=sum(gpu.maker == working[0].maker for gpu in working))


def command_in(words: list[str], subcommand: str) -> list[str]:
    command = words[1:] if words[:1] == ["--"] else words
    if not command:
        raise Refusal(f"no command given. Write it last: gpuslots {subcommand} -- python train.py")
    return command


def cannot_start(program: str, environment: Mapping[str, str]) -> int | None:
    """If the program is not there to run, say so and return the exit code that a shell would give."""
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


def count_of(flag: str, text: str | None, default: int, least: int = 1, most: int = 10_000) -> int:
    return default if text is None else parse_flag(flag, text, lambda own: parse_count(own, most, least))


def _request(arguments: Namespace, options: Options) -> Request | None:
    count = 1 if wants_all(arguments) else count_of("--gpus", arguments.gpus, 1, least=0, most=1000)
    if not count and arguments.subcommand != "submit":
        raise Refusal("--gpus '0': give a number of GPUs, 1 or more. To name GPU 0, write --devices 0.")
    if not count:
        for name in filter(vars(arguments).get, _ONLY_WITH_GPUS):
            raise Refusal(
                f"{options.flag(name)} is for a job that holds GPUs. Leave it out, or with --gpus 0 pass it "
                f"to the workflow or batch that you submit."
            )
        return None
    memory = (
        None if arguments.gpu_mem is None else parse_flag("--gpu-mem", arguments.gpu_mem, parse_mib) or None
    )
    slots = options.jobs_per_gpu if arguments.jobs_per_gpu else None
    # A job that says how much memory it needs takes no slot, unless it asks for one too.
    share = Fraction(0) if memory and not slots else Fraction(1, slots or 1)
    declared = arguments.gpu_mem.strip() if memory else None
    return Request(count, (), share, memory, declared=declared, busy_mib=options.tolerated_mib)


def _assignment(text: str) -> tuple[str, str]:
    name, equals, value = text.partition("=")
    if not name or not equals:
        raise Refusal(f"--env '{plain(text)}': write it as NAME=VALUE.")
    if name in CHOOSING_VARIABLES:
        raise Refusal(f"--env {name} would send the job to GPUs that it has not leased. Use --devices.")
    return name, value
