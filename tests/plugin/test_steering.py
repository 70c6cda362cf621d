"""`queue`, `cancel`, `prioritize` and `limit`, on live runs."""

import json
import os
import signal

import pytest

from ..lab import PACKAGE, alive, until
from ..users import ALICE, BOB, as_user

PIPELINE = """
    rule all:
        input: expand("score.{seed}", seed=range(4))
    rule train:
        output: "model.{seed}"
        resources: gpu=1
        retries: 2
        shell: "echo new > {output}; $JOB train{wildcards.seed} hold"
    rule score:
        input: "model.{seed}"
        output: touch("score.{seed}")
        shell: "$JOB score{wildcards.seed}"
"""


def queue(lab, *flags, **options):
    return json.loads(lab.stdout("queue", "--json", *flags, **options))


def live(lab, runs=1):
    return until(lambda: len(found := lab.status()["runs"]) == runs and found)


def names(lab, prefix=""):
    return [job.name for job in lab.jobs(prefix)]


@pytest.mark.parametrize("flags", [pytest.param([], marks=pytest.mark.core), ["--keep-going"]])
def test_cancelled_jobs_are_not_retried_and_stop_nothing_else(lab, flags):
    lab.write("Snakefile", PIPELINE)
    lab.write("model.3", "old")
    run = lab.snakemake("--forceall", *flags)
    lab.started(count=2)
    live(lab)
    victim = lab.started("train0")
    assert "Ending 1 running job: train[seed=0]" in lab.stdout("cancel", "train", "seed=0")
    said = lab.stdout("cancel", "train[seed=3]")
    assert "Dropped 1 waiting job: train[seed=3]" in said and "score[seed=3]" in said
    assert "Dropped 1 waiting job: score[seed=2]" in lab.stdout("cancel", "score", "seed=2")  # not yet ready
    until(lambda: not alive(victim.pid))
    lab.release()
    output = run.refuses(
        "cancelled: train[seed=0], train[seed=3], score[seed=2].", "score[seed=0], score[seed=3]"
    )
    assert "BUG" not in output and "Trying to restart" not in output and "Error in rule" not in output
    assert sorted(names(lab)) == ["score1", "train0", "train1", "train2"]
    assert not (lab.work / "model.0").exists() and (lab.work / "model.3").read_text() == "old"
    assert [job["cause"] for job in lab.report()["failed_jobs"]] == ["cancelled"] * 3
    lab.snakemake().succeeds()
    assert len(list(lab.work.glob("score.*"))) == 4


def test_a_job_that_traps_term_a_cpu_job_and_a_pipe_can_all_be_cancelled(lab):
    lab.write(
        "Snakefile",
        """
        rule all:
            input: "trap", "cpu", "read", "other"
        rule trap:
            output: "trap"
            resources: gpu=1
            shell: "trap 'touch trap; exit 0' TERM; $JOB trap hold & wait"
        rule cpu:
            output: touch("cpu")
            run: shell("$JOB cpu hold")
        rule write:
            output: pipe("pipe")
            resources: gpu=1
            shell: "$JOB write hold > {output}"
        rule read:
            input: "pipe"
            output: "read"
            shell: "cat {input} > {output}"
        rule other:
            output: touch("other")
            shell: "$JOB other hold"
        """,
    )
    run = lab.snakemake()
    lab.started(count=4)
    live(lab)
    assert "Ending 2 running jobs: read, write" in lab.stdout("cancel", "read")
    lab.stdout("cancel", "trap")
    lab.stdout("cancel", "cpu")
    until(lambda: [job.name for job in lab.jobs() if alive(job.pid)] == ["other"])
    lab.release()
    run.refuses("cancelled: read, write, trap, cpu.")
    assert [name for name in ("trap", "cpu", "read", "other") if (lab.work / name).exists()] == ["other"]


def test_a_job_inside_snakemake_cannot_be_cancelled(lab):
    lab.rules(train=(1, "gpu=1", "hold"))
    with open(lab.work / "Snakefile", "a") as file:
        file.write('rule inside:\n    output: touch("inside")\n    run: shell("$JOB inside hold")\n')
    run = lab.snakemake("all", "inside", "--force-use-threads")
    lab.started(count=2)
    live(lab)
    lab.gpuslots("cancel", "inside").refuses("no process of its own")
    lab.gpuslots("cancel", "train", "i=7").refuses("matches 'train i=7'", "inside, train")
    lab.release()
    run.succeeds()


def test_what_was_cancelled_stays_so_after_a_checkpoint(lab):
    lab.write(
        "Snakefile",
        """
        rule all:
            input: "sum", "other"
        checkpoint split:
            output: touch("parts")
            resources: gpu=1
            shell: "$JOB split hold"
        rule sum:
            input: lambda _: checkpoints.split.get().output
            output: touch("sum")
            shell: "$JOB sum"
        rule other:
            input: "parts"
            output: touch("other")
            shell: "$JOB other"
        """,
    )
    run = lab.snakemake()
    live(lab)
    lab.stdout("cancel", "sum")
    lab.release()
    assert "BUG" not in run.refuses("cancelled: sum.")
    assert names(lab) == ["split", "other"]


@pytest.mark.core
def test_jobs_start_as_the_queue_lists_them_and_prioritize_brings_what_a_job_needs(lab):
    lab.gpus.show(1)
    lab.write("Snakefile", PIPELINE)
    run = lab.snakemake()
    live(lab)
    listed = queue(lab)
    assert [(job["label"], job["gpus"]) for job in listed["running"]] == [("train[seed=0]", ["0"])]
    assert [job["label"] for job in listed["waiting"][:3]] == [f"train[seed={seed}]" for seed in (1, 2, 3)]
    assert "taken by this run" in listed["waiting"][0]["reason"]
    assert [job["reason"] for job in listed["waiting"][3:]] == ["its inputs are not ready"] * 4
    assert "must run first: train[seed=3]" in lab.stdout("prioritize", "score", "seed=3")
    assert queue(lab)["waiting"][0]["label"] == "train[seed=3]"
    lab.release()
    run.succeeds()
    assert names(lab, "train")[:2] == ["train0", "train3"]


def test_a_long_queue_is_cut_with_a_count(lab):
    lab.rules(train=(150, "gpu=1, runtime=90", "hold"))
    lab.snakemake()
    lab.started(count=2)
    live(lab)
    text = lab.stdout("queue")
    assert "and 128 more" in text and "1h 30m" in text
    assert len((listed := queue(lab))["waiting"]) + listed["more_waiting"] == 148


def test_a_limit_gives_gpus_back_pauses_and_is_not_timed_out(lab):
    lab.gpus.show(3)
    lab.rules(a=(6, "gpu=1", "hold", "priority: 1"), pair=(1, "gpu=2", ""))
    run = lab.snakemake("--gpuslots-timeout", "0.1s")
    lab.started(count=3)
    live(lab)
    assert "It holds 3 until" in lab.stdout("limit", "1")
    run.says("pair[i=0] waits: it needs more, but this run may hold only 1")
    lab.release("a0", "a1")
    until(lambda: len(lab.free().split(",")) == 2)
    assert len(lab.jobs()) == 3 and lab.status()["runs"][0]["limit"] == 1
    lab.stdout("limit", "0")
    lab.release("a2")
    until(lambda: lab.free() == "0,1,2")
    assert "paused" in lab.stdout("queue")
    lab.run("colleague", "--gpus", "3", job="").succeeds()
    assert len(lab.jobs("a")) == 3
    lab.stdout("limit", "all")
    lab.started("a", count=6)
    lab.release()
    run.succeeds()
    assert "`gpuslots limit` was used" in lab.stdout("report")


def test_which_run_is_meant(lab):
    lab.gpuslots("queue").refuses("no live run")
    one, two = (lab.rules(name, **{name: (1, "gpu=1", "hold")}) for name in ("one", "two"))
    first = lab.snakemake(cwd=one)
    live(lab)
    assert queue(lab)["running"][0]["rule"] == "one"
    lab.snakemake(cwd=two)
    ids = {run["name"]: run["id"][:6] for run in live(lab, 2)}
    lab.gpuslots("limit", "1").refuses("--run ID", *ids.values())
    assert queue(lab, cwd=two)["running"][0]["rule"] == "two"
    assert queue(lab, "--run", ids["one"], cwd=two)["running"][0]["rule"] == "one"
    assert all(short in lab.stdout() for short in ids.values())
    first.send_signal(signal.SIGSTOP)
    lab.gpuslots("cancel", "one", cwd=one).refuses("did not answer")
    first.send_signal(signal.SIGCONT)
    assert queue(lab, cwd=one)["running"]
    lab.release()
    first.succeeds()


def test_a_command_is_cancelled_by_its_label(lab):
    lab.gpus.show(1)
    running, waiting = lab.hold("first"), lab.run("second")
    waiting.says("waits")
    until(lambda: lab.status()["waiting"])
    assert "Dropped second" in lab.stdout("cancel", "second")
    assert "Ending first" in lab.stdout("cancel", "first")
    assert (running.wait(), waiting.wait()) == (143, 143)
    assert names(lab) == ["first"] and lab.free() == "0" and not alive(lab.started().pid)


FORGER = f"""
import fcntl, os, sys, time
from {PACKAGE}.ledger.directory import OwnFile
ledger, run, victims_file = sys.argv[1:]
def order(name):
    text = '{{"version": 1, "command": "limit", "limit": 0, "name": "%s", "expires": %f}}'
    return (text % (name, time.monotonic() + 4.9)).encode()
own = OwnFile(ledger, f"{{run}}.a.order", order(f"{{run}}.a.order"))
with open(victims_file, "r+b") as file:  # the victim's, but open to all
    file.write(order(os.path.basename(victims_file))); file.flush()
    fcntl.flock(file, fcntl.LOCK_EX)
    os.symlink(victims_file, f"{{ledger}}/{{run}}.c.order")
    os.mkfifo(f"{{ledger}}/{{run}}.d.order")
    print("forged", flush=True)
    time.sleep(600)
"""


def test_only_a_runs_user_or_root_can_steer_it(lab, by, python):
    lab.rules(train=(3, "gpu=1", "hold")).joinpath("Snakefile").chmod(0o644)
    run = by(ALICE, "--executor", "gpuslots", "-j", "4", module="snakemake")
    run_id = live(lab)[0]["id"]
    by(BOB, "cancel", "train").refuses(f"belongs to {ALICE}")
    by(BOB, "limit", "0", "--run", run_id).refuses("Only they or root")

    open_to_all = lab.write("order", "")
    open_to_all.chmod(0o666)
    os.chown(open_to_all, ALICE, ALICE)
    target = open_to_all.rename(lab.root / f"{run_id}.b.order")
    lab.start(python[0], "-c", FORGER, lab.ledger, run_id, target, **as_user(BOB)).says("forged")
    target.rename(lab.ledger / target.name)
    by(ALICE, "queue").succeeds()  # so the run has seen all that was there
    assert lab.status()["runs"][0]["limit"] is None

    by(ALICE, "limit", "1").succeeds()
    assert "Dropped" in lab.stdout("cancel", "i=2")
    lab.release()
    run.refuses("cancelled: train[i=2]")
