"""AMD's GPUs, from sysfs alone. A file that is missing makes a figure unknown, not the GPU unusable."""

import errno
import os
from collections import Counter
from collections.abc import Callable, Collection, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

from ..model.gpu import FAR, LINKED, Gpu
from ..model.text import MIB, plain
from . import cuda
from .backend import Backend, GpuLost, GpuProcess, NoGpu, Reading, Unlisted, Variables
from .deadline import Deadline

VISIBLE = "ROCR_VISIBLE_DEVICES"
AMONG_THOSE = "HIP_VISIBLE_DEVICES"
NO_GPU = {VISIBLE: ""}

_KFD = Path("/sys/class/kfd/kfd")
_NAMES = ("/opt/amdgpu/share/libdrm/amdgpu.ids", "/usr/share/libdrm/amdgpu.ids")
_VRAM_HEAPS = (1, 2)
_XGMI = 11
_MI300A = 0x74A0
# Sysfs has no flag for a built-in GPU. These are the `gfx_target_version`s of Ryzens' small ones.
_SMALL_APUS = {90002, 90009, 90012, 100303, 100305, 100306, 100307, 110003, 110500, 110502, 110503}
_SMALL_SIMDS = 32
_DESKTOP_MIB = (
    3072  # programs that only draw are not listed, so this much unlisted memory is put down to them
)
_NODE_SECONDS = 5


@dataclass
class _Node:
    path: Path
    facts: dict[str, int]
    gpu_id: int | None
    forbidden: bool
    number: int = 0  # as ROCm counts
    partition: bool = False

    @property
    def device(self) -> Path:
        return Path(f"/sys/class/drm/renderD{self.facts.get('drm_render_minor')}/device")

    @property
    def address(self) -> tuple[int, int]:
        """Partitions of one GPU differ in the low three bits."""
        return self.facts.get("domain", 0), self.facts.get("location_id", 0)

    @property
    def rocm_uuid(self) -> str | None:
        return f"GPU-{self.facts['unique_id']:016x}" if self.facts.get("unique_id") else None


class Amd(Backend):
    variable = VISIBLE
    container_flag = "--rocm"
    description = "AMD, through sysfs"

    def __init__(self, first_index: int) -> None:
        """`first_index` leaves the lower ones to NVIDIA's GPUs."""
        paths = [path for path in _KFD.glob("topology/nodes/*") if path.name.isdecimal()]
        found = Deadline[Path](_NODE_SECONDS).each(_node, sorted(paths, key=lambda path: int(path.name)))
        self.renumbered = any(isinstance(node, OSError) for node in found.values())
        # One that hangs still has its number.
        counted = [node for node in found.values() if isinstance(node, _Node | TimeoutError)]
        self._by_number = [node if isinstance(node, _Node) else None for node in counted]
        nodes = list(filter(None, self._by_number))
        if not nodes:
            raise NoGpu("there is no AMD GPU")
        chips = Counter((domain, place >> 3) for domain, place in {node.address for node in nodes})
        ids = Counter(node.rocm_uuid for node in nodes)
        for node in nodes:
            node.number = self._by_number.index(node)
            (domain, place) = node.address
            split = _text(node.device / "current_compute_partition") not in ("", "SPX")
            node.partition = (
                split or chips[domain, place >> 3] > 1 or bool(node.rocm_uuid and ids[node.rocm_uuid] > 1)
            )
        self.unusable = {}
        self._nodes = dict[str, _Node]()
        self._gpus = dict[int, Gpu]()
        nodes.sort(key=lambda node: node.address)  # as rocm-smi and amd-smi do
        for index, node in enumerate(nodes, first_index):
            gpu = self._gpu(index, node)
            if not node.forbidden:
                self._nodes[gpu.uuid] = node
                self._gpus[node.number] = gpu
            elif not gpu.built_in:
                self.unusable[index] = "you may not open its file in /dev/dri; join the group `render`"
        self.gpus = [replace(gpu, links=self._links(gpu)) for gpu in self._gpus.values()]

    def read(self, gpu: Gpu, load: bool) -> Reading:
        node = self._nodes[gpu.uuid]
        if not node.path.exists():
            raise GpuLost("does not answer (it has gone from sysfs)")
        processes = tuple(filter(None, (_process(folder, node) for folder in _KFD.glob("proc/[0-9]*"))))
        listed = sum(process.mib or 0 for process in processes)
        if node.partition:  # the device's files cover all of its partitions
            return Reading(listed if node.gpu_id and (_KFD / "proc").is_dir() else None, 0, processes)
        used = _number(node.device / "mem_info_vram_used")
        apu = _is_apu(node)
        if apu and (system := _number(node.device / "mem_info_gtt_used")) is not None:
            used = (used or 0) + system
        unlisted = Unlisted.DISPLAY if apu or (used or 0) // MIB - listed <= _DESKTOP_MIB else Unlisted.WORK
        busy = _number(node.device / "gpu_busy_percent") if load else None
        return Reading(used and used // MIB, 0, processes, busy, unlisted)

    def allowed(self, warn: Callable[[str], None]) -> list[Gpu] | None:
        outer = os.environ.get(VISIBLE)
        names = [AMONG_THOSE, "GPU_DEVICE_ORDINAL"]
        if min((gpu.index for gpu in self.gpus), default=0) == 0 or outer is not None:
            names.insert(1, cuda.VISIBLE)  # HIP reads it too, but beside NVIDIA's GPUs it is meant for those
        inner = next((os.environ[name] for name in names if name in os.environ), None)
        if outer is None and inner is None:
            return None
        nodes = self._by_number if outer is None else _listed(outer, self._by_number)
        if inner is not None and inner != outer:  # Slurm gives all of them the same value
            nodes = _listed(inner, nodes)
        numbers = [node.number for node in nodes if node]
        return [gpu for number in numbers for gpu in self.gpus if gpu == self._gpus.get(number)]

    def variables(self, gpus: Sequence[Gpu], lost: Collection[Gpu], command: str) -> Variables:
        nodes = [self._nodes[gpu.uuid] for gpu in gpus]
        gone = min(
            (self._nodes[gpu.uuid].number for gpu in lost if gpu in self.gpus), default=len(self._by_number)
        )
        names = (
            n.rocm_uuid if n.number > gone and n.rocm_uuid and not n.partition else str(n.number)
            for n in nodes
        )
        # Ray insists on the second, which counts within the first. The other two would narrow it further.
        inner = ",".join(map(str, range(len(gpus))))
        return {VISIBLE: ",".join(names), AMONG_THOSE: inner, cuda.VISIBLE: None, "GPU_DEVICE_ORDINAL": None}

    def probe(self, gpu: Gpu) -> tuple[str, str]:
        domain, place = self._nodes[gpu.uuid].address
        return "hip", f"{domain:04x}:{place >> 8:02x}:{place >> 3 & 31:02x}"

    def _gpu(self, index: int, node: _Node) -> Gpu:
        uuid = (
            node.rocm_uuid
            if node.rocm_uuid and not node.partition
            else "AMD-{:04x}-{:04x}".format(*node.address)
        )
        if uuid in self._nodes:
            uuid += f"-{node.path.name}"
        small = node.facts.get("gfx_target_version") in _SMALL_APUS
        small |= node.facts["simd_count"] <= _SMALL_SIMDS and _is_apu(node)
        parent = node.rocm_uuid if node.partition else None
        return Gpu(
            index,
            uuid,
            plain(_name(node)),
            _size(node) // MIB or None,
            maker="amd",
            parent=parent,
            built_in=small,
        )

    def _links(self, gpu: Gpu) -> dict[str, int]:
        node = self._nodes[gpu.uuid]
        links = (_facts(path) for path in node.path.glob("io_links/*/properties"))
        peers = {str(link.get("node_to")) for link in links if link.get("type") == _XGMI}
        hive = node.facts.get("hive_id") or None
        return {
            uuid: LINKED if other.path.name in peers or other.facts.get("hive_id", 0) == hive else FAR
            for uuid, other in self._nodes.items()
            if other is not node
        }


def _node(path: Path) -> _Node | None:
    """None for a CPU. Raises OSError for a GPU that ROCm skips, because a container or a cgroup hides it."""
    gpu_id = None
    with suppress(FileNotFoundError, ValueError):
        gpu_id = int((path / "gpu_id").read_text())
    facts = _facts(path / "properties")
    forbidden = False
    if not facts.get("simd_count"):
        return None
    try:
        os.close(os.open(f"/dev/dri/renderD{facts.get('drm_render_minor')}", os.O_RDWR))
    except OSError as error:
        forbidden = error.errno == errno.EACCES
        if (
            not forbidden
            and "drm_render_minor" in facts
            and (os.path.exists("/dev/dri") or os.path.exists("/dev/kfd"))
        ):
            raise
    return _Node(path, facts, gpu_id, forbidden)


def _listed(text: str, nodes: list[_Node | None]) -> list[_Node | None]:
    """As ROCm reads a list: a bad, ambiguous or repeated entry ends it."""
    chosen: list[int] = []
    for entry in (entry.strip().lower() for entry in text.split(",")):
        uuids = ((node.rocm_uuid or "" if node else "").lower() for node in nodes)
        found = [
            n for n, uuid in enumerate(uuids) if entry == str(n) or (entry[4:] and uuid.startswith(entry))
        ]
        if len(found) != 1 or found[0] in chosen:
            break
        chosen += found
    return [nodes[number] for number in chosen]


def _process(folder: Path, node: _Node) -> GpuProcess | None:
    """Every process has a file for every GPU that it may use, so only memory or a queue counts."""
    used = _number(folder / f"vram_{node.gpu_id}")
    if used or (node.gpu_id and node.gpu_id in map(_number, folder.glob("queues/*/gpuid"))):
        return GpuProcess(int(folder.name), -(-used // MIB) if used else None, computes=True)
    return None


def _size(node: _Node) -> int:
    banks = map(_facts, node.path.glob("mem_banks/*/properties"))
    size = sum(bank.get("size_in_bytes", 0) for bank in banks if bank.get("heap_type") in _VRAM_HEAPS)
    whole = None if node.partition else _number(node.device / "mem_info_vram_total")
    return size or node.facts.get("local_mem_size") or whole or 0


def _is_apu(node: _Node) -> bool:
    """One that takes its memory from the host's."""
    facts = node.facts
    own = _number(node.device / "mem_info_vram_total")
    known = facts.get("gfx_target_version") in _SMALL_APUS or facts.get("device_id") == _MI300A
    return (
        known or bool(facts.get("cpu_cores_count")) or bool(own and (own <= 2**29 or 2 * own <= _size(node)))
    )


def _name(node: _Node) -> str:
    if name := _text(node.device / "product_name"):
        return name
    chip = f"{node.facts.get('device_id', 0):04X}"
    revision = _text(node.device / "revision")[2:].upper()
    rows = [
        line.split(",\t")
        for path in _NAMES
        for line in _text(Path(path)).splitlines()
        if line.startswith(chip)
    ]
    if rows := [row for row in rows if row[1:2] == [revision]] or rows:
        return rows[0][-1]
    target = node.facts.get("gfx_target_version", 0)
    return f"AMD gfx{target // 10000}{target // 100 % 100:x}{target % 100:x}" if target else "AMD GPU"


def _facts(path: Path) -> dict[str, int]:
    pairs = (line.split() for line in _text(path).splitlines())
    return {pair[0]: int(pair[1]) for pair in pairs if len(pair) == 2 and pair[1].isdecimal()}


def _number(path: Path) -> int | None:
    return int(text) if (text := _text(path)).isdecimal() else None


def _text(path: Path) -> str:
    """Empty if it cannot be read, as while the GPU sleeps."""
    with suppress(OSError):
        return path.read_text(errors="replace").strip()
    return ""
