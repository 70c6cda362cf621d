"""This module reads AMD's nodes in sysfs. A missing file makes a figure unknown, not the GPU unusable."""

import errno
import os
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from ..model.text import MIB
from .backend import GpuProcess

KFD = Path("/sys/class/kfd/kfd")

_NAMES = ("/opt/amdgpu/share/libdrm/amdgpu.ids", "/usr/share/libdrm/amdgpu.ids")
_VRAM_HEAPS = (1, 2)
_XGMI = 11  # This is the type of a direct link between two GPUs.
_MI300A = 0x74A0
# Sysfs has no flag for a built-in GPU. These are the `gfx_target_version`s of Ryzens' small ones.
_SMALL_APUS = {90002, 90009, 90012, 100303, 100305, 100306, 100307, 110003, 110500, 110502, 110503}
_SMALL_SIMDS = 32
_SMALL_CARVE_OUT = 512 * MIB
_WRAPPED = 2**62  # Some kernels let a process's size go below zero, and so above this.


@dataclass(eq=False)
class Node:
    """A node is one GPU, or one partition of a GPU."""

    path: Path  # The path changes when another GPU is removed.
    facts: dict[str, int]
    gpu_id: int | None

    @property
    def identity(self) -> tuple[object, ...]:
        return self.gpu_id, self.address, self.facts.get("drm_render_minor")

    @property
    def device(self) -> Path:
        return Path(f"/sys/class/drm/renderD{self.facts.get('drm_render_minor')}/device")

    @property
    def render_node(self) -> str:
        return f"/dev/dri/renderD{self.facts.get('drm_render_minor')}"

    @property
    def address(self) -> tuple[int, int]:
        return self.facts.get("domain", 0), self.facts.get("location_id", 0)

    @property
    def chip(self) -> tuple[int, int]:
        """The addresses of one GPU's partitions differ in the low three bits."""
        domain, location = self.address
        return domain, location >> 3

    @property
    def rocm_uuid(self) -> str | None:
        return f"GPU-{self.facts['unique_id']:016x}" if self.facts.get("unique_id") else None

    def says_it_is_a_partition(self) -> bool:
        """This works even if its siblings are hidden. Only the first partition has the device's files."""
        is_a_later_one = self.address[1] & 7 or self.device.resolve().name.startswith("amdgpu_xcp")
        return bool(is_a_later_one) or text(self.device / "current_compute_partition") not in ("", "SPX")

    def opening_error(self) -> int | None:
        """Return the error that ROCm will meet when it opens the render node, if there is one."""
        if "drm_render_minor" not in self.facts or not any(map(os.path.exists, ("/dev/dri", "/dev/kfd"))):
            return None
        try:
            os.close(os.open(self.render_node, os.O_RDWR))
        except OSError as error:
            return error.errno
        return None

    def size(self, is_partition: bool = False) -> int:
        banks = map(facts_in, self.path.glob("mem_banks/*/properties"))
        in_banks = sum(bank.get("size_in_bytes", 0) for bank in banks if bank.get("heap_type") in _VRAM_HEAPS)
        whole = None if is_partition else number(self.device / "mem_info_vram_total")
        return in_banks or self.facts.get("local_mem_size") or whole or 0

    def is_apu(self) -> bool:
        """Tell whether the GPU takes its memory from the host's."""
        facts = self.facts
        if facts.get("gfx_target_version") in _SMALL_APUS or facts.get("device_id") == _MI300A:
            return True
        own = number(self.device / "mem_info_vram_total")
        has_little_of_its_own = own and (own <= _SMALL_CARVE_OUT or 2 * own <= self.size())
        return bool(facts.get("cpu_cores_count") or has_little_of_its_own)

    def is_built_in(self) -> bool:
        is_known = self.facts.get("gfx_target_version") in _SMALL_APUS
        return is_known or (self.facts["simd_count"] <= _SMALL_SIMDS and self.is_apu())

    def is_linked_to(self, other: "Node") -> bool:
        if (hive := self.facts.get("hive_id")) and other.facts.get("hive_id") == hive:
            return True
        links = map(facts_in, self.path.glob("io_links/*/properties"))
        return any(
            link.get("type") == _XGMI and str(link.get("node_to")) == other.path.name for link in links
        )

    def name(self) -> str:
        if name := text(self.device / "product_name") or self._name_in_libdrm():
            return name
        if target := self.facts.get("gfx_target_version"):
            return f"AMD gfx{target // 10000}{target // 100 % 100:x}{target % 100:x}"
        return "AMD GPU"

    def processes(self) -> tuple[GpuProcess, ...]:
        return tuple(filter(None, map(self._process, KFD.glob("proc/[0-9]*"))))

    def _name_in_libdrm(self) -> str | None:
        chip = f"{self.facts.get('device_id', 0):04X}"
        revision = text(self.device / "revision")[2:].upper()
        lines = (line for path in _NAMES for line in text(Path(path)).splitlines())
        rows = [line.split(",\t") for line in lines if line.startswith(chip)]
        rows = [row for row in rows if row[1:2] == [revision]] or rows
        return rows[0][-1] if rows else None

    def _process(self, folder: Path) -> GpuProcess | None:
        """Every process has a file for every GPU that it may use, so only memory or a queue counts."""
        contexts = [folder, *folder.glob("context_*")]
        sizes = (number(context / f"vram_{self.gpu_id}") or 0 for context in contexts)
        used = sum(size for size in sizes if size < _WRAPPED)
        queues = (path for context in contexts for path in context.glob("queues/*/gpuid"))
        if used or (self.gpu_id and self.gpu_id in map(number, queues)):
            return GpuProcess(int(folder.name), -(-used // MIB) or None, computes=True)
        return None


def node_paths() -> list[Path]:
    paths = (path for path in KFD.glob("topology/nodes/*") if path.name.isdecimal())
    return sorted(paths, key=lambda path: int(path.name))


def node_at(path: Path) -> Node | None:
    """Return None for a CPU's node, and raise OSError for a GPU that a cgroup hides."""
    gpu_id = None
    with suppress(FileNotFoundError, ValueError):
        gpu_id = int((path / "gpu_id").read_text())
    facts = facts_in(path / "properties")
    return Node(path, facts, gpu_id) if facts.get("simd_count") else None


def is_skipped_by_rocm(opening_error: int | None) -> bool:
    """After any other error, ROCm finds no GPU at all."""
    return opening_error in (errno.ENOENT, errno.EPERM)


def facts_in(path: Path) -> dict[str, int]:
    pairs = (line.split() for line in text(path).splitlines())
    return {pair[0]: int(pair[1]) for pair in pairs if len(pair) == 2 and pair[1].isdecimal()}


def number(path: Path) -> int | None:
    digits = text(path)
    return int(digits) if digits.isdecimal() else None


def text(path: Path) -> str:
    """Return a file's text, or nothing if it cannot be read, as while the GPU sleeps."""
    with suppress(OSError):
        return path.read_text(errors="replace").strip()
    return ""
