"""This is the back end for AMD's GPUs, which reads nothing but sysfs."""

import os
from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import suppress
from pathlib import Path

from ..model.errors import Refusal
from ..model.gpu import FAR, LINKED, Gpu
from ..model.text import MIB, plain
from . import cuda, kfd
from .backend import Backend, Depth, GpuLost, NoGpu, Reading, Unlisted, Variables
from .deadline import Deadline
from .kfd import Node

VISIBLE = "ROCR_VISIBLE_DEVICES"
AMONG_THOSE = "HIP_VISIBLE_DEVICES"
ORDINAL = "GPU_DEVICE_ORDINAL"
NO_GPU = {VISIBLE: ""}

# Programs that only draw are not listed, so this much unlisted memory is taken for theirs.
_DESKTOP_MIB = 3072
_NODE_SECONDS = 5


class Amd(Backend):
    """Our indices are those of rocm-smi, which sorts by address. ROCm itself counts in the nodes' order."""

    variable = VISIBLE
    container_flag = "--rocm"
    description = "AMD, through sysfs"

    def __init__(self, first_index: int) -> None:
        """Our indices begin at `first_index`, and the lower ones are left to NVIDIA's GPUs."""
        self.unusable = {}
        self.why_rocm_fails: str | None = None
        self._hides_some = False
        self._in_rocms_order: list[Node | None] = []  # A node that hangs is None, and keeps its number.
        all_nodes = self._find_nodes()
        nodes = sorted(filter(None, self._in_rocms_order), key=lambda node: node.address)
        if not nodes:
            raise NoGpu("there is no AMD GPU")
        self._partitions = {node for node in nodes if _is_partition(node, all_nodes)}
        self._nodes: dict[str, Node] = {}  # The keys are UUIDs.
        self.gpus = [self._add_gpu(index, node) for index, node in enumerate(nodes, first_index)]

    def read(self, gpu: Gpu, depth: Depth) -> Reading:
        node = self._nodes[gpu.uuid]
        if not self._locate(node):
            raise GpuLost("does not answer (it has gone from sysfs)", is_proven=True)
        processes = node.processes()
        listed_mib = sum(process.mib or 0 for process in processes)
        if node in self._partitions:  # The device's own files cover all of its partitions.
            can_tell = node.gpu_id and (kfd.KFD / "proc").is_dir()
            return Reading(listed_mib if can_tell else None, 0, processes)
        used_mib = _used_mib(node)
        is_display = node.is_apu() or (used_mib or 0) - listed_mib <= _DESKTOP_MIB
        # To read the load wakes a GPU, or keeps it awake. One with no process has none worth knowing.
        wants_load = depth is Depth.HEALTH or (depth.has_load and processes)
        load = kfd.number(node.device / "gpu_busy_percent") if wants_load else None
        return Reading(used_mib, 0, processes, load, Unlisted.DISPLAY if is_display else Unlisted.WORK)

    def links(self, gpus: Sequence[Gpu]) -> dict[str, dict[str, int]]:
        def distance(one: Gpu, other: Gpu) -> int:
            return LINKED if self._nodes[one.uuid].is_linked_to(self._nodes[other.uuid]) else FAR

        return {
            gpu.uuid: {other.uuid: distance(gpu, other) for other in gpus if other != gpu} for gpu in gpus
        }

    def allowed(self, environ: Mapping[str, str], warn: Callable[[str], None]) -> list[Gpu] | None:
        outer = environ.get(VISIBLE)
        inner = self._inner_list(environ)
        if outer is None and inner is None:
            return None
        nodes = self._in_rocms_order if outer is None else _listed(outer, self._in_rocms_order)
        if inner is not None and inner != outer:  # Slurm gives all these variables the same value.
            nodes = _listed(inner, nodes)
        gpus = {self._nodes[gpu.uuid]: gpu for gpu in self.gpus}
        return [gpus[node] for node in nodes if node]

    def variables(self, gpus: Sequence[Gpu], lost: Collection[Gpu], command: str) -> Variables:
        # We count afresh, since ROCm's numbers shift when a GPU is removed.
        present = [node for node in self._in_rocms_order if not node or self._locate(node)]
        nodes = [self._nodes[gpu.uuid] for gpu in gpus]
        if not all(node in present for node in nodes):
            raise Refusal("its GPU has just gone from sysfs.")
        return {
            VISIBLE: ",".join(str(present.index(node)) for node in nodes),
            AMONG_THOSE: ",".join(map(str, range(len(gpus)))),  # Ray insists on this variable.
            # These would narrow the list further.
            cuda.VISIBLE: None,
            ORDINAL: None,
        }

    def probe(self, gpu: Gpu) -> tuple[str, str]:
        domain, location = self._nodes[gpu.uuid].address
        return "hip", f"{domain:04x}:{location >> 8:02x}:{location >> 3 & 31:02x}"

    def is_renumbered(self) -> bool:
        return self._hides_some

    def _find_nodes(self) -> list[Node]:
        """Return all nodes that we can read, even those that ROCm skips, as in a container."""
        found = Deadline[Path](_NODE_SECONDS).each(_node_and_error, kfd.node_paths())
        nodes = []
        for result in found.values():
            if isinstance(result, TimeoutError):
                self._in_rocms_order.append(None)
            elif isinstance(result, Exception):
                self._hides_some = True
            elif result:
                nodes.append(result[0])
                self._note(*result)
        return nodes

    def _note(self, node: Node, opening_error: int | None) -> None:
        if kfd.is_skipped_by_rocm(opening_error):
            self._hides_some = True
            return
        self._in_rocms_order.append(node)
        if opening_error:
            self.why_rocm_fails = (
                f"you may not open {node.render_node} ({os.strerror(opening_error)}), so ROCm will fail on "
                "all of AMD's GPUs. Have root add you to that file's group (`render`), and log in again"
            )

    def _add_gpu(self, index: int, node: Node) -> Gpu:
        is_partition = node in self._partitions
        uuid = node.rocm_uuid
        if is_partition or not uuid:
            uuid = "AMD-{:04x}-{:04x}".format(*node.address)
        if uuid in self._nodes:
            uuid += f"-{node.path.name}"
        self._nodes[uuid] = node
        return Gpu(
            index,
            uuid,
            plain(node.name()),
            node.size(is_partition) // MIB or None,
            maker="amd",
            parent=node.rocm_uuid if is_partition else None,
            built_in=node.is_built_in(),
        )

    def _locate(self, node: Node) -> bool:
        """Follow a node to its present folder. Return False if it has gone."""
        for path in [node.path, *kfd.node_paths()]:
            with suppress(OSError):
                if (found := kfd.node_at(path)) and found.identity == node.identity:
                    node.path = path
                    return True
        return False

    def _inner_list(self, environ: Mapping[str, str]) -> str | None:
        """Return HIP's list of GPUs, which counts within those that ROCm's own list leaves."""
        # HIP reads CUDA's variable too, but beside NVIDIA's GPUs the user means it for those.
        is_for_us = self.gpus[0].index == 0 or VISIBLE in environ
        names = [AMONG_THOSE, cuda.VISIBLE, ORDINAL] if is_for_us else [AMONG_THOSE, ORDINAL]
        return next((environ[name] for name in names if name in environ), None)


def _node_and_error(path: Path) -> tuple[Node, int | None] | None:
    node = kfd.node_at(path)
    return (node, node.opening_error()) if node else None


def _is_partition(node: Node, nodes: list[Node]) -> bool:
    others = [other for other in nodes if other is not node]
    shares_chip = any(other.chip == node.chip and other.address != node.address for other in others)
    shares_id = bool(node.rocm_uuid) and any(other.rocm_uuid == node.rocm_uuid for other in others)
    return shares_chip or shares_id or node.says_it_is_a_partition()


def _used_mib(node: Node) -> int | None:
    files = ["mem_info_vram_used", "mem_info_gtt_used"] if node.is_apu() else ["mem_info_vram_used"]
    sizes = [size for name in files if (size := kfd.number(node.device / name)) is not None]
    return sum(sizes) // MIB if sizes else None


def _listed(text: str, nodes: list[Node | None]) -> list[Node | None]:
    """Read a list as ROCm does: a bad, ambiguous or repeated entry ends it."""
    chosen: list[int] = []
    for entry in text.lower().split(","):
        found = [number for number, node in enumerate(nodes) if _names(entry.strip(), number, node)]
        if len(found) != 1 or found[0] in chosen:
            break
        chosen += found
    return [nodes[number] for number in chosen]


def _names(entry: str, number: int, node: Node | None) -> bool:
    uuid = node.rocm_uuid if node else None
    is_start_of_uuid = uuid and len(entry) > len("gpu-") and uuid.lower().startswith(entry)
    return entry == str(number) or bool(is_start_of_uuid)
