"""This is the back end for GPUs that no driver tells us of: pretend ones, and those taken on trust."""

import os
import re
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import replace

from ..model.errors import Refusal, about
from ..model.gpu import BY_INDEX, Gpu, entries
from ..model.text import plain
from ..settings.parsing import MAX_GPUS
from ..settings.table import Options
from . import cuda
from .backend import Backend, Depth, NoGpuAtAll, Reading, Variables


class Unmeasured(Backend):
    """These GPUs are leased like any, but nothing is known of what runs on them."""

    variable = cuda.VISIBLE
    container_flag = "--nv"
    measures = False

    def __init__(self, options: Options, why_none: str) -> None:
        self.unusable = {}
        self.pretend = bool(options.fallback_gpus)
        self.description = f"none ({why_none})"
        flag = options.flag("devices")
        leased = os.environ.get("GPUSLOTS_UUIDS")
        if options.fallback_gpus:
            count, mib = options.fallback_gpus
            self.gpus = [Gpu(index, f"GPU-pretend-{index:02}", "pretend", mib) for index in range(count)]
        # We are inside a lease, whose owner knew of these GPUs.
        elif leased and os.environ.get(cuda.VISIBLE):
            listed = _on_trust(cuda.VISIBLE, os.environ[cuda.VISIBLE])
            self.gpus = [replace(gpu, uuid=uuid) for gpu, uuid in zip(listed, entries(leased), strict=False)]
        elif options.devices:
            self.gpus = _on_trust(flag, options.devices)
        else:
            raise NoGpuAtAll(
                f"this machine has no GPU that we can see ({why_none}). To go on without one, add "
                f"{options.flag('fallback_gpus')} 4x24GB. If it does have GPUs, name them with {flag}."
            )

    def read(self, gpu: Gpu, depth: Depth) -> Reading:
        return Reading()

    def allowed(self, environ: Mapping[str, str], warn: Callable[[str], None]) -> list[Gpu] | None:
        if self.pretend:
            return cuda.allowed(self.gpus, (), environ, warn)
        # GPUs that are taken on trust are only some of the machine's, so an unknown entry is no fault.
        return cuda.allowed(self.gpus, range(MAX_GPUS), environ, lambda _: None)

    def variables(self, gpus: Sequence[Gpu], lost: Collection[Gpu], command: str) -> Variables:
        variables = cuda.variables([gpu.label for gpu in gpus], None, command)
        return variables | {cuda.IN_CONTAINERS: "void"} if self.pretend else variables


def _on_trust(source: str, text: str) -> list[Gpu]:
    gpus = []
    for entry in entries(text):
        if re.fullmatch(r"[0-9]{1,2}", entry):
            gpus.append(Gpu(int(entry), f"{BY_INDEX}{int(entry):02}", "unchecked"))
        elif re.fullmatch(r"(GPU|MIG)-[\w/-]{1,90}", entry):
            gpus.append(Gpu(-1, entry, "unchecked"))
        else:
            with about(f"{source} '{plain(entry)}'"):
                raise Refusal("it is neither an index nor a UUID. List GPUs like 0,2.")
    return list(dict.fromkeys(gpus))
