"""GPUs that exist only in a stand-in NVML library, below the real pynvml. See nvml.c."""

import hashlib
import shutil
import subprocess
import uuid
from dataclasses import dataclass
from pathlib import Path

NO_PERMISSION, DRIVER_NOT_LOADED, GPU_IS_LOST, VERSION_MISMATCH, UNKNOWN = 4, 9, 15, 18, 999
HANGS, RESET_REQUIRED = -1, 16
PROHIBITED, EXCLUSIVE_PROCESS = 2, 3
TORCH = Path(__file__).with_name("python")
PREBUILT = Path(__file__).with_name("prebuilt")  # in a bundle for a machine that may have no compiler


@dataclass
class Gpu:
    name: str = "NVIDIA GeForce RTX 3090"
    total_mib: int = 24576
    reserved_mib: int = 320
    unlisted_mib: int = 0
    mode: int = 0
    error: int = 0
    mig_of: int | None = None
    nvlink: int = 0
    pci: int = 0
    instance: int = 0  # MIG's compute instances that have the same one share their memory
    recovery: int = 0
    ecc: int = 0
    remap_failed: int = 0
    xid: int = 0
    minor: int = 0
    numa: int = 0
    is_jetson: bool = False


def build(folder, *flags):
    if PREBUILT.exists() and not flags:
        return shutil.copytree(PREBUILT, folder)
    folder.mkdir(parents=True, exist_ok=True)
    for source, library in (("nvml.c", "libnvidia-ml.so.1"), ("cuda.c", "libcuda.so.1")):
        command = [
            "cc",
            "-shared",
            "-fPIC",
            "-O1",
            *flags,
            "-o",
            folder / library,
            Path(__file__).with_name(source),
        ]
        subprocess.run(command, check=True)
    return folder


class StandIn:
    def __init__(self, folder, library):
        self.folder, self.gpus = folder, []
        (folder / "procs").mkdir(parents=True)
        self.env = {"STANDIN": str(folder), "LD_LIBRARY_PATH": str(library)}

    def uuid(self, index):
        gpu = self.gpus[index]
        bare = str(uuid.UUID(hashlib.md5(bytes([index])).hexdigest()))
        if gpu.is_jetson:
            return bare
        return f"GPU-{bare}" if gpu.mig_of is None else f"MIG-{bare}"

    def show(self, gpus):
        """A number of ordinary GPUs, or a list of Gpu."""
        self.gpus = [Gpu() for _ in range(gpus)] if isinstance(gpus, int) else gpus
        self.save()

    def save(self):
        lines = [
            f"{self.uuid(index)} {g.total_mib} {g.reserved_mib} {g.unlisted_mib} {g.mode} {g.error} "
            f"{0 if g.mig_of is None else g.mig_of + 1} {g.nvlink} {g.pci} {g.instance} "
            f"{g.recovery} {g.ecc} {g.remap_failed} {g.xid} {g.minor} {g.numa} {g.name}\n"
            for index, g in enumerate(self.gpus)
        ]
        (self.folder / "draft").write_text("".join(lines), errors="surrogateescape")
        (self.folder / "draft").replace(self.folder / "gpus")

    def change(self, index, **facts):
        vars(self.gpus[index]).update(facts)
        self.save()

    def break_driver(self, error):
        (self.folder / "draft").write_text(str(error))
        (self.folder / "draft").replace(self.folder / "driver")

    def add_process(self, index, pid, mib, kind="C", util=0):
        (self.folder / "procs" / f"{pid}-{index}").write_text(
            f"{self.uuid(index)} {pid} {mib} {kind} {util}\n"
        )
