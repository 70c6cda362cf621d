"""multi_gpu.smk and mpi.smk: one job of several processes."""

import os
import sys
from collections.abc import Mapping

from ..jobs.environment import free_port
from ..model.errors import Refusal
from ..model.text import plain
from .commands import Recipe
from .config import Config, refusing_plainly


@refusing_plainly
def multi_gpu(values: Mapping[str, object]) -> Recipe:
    config = Config(values, "launcher")
    recipe = Recipe(config, gpus=config.number("gpus", None))
    name = config.text("launcher").lower() or "launch"
    if name == "launch":
        # By module, since a prologue may put another environment on the PATH.
        launcher = [sys.executable, "-m", __name__.partition(".")[0], "launch", "--"]
    elif name == "torchrun":
        first = config.words("command")[0]
        own_python = [] if first.endswith(".py") or first == "-m" else ["--no-python"]
        launcher = ["torchrun", "--nnodes=1", f"--nproc-per-node={recipe.gpus}", *own_python]
    else:
        raise Refusal(f"launcher '{plain(name)}' is unknown. Choose launch or torchrun.")
    recipe.threads = config.number("threads", recipe.gpus)
    recipe.add("multi_gpu", launcher=launcher)
    return recipe


@refusing_plainly
def mpi(values: Mapping[str, object]) -> Recipe:
    config = Config(values, "n_procs")
    gpus = config.number("gpus", 0, least=0)
    if bool(gpus) == config.has("n_procs"):
        raise Refusal("give either gpus=N, for one rank on each GPU, or n_procs=N, for ranks on CPUs.")
    recipe, ranks = Recipe(config, gpus), gpus or config.number("n_procs", None)
    recipe.threads = config.number("threads", ranks)
    # Unbound, or jobs that run at once would all sit on the first cores.
    launcher = ["mpirun", "-np", str(ranks), "--bind-to", "none", "--oversubscribe"]
    if os.geteuid() == 0:
        launcher.append("--allow-run-as-root")
    # A job on CPUs has no lease to bring it a port.
    port = f'"${{MASTER_PORT:-{free_port()}}}"'
    setup = f"export MASTER_ADDR=127.0.0.1 MAIN_ADDR=127.0.0.1 MASTER_PORT={port} MAIN_PORT={port}\n"
    recipe.add("mpi", launcher=launcher, setup=setup)
    return recipe
