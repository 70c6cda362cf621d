"""On a real GPU: `pytest -m gpu`. They need an idle GPU, and the last few need PyTorch.

Each also runs over the stand-ins, so that it is known to work before it meets a GPU.
"""

import importlib.util
import json
import subprocess
import sys

import pytest

# Straight to the driver's CUDA library: print the UUID of device 0, hold some MiB, and wait.
CUDA = """
import ctypes, os, sys, time, uuid
cuda, raw = ctypes.CDLL("libcuda.so.1"), ctypes.create_string_buffer(16)
context, memory = ctypes.c_void_p(), ctypes.c_uint64()
assert cuda.cuInit(0) == 0 and cuda.cuDeviceGetUuid_v2(raw, 0) == 0
assert cuda.cuDevicePrimaryCtxRetain(ctypes.byref(context), 0) == 0 and cuda.cuCtxSetCurrent(context) == 0
assert cuda.cuMemAlloc_v2(ctypes.byref(memory), ctypes.c_size_t(int(sys.argv[1]) << 20)) == 0
print("sees", uuid.UUID(bytes=raw.raw), os.environ.get("GPUSLOTS_UUIDS"), flush=True)
time.sleep(float(sys.argv[2]))
"""

PIDS = """
import pynvml as n
n.nvmlInit()
print(*(process.pid for process in n.nvmlDeviceGetComputeRunningProcesses(n.nvmlDeviceGetHandleByIndex(0))))
"""

SHAPES = """
import json, pynvml as n
n.nvmlInit()
h = n.nvmlDeviceGetHandleByIndex(0)
v1, v2 = n.nvmlDeviceGetMemoryInfo(h), n.nvmlDeviceGetMemoryInfo(h, n.nvmlMemory_v2)
def types(value):
    return type(value).__name__
print(json.dumps({
    "uuid": [len(part) for part in n.nvmlDeviceGetUUID(h).split("-")],
    "scalars": [types(f(h)) for f in (n.nvmlDeviceGetUUID, n.nvmlDeviceGetName, n.nvmlDeviceGetComputeMode)],
    "v1 counts the reserve as used": abs(v1.used - v2.used - v2.reserved) < 2**24 < v2.reserved,
    "v2 adds up": abs(v2.total - v2.used - v2.reserved - v2.free) < 2**24,
    "processes": [[types(p.pid), types(p.usedGpuMemory)] for p in n.nvmlDeviceGetComputeRunningProcesses(h)],
    "processes explain the memory":
        abs(v2.used - sum(p.usedGpuMemory for p in n.nvmlDeviceGetComputeRunningProcesses(h))) < 2**30,
    "utilisation": types(n.nvmlDeviceGetUtilizationRates(h).gpu),
}))
"""


@pytest.fixture(scope="module")
def has_gpu():
    probe = "import pynvml as n; n.nvmlInit(); assert n.nvmlDeviceGetCount()"
    if subprocess.run([sys.executable, "-c", probe], capture_output=True).returncode:
        pytest.skip("needs an NVIDIA GPU")


@pytest.fixture
def stand_in(lab):
    lab.gpus.show(1)
    lab.use_stand_in_torch()
    lab.write("cuda_job.py", CUDA)
    return lab


@pytest.fixture(params=["stand-in", pytest.param("GPU", marks=pytest.mark.gpu)])
def real(request, lab):
    if request.param == "stand-in":
        lab.env["CUDA_VISIBLE_DEVICES"] = "0"
        return request.getfixturevalue("stand_in")
    request.getfixturevalue("has_gpu")
    if "auto" in request.node.name and not importlib.util.find_spec("torch"):
        pytest.skip("needs PyTorch")
    lab.use_real_gpu()
    lab.env["SPIN"] = "10"  # These seconds give the driver time to sample the utilisation.
    lab.write("cuda_job.py", CUDA)
    lab.start("gpuslots", "run", "--timeout", "20s", "--", "true").succeeds()  # or it is not idle
    return lab


def sweep(lab, jobs, resources, command):
    lab.write(
        "Snakefile",
        f"""
        rule all:
            input: expand("out.{{i}}", i=range({jobs}))
        rule train:
            output: "out.{{i}}"
            resources: {resources}
            shell: "{sys.executable} {command} > {{output}}"
        """,
    )


def test_cuda_reports_the_leased_uuid(real):
    sweep(real, 3, "gpu=1", "cuda_job.py 1000 1.5")
    output = real.snakemake().succeeds()
    for number in range(3):
        _, seen, leased = (real.work / f"out.{number}").read_text().split()
        assert leased[4:] == seen
    assert 1000 < real.report()["rules"][0]["peak_memory_mb"] < 2500
    assert "is busy" not in output


def test_doctor_proves_the_gpu(real):
    checks = {check["name"]: check for check in json.loads(real.stdout("doctor", "--json"))["checks"]}
    assert checks["GPU 0"]["result"] == checks["driver"]["result"] == "ok", checks


def test_nvml_answers_in_the_shapes_of_the_stand_in(real):
    job = real.start(sys.executable, "cuda_job.py", 2000, 600)
    job.says("sees")
    (real.gpus.folder / f"procs/{job.pid}").unlink(missing_ok=True)  # there if the GPU is the stand-in
    real.gpus.add_process(0, job.pid, 2000)
    on_gpu = real.start(sys.executable, "-c", SHAPES).succeeds()
    on_stand_in = real.start(sys.executable, "-c", SHAPES, env=real.gpus.env).succeeds()
    assert json.loads(on_gpu) == json.loads(on_stand_in)


def test_an_outside_cuda_process_keeps_its_gpu_until_it_ends(real):
    outsider = real.start(sys.executable, "cuda_job.py", 100, 600)
    outsider.says("sees")
    waiter = real.run("a", job="")
    waiter.says("GPU 0 is busy")  # a sandbox may hide its PID
    outsider.kill()
    waiter.succeeds()


def test_declared_shares_run_side_by_side_and_a_greedy_one_is_named(real):
    jobs = [
        real.gpuslots(
            "run", "--gpu-mem", "3GB", "--label", name, "--", sys.executable, "cuda_job.py", mib, 600
        )
        for name, mib in (("modest", 1000), ("greedy", 4000))
    ]
    for job in jobs:
        job.says("sees")
    leases = real.status()["devices"][0]["leases"]
    assert len(leases) == 2
    listed = real.start(sys.executable, "-c", PIDS).succeeds().split()
    assert listed
    if {str(lease["pid"]) for lease in leases} <= set(listed):  # A sandbox or a container lists other PIDs.
        jobs[1].says("greedy exceeds its share")
        gpu = real.status()["devices"][0]
        assert not gpu["unmanaged"] and all(lease["memory_used_mb"] > 1000 for lease in gpu["leases"])
    assert "exceeds" not in jobs[0].output


@pytest.mark.parametrize(
    "test",
    [test_cuda_reports_the_leased_uuid, test_declared_shares_run_side_by_side_and_a_greedy_one_is_named],
)
def test_they_pass_where_every_process_is_listed_as_pid_1(stand_in, test):
    stand_in.env["STANDIN_SANDBOX"] = "1"
    test(stand_in)


def test_rows_that_repeat_a_pid_count_once(stand_in):
    stand_in.env["STANDIN_SANDBOX"] = "1"
    stand_in.outside(0, 1000)
    stand_in.outside(0, 2000)
    (outsider,) = stand_in.status()["devices"][0]["unmanaged"]
    assert outsider["memory_used_mb"] == round(3000 * 2**20 / 1e6)


def test_auto_recovers_from_pytorchs_own_out_of_memory_error(real):
    real.write(
        "grow.py",
        """
        import sys, time, torch
        share = 0.05 if int(sys.argv[1]) < 3 else 0.6  # auto shares from the fourth job on
        x = torch.empty(int(torch.cuda.mem_get_info()[1] * share), dtype=torch.uint8, device="cuda")
        time.sleep(1.5 if share < 0.5 else 4)
        """,
    )
    sweep(real, 5, "gpu=1", "grow.py {wildcards.i}")
    assert "will run again alone" in real.snakemake("--gpuslots-jobs-per-gpu", "auto").succeeds()


def test_auto_leaves_a_job_that_keeps_the_gpu_busy_alone(real):
    real.write(
        "spin.py",
        """
        import os, time, torch
        x, end = torch.ones(8192, 8192, device="cuda"), time.time() + float(os.environ.get("SPIN", 2.5))
        while time.time() < end:
            (x @ x).sum().item()
        """,
    )
    sweep(real, 5, "gpu=1", "spin.py")
    assert "of it" not in real.snakemake("--gpuslots-jobs-per-gpu", "auto").succeeds()
    assert real.report()["rules"][0]["utilisation"] > 50


@pytest.mark.parametrize(
    ("test", "fault"),
    [
        (test_cuda_reports_the_leased_uuid, {"CUDA_FAULT": "hidden"}),
        (test_doctor_proves_the_gpu, {"CUDA_FAULT": "leaky"}),
        (test_an_outside_cuda_process_keeps_its_gpu_until_it_ends, {"CUDA_FAULT": "dead"}),
        (test_auto_recovers_from_pytorchs_own_out_of_memory_error, {"TORCH_FAULT": "endless"}),
        (test_auto_leaves_a_job_that_keeps_the_gpu_busy_alone, {"TORCH_FAULT": "lazy"}),
    ],
)
def test_they_can_fail(stand_in, test, fault):
    stand_in.env |= fault
    with pytest.raises((AssertionError, TypeError)):  # the latter where a figure is unknown
        test(stand_in)
