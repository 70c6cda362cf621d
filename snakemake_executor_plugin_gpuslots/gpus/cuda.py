"""CUDA's variables, which choose among real and pretend GPUs alike."""

import os
import re
from collections.abc import Callable, Collection, Sequence

from ..model.errors import Refusal
from ..model.gpu import Gpu, entries, find, labels
from ..model.text import plain

VISIBLE = "CUDA_VISIBLE_DEVICES"
NO_GPU = {VISIBLE: ""}


def variables(names: str) -> dict[str, str]:
    return {VISIBLE: names, "CUDA_DEVICE_ORDER": "PCI_BUS_ID"}


def missing_container_flag(apptainer_arguments: str) -> str | None:
    given = re.search(r"--nv(ccli)?\b", apptainer_arguments)
    return None if given or os.environ.keys() & {"APPTAINER_NV", "SINGULARITY_NV"} else "--nv"


def plainly_listed() -> int | None:
    """How many GPUs the environment lists, where that needs no driver, which a container may lack."""
    listed = entries(os.environ.get(VISIBLE, ""))
    return len(set(listed)) if all(re.fullmatch(r"[0-9]+|(GPU|MIG)-[\w/-]+", e) for e in listed) else None


def allowed(gpus: Sequence[Gpu], skipped: Collection[int], warn: Callable[[str], None]) -> list[Gpu]:
    """Read the inherited list as CUDA does: a bad entry ends it. Those in `skipped` are good but unusable."""
    inherited = os.environ.get(VISIBLE)
    if inherited is None:
        return list(gpus)
    chosen: list[Gpu] = []
    for entry in map(str.strip, inherited.rstrip(", ").split(",")):
        found = find(entry, gpus)
        if not found and entry not in map(str, skipped):
            if chosen:
                warn(f"{VISIBLE} ends at '{plain(entry)}', which names no single GPU.")
            break
        if any(gpu in chosen for gpu in found):
            raise Refusal(f"{VISIBLE}={inherited} names GPU {entry} twice. Name each GPU once.")
        chosen += found
    if not chosen:
        raise Refusal(
            f"the inherited {VISIBLE}='{plain(inherited)}' allows no GPU. "
            f"Unset it, or set it to some of {labels(gpus)}."
        )
    mixed = len({gpu.name for gpu in gpus}) > 1
    if mixed and inherited.strip()[0].isdigit() and os.environ.get("CUDA_DEVICE_ORDER") != "PCI_BUS_ID":
        warn(
            f"{VISIBLE}={plain(inherited)} is read as nvidia-smi's indices, but CUDA may "
            "number mixed GPUs differently. To be sure, name the GPUs by UUID."
        )
    return chosen
