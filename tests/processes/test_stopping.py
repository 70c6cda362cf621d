"""Kills, Ctrl-C and dropped terminals."""

import ctypes
import os
import signal
import time

import psutil
import pytest

from ..lab import PATIENCE, alive, stopped, until
from ..terminal import Terminal


@pytest.mark.core
def test_a_job_keeps_its_gpu_after_snakemake_is_killed_and_a_rerun_waits_for_it(lab):
    lab.write(
        "Snakefile",
        """
        rule train:
            output: "out"
            resources: gpu=1
            shell:
                "exec 3>log 9>log; echo partial > {output}; $JOB train hold; "
                "echo survived; echo whole >> {output}"
        """,
    )
    first = lab.snakemake("--gpuslots-log-dir", "logs")
    orphan = lab.started()
    first.kill()
    first.wait()
    assert lab.free() == "1" and lab.report()["state"] == "killed"

    lab.start("snakemake", "--unlock").succeeds()
    rerun = lab.snakemake("--rerun-incomplete")
    rerun.says(f"still runs as PID {lab.status()['devices'][0]['leases'][0]['pid']}")
    assert (lab.work / "out").read_text() == "partial\n"
    lab.release()
    rerun.succeeds()
    assert not alive(orphan.pid) and lab.jobs()[0].end < lab.jobs()[1].start
    assert (lab.work / "out").read_text() == "partial\nwhole\n"
    assert "survived" in (lab.work / "logs/train.log").read_text()
    assert lab.free() == "0,1" and not list(lab.ledger.iterdir())
    assert (lab.work / "logs/train.log").read_text().endswith("\n") and lab.report("--run", 1)["rules"][0][
        "jobs_done"
    ]


def test_an_idle_child_of_a_finished_job_is_left_alone_and_keeps_nothing(lab):
    lab.gpus.show(1)
    lab.rules(train=(2, "gpu=1", "; $JOB stray hold &"))
    lab.snakemake("--gpuslots-log-dir", "logs").succeeds()
    lab.gpuslots("run", "--", "sh", "-c", "$JOB stray hold &").succeeds()
    lab.started("stray", 3)
    until(lambda: lab.free() == "0")
    assert all(alive(job.pid) for job in lab.jobs("stray"))


TREE = """
    trap 'sleep 0.2; touch trapped.$1; exit 1' TERM
    setsid $JOB rank.$1 hold &
    wait
"""


@pytest.mark.parametrize(
    ("number", "send"),
    [
        pytest.param(signal.SIGINT, os.kill, marks=pytest.mark.core),
        (signal.SIGINT, os.killpg),
        (signal.SIGHUP, os.kill),
        (signal.SIGHUP, os.killpg),
    ],
)
def test_stopping_ends_every_jobs_whole_tree_and_nothing_else(lab, number, send):
    lab.gpus.show(1)
    lab.write("tree.sh", TREE)
    lab.rules(train=(2, "gpu=1", "; bash tree.sh gpu"), other=(1, "", "; bash tree.sh cpu"))
    run = lab.snakemake()
    lab.started("rank", 2)
    bystander = lab.start("sleep", 600)
    send(run.pid, number)
    assert "Traceback" not in run.fails()
    assert not any(alive(job.pid) for job in lab.jobs()) and len(lab.jobs("train")) == 1
    assert alive(bystander.pid) and not list(lab.ledger.iterdir())
    # A signal to the whole group reaches the shells first, as it does locally, and they trap only TERM.
    trapped = sorted(path.name for path in lab.work.glob("trapped.*"))
    assert trapped == (["trapped.cpu", "trapped.gpu"] if send is os.kill else [])
    assert [job["cause"] for job in lab.report()["failed_jobs"]] == ["interrupted"] * 2


def test_a_job_that_ignores_term_keeps_its_gpu_until_it_is_killed(lab):
    lab.gpus.show(1)
    lab.rules(train=(1, "gpu=1", "; (trap '' TERM INT; setsid $JOB stubborn hold)"))
    run = lab.snakemake()
    stubborn = lab.started("stubborn")
    os.killpg(run.pid, signal.SIGINT)
    lab.hold("next")
    assert not alive(stubborn.pid)
    run.fails()


@pytest.mark.parametrize("thread", ["main", "another"])
def test_a_second_ctrl_c_kills_at_once(lab, thread):
    # Its trap would get to the second file well within the 10 s of grace.
    trap = "trap 'touch termed; sleep 7; touch survived' TERM"
    lab.rules(train=(1, "gpu=1", f"; (trap '' TERM; $JOB stubborn hold) & {trap}; wait"))
    run = lab.snakemake()
    stubborn = lab.started("stubborn")
    run.send_signal(signal.SIGINT)
    until((lab.work / "termed").exists)
    # Linux may hand a signal to any thread, and prefers the one whose id was given.
    os.kill(run.pid if thread == "main" else psutil.Process(run.pid).threads()[-1].id, signal.SIGINT)
    assert "Traceback" not in run.fails() and not alive(stubborn.pid)
    assert not (lab.work / "survived").exists()


def test_a_hangup_under_nohup_ends_nothing(lab):
    lab.rules(train=(1, "gpu=1", "hold"))
    run = lab.start("nohup", "snakemake", "--executor", "gpuslots", "-j", 1)
    lab.started()
    os.killpg(run.pid, signal.SIGHUP)
    lab.release()
    run.succeeds()


@pytest.mark.core
def test_after_sigterm_running_jobs_finish_and_waiting_ones_give_up(lab):
    lab.rules(train=(4, "gpu=1", "hold"))
    run = lab.snakemake()
    lab.started(count=2)
    assert lab.status()["waiting"]
    run.terminate()
    until(lambda: not list(lab.ledger.glob("*.ticket")))
    lab.release()
    run.fails()
    assert len(lab.jobs()) == len(list(lab.work.glob("train.*"))) == 2


def test_a_failed_jobs_leftover_ranks_are_ended_before_its_gpu_is_reused(lab):
    lab.gpus.show(1)
    lab.rules(bad=(1, "gpu=1", "; setsid $JOB rank hold & $JOB waits hold exit=1"))
    run = lab.snakemake()
    rank = lab.started("rank")
    lab.release("waits")
    lab.hold("next")
    assert not alive(rank.pid)
    run.fails()


@pytest.mark.parametrize("gap", [0, 0.002, 0.1])
def test_a_quick_second_ctrl_c_leaves_no_job(lab, gap):
    lab.rules(train=(16, "gpu=1", "hold & wait"), other=(2, "", "hold & wait"))
    run = lab.snakemake("--gpuslots-jobs-per-gpu", 8, jobs=18)
    lab.started(count=18)
    for _ in range(3):
        os.killpg(run.pid, signal.SIGINT)
        time.sleep(gap)
    run.wait(PATIENCE)
    assert not any(alive(job.pid) for job in lab.jobs()) and lab.free() == "0,1"


@pytest.mark.core
def test_ctrl_c_is_heard_whichever_thread_gets_it(lab):
    lab.rules(train=(1, "gpu=1", "hold"), other=(1, "", "hold"))
    run = lab.snakemake()
    lab.started(count=2)
    until(lambda: lab.status()["runs"])
    newest_thread = psutil.Process(run.pid).threads()[-1].id
    assert ctypes.CDLL(None).tgkill(run.pid, newest_thread, signal.SIGINT) == 0
    run.fails()
    assert not any(alive(job.pid) for job in lab.jobs()) and lab.free() == "0,1"


def test_in_a_terminal_a_job_may_answer_ctrl_c_and_what_survives_gets_term(lab):
    lab.write("saves.sh", "trap 'sleep 0.5; touch saved; exit 1' INT; $JOB saves hold")
    lab.write("deaf.sh", "trap '' INT; trap 'touch termed; exit 1' TERM; $JOB deaf hold")
    lab.rules(
        a=(1, "gpu=1", "; bash saves.sh"),
        b=(1, "gpu=1", "; bash deaf.sh"),
        c=(1, "gpu=1", "", "priority: -1"),
    )
    terminal = Terminal(lab, "snakemake", "--executor", "gpuslots", "-j", 8)
    lab.started("saves"), lab.started("deaf")
    terminal.type("\x03")
    terminal.expect("2 interrupted; 1 never started")
    assert (
        terminal.process.wait(PATIENCE) and (lab.work / "saved").exists() and (lab.work / "termed").exists()
    )
    text, report = lab.stdout("report"), lab.report()
    assert (
        "failed" not in text.replace("--failed", "") and "this run's jobs (jobs that never started)" in text
    )
    assert [(r["jobs_interrupted"], r["jobs_failed"], r["failures"]) for r in report["rules"]] == [
        (1, 0, 1)
    ] * 2


def test_ctrl_z_stops_the_job_and_fg_gives_it_back_its_stdin(lab):
    lab.rules(train=(1, "gpu=1", "hold; read line; echo got $line"))
    terminal = Terminal(lab, "bash", "--norc", "-i")
    terminal.type("snakemake --executor gpuslots -j 1\n")
    job = lab.started()
    terminal.type("\x1a")
    terminal.expect("Stopped")
    until(lambda: stopped(job.pid))
    terminal.type("fg\n")
    until(lambda: not stopped(job.pid))
    lab.release()
    terminal.type("typed\n")
    terminal.expect("got typed")
    terminal.expect("1 done")
