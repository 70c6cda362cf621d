"""Prints what NVML says of the first GPU: idle, with two CUDA processes, and just after their ends."""

import os
import platform
import subprocess
import sys
import time

import pynvml

from tests.gpus.test_real_gpu import CUDA

QUERIES = {
    "UUID": (),
    "Name": (),
    "MinorNumber": (),
    "NumaNodeId": (),
    "ComputeMode": (),
    "PersistenceMode": (),
    "MigMode": (),
    "MemoryInfo": (),
    "MemoryInfo v2": (pynvml.nvmlMemory_v2,),
    "UtilizationRates": (),
    "ComputeRunningProcesses": (),
    "GraphicsRunningProcesses": (),
    "MPSComputeRunningProcesses": (),
    "ProcessUtilization": (0,),
    "TotalEccErrors": (pynvml.NVML_MEMORY_ERROR_TYPE_UNCORRECTED, pynvml.NVML_VOLATILE_ECC),
    "RemappedRows": (),
    "FieldValues": ([230],),
}


def show(name, query, *arguments):
    began = time.monotonic()
    try:
        answer = query(*arguments)
        text = (
            list(map(str, answer)) if hasattr(answer, "__len__") and not isinstance(answer, str) else answer
        )
    except Exception as error:
        text = repr(error)
    print(f"  {name} ({1000 * (time.monotonic() - began):.1f} ms): {text}")


def show_all(moment, handle):
    print(moment)
    for name, arguments in QUERIES.items():
        show(name, getattr(pynvml, f"nvmlDeviceGet{name.split()[0]}"), handle, *arguments)


def main():
    print(platform.platform(), sys.version, f"PID {os.getpid()}", sep="\n")
    print({name: value for name, value in os.environ.items() if name.startswith(("CUDA_", "NVIDIA_"))})
    for name in ("nvmlInit", "nvmlSystemGetDriverVersion", "nvmlDeviceGetCount"):
        show(name, getattr(pynvml, name))
    handle = pynvml.nvmlDeviceGetHandleByIndex(0)
    show_all("idle", handle)
    environment = {"CUDA_VISIBLE_DEVICES": "0", **os.environ}
    jobs = [
        subprocess.Popen([sys.executable, "-c", CUDA, mib, "30"], stdout=subprocess.PIPE, env=environment)
        for mib in ("1000", "2000")
    ]
    for job in jobs:
        print(f"PID {job.pid}", job.stdout.readline().decode().strip())
    show_all("with processes of 1,000 and 2,000 MiB", handle)
    for job in jobs:
        job.kill()
        job.wait()
    show_all("at once after their ends", handle)


if __name__ == "__main__":
    main()
