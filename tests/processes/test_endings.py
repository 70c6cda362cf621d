"""A job that is stopped can save, and one that is done has finished."""

import os
import shutil
import sys

import pytest

from ..lab import alive, require, until

# It notes each TERM, and saves only if its worker is still there by then.
TRAINING = """
    import os, signal, subprocess, sys, time
    terms = []
    signal.signal(signal.SIGTERM, lambda *_: terms.append(1))
    worker = subprocess.Popen([os.environ["JOB"], "worker", "hold"])
    while not terms:
        time.sleep(0.01)
    time.sleep(1)
    print("saving", flush=True)
    open("saved", "w").write(f"{len(terms)} TERM, worker {'alive' if worker.poll() is None else 'dead'}")
"""
ONE_CORE = f"taskset -c {min(os.sched_getaffinity(0))}"
BUSY = "timeout 1.5 sh -c 'while :; do :; done'"


def state(lab, number=1):
    return lab.submitted()[number - 1]


@pytest.mark.parametrize(
    "line",
    [
        "python train.py",
        "python train.py 2>&1 | tee log",
        "exec > >(tee log); python train.py; true",
        "bash -c 'cat | python train.py | tee log; true'; true",
    ],
)
def test_term_reaches_the_program_once_and_spares_its_worker_and_its_tee(lab, line):
    lab.write("train.py", TRAINING)
    lab.stdout("submit", "bash", "-c", line)
    worker = lab.started("worker")
    lab.stdout("cancel", 1)
    lab.gpuslots("wait").refuses("was cancelled")
    assert (lab.work / "saved").read_text() == "1 TERM, worker alive" and not alive(worker.pid)
    assert "tee" not in line or (lab.work / "log").read_text() == "saving\n"
    assert "grace" not in lab.stdout("logs", 1)


def test_term_reaches_the_command_of_a_run_block(lab):
    lab.write("train.py", TRAINING)
    lab.write("Snakefile", 'rule train:\n    resources: gpu=1\n    run: shell("python train.py")')
    run = lab.snakemake()
    lab.started("worker")
    lab.stdout("cancel", "train")
    run.fails()
    assert (lab.work / "saved").read_text() == "1 TERM, worker alive"


def test_what_a_trap_starts_is_left_to_finish(lab):
    lab.stdout("submit", "bash", "-c", "trap 'sleep 1 && touch saved' TERM; $JOB train hold & wait")
    lab.started()
    lab.stdout("cancel", 1)
    lab.gpuslots("wait").fails()
    assert (lab.work / "saved").exists()


def test_a_process_on_a_gpu_gets_term_although_its_launcher_swallows_it(lab):
    launcher = "import signal, subprocess; signal.signal(15, print); subprocess.run(['bash', 'rank.sh'])"
    on_gpu = 'echo "$GPUSLOTS_UUIDS $$ 900 C 0" > $STANDIN/procs/$$'
    lab.write("rank.sh", f"trap 'touch saved; exit' TERM; {on_gpu}; $JOB rank hold & wait")
    lab.stdout("submit", "--grace", "20s", sys.executable, "-c", launcher)
    lab.started()
    lab.stdout("cancel", 1)
    lab.gpuslots("wait").fails()
    assert (lab.work / "saved").exists()


def test_torchrun_is_told_of_a_long_grace(lab):
    lab.run("long", "--grace", "2m", job="").succeeds()
    lab.run("usual", job="").succeeds()
    assert [job.env.get("TORCH_ELASTIC_SHUTDOWN_TIMEOUT") for job in lab.jobs()] == ["120", None]


def test_the_log_and_jobs_say_why_a_job_was_stopped_and_that_its_grace_ran_out(lab):
    lab.stdout("submit", "--grace", "0.5s", "bash", "-c", "trap '' TERM; $JOB slow hold")
    lab.started()
    lab.stdout("requeue", 1)
    lab.started(count=2)
    assert "# cause: requeued\n# note: its grace ran out" in lab.stdout("logs", 1)
    lab.stdout("cancel", 1)
    lab.gpuslots("wait").refuses("was cancelled: its grace ran out")
    assert "its grace ran out" in lab.stdout("jobs")


@pytest.mark.parametrize("exit", [0, 3])
@pytest.mark.parametrize("front_end", ["submit", "batch"])
def test_a_job_runs_and_holds_its_gpu_for_as_long_as_what_it_left_is_on_it(lab, front_end, exit):
    lab.gpus.show(1)
    line = f"bash -c 'nohup $JOB train hold mib=9000 exit={exit} &'"
    lab.write("cmds.txt", line)
    if front_end == "submit":
        lab.stdout("submit", "sh", "cmds.txt")
    run = lab.gpuslots("wait") if front_end == "submit" else lab.gpuslots("batch", "cmds.txt")
    lab.started()
    assert lab.run("next", "--timeout", "7s").wait() == 124 and run.poll() is None
    lab.release()
    assert (run.wait() == 0) == (exit == 0)
    assert exit == 0 or "exit code 3: a process that it had left running failed" in run.output


@pytest.mark.parametrize(
    ("script", "result"),
    [
        (f"({BUSY} || true; touch late) &", "done"),
        (f"({BUSY}; exit 5) &", "failed"),
        ("python -c 'import json, no_such_module' &", "failed"),
        (f"({ONE_CORE} timeout 2 yes > /dev/null || true) & {ONE_CORE} nice -19 python -m no &", "failed"),
        ("true 2> >(grep no-match)", "done"),
        ("sh -c 'while :; do :; done' & sleep 0.3; kill $!", "done"),
        ("sh -c 'while :; do :; done' & sleep 0.3; kill -9 $!", "done"),
        ("(sleep 2; exit 1) &", "done"),
        ("sleep 600 &", "done"),
    ],
)
def test_only_a_leftover_that_has_worked_can_fail_its_job(lab, script, result):
    lab.stdout("submit", "bash", "-c", script)
    lab.gpuslots("wait").wait()
    assert state(lab)["state"] == result and ("late" not in script or (lab.work / "late").exists())


@pytest.mark.parametrize("front_end", ["workflow", "run"])
def test_a_rule_or_run_ends_at_once_and_what_it_left_keeps_the_lease_until_it_is_cancelled(lab, front_end):
    lab.gpus.show(1)
    lab.rules(serve=(1, "gpu=1", "; $JOB server hold mib=900 &"))
    command = ("run", "--label", "serve", "sh", "-c", "$JOB server hold mib=900 &")
    run = lab.snakemake() if front_end == "workflow" else lab.gpuslots(*command)
    server = lab.started("server")
    assert f"`gpuslots cancel {server.pid}` ends it" in run.succeeds()
    lab.run("colleague", "--timeout", "7s").refuses(f"held by a process (PID {server.pid}", "left by serve")
    assert "left running" in lab.stdout("cancel", "serve")
    until(lambda: lab.free() == "0")
    assert not alive(server.pid)


@pytest.mark.parametrize("front_end", ["submit", "workflow"])
def test_output_is_written_once_a_full_disk_has_room(lab, front_end):
    require(os.geteuid() == 0 and shutil.which("unshare"), "root, and unshare")
    job = "; cat /dev/zero > logs/filler 2> /dev/null || true; seq 9999; echo result; $JOB printed"
    lab.rules(train=(1, "gpu=1", job))
    start = {
        "submit": f"gpuslots submit --log logs/train.log bash -c 'true {job}'",
        "workflow": "snakemake --executor gpuslots -j 1 --gpuslots-log-dir logs",
    }
    script = f"""
        mkdir logs && mount -t tmpfs -o size=1m none logs && {start[front_end]} || exit
        until grep -q "end printed" $EVENTS/log; do sleep 0.05; done
        rm logs/filler
        until grep -qx result logs/train*.log; do sleep 0.05; done
        gpuslots wait
    """
    output = lab.start("unshare", "-m", "sh", "-c", script).succeeds()
    assert ("could not be written" in output) == (front_end == "workflow")


def test_a_commands_job_fails_if_its_output_is_lost(lab):
    lab.stdout("submit", "--log", "/dev/full", "head", "-c", "90000000", "/dev/zero")
    lab.gpuslots("wait").refuses("some of its output could not be written")


def test_a_job_that_is_idle_and_silent_is_said_to_hang(lab):
    shorter = "from snakemake_executor_plugin_gpuslots.model import lease\nlease.HANG_SECONDS = 1\n"
    lab.add_to_python_path(lab.write("quick/sitecustomize.py", shorter).parent)
    lab.submit("hangs", "--runtime", "1h", job="hold mib=900")
    lab.submit("works", "--runtime", "1h", job="hold mib=900 util=50")
    until(lambda: "may hang" in (state(lab)["reason"] or ""))
    until(lambda: "(may hang)" in lab.stdout("status"))
    until(lambda: lab.status()["runs"][0]["seconds_left"] is None)
    assert state(lab, 2)["reason"] is None


def test_the_idle_limit_ends_only_a_job_that_neither_computes_nor_prints(lab):
    lab.gpus.show(5)
    prints = "; for n in $(seq 20); do echo $n; sleep 0.2; done"
    lab.rules(
        hangs=(1, "gpu=1", "hold mib=900"),
        computes=(1, "gpu=1", "mib=900 util=50 sleep=4"),
        prints=(1, "gpu=1", prints),
        logs=(1, "gpu=1", f"{prints} > elsewhere"),
    )
    piped = lab.start(
        "bash", "-c", f"set -o pipefail; gpuslots run --idle-limit 2s bash -c 'true {prints}' | cat"
    )
    lab.snakemake("-k", "--gpuslots-idle-limit", "2s").refuses("idle limit")
    assert [(job["rule"], job["cause"]) for job in lab.report()["failed_jobs"]] == [("hangs", "idle_limit")]
    piped.succeeds()


def test_the_idle_limit_ends_nothing_where_the_driver_gives_no_utilisation(lab):
    lab.gpus.show(0)
    lab.run("a", "--fallback-gpus", 1, "--idle-limit", "0.5s", job="sleep=2").succeeds()
