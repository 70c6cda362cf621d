"""`gpuslots launch`: one process for each visible GPU."""

import os
import subprocess
from argparse import Namespace
from functools import partial
from typing import Any

from ..gpus.cuda import plainly_listed
from ..gpus.machine import Machine
from ..ledger.directory import new_id
from ..processes.environment import for_containers_too, free_port, merged
from ..processes.nesting import inherited_grace
from ..processes.ranks import filled, threads_for_each
from ..processes.supervised import Supervised
from ..settings.table import Options
from . import messages
from .asking import cannot_start, command_in
from .children import Children


def main(arguments: Namespace, options: Options) -> int:
    command = command_in(arguments.command, "launch")
    world_size = plainly_listed() or len(Machine(options, messages).pool())
    shared = {
        "MASTER_ADDR": "127.0.0.1",
        "MASTER_PORT": os.environ.get("MASTER_PORT") or str(free_port()),
        "WORLD_SIZE": str(world_size),
        "LOCAL_WORLD_SIZE": str(world_size),
        **threads_for_each(world_size),
    }
    group = new_id()[:12]
    commands = [filled(command, rank=rank, world_size=world_size, group=group) for rank in range(world_size)]
    if code := cannot_start(commands[0][0], os.environ):
        return code
    children = Children()
    ranks = []
    for rank, own in enumerate(commands):
        environment = merged(
            os.environ, for_containers_too(shared | {"RANK": str(rank), "LOCAL_RANK": str(rank)})
        )
        streams = _streams(rank, arguments.all_output)
        start = partial(Supervised, environment=environment, grace=inherited_grace(os.environ), **streams)
        ranks.append(children.start(own, start))
    code, culprit = children.wait()
    if culprit is not None:
        messages.say(
            f"rank {ranks.index(culprit)} of {world_size} ended with exit code {code}, which ends the launch."
        )
    return children.exit_like(code)


def _streams(rank: int, all_output: bool) -> dict[str, Any]:
    """Rank 0 has the terminal."""
    if rank == 0:
        return {}
    return {"stdin": subprocess.DEVNULL, "stdout": None if all_output else subprocess.DEVNULL}
