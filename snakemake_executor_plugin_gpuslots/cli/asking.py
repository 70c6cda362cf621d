"""The one way from the options of `run`, `submit` and `batch` to what their jobs ask for."""

import os
from argparse import Namespace
from collections.abc import Collection, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from ..model.arguments import may_name_gpu_variable, may_name_server
from ..model.errors import Refusal
from ..model.text import plain
from ..plain_jobs.submission import Asked
from ..settings.parsing import parse_count, parse_declared_ram, parse_flag, parse_limit, parse_mib
from ..settings.table import Options
from . import messages

if TYPE_CHECKING:
    from ..broker.broker import Broker
    from ..model.gpu import Gpu
    from ..model.request import Request

_ONLY_WITH_GPUS = ("gpu_mem", "jobs_per_gpu", "devices", "preemptible", "busy_mem", "ignore_busy")


def read(arguments: Namespace, options: Options, command: list[str]) -> Asked:
    assignments = dict(map(_assignment, arguments.env))
    _refuse_escapes(command, assignments)
    request = _request(arguments, options)
    runtime = None if arguments.runtime is None else parse_flag("--runtime", arguments.runtime, parse_limit)
    return Asked(
        request=request,
        assignments=assignments,
        auto=options.jobs_per_gpu is None and not (request and request["memory_mib"]),
        runtime=runtime,
        timeout=options.timeout,
        # The machine's time limit is for GPU jobs only.
        time_limit=options.time_limit if request or arguments.time_limit else None,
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


def resolved(asked: Asked, arguments: Namespace, broker: "Broker") -> "Request | None":
    if not asked.request:
        return None
    return broker.resolve(counted_out(asked.as_request(), arguments, broker.pool, broker.unavailable))


def wants_all(arguments: Namespace) -> bool:
    return (arguments.gpus or "").lower() == "all"


def counted_out(
    request: "Request", arguments: Namespace, pool: Sequence["Gpu"], unavailable: Collection[str]
) -> "Request":
    """Give `--gpus all` its number. A job never gets a mix of makers."""
    from msgspec.structs import replace

    if not wants_all(arguments):
        return request
    working = [gpu for gpu in pool if gpu.uuid not in unavailable] or pool
    return replace(request, count=sum(gpu.maker == working[0].maker for gpu in working))


def command_in(words: list[str], subcommand: str) -> list[str]:
    command = words[1:] if words[:1] == ["--"] else words
    if not command:
        raise Refusal(f"no command given. Write it last: gpuslots {subcommand} -- python train.py")
    return command


def program_file(program: str, environment: Mapping[str, str]) -> str | None:
    """Find a program as a shell would. shutil can do that too, but is slow to import."""
    folders = [""] if "/" in program else environment.get("PATH", os.defpath).split(":")
    paths = (os.path.join(folder, program) for folder in folders)
    return next((path for path in paths if os.path.isfile(path) and os.access(path, os.X_OK)), None)


def cannot_start(program: str, environment: Mapping[str, str]) -> int | None:
    """If the program is not there to run, say so and return the exit code that a shell would give."""
    if program_file(program, environment):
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


def _refuse_escapes(command: list[str], assignments: Mapping[str, str]) -> None:
    """Few commands need a closer look, for which we would have to import the back ends."""
    text = " ".join([*command, *assignments])
    if not may_name_gpu_variable(text) and not may_name_server(text):
        return
    from ..gpus.machine import CHOOSING_VARIABLES
    from ..processes.escapes import check_command

    for name in filter(assignments.__contains__, CHOOSING_VARIABLES):
        raise Refusal(f"--env {name} would send the job to GPUs that it has not leased. Use --devices.")
    check_command(command)


def _request(arguments: Namespace, options: Options) -> dict[str, Any] | None:
    """Return the fields of a `Request`, as they are stored."""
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
    share = "0" if memory and not slots else f"1/{slots or 1}"
    return {
        "count": count,
        "share": share,
        "memory_mib": memory,
        "declared": arguments.gpu_mem.strip() if memory else None,
        "busy_mib": options.tolerated_mib,
    }


def _assignment(text: str) -> tuple[str, str]:
    name, equals, value = text.partition("=")
    if not name or not equals:
        raise Refusal(f"--env '{plain(text)}': write it as NAME=VALUE.")
    return name, value
