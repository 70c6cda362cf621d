"""A job's life, where something goes wrong around it."""

import fcntl
import json
import os
import shutil
import signal
import subprocess

import pytest

from ..lab import PATIENCE, alive, until
from ..users import ALICE

CHECKPOINT = """
    rule all:
        input: lambda _: checkpoints.split.get().output and expand("train.{seed}", seed=range(3))
    checkpoint split:
        output: touch("parts")
        resources: gpu=1
        shell: "$JOB split hold"
    rule train:
        output: touch("train.{seed}")
        resources: gpu=1
        shell: "$JOB train{wildcards.seed}"
"""


def test_a_ledger_that_is_closed_for_a_moment_costs_no_job(lab, by):
    lab.gpus.show(1)
    lab.hold("holder")
    lab.rules(train=(1, "gpu=1", "")).joinpath("Snakefile").chmod(0o644)
    run = by(ALICE, "--executor", "gpuslots", "-j", "1", module="snakemake")
    run.says("waits")
    lab.ledger.chmod(0)
    run.says("Permission denied")
    lab.release()
    lab.ledger.chmod(0o1777)
    run.succeeds()


@pytest.mark.core
def test_term_while_snakemake_waits_for_an_output_ends_the_run(lab):
    lab.write("Snakefile", 'rule train:\n    output: "out"\n    resources: gpu=1\n    shell: "$JOB train"')
    run = lab.snakemake("--latency-wait", 100)
    run.says("for missing files")
    run.terminate()
    lab.write("out", "")
    run.wait(PATIENCE)
    assert lab.report()["state"] == "ended"


def test_a_reader_that_has_paused_keeps_no_gpu_from_the_next_job(lab):
    lab.gpus.show(1)
    lab.rules(train=(30, "gpu=1", ""))
    reader, writer = os.pipe()
    fcntl.fcntl(writer, fcntl.F_SETPIPE_SZ, 4096)
    run = lab.snakemake(stdout=writer, stderr=writer)
    os.close(writer)
    lab.started(count=30)
    until(lambda: lab.free() == "0")
    with open(reader) as output:
        assert "30 done" in output.read() and run.wait(PATIENCE) == 0


def test_a_stopped_run_keeps_no_gpu_past_its_jobs_time_limit(lab):
    lab.rules(train=(1, 'gpu=1, gpu_time_limit="2s"', "hold"))
    run = lab.snakemake()
    lab.started()
    os.killpg(run.pid, signal.SIGSTOP)
    until(lambda: lab.free() == "0,1")
    os.killpg(run.pid, signal.SIGCONT)
    assert "time limit" in run.fails()


def test_a_job_that_leaves_no_output_is_a_failure_throughout(lab):
    snakefile = lab.rules(other=(1, "gpu=1", "hold"), after=(1, "", "", 'input: "out"')) / "Snakefile"
    snakefile.write_text(
        snakefile.read_text() + 'rule bad:\n    output: "out"\n    resources: gpu=1\n    shell: "true"'
    )
    run = lab.snakemake("--keep-going", "--latency-wait", 0)
    run.says("bad failed")
    assert until(lambda: json.loads(lab.stdout("queue", "--json")))["waiting"] == []
    lab.release()
    assert "1 done; 1 failed" in run.fails()
    assert [job["rule"] for job in lab.report()["failed_jobs"]] == ["bad"]


def test_a_job_that_answers_ctrl_c_with_0_is_interrupted_and_leaves_nothing(lab):
    lab.rules(train=(1, "gpu=1", "; trap 'exit 0' INT; $JOB prog hold & wait"))
    run = lab.snakemake()
    program = lab.started("prog")
    os.killpg(run.pid, signal.SIGINT)
    assert "1 interrupted" in run.fails() and not alive(program.pid)
    assert not (lab.work / "train.0").exists()


def test_cancel_in_a_project_whose_run_has_ended_spares_another_projects(lab):
    ended, live = (lab.rules(name, train=(1, "gpu=1", job)) for name, job in (("a", ""), ("b", "hold")))
    lab.snakemake(cwd=ended).succeeds()
    lab.snakemake(cwd=live)
    job = lab.started(count=2)
    until(lambda: lab.status()["runs"])
    lab.gpuslots("cancel", "train", cwd=ended).refuses("--run", "(PID")
    assert alive(job.pid)


def test_cancel_holds_for_the_jobs_that_a_checkpoint_adds(lab):
    lab.write("Snakefile", CHECKPOINT)
    run = lab.snakemake()
    until(lambda: lab.status()["runs"])
    lab.stdout("cancel", "train", "seed=1")
    lab.release()
    run.refuses("cancelled: train[seed=1]")
    assert sorted(job.name for job in lab.jobs("train")) == ["train0", "train2"]


def test_an_order_that_was_called_undone_is_never_done(lab):
    lab.rules(train=(1, "gpu=1", "hold"))
    run = lab.snakemake()
    until(lambda: lab.status()["runs"])
    run.send_signal(signal.SIGSTOP)
    lab.gpuslots("limit", 0).refuses("nothing was done")
    run.send_signal(signal.SIGCONT)
    lab.stdout("queue")
    assert lab.status()["runs"][0]["limit"] is None


def test_a_cap_holds_when_the_ledger_is_deleted(lab):
    lab.configure("max-gpus-per-user = 1")
    lab.hold("first")
    shutil.rmtree(lab.ledger)
    assert lab.run("second", "--timeout", 0, job="").wait() == 124


@pytest.mark.parametrize("command", ["run -- true", "launch -- true", "report", "batch x", "submit true"])
def test_a_deleted_directory_costs_no_traceback(lab, command):
    process = lab.start("sh", "-c", f"mkdir gone; cd gone; rmdir ../gone; gpuslots {command}")
    process.wait(PATIENCE)
    assert len(process.output.splitlines()) <= 1


@pytest.mark.parametrize("command", ["status", "status --json", "jobs", "recipe"])
def test_output_to_a_full_disk_costs_one_line(lab, command):
    output = lab.start("sh", "-c", f"gpuslots {command} > /dev/full").refuses("No space left")
    assert len(output.splitlines()) == 1


def test_a_library_that_cannot_be_imported_is_named(lab):
    lab.add_to_python_path(lab.write("broken/msgspec.py", "raise ImportError('msgspec is broken')").parent)
    lab.rules(train=(1, "gpu=1", ""))
    assert "lacks a part" not in lab.snakemake().refuses("msgspec is broken")
    lab.gpuslots("run", "--", "true").refuses("msgspec is broken")


def test_an_error_of_ours_in_a_background_thread_stops_the_run_and_spares_its_jobs(lab):
    fault = """
        from snakemake_executor_plugin_gpuslots.engine.monitor import Monitor
        Monitor._sample = lambda *_: 1 / 0
    """
    snakefile = lab.rules(train=(3, "gpu=1", "hold")) / "Snakefile"
    snakefile.write_text(lab.write("fault", fault).read_text() + snakefile.read_text())
    run = lab.snakemake()
    run.says("ZeroDivisionError")
    lab.release()
    run.fails()
    assert len(lab.jobs()) == len(list(lab.work.glob("train.*"))) == 2


def test_on_fail_hears_of_each_job_that_has_failed_for_good_as_text(lab):
    lab.rules(bad=(1, "gpu=1", "exit=3", "retries: 1", 'log: "$(touch x).{i}"'), other=(1, "gpu=1", "hold"))
    hook = 'echo "$GPUSLOTS_LABEL|$GPUSLOTS_EXIT_CODE|${GPUSLOTS_LOG##*/}" >> told; sleep 600'
    lab.write("Snakefile", (lab.work / "Snakefile").read_text().replace("exit=3", "; touch {log:q}; exit 3"))
    run = lab.snakemake("-k", "--gpuslots-keep-for", "1s", "--gpuslots-on-fail", hook, stdout=subprocess.PIPE)
    until((lab.work / "told").exists)
    lab.release()
    run.communicate(timeout=PATIENCE)
    assert (lab.work / "told").read_text() == "bad[i=0]|3|$(touch x).0\n" and not (lab.work / "x").exists()
