"""Finding the GPUs: NVML's faults, CUDA_VISIBLE_DEVICES, MIG, models and links."""

import pytest

from .. import standin
from ..standin import Gpu


def gpus_for(lab, *flags, **env):
    output = lab.run("a", *flags, job="", env=env).succeeds()
    return lab.jobs()[-1].gpus, output


def test_an_inherited_list_bounds_the_run_as_indices_or_uuid_prefixes(lab):
    lab.gpus.show(4)
    assert gpus_for(lab, "--gpus", "all", CUDA_VISIBLE_DEVICES="3, 1")[0] == "3,1"
    assert gpus_for(lab, "--gpus", "all", CUDA_VISIBLE_DEVICES=lab.gpus.uuid(2)[:10])[0] == "2"
    assert gpus_for(lab, "--devices", lab.gpus.uuid(3).upper())[0] == "3"
    gpus, output = gpus_for(lab, "--gpus", "all", CUDA_VISIBLE_DEVICES="1,-1,0")
    assert gpus == "1" and "ends at '-1'" in output


@pytest.mark.parametrize("inherited", ["", "-1", "NoDevFiles", "GPU-", "7"])
def test_an_inherited_list_with_no_gpu_is_refused(lab, inherited):
    lab.run("a", env={"CUDA_VISIBLE_DEVICES": inherited}).refuses("allows no GPU", "Unset it")


def test_a_device_outside_the_inherited_list_or_twice_in_it_is_refused(lab):
    lab.run("a", "--devices", "0", env={"CUDA_VISIBLE_DEVICES": "1"}).refuses("--devices", "allows only 1")
    lab.run("a", env={"CUDA_VISIBLE_DEVICES": "1,1"}).refuses("twice")


def test_inherited_indices_of_mixed_gpus_draw_a_warning(lab):
    lab.gpus.show([Gpu(), Gpu("NVIDIA A100")])
    assert "by UUID" in gpus_for(lab, CUDA_VISIBLE_DEVICES="1")[1]
    assert "warning" not in gpus_for(lab, CUDA_VISIBLE_DEVICES="1", CUDA_DEVICE_ORDER="PCI_BUS_ID")[1]


def test_unusable_gpus_are_left_out_and_the_rest_go_by_uuid(lab):
    lab.gpus.show([Gpu(error=standin.NO_PERMISSION), Gpu(mode=standin.PROHIBITED), Gpu()])
    gpus, output = gpus_for(lab, "--gpus", "all")
    assert gpus == lab.gpus.uuid(2) and "GPU 0 is left out" in output and "Prohibited" in output


def test_without_a_driver_named_devices_are_trusted_but_a_broken_one_is_never_papered_over(lab):
    lab.gpus.break_driver(standin.DRIVER_NOT_LOADED)
    lab.run("a").refuses("no GPU", "--fallback-gpus")
    assert gpus_for(lab, "--devices", "5,2", "--gpus", "2", CUDA_VISIBLE_DEVICES="1,2,5")[0] == "5,2"
    lab.gpus.break_driver(standin.VERSION_MISMATCH)
    lab.run("a", "--fallback-gpus", "2x8GB").refuses("does not answer", "reboot")


def test_a_machine_without_the_library_has_no_gpu(lab):
    (lab.root / "libnvidia-ml.so.1").touch()  # cannot be loaded, and hides a real one
    lab.run("a", env={"LD_LIBRARY_PATH": str(lab.root)}).refuses("Library Not Found", "--fallback-gpus")


def test_real_gpus_are_preferred_to_pretend_ones(lab):
    assert gpus_for(lab, "--gpus", "all", "--fallback-gpus", "4x24GB")[0] == "0,1"


@pytest.mark.parametrize("flags", [(), ("-DRESERVE_IN_USED",)])
def test_the_drivers_reserve_is_nobodys_work(lab, flags):
    lab.gpus.show([Gpu(reserved_mib=2000)])
    lab.env["LD_LIBRARY_PATH"] = str(standin.build(lab.root / "driver", *flags))
    (gpu,) = lab.status()["devices"]
    assert (gpu["state"], gpu["memory_used_mb"]) == ("idle", 0)


def test_a_garbled_sample_is_not_taken_for_a_busy_job(lab):
    lab.gpus.show(1)
    lab.outside(0, 100)
    lab.rules(train=(1, "gpu=1", "; $JOB a mib=900 util=2147483632 sleep=1 & $JOB b mib=900 util=30 sleep=1"))
    lab.snakemake("--gpuslots-busy-mem", "1GB").succeeds()
    assert lab.report()["rules"][0]["utilisation"] == pytest.approx(30, abs=10)


def test_an_old_driver_still_shows_processes(lab):
    lab.gpus.show(3)
    process = lab.outside(0, 200)  # too small to give itself away by the memory in use
    old = standin.build(lab.root / "old", "-DOLD_DRIVER")
    lab.env["LD_LIBRARY_PATH"] = str(old)
    assert gpus_for(lab)[0] == "1" and lab.status()["devices"][0]["unmanaged"][0]["pid"] == process.pid


@pytest.mark.parametrize(
    ("gpu", "flags"),
    [
        (Gpu(mode=standin.EXCLUSIVE_PROCESS), ["--jobs-per-gpu", "4"]),
        (Gpu(total_mib=0), ["--gpu-mem", "1GB"]),
    ],
)
def test_a_gpu_that_cannot_be_shared_is_leased_whole(lab, gpu, flags):
    lab.gpus.show([gpu])
    lab.hold("a", *flags)
    assert lab.run("b", *flags, "--timeout", "0").wait() == 124


def test_mig_instances_are_devices_of_their_own_and_a_job_gets_just_one(lab):
    slices = [Gpu("NVIDIA A100 MIG 1g.10gb", 9728, 0, mig_of=0) for _ in range(2)]
    lab.gpus.show([Gpu("NVIDIA A100", 81920), Gpu(), *slices])
    for name in "abc":
        lab.hold(name)
    assert [job.gpus for job in lab.jobs()] == [lab.gpus.uuid(index) for index in (1, 2, 3)]
    lab.run("d", "--gpus", "2").refuses("MIG")


def test_gpus_go_by_uuid_only_while_an_mps_daemon_lives(lab):
    lab.env["CUDA_MPS_PIPE_DIRECTORY"] = str(lab.write("mps/control", "").parent)
    assert gpus_for(lab)[0] == "0"
    daemon = lab.start("sleep", 600)
    lab.write("mps/nvidia-cuda-mps-control.pid", f"{daemon.pid}\n")
    assert gpus_for(lab)[0] == lab.gpus.uuid(0)
    daemon.kill(), daemon.wait()
    assert gpus_for(lab)[0] == "0"


def test_a_multi_gpu_job_gets_linked_gpus_and_a_small_one_spares_the_pair(lab):
    lab.gpus.show(
        [Gpu(nvlink=1, pci=1), Gpu(pci=2), Gpu(nvlink=1, pci=3), Gpu(pci=4), Gpu(pci=5), Gpu(pci=4)]
    )
    lab.hold("small")
    lab.hold("linked", "--gpus", "2")
    lab.hold("near", "--gpus", "2")
    assert [job.gpus for job in lab.jobs()] == ["1", "0,2", "3,5"]


def test_a_model_chooses_among_mixed_gpus(lab):
    lab.gpus.show([Gpu("NVIDIA A100-SXM4-80GB"), Gpu("NVIDIA A10"), Gpu("Tesla T4")])
    lab.rules(a=(2, 'gpu=1, gpu_model="a10"', ""), b=(1, 'gres="gpu:T4:1", gpu_manufacturer="NVIDIA"', ""))
    lab.snakemake("--gpuslots-devices", "0,2").refuses("rule a", "'a10', which is GPU 1")
    lab.snakemake().succeeds()
    assert {job.name: job.gpus for job in lab.jobs()} == {"a0": "1", "a1": "1", "b0": "2"}


def test_a_job_fails_when_the_only_gpu_that_it_could_use_stays_lost(lab):
    lab.hold("holder")
    waiter = lab.run("a", "--devices", "0")
    waiter.says("waits")
    lab.gpus.gpus[0].error = standin.GPU_IS_LOST
    lab.gpus.save()
    waiter.refuses("GPU 0 does not answer", "gpuslots doctor")


@pytest.mark.parametrize("error", [standin.GPU_IS_LOST, standin.UNKNOWN])
def test_a_gpu_that_fails_in_mid_run_costs_that_gpu_alone(lab, error):
    lab.rules(train=(6, "gpu=1", "hold"))
    run = lab.snakemake()
    lab.started(count=2)
    lab.gpus.gpus[0].error = error
    lab.gpus.save()
    lab.release()
    assert run.succeeds().count("warning") == 1
    assert [job.gpus for job in lab.jobs()[2:]] == [lab.gpus.uuid(1)] * 4
