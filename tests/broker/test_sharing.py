"""Runs, commands, outside processes and other tools on one machine."""

import os
import shutil
import signal
import time

import pytest

from ..lab import alive, require, stopped, until

# As a shell starts a command. The kernel drops Ctrl-Z for a group that has no parent in its session.
JOB_CONTROL = {"start_new_session": False, "process_group": 0}


def waiting(lab, count):
    return until(lambda: len(found := lab.status()["waiting"]) == count and found)


def test_two_runs_and_a_command_never_book_one_gpu_twice(lab):
    runs = [lab.snakemake(cwd=lab.rules(name, **{name: (12, "gpu=1", "sleep=0.05")})) for name in "ab"]
    lab.started()
    lab.run("c", "--gpus", "2", job="sleep=0.05").succeeds()
    for run in runs:
        run.succeeds()
    assert len(lab.jobs()) == 25 and lab.most_on_a_gpu() == 1


def test_a_newcomer_does_not_wait_behind_anothers_hundred(lab):
    lab.gpus.show(1)
    lab.snakemake(cwd=lab.rules("a", many=(100, "gpu=1", "hold")))
    first = lab.started()
    few = lab.snakemake(cwd=lab.rules("b", few=(2, "gpu=1", "")))
    few.says("1 held by")
    lab.release(first.name)
    lab.release(lab.started("many", 2).name)
    few.succeeds()
    assert [job.name.rstrip("0123456789") for job in lab.jobs()[:4]] == ["many", "few", "many", "few"]


def test_the_oldest_ticket_goes_first(lab):
    lab.gpus.show(1)
    lab.hold("holder")
    waiters = []
    for name in "abcd":
        waiters.append(lab.run(name, job=""))
        waiters[-1].says("waits")
    lab.release()
    for waiter in waiters:
        waiter.succeeds()
    assert [job.name for job in lab.jobs()] == ["holder", *"abcd"]


@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGSTOP])
def test_a_killed_or_stopped_waiter_holds_nobody_up(lab, number):
    lab.hold("holder")
    wide = lab.run("wide", "--gpus", "2", job="")
    waiting(lab, 1)
    assert lab.run("early", "--timeout", 0, job="").wait() == 124  # the idle GPU is kept for `wide`
    wide.send_signal(number)
    until(lambda: not alive(wide.pid) or stopped(wide.pid))
    lab.run("small", "--timeout", 0 if number == signal.SIGKILL else "6s", job="").succeeds()


@pytest.mark.parametrize("step", ["claim", "confirm"])
def test_a_process_that_is_stopped_on_its_way_to_a_lease_loses_the_gpu_and_backs_off(lab, step):
    lab.gpus.show(1)
    when, stop = f"frame.f_code.co_name == '{step}'", "signal.raise_signal(signal.SIGSTOP)"
    late = lab.interrupted(when, stop, "run", "--", lab.job_script, "late")
    lab.hold("other")
    late.send_signal(signal.SIGCONT)
    late.says("waits")
    lab.release()
    late.succeeds()
    assert lab.most_on_a_gpu() == 1


def test_a_multi_gpu_job_drains_the_gpus_of_anothers_stream(lab):
    lab.gpus.show(4)
    lab.snakemake(cwd=lab.rules("a", many=(100, "gpu=1", "hold")))
    lab.started(count=4)
    wide = lab.run("wide", "--gpus", "4", job="")
    waiting(lab, 2)
    for job in lab.jobs():
        lab.release(job.name)
        until(lambda job=job: not alive(job.pid))
    wide.succeeds()
    assert lab.jobs()[4].name == "wide"


def test_a_multi_gpu_job_reserves_nothing_while_an_outside_process_is_in_its_way(lab):
    lab.outside(0, 8000)
    lab.run("wide", "--gpus", "2").says("is busy")
    lab.run("small", "--timeout", "0", job="").succeeds()


def test_memory_that_lingers_after_a_job_is_not_at_once_taken_for_a_outsiders(lab):
    lab.hold("holder")
    wide = lab.run("wide", "--gpus", "2", job="")
    wide.says("waits")
    lab.gpus.gpus[0].unlisted_mib = 9000
    lab.gpus.save()
    lab.release()
    wide.says("is busy")
    assert time.time() > lab.jobs()[0].end + 1.5
    lab.gpus.show(2)
    wide.succeeds()


def test_a_busy_gpu_is_left_alone_until_the_process_ends(lab):
    lab.gpus.show(1)
    notebook = lab.outside(0, 600)
    lab.rules(train=(2, "gpu=1", "mib=1000"))
    run = lab.snakemake()
    run.says(f"GPU 0 is busy with sleep (PID {notebook.pid}")
    assert "--gpuslots-busy-mem" in run.output and not lab.jobs()
    notebook.kill()
    assert run.succeeds().count("is busy") == 1


def test_displays_and_the_mps_server_are_not_busy_but_mps_clients_are(lab):
    lab.gpus.show(3)
    lab.outside(0, 1500, kind="G")
    lab.outside(1, 30, program=shutil.copy(shutil.which("sleep"), lab.root / "nvidia-cuda-mps-server"))
    lab.outside(2, 500, kind="M")
    assert lab.free() == "0,1"


def test_processes_that_nvml_cannot_name_or_measure_still_count(lab):
    lab.gpus.show(4)
    lab.gpus.add_process(0, 4_000_000, 2000, kind="X")
    lab.outside(1, -1)
    lab.gpus.gpus[2].unlisted_mib = 9000
    lab.gpus.save()
    assert lab.free() == "3"


def test_busy_mem_and_ignore_busy_use_what_memory_is_left(lab):
    lab.gpus.show(1)
    lab.outside(0, 10_000)

    def code(*flags):
        return lab.run("a", "--timeout", "0", *flags, job="").wait()

    assert (code("--busy-mem", "9GB"), code("--busy-mem", "11GB"), code("--ignore-busy")) == (124, 0, 0)
    assert (code("--ignore-busy", "--gpu-mem", "14GB"), code("--ignore-busy", "--gpu-mem", "16GB")) == (
        0,
        124,
    )


def test_a_timeout_counts_only_waits_for_others_and_deletes_nothing(lab):
    lab.hold("colleague")
    lab.rules(own=(3, "gpu=1", "sleep=0.4"), pinned=(1, "gpu=1, gpu_devices=0", ""))
    lab.write("pinned.0", "an earlier result")
    lab.snakemake("--gpuslots-timeout", "0.3s", "-k", "-F").refuses(
        "pinned[i=0]: timed out", "--gpuslots-timeout"
    )
    assert len(lab.jobs("own")) == 3 and (lab.work / "pinned.0").read_text() == "an earlier result"


def test_a_job_that_strays_to_another_gpu_is_named(lab):
    stray = f"hold mib=500 on={lab.gpus.uuid(1)}"
    lab.rules(train=(1, "gpu=1", stray), other=(1, "", stray))
    run = lab.snakemake()
    run.says("train[i=0] uses GPU 1, but its own is 0")
    run.says("other[i=0] uses GPU 1, but asked for none")
    assert "1" not in lab.free()  # The one that was seen first holds it, and the other was stopped.


def test_another_tools_locks_are_honoured_and_taken(lab):
    require(shutil.which("flock"), "util-linux")
    lab.gpus.show(1)
    pattern, path = ["--lock-pattern", f"{lab.root}/gpu_{{gpu_id}}.lock"], lab.root / "gpu_0.lock"

    def flock(mode):
        return lab.start("flock", "-n", mode, path, "true").wait() == 0

    lab.start("flock", path, lab.job_script, "tool", "hold")
    lab.started("tool")
    whole = lab.run("whole", *pattern)
    whole.says("locked by another tool")
    lab.release("tool")
    lab.started("whole")
    assert not flock("-s")
    lab.release("whole")
    whole.succeeds()

    lab.start("flock", "-s", path, lab.job_script, "sharer", "hold")
    lab.started("sharer")
    assert lab.run("c", *pattern, "--timeout", "0").wait() == 124
    half = lab.hold("half", *pattern, "--jobs-per-gpu", "2")
    lab.release("sharer")
    until(lambda: not alive(lab.started("sharer").pid))
    assert flock("-s") and not flock("-x")
    lab.release()
    half.succeeds()
    assert flock("-x")


def test_ctrl_z_never_stops_a_waiter_while_it_tests_another_tools_lock(lab):
    lab.gpus.show(1)
    pattern = ["--lock-pattern", f"{lab.root}/{{gpu_id}}.lock"]
    (lab.root / "0.lock").touch()
    when = "frame.f_code.co_name == 'unlock' and frame.f_back.f_code.co_name == 'is_open'"
    half = lab.hold("half", *pattern, "--jobs-per-gpu", "2")
    ctrl_z = "os.kill(os.getpid(), signal.SIGTSTP)"
    waiter = lab.interrupted(when, ctrl_z, "run", *pattern, "--", "true", **JOB_CONTROL)
    until(lambda: stopped(waiter.pid))
    lab.release()
    half.succeeds()
    lab.run("next", *pattern, "--timeout", "10s", job="").succeeds()
    waiter.send_signal(signal.SIGCONT)
    waiter.succeeds()


def test_a_run_that_honours_another_tools_locks_stops_and_resumes_with_its_jobs(lab):
    lab.gpus.show(1)
    lab.rules(train=(2, "gpu=1", "hold"))
    run = lab.snakemake("--gpuslots-lock-pattern", f"{lab.root}/{{gpu_id}}.lock", **JOB_CONTROL)
    lab.started()
    for _ in range(2):
        os.killpg(run.pid, signal.SIGTSTP)
        assert os.waitid(os.P_PID, run.pid, os.WSTOPPED).si_status == signal.SIGTSTP
        os.killpg(run.pid, signal.SIGCONT)
        assert lab.free() == ""
    lab.release()
    run.succeeds()


def test_a_run_inside_a_lease_shares_out_that_leases_gpus(lab):
    lab.gpus.show(3)
    lab.hold("colleague")
    lab.rules(train=(4, "gpu=1", "mib=1000 sleep=0.3"))
    pattern = f"{lab.root}/{{gpu_id}}.lock"
    inner = ["snakemake", "--executor", "gpuslots", "-j", 4, "--gpuslots-lock-pattern", pattern]
    lab.gpuslots("run", "--gpus", 2, "--lock-pattern", pattern, "--", *inner).succeeds()
    assert {job.gpus for job in lab.jobs("train")} == {"1", "2"} and lab.most_on_a_gpu() == 1


def test_a_nested_command_gets_no_more_than_the_enclosing_share(lab):
    outer = ["run", "--gpu-mem", "8GB", "--", "gpuslots", "run", "--gpu-mem"]
    lab.gpuslots(*outer, "8GB", "--", "true").succeeds()
    lab.gpuslots(*outer, "9GB", "--", "true").refuses("largest GPU has 7.5 GiB")


def test_nesting_works_on_pretend_gpus(lab):
    lab.gpus.show(0)
    inner = ["gpuslots", "run", "--gpus", "all", "--", lab.job_script, "a"]
    lab.gpuslots(
        "run", "--fallback-gpus", "4x8GB", "--devices", "3,1", "--gpus", "2", "--", *inner
    ).succeeds()
    assert lab.jobs()[0].gpus == "3,1"


def test_a_nested_job_that_outlives_its_parent_keeps_its_gpu(lab):
    lab.gpus.show(1)
    script = 'gpuslots run -- $JOB inner hold & until grep -q inner "$EVENTS/log"; do sleep 0.05; done'
    lab.gpuslots("run", "--", "sh", "-c", script).succeeds()
    assert lab.free() == ""
    stale = {"GPUSLOTS_LEASE": os.urandom(12).hex(), "GPUSLOTS_UUIDS": lab.gpus.uuid(0)}
    assert lab.run("b", "--timeout", "0", env=stale).wait() == 124
