"""NVIDIA's machines as they really are: desktops, shared memory, containers and mixed GPUs."""

import psutil
import pytest

from snakemake_executor_plugin_gpuslots.gpus.errors import BROKEN_HARDWARE, OUT_OF_MEMORY

from .. import standin
from ..lab import until
from ..standin import Gpu

RTX_4090, RTX_3060 = Gpu("NVIDIA GeForce RTX 4090", 24564), Gpu("NVIDIA GeForce RTX 3060", 12288)


def starts(lab, *flags, **env):
    return lab.run("a", "--timeout", 0, *flags, job="", env=env).wait() == 0


def test_a_small_program_in_both_lists_is_a_display_and_a_large_one_is_not(lab):
    lab.outside(0, 45, kind="B")
    lab.outside(0, 500, kind="B")
    lab.outside(1, 9000, kind="B")
    assert lab.free() == "0"


@pytest.mark.parametrize("gpu", [Gpu("NVIDIA GH200 480GB", 97871), Gpu("NVIDIA Next", 97871, numa=1)])
def test_memory_that_linux_has_filled_is_nobodys_work(lab, gpu):
    lab.gpus.show([gpu])
    lab.gpus.change(0, unlisted_mib=60000)
    assert starts(lab, "--gpu-mem", "90GB")
    lab.outside(0, 600)
    assert not starts(lab)


def test_a_gb10_is_shared_by_the_hosts_memory_and_a_jetson_is_leased_whole(lab):
    third = f"{psutil.virtual_memory().available // 2**20 // 3}MiB"
    lab.gpus.show([Gpu("NVIDIA GB10", 0)])
    lab.hold("first", "--gpu-mem", third, job="hold mib=100")
    assert (
        starts(lab, "--gpu-mem", third) and lab.status()["devices"][0]["leases"][0]["memory_used_mb"] == 105
    )
    assert not starts(lab, "--gpu-mem", f"{psutil.virtual_memory().total // 2**20 - 200}MiB")
    lab.gpus.show([Gpu("Orin (nvgpu)", 0)])
    assert not starts(lab, "--gpu-mem", third)


def test_compute_instances_share_their_gpu_instances_memory(lab):
    lab.gpus.show(
        [Gpu("NVIDIA A100"), *(Gpu("A100 MIG 1c.3g.20gb", 20000, 0, mig_of=0, instance=1) for _ in "ab")]
    )
    lab.hold("whole", job="hold mib=6000")
    assert starts(lab) and not starts(lab, "--gpu-mem", "15GB") and lab.free() == lab.gpus.uuid(2)
    lab.release()
    lab.rules(train=(3, 'gpu_mem="15GB"', "mib=12000 sleep=0.3"))
    assert "warning" not in lab.snakemake().succeeds()
    jobs = lab.jobs("train")
    assert not any(a.overlaps(b) for a in jobs for b in jobs if a is not b)


def test_an_inherited_list_may_name_a_mig_parent(lab):
    lab.gpus.show([Gpu(), Gpu("NVIDIA A100"), Gpu("A100 MIG 1g.10gb", 9728, 0, mig_of=1)])
    assert starts(lab, CUDA_VISIBLE_DEVICES=lab.gpus.uuid(1)) and lab.jobs()[0].gpus == lab.gpus.uuid(2)


def test_a_name_that_does_not_decode_costs_only_the_name(lab):
    lab.gpus.show([Gpu("\udcf8\udc95garbage")])
    assert starts(lab) and lab.status()["devices"][0]["name"] == "NVIDIA GPU"


def test_exclusive_mode_admits_many_under_mps_and_none_beside_any_process_without_it(lab):
    lab.gpus.show([Gpu(mode=standin.EXCLUSIVE_PROCESS)])
    process = lab.outside(0, 300)
    assert "exclusive compute mode" in lab.run("a", "--timeout", 0, "--busy-mem", "3GB").fails()
    assert not starts(lab, "--ignore-busy")
    process.kill(), process.wait()
    pid = lab.write("mps/nvidia-cuda-mps-control.pid", str(lab.start("sleep", 600).pid))
    lab.env["CUDA_MPS_PIPE_DIRECTORY"] = str(pid.parent)
    lab.hold("first", "--jobs-per-gpu", 2)
    assert starts(lab, "--jobs-per-gpu", 2)


def test_indices_are_used_wherever_they_are_right(lab):
    lab.gpus.show([Gpu(mode=standin.PROHIBITED), Gpu(), Gpu(error=standin.GPU_IS_LOST), Gpu()])
    assert starts(lab, "--devices", 1) and starts(lab, "--devices", 3)
    assert [job.gpus for job in lab.jobs()] == ["1", lab.gpus.uuid(3)]


def test_in_a_container_our_jobs_host_pids_do_not_look_like_outsiders(lab):
    lab.gpus.show(1)
    for number in range(2):
        lab.hold(f"job{number}", "--gpu-mem", "8GB", "--timeout", 0)
        lab.gpus.add_process(0, 4_000_000 + number, 7000, kind="X")
        assert lab.status()["devices"][0]["unmanaged"] == []
    assert starts(lab, "--gpu-mem", "2GB")
    lab.gpus.add_process(0, 4_000_005, 5000, kind="X")  # more than the leases explain
    assert not starts(lab, "--gpu-mem", "2GB")


def test_in_a_container_a_job_with_a_gpu_of_its_own_is_still_measured(lab):
    lab.rules(train=(1, "gpu=1", "; echo $GPUSLOTS_UUIDS 4000000 5000 X 40 > $STANDIN/procs/x; sleep 1"))
    lab.snakemake().succeeds()
    assert lab.report()["rules"][0]["peak_memory_mb"] == 5243


@pytest.mark.parametrize("devices", ["1", "uuid"])
def test_a_gpu_taken_on_trust_is_not_booked_twice_beside_a_run_that_knows_it(lab, devices):
    (lab.root / "libnvidia-ml.so.1").touch()
    blind, name = {"LD_LIBRARY_PATH": str(lab.root)}, lab.gpus.uuid(1)[:12] if devices == "uuid" else "1"
    trusting = lab.hold("trusting", "--devices", name, env=blind)
    assert lab.free() == "0"
    lab.release("trusting")
    trusting.succeeds()
    lab.hold("knowing", "--devices", 1)
    assert not starts(lab, "--devices", name, **blind) and starts(lab, "--devices", 0, **blind)


def test_lock_pattern_warns_where_indices_are_renumbered(lab):
    flags = ("--lock-pattern", f"{lab.root}/{{gpu_id}}.lock")
    assert "warning" not in lab.run("a", *flags, job="").succeeds()
    lab.gpus.show([Gpu(minor=3)])
    assert "renumbered" in lab.run("a", *flags, job="").succeeds()


def test_containers_get_only_the_leases_gpus_and_under_nvccli_know_them_by_uuid(lab):
    lab.gpus.show(4)
    lab.env["NVIDIA_VISIBLE_DEVICES"] = "all"
    for words in ("", "flags=--nvccli"):
        lab.run("a", "--devices", "3,1", "--gpus", 2, job=words).succeeds()
    plain, nvccli = (job.env for job in lab.jobs())
    assert plain["NVIDIA_VISIBLE_DEVICES"] == f"{lab.gpus.uuid(3)},{lab.gpus.uuid(1)}"
    assert (plain["APPTAINERENV_CUDA_VISIBLE_DEVICES"], nvccli["CUDA_VISIBLE_DEVICES"]) == ("3,1", "3,1")
    assert nvccli["APPTAINERENV_CUDA_VISIBLE_DEVICES"] == plain["NVIDIA_VISIBLE_DEVICES"]
    assert nvccli["SINGULARITYENV_CUDA_VISIBLE_DEVICES"] == plain["NVIDIA_VISIBLE_DEVICES"]


def test_a_ranks_own_variables_reach_a_container(lab):
    inner = ("gpuslots", "launch", "--", lab.job_script, "rank{rank}")
    lab.gpuslots("run", "--gpus", 2, "--env", "MASTER_PORT=12345", "--", *inner).succeeds()
    env = lab.jobs("rank1")[0].env
    assert (env["APPTAINERENV_LOCAL_RANK"], env["APPTAINERENV_MASTER_PORT"]) == ("1", "12345")


def test_a_job_that_only_draws_on_another_gpu_is_named_if_it_holds_real_memory(lab):
    lab.gpus.show(3)
    lab.rules(train=(1, "gpu=1", "hold"), other=(1, "", "hold"))
    run = lab.snakemake()
    lab.gpus.add_process(2, lab.started("train").pid, 4, kind="G")
    lab.gpus.add_process(1, lab.started("train").pid, 3000, kind="G")
    lab.gpus.add_process(2, lab.started("other").pid, 3000, kind="G")
    run.says("train[i=0] uses GPU 1, but its own is 0")
    run.says("other[i=0] uses GPU 2, but asked for none")
    assert "train[i=0] uses GPU 2" not in run.output


def test_a_job_of_unknown_size_gets_a_large_gpu_unless_the_user_gave_an_order(lab):
    lab.gpus.show([RTX_3060, RTX_4090, Gpu()])
    for flags in ([], ["--devices", "0,1", "--gpus", 1], ["--gpu-mem", "4GB"], ["--gpus", 2]):
        assert starts(lab, *flags)
    assert [job.gpus for job in lab.jobs()] == ["1", "0", "0", "1,2"]


def test_a_multi_gpu_job_gets_gpus_that_are_alike(lab):
    lab.gpus.show([RTX_4090, Gpu(), RTX_3060, RTX_4090])
    assert starts(lab, "--gpus", 2) and starts(lab, "--gpus", 2, "--gpu-mem", "4GB")
    assert [job.gpus for job in lab.jobs()] == ["0,3", "0,3"]


def test_a_clusters_least_size_chooses_the_gpu(lab):
    lab.gpus.show([Gpu(), Gpu("NVIDIA H100 80GB HBM3", 81559)])
    lab.rules(
        big=(2, """slurm_extra="'--gpus=1 --gres=gpumem:80g'" """, ""),
        huge=(1, 'gres="gpu:1,gpumem:200g"', ""),
        other=(1, 'slurm_partition="gpu"', ""),
    )
    output = lab.snakemake("--gpuslots-devices", "0,1").succeeds()
    assert [job.gpus for job in lab.jobs() if job.gpus] == ["1"] * 3 and "gets the largest" in output
    assert "rule other has the resource 'slurm_partition', which we ignore. If the rule needs a GPU" in output


@pytest.mark.parametrize(
    "text",
    [
        "RuntimeError: HIP out of memory. Tried to allocate",
        "HIP error: out of memory",
        "hipErrorOutOfMemory",
        "ROCm error: out of memory",
        "CUDNN_STATUS_ALLOC_FAILED",
        "CUDNN_STATUS_INTERNAL_ERROR_DEVICE_ALLOCATION_FAILED",
        "NCCL WARN Cuda failure 2 'out of memory'",
        "cudaMalloc failed: out of memory",
        "failed to allocate CUDA0 buffer",
        "Failed to allocate memory for requested buffer of size 1",
        "std::bad_alloc: out_of_memory: CUDA error",
        "Triton Error [CUDA]: out of memory",
        'NVML_SUCCESS == r INTERNAL ASSERT FAILED at "../c10/cuda/CUDACachingAllocator.cpp":830',
        "CUDA driver error: out of memory",
        "ValueError: No available memory for the cache blocks",
        "InternalError: Dst tensor is not initialized",
        "XlaRuntimeError: RESOURCE_EXHAUSTED: Out of memory while trying to allocate 8589934592 bytes",
        "vk::Device::allocateMemory: ErrorOutOfDeviceMemory",
        "CUBLAS_STATUS_ALLOC_FAILED when calling cublasCreate",
        "CL_MEM_OBJECT_ALLOCATION_FAILURE",
        "Free memory is less than desired GPU memory utilization",
    ],
)
def test_out_of_memory_texts(text):
    assert OUT_OF_MEMORY.search(text.encode()) and not BROKEN_HARDWARE.search(text.encode())


@pytest.mark.parametrize(
    "text",
    [
        "RESOURCE_EXHAUSTED: Quota exceeded",
        "RESOURCE_EXHAUSTED: Received message larger than max (5 vs. 4)",
        "an illegal memory access was encountered",
        "std::bad_alloc",
        "DefaultCPUAllocator: can't allocate memory for a tensor",
    ],
)
def test_other_errors_are_neither_memory_nor_hardware(text):
    assert not OUT_OF_MEMORY.search(text.encode()) and not BROKEN_HARDWARE.search(text.encode())


def test_a_shared_job_knows_its_fraction_of_the_gpu(lab):
    lab.hold("a", "--gpu-mem", "6GiB")
    assert until(lab.jobs)[0].env["GPUSLOTS_MEM_FRACTION"] == "0.25"
