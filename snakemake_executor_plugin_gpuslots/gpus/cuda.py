"""This module reads and sets CUDA's variables, which choose among real and pretend GPUs alike."""

import os
import re
from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import suppress

from ..model.errors import Refusal
from ..model.gpu import Gpu, entries, find
from ..model.text import plain
from .backend import CONTAINER_PREFIXES

VISIBLE = "CUDA_VISIBLE_DEVICES"
IN_CONTAINERS = "NVIDIA_VISIBLE_DEVICES"  # Docker's runtime and `--nvccli` pass in these GPUs.
ORDER = "CUDA_DEVICE_ORDER"
OLLAMA_VULKAN = "OLLAMA_VULKAN"
NO_GPU = {VISIBLE: "", IN_CONTAINERS: "none"}


def variables(names: Sequence[str], uuids: Sequence[str] | None, command: str) -> dict[str, str]:
    """Return the variables that show a job just these GPUs. `uuids` is None if no driver has told us any."""
    result = {
        VISIBLE: ",".join(names),
        ORDER: "PCI_BUS_ID",
        IN_CONTAINERS: ",".join(uuids or names),
    }
    if uuids and _may_renumber(command):
        result |= {prefix + VISIBLE: ",".join(uuids) for prefix in CONTAINER_PREFIXES}
    return result


def _may_renumber(command: str) -> bool:
    """Under --nvccli, a container has all GPUs or only ours, by its other flags. Only a UUID suits both.

    Apptainer's own settings can turn that mode on, which matters where the container is contained.
    """
    by_variable = os.environ.keys() & {"APPTAINER_NVCCLI", "SINGULARITY_NVCCLI"}
    is_contained = re.search(r"--contain(all)?\b|--compat\b|--nv\s+-[cC]\b|-[cC]\s+--nv\b", command)
    return bool("--nvccli" in command or by_variable or is_contained)


def mps_folder() -> str:
    return os.environ.get("CUDA_MPS_PIPE_DIRECTORY", "/tmp/nvidia-mps")


def mps_runs() -> bool:
    """The daemon's socket outlives it, so only its PID tells."""
    with (
        suppress(OSError, ValueError, OverflowError),
        open(f"{mps_folder()}/nvidia-cuda-mps-control.pid") as file,
    ):
        import psutil  # We import it late, so that `gpuslots submit` starts quickly.

        return (pid := int(file.read(20))) > 0 and psutil.pid_exists(pid)
    return False


def plainly_listed() -> int | None:
    """Count the GPUs that the environment lists, if that can be done without a driver."""
    listed = entries(os.environ.get(VISIBLE, ""))
    return len(set(listed)) if all(re.fullmatch(r"[0-9]+|(GPU|MIG)-[\w/-]+", e) for e in listed) else None


def allowed(
    gpus: Sequence[Gpu], skipped: Collection[int], environ: Mapping[str, str], warn: Callable[[str], None]
) -> list[Gpu] | None:
    """Read the inherited list as CUDA does: a bad entry ends it. An unusable GPU in `skipped` does not."""
    inherited = environ.get(VISIBLE)
    if inherited is None:
        return None
    chosen: list[Gpu] = []
    for entry in map(str.strip, inherited.rstrip(", ").split(",")):
        found = find(entry, gpus)
        if not found and entry not in map(str, skipped):
            if chosen:
                warn(f"{VISIBLE} ends at '{plain(entry)}', which names no single GPU.")
            break
        if any(gpu in chosen for gpu in found):
            raise Refusal(f"{VISIBLE}={plain(inherited)} names GPU {entry} twice. Name each GPU once.")
        chosen += found
    if chosen and _may_count_differently(gpus, environ):
        warn(
            f"{VISIBLE}={plain(inherited)} is read as nvidia-smi's indices, but CUDA may "
            "number mixed GPUs differently. To be sure, name the GPUs by UUID."
        )
    return chosen


def _may_count_differently(gpus: Sequence[Gpu], environ: Mapping[str, str]) -> bool:
    are_mixed = len({gpu.name for gpu in gpus}) > 1
    has_indices = entries(environ[VISIBLE])[0].isdecimal()
    return are_mixed and has_indices and environ.get(ORDER) != "PCI_BUS_ID"
