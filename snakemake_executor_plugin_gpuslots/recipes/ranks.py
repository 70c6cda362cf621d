"""Makes the one job of multi_gpu.smk or mpi.smk, which has several processes."""

import os
import sys
from collections.abc import Mapping

from ..ledger.directory import new_id
from ..model.errors import Refusal
from ..model.text import plain
from ..processes.environment import free_port
from ..processes.ranks import splitting_threads
from .config import Config, refusing_plainly
from .recipe import Recipe


@refusing_plainly
def multi_gpu(values: Mapping[str, object]) -> Recipe:
    config = Config(values, "launcher")
    recipe = Recipe(config, gpus=config.number("gpus", None))
    name = config.text("launcher").lower() or "launch"
    recipe.threads = config.number("threads", recipe.gpus)
    if name == "launch":
        # We name the module, since a prologue may put another environment on the PATH.
        recipe.add("multi_gpu", launcher=[sys.executable, "-m", __name__.partition(".")[0], "launch", "--"])
    elif name == "torchrun":
        first = config.words("command")[0]
        if "{rank}" in first:
            raise Refusal(
                "torchrun can put {rank} into arguments, but not into the program. Use launcher=launch."
            )
        own_python = [] if first.endswith(".py") or first == "-m" else ["--no-python"]
        recipe.add(
            "multi_gpu",
            launcher=["torchrun", "--nnodes=1", f"--nproc-per-node={recipe.gpus}", *own_python],
            setup=splitting_threads(recipe.gpus),
            rank="${local_rank}",  # torchrun replaces this.
            world_size=recipe.gpus,
            group=new_id()[:12],
        )
    else:
        raise Refusal(f"launcher '{plain(name)}' is unknown. Choose launch or torchrun.")
    return recipe


@refusing_plainly
def mpi(values: Mapping[str, object]) -> Recipe:
    config = Config(values, "n_procs")
    gpus = config.number("gpus", 0, least=0)
    if bool(gpus) == config.has("n_procs"):
        raise Refusal("give either gpus=N, for one rank on each GPU, or n_procs=N, for ranks on CPUs.")
    recipe = Recipe(config, gpus)
    ranks = gpus or config.number("n_procs", None)
    recipe.threads = config.number("threads", ranks)
    # The ranks are bound to no cores, or jobs that run at once would all sit on the first ones.
    launcher = [
        "mpirun",
        "-np",
        str(ranks),
        "--bind-to",
        "none",
        "--oversubscribe",
        "--host",
        f"localhost:{ranks}",
    ]
    if os.geteuid() == 0:
        launcher.append("--allow-run-as-root")
    # A job on CPUs has no lease to bring it a port.
    port = f'"${{MASTER_PORT:-{free_port()}}}"'
    setup = f"export MASTER_ADDR=127.0.0.1 MAIN_ADDR=127.0.0.1 MASTER_PORT={port} MAIN_PORT={port}\n"
    # Inside an allocation, mpirun would otherwise spread the ranks over that one's machines.
    setup += "export {OMPI,PRTE}_MCA_ras=^slurm,tm,pbs,lsf,gridengine\n"
    recipe.add("mpi", launcher=launcher, setup=setup + splitting_threads(ranks))
    return recipe
