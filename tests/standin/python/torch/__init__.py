"""A stand-in for the little of PyTorch that the tests for a real GPU and its benchmark use.

A tensor takes memory on the stand-in GPU, and a product keeps that busy. With $TORCH_FAULT it misbehaves:
"endless" never runs out of memory, and "lazy" never shows any load.
"""

import fcntl
import os
import sys
import time
from pathlib import Path
from unittest.mock import MagicMock

import pynvml

uint8 = 1
nn = optim = autocast = device = randn = bfloat16 = MagicMock()
_FAULT = os.environ.get("TORCH_FAULT")
_FOLDER = Path(os.environ["STANDIN"])


def _handle():
    pynvml.nvmlInit()
    return pynvml.nvmlDeviceGetHandleByIndex(int(os.environ.get("CUDA_VISIBLE_DEVICES", "0")))


class cuda:
    @staticmethod
    def is_available():
        return os.environ.get("CUDA_VISIBLE_DEVICES") != ""

    @staticmethod
    def mem_get_info():
        memory = pynvml.nvmlDeviceGetMemoryInfo(_handle())
        return memory.free, memory.total


class Tensor:
    def __init__(self, size):
        if not cuda.is_available():
            raise RuntimeError("No CUDA GPUs are available")
        self._mib = 500 + (size >> 20)
        with open(_FOLDER / "allocating", "w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            if self._mib << 20 > cuda.mem_get_info()[0]:
                if _FAULT != "endless":
                    sys.exit("torch.OutOfMemoryError: CUDA out of memory. Tried to allocate it all")
                self._mib = 500
            self._show(load=0)

    def __matmul__(self, other):
        self._show(load=0 if _FAULT == "lazy" else 100)
        time.sleep(0.05)
        return MagicMock()

    def _show(self, load):
        draft = _FOLDER / f"draft{os.getpid()}"
        draft.write_text(f"{pynvml.nvmlDeviceGetUUID(_handle())} {os.getpid()} {self._mib} C {load}\n")
        draft.replace(_FOLDER / f"procs/{os.getpid()}")


def empty(size, dtype, device):
    return Tensor(size * dtype)


def ones(rows, columns, device):
    return Tensor(4 * rows * columns)
