"""Every job has an owner, and can be found and ended whatever has become of its run."""

import json
import os
import shutil
import signal

import psutil

from ..lab import PATIENCE, alive, require, until
from .test_supervisor import supervisor_of


def test_a_rerun_waits_for_the_earlier_start_of_a_cpu_job(lab):
    lab.write(
        "Snakefile",
        """
        rule rows:
            output: "rows"
            shell: "echo 1 >> {output}; $JOB rows hold; echo 2 >> {output}"
        """,
    )
    first = lab.snakemake()
    lab.started()
    first.kill()
    first.wait()
    lab.start("snakemake", "--unlock").succeeds()
    rerun = lab.snakemake("--rerun-incomplete")
    rerun.says("an earlier start of it still runs")
    lab.release()
    rerun.succeeds()
    assert (lab.work / "rows").read_text() == "1\n2\n" and lab.jobs()[0].end < lab.jobs()[1].start
    assert lab.report("--run", 1)["rules"][0]["jobs_done"] == 1
    assert not list(lab.work.glob(".snakemake/gpuslots/running/*"))


def test_a_workflow_of_cpu_jobs_can_be_steered(lab):
    lab.rules(other=(2, "", "hold"))
    run = lab.snakemake()
    job = lab.started("other0")
    assert "Ending 1 running job: other[i=0]" in lab.stdout("cancel", "i=0")
    until(lambda: not alive(job.pid))
    lab.release()
    run.refuses("cancelled: other[i=0]")


def wait_until_listed(lab, label):
    until(lambda: [job["label"] for job in json.loads(lab.stdout("queue", "--json"))["running"]] == [label])


def test_a_job_whose_run_is_killed_just_as_it_starts_is_listed_by_its_own_pid(lab):
    when, action = "frame.f_code.co_qualname == 'Holding.started'", "os.kill(os.getpid(), signal.SIGKILL)"
    owner = lab.interrupted(when, action, "run", "--label", "a", "--", lab.job_script, "a", "hold")
    assert owner.wait() == -signal.SIGKILL
    wait_until_listed(lab, f"a (PID {lab.started('a').pid})")


def test_the_job_of_a_killed_command_is_listed_and_can_be_cancelled(lab):
    for name, by in (("a", "the listed PID"), ("b", "its owner's PID"), ("c", "its label")):
        run = lab.hold(name)
        job = lab.started(name)
        run.kill()
        run.wait()
        wait_until_listed(lab, f"{name} (PID {job.pid})")
        word = {"the listed PID": job.pid, "its owner's PID": run.pid, "its label": name}[by]
        assert "Ending 1 running job" in lab.stdout("cancel", word)
        until(lambda: lab.free() == "0,1")
        assert not alive(job.pid)


def test_the_jobs_of_a_killed_workflow_can_be_cancelled_even_without_their_supervisors(lab):
    lab.rules(train=(1, "gpu=1", "hold"), other=(1, "", "hold"))
    run = lab.snakemake()
    train, other = lab.started("train"), lab.started("other")
    run.kill()
    run.wait()
    supervisor_of(train).kill()
    lab.stdout("cancel", "--all")
    until(lambda: not alive(train.pid) and not alive(other.pid) and lab.free() == "0,1")


def test_a_job_is_cancelled_through_its_supervisor_when_the_ledgers_disk_is_full(lab):
    require(os.geteuid() == 0 and shutil.which("unshare"), "root, and unshare")
    script = f"""
        mkdir {lab.ledger} && mount -t tmpfs -o size=1m none {lab.ledger} || exit
        gpuslots submit $JOB a hold && gpuslots submit $JOB b hold || exit
        until [ $(grep -c start $EVENTS/log) = 2 ]; do sleep 0.05; done
        cat /dev/zero > {lab.ledger}/filler
        gpuslots cancel 1 && ! gpuslots wait 1 && gpuslots jobs
    """
    output = lab.start("unshare", "-m", "sh", "-c", script).succeeds()
    assert "1 running, 1 cancelled" in output and not alive(lab.started("a").pid)


def test_a_killed_fork_server_is_replaced_and_none_outlives_its_run(lab):
    lab.gpus.show(1)
    lab.rules(train=(2, "gpu=1", "hold"))
    run = lab.snakemake()
    server = supervisor_of(lab.started()).parent()
    assert server.name() == "gpu-forkserver" and "snakemake" not in str(server.cmdline())
    server.kill()
    until(lambda: not alive(server.pid))
    lab.release("train0")
    second = supervisor_of(lab.started(count=2)).parent()
    lab.release()
    run.succeeds()
    until(lambda: not alive(second.pid))


def test_words_mean_the_jobs_of_all_runs_here_and_name_those_elsewhere(lab):
    lab.gpus.show(4)
    here, there = (
        lab.write(f"{name}/cmds.txt", "$JOB line hold seed=1").parent for name in ("here", "there")
    )
    batch = lab.gpuslots("batch", "cmds.txt", cwd=here)
    lab.submit("mine", job="hold seed=9", cwd=here)
    lab.submit("other", job="hold seed=9", cwd=there)
    lab.started(count=3)
    said = lab.stdout("cancel", "seed=9", cwd=here)
    assert "Ending 1 running job: 1" in said and "in another directory: job 2" in said
    until(lambda: not alive(lab.started("mine").pid))
    lab.gpuslots("cancel", "seed=1", cwd=there).refuses("in another directory", "--run")
    assert alive(lab.started("other").pid) and batch.poll() is None
    lab.stdout("cancel", "--all")
    assert batch.wait(PATIENCE) == 1
    until(lambda: not alive(lab.started("other").pid))


def test_each_command_has_the_same_guard_and_the_same_options(lab):
    lab.outside(0, 1000), lab.outside(1, 1000)
    lab.write("list.txt", "a\n")
    for command in (["run"], ["submit"], ["batch", "list.txt", "--fill"]):
        chooses = ("--", "env", "CUDA_VISIBLE_DEVICES=0", "echo", "{}")
        lab.gpuslots(*command, *chooses).refuses("CUDA_VISIBLE_DEVICES", "--devices")
        options = (
            "--busy-mem",
            "3GB",
            "--env",
            "A=b",
            "--runtime",
            "1h",
            "--label",
            "x",
            "--idle-limit",
            "1h",
        )
        lab.gpuslots(*command, *options, "--", lab.job_script, "{}").succeeds()
    lab.stdout("wait")
    assert [job.env["A"] for job in lab.jobs()] == ["b"] * 3


def test_each_submitted_job_tolerates_only_the_outside_processes_that_it_was_told_to(lab):
    lab.gpus.show(1)
    lab.outside(0, 1000)
    lab.submit("strict", job="")
    until(lambda: "--busy-mem 3GB" in lab.submitted()[0]["reason"])
    lab.stdout("wait", lab.submit("tolerant", "--busy-mem", "3GB", job=""))
    assert [job.name for job in lab.jobs()] == ["tolerant"]


def test_a_shutdown_interrupts_a_job_that_exits_with_0(lab):
    lab.stdout("submit", "bash", "-c", "trap 'exit 0' TERM; $JOB train hold & wait")
    job = lab.started()
    supervisor = supervisor_of(job)
    runner = next(parent for parent in supervisor.parents() if parent.name() == "gpuslots-runner")
    for process in [runner, *runner.children(recursive=True)]:
        if psutil.pid_exists(process.pid):
            os.kill(process.pid, signal.SIGTERM)
    until(lambda: lab.submitted()[0]["state"] == "interrupted")
