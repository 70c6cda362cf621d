"""A healthy machine that looks odd for a while, or in a sandbox."""

import json
import shutil
import subprocess

import pytest

from .. import standin
from ..lab import require, until
from ..standin import Gpu

AUTO = ("--gpuslots-jobs-per-gpu", "auto")
OOM = "RuntimeError: CUDA out of memory"


def checks(lab, **env):
    process = lab.gpuslots("doctor", "--json", stdout=subprocess.PIPE, env=env)
    return {check["name"]: check for check in json.loads(process.communicate()[0])["checks"]}


def test_a_harmless_xid_on_the_only_gpu_draws_a_warning_and_the_jobs_run(lab):
    lab.gpus.show(1)
    lab.rules(train=(6, "gpu=1", "hold"))
    run = lab.snakemake()
    lab.started()
    lab.gpus.change(0, xid=8)
    run.says("Xid 8")
    assert "Xid 8" in until(lambda: lab.status()["devices"][0]["suspect"])
    assert "Xid 8" in checks(lab)["GPU 0 suspect"]["detail"]
    lab.release()
    assert "6 done" in run.succeeds()


def test_a_verdict_lapses_with_its_cause(lab):
    lab.gpus.show([Gpu(recovery=1)])
    waiter = lab.run("a", job="")
    waiter.says("needs a reset")
    assert lab.status()["devices"][0]["state"] == "lost"
    lab.gpus.change(0, recovery=0)
    waiter.succeeds()


def test_a_driver_that_starts_slowly_is_waited_for(lab):
    lab.gpus.break_driver(standin.HANGS)
    doctor = lab.gpuslots("doctor")
    run = lab.run("a", job="")
    run.says("persistence mode")
    number = lab.submit("b", job="")
    lab.gpus.break_driver(0)
    run.succeeds()
    assert "warning  persistence mode" in doctor.succeeds()
    lab.stdout("wait", number)


def test_a_stall_fails_no_queued_job_while_ours_runs_well_on_that_gpu(lab):
    lab.gpus.show(1)
    lab.rules(train=(3, "gpu=1", "hold"))
    run = lab.snakemake()
    lab.started()
    lab.gpus.change(0, error=standin.HANGS)
    run.says("does not answer")
    with pytest.raises(subprocess.TimeoutExpired):
        run.wait(17)  # longer than a GPU that is proven broken gets
    lab.gpus.change(0, error=0)
    lab.release()
    assert "3 done" in run.succeeds()


def test_where_every_process_is_listed_as_pid_1_two_shares_run(lab):
    lab.gpus.show([Gpu("NVIDIA H100 80GB HBM3", 81559)])
    for name in ("first", "second"):
        lab.hold(name, "--gpu-mem", "8GB", "--timeout", 0)
        (lab.gpus.folder / "procs" / name).write_text(f"{lab.gpus.uuid(0)} 1 7000 X 0\n")
    assert lab.status()["devices"][0]["unmanaged"] == []


def test_under_wsl_the_memory_of_no_process_is_the_desktops(lab):
    require(subprocess.run(["unshare", "-rm", "true"], capture_output=True).returncode == 0, "`unshare -rm`")
    lab.gpus.show([Gpu(unlisted_mib=1659)])
    assert lab.free() == ""
    lab.write("dev/null", "")
    lab.write("dev/dxg", "")
    script = "mount --bind /dev/null dev/null && mount --rbind dev /dev && gpuslots status --free"
    assert lab.start("unshare", "-rm", "sh", "-c", script).succeeds() == "0\n"


def test_an_office_program_is_part_of_the_desktop(lab):
    lab.outside(0, 100, program=shutil.copy(shutil.which("sleep"), lab.root / "soffice.bin"))
    lab.outside(1, 100)
    assert lab.free() == "0"


def test_doctor_knows_a_jetsons_uuid_and_names_a_stub_library(lab):
    lab.gpus.show([Gpu("Orin (nvgpu)", is_jetson=True)])
    assert checks(lab)["GPU 0"]["result"] == "ok"
    detail = checks(lab, CUDA_FAULT="stub")["GPU 0"]["detail"]
    assert "libcuda.so.1, which is the CUDA toolkit's stub" in detail and "eset" not in detail


def test_a_gpu_that_a_command_may_not_use_cannot_hold_it_up(lab):
    lab.hold("first", "--devices", 0)
    waiter = lab.run("second", "--devices", 0, job="")
    waiter.says("waits")
    lab.gpus.change(1, error=standin.HANGS)
    lab.release()
    assert "GPU 1" not in waiter.succeeds()


def test_ollama_keeps_off_vulkan_unless_the_user_says_otherwise(lab):
    lab.run("ours", job="").succeeds()
    lab.run("theirs", job="", env={"OLLAMA_VULKAN": "1"}).succeeds()
    assert [job.env["OLLAMA_VULKAN"] for job in lab.jobs()] == ["0", "1"]


def test_a_job_that_hides_its_errors_gets_one_run_alone(lab):
    lab.gpus.show(1)
    fails_if_shared = f'if [ -n \\"${{{{GPUSLOTS_MEM_MB:-}}}}\\" ]; then echo {OOM} >&2; exit 1; fi'
    lab.rules(train=(5, "gpu=1", f"mib=1000 util=10 sleep=0.6; ({fails_if_shared}) > x.log 2>&1"))
    output = lab.snakemake(*AUTO).succeeds()
    assert "we cannot see its errors" in output and "5 done" in output
