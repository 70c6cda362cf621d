"""The queue goes on, and can be steered, whatever happens to its runner and its folder."""

import os
import shutil
import subprocess
import sys
import sysconfig

import pytest

from ..lab import PACKAGE, REPO, alive, require, stopped, until
from ..processes.test_supervisor import supervisor_of
from .test_queue import names, states
from .test_store import change, folder, kill_runner, ours


def test_the_runner_leaves_after_jobs_are_cancelled_as_they_start(lab):
    lab.stdout("limit", 0)
    lab.start("sh", "-c", "for n in $(seq 30); do gpuslots submit true; done").succeeds()
    lab.start("sh", "-c", "gpuslots limit all; gpuslots cancel true").wait()
    until(lambda: not list(ours(lab, "gpuslots-runner")))
    assert set(states(lab)) <= {"done", "cancelled"}


def test_a_job_that_has_lost_its_runner_and_its_supervisor_runs_on_and_can_be_cancelled(lab):
    lab.submit("a")
    job = lab.started()
    kill_runner(lab)
    supervisor_of(job).kill()
    assert states(lab) == ["running"]
    lab.stdout("requeue", 1)
    second = lab.started(count=2)
    assert not alive(job.pid)
    kill_runner(lab)
    supervisor_of(second).kill()
    lab.stdout("cancel", 1)
    until(lambda: states(lab) == ["cancelled"])
    assert not alive(second.pid)


def test_a_job_that_gives_way_while_the_runner_is_killed_waits(lab):
    lab.gpus.show(1)
    saves = "trap '$JOB saving hold; exit 1' TERM; $JOB train hold & wait"
    lab.stdout("submit", "--preemptible", "--grace", "2m", "bash", "-c", saves)
    lab.started("train")
    lab.run("colleague")
    lab.started("saving")
    kill_runner(lab)
    lab.release("saving")
    until(lambda: states(lab) == ["waiting"])


def test_a_job_whose_log_has_filled_the_disk_can_be_cancelled_and_the_next_starts_when_there_is_room(lab):
    require(os.geteuid() == 0 and shutil.which("unshare"), "root, and unshare")
    script = """
        mkdir "$XDG_STATE_HOME" && mount -t tmpfs -o size=2m none "$XDG_STATE_HOME" || exit
        gpuslots submit --gpus 2 sh -c '$JOB gate hold; head -c 3000000 /dev/zero; $JOB full hold' || exit
        gpuslots submit $JOB next && touch $EVENTS/go.gate
        until grep -q "start full" $EVENTS/log; do sleep 0.05; done
        gpuslots cancel 1 || exit
        until [ "$(gpuslots status --free)" = 0,1 ]; do sleep 0.05; done
        mount -o remount,size=9m "$XDG_STATE_HOME"
        until grep -q "end next" $EVENTS/log; do sleep 0.05; done
    """
    lab.start("unshare", "-m", "sh", "-c", script).succeeds()


def test_a_queue_in_another_folder_is_steered_by_its_runs_id(lab):
    other = {"XDG_STATE_HOME": str(lab.root / "other")}
    lab.gpus.show(3)
    for name, seed in (("a", 3), ("b", 1), ("c", 2)):
        lab.submit(name, job=f"hold seed={seed}", env=other)
    lab.started(count=3)
    run = lab.status()["runs"][0]["id"]
    lab.stdout("limit", 0, "--run", run)
    assert "Ending 1 running job: 3" in lab.stdout("cancel", 3, "--run", run)
    lab.submit("d", env=other)
    until(lambda: "paused" in lab.submitted(env=other)[3]["reason"])
    until(
        lambda: [job["state"] for job in lab.submitted(env=other)[:3]] == ["running", "running", "cancelled"]
    )


def test_jobs_still_start_when_the_runners_environment_has_been_deleted(lab):
    lab.gpus.show(1)
    environment = lab.root / "venv"
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", environment], check=True)
    (site,) = environment.glob("lib/*/site-packages")
    shutil.copytree(REPO / PACKAGE, site / PACKAGE)
    (site / "rest.pth").write_text(sysconfig.get_path("purelib"))
    lab.start(environment / "bin/python", "-m", PACKAGE, "submit", "--gpus", 0, lab.job_script, "a", "hold")
    lab.started()
    shutil.rmtree(environment)
    lab.stdout("wait", lab.submit("b", job=""))


def test_a_new_store_is_served_after_the_old_one_is_moved_away(lab):
    lab.submit("a")
    job = lab.started()
    (folder(lab) / "jobs.sqlite").rename(lab.root / "damaged")
    assert lab.submit("b", job="") == "2"
    lab.started("b")
    lab.stdout("wait", 2)
    assert alive(job.pid)


@pytest.mark.parametrize("name", ["logs", "running"])
def test_a_folder_that_is_deleted_is_made_anew(lab, name):
    lab.submit("a")
    lab.started()
    shutil.rmtree(folder(lab) / name)
    lab.stdout("wait", lab.stdout("submit", "echo", "result").strip())
    assert "\nresult\n" in lab.stdout("logs", 2)


@pytest.mark.parametrize("statement", ["BEGIN; SELECT * FROM jobs", "BEGIN IMMEDIATE"])
def test_nothing_waits_for_a_command_that_is_paused_while_it_has_the_stores_lock(lab, statement):
    lab.gpus.show(1)
    lab.submit("a")
    lab.submit("b", job="")
    lab.started()
    command = f"""
        import signal, sqlite3
        store = sqlite3.connect("{folder(lab)}/jobs.sqlite", isolation_level=None)
        for part in "{statement}".split(";"):
            store.execute(part).fetchall()
        signal.raise_signal(signal.SIGSTOP)
        store.close()
        signal.pause()
    """
    paused = lab.start(sys.executable, lab.write("paused.py", command))
    until(lambda: stopped(paused.pid))
    lab.release()
    lab.started("b")
    until(lambda: stopped(paused.pid))


def test_16_scripts_can_each_wait_for_a_script_of_their_own(lab):
    script = "$JOB gate hold; gpuslots wait $(gpuslots submit --gpus 0 true)"
    lab.start(
        "sh", "-c", f"for n in $(seq 16); do gpuslots submit --gpus 0 sh -c '{script}'; done"
    ).succeeds()
    lab.started(count=16)
    lab.release()
    lab.stdout("wait", "1-16")


@pytest.mark.parametrize("column", ["state = 7", "seconds = 'soon'", "submission = x'ff'", "gpus = x'00'"])
def test_a_damaged_row_gets_one_line(lab, column):
    lab.stdout("wait", lab.submit("a", job=""))
    until(lambda: not list(ours(lab, "gpuslots-runner")))
    change(lab, f"UPDATE jobs SET {column}")
    assert lab.gpuslots("jobs").refuses("job 1 cannot be read").count("\n") == 1


def test_a_job_runs_after_others_and_comes_back_with_one_that_failed(lab):
    lab.gpuslots("submit", "--after", 9, "true").refuses("no submitted job '9'")
    lab.stdout("submit", "sh", "-c", "$JOB first hold; [ -e mended ]")
    lab.submit("second", "--after", 1, job="")
    lab.submit("third", "--after", "1-2", job="")
    assert lab.submitted()[1].items() >= {"after": [1], "reason": "it runs after job 1"}.items()
    lab.release()
    lab.gpuslots("wait").refuses("after job 1, which has not succeeded")
    lab.submit("late", "--after", 3, job="")
    until(lambda: states(lab) == ["failed", *["cancelled"] * 3])
    lab.write("mended", "")
    assert "Queued 4 jobs again" in lab.stdout("requeue", "--failed")
    lab.stdout("wait")
    assert names(lab) == ["first", "first", "second", "third", "late"]


@pytest.mark.parametrize("order", ["cancel", "requeue"])
def test_a_scripts_jobs_are_cancelled_with_it(lab, order):
    lab.stdout("submit", "--gpus", 0, "sh", "-c", "gpuslots submit $JOB child hold; gpuslots wait")
    child = lab.started()
    lab.stdout(order, 1)
    until(lambda: states(lab)[1] == "cancelled")
    assert not alive(child.pid)


def test_many_crashes_on_one_bug_take_a_few_lines_and_show_it(lab):
    crash = "gpuslots submit sh -c 'echo KeyError: lr in step $0 >&2; exit 1' $n"
    lab.start("sh", "-c", f"for n in $(seq 20); do {crash}; done").succeeds()
    told = lab.gpuslots("wait").fails()
    for text in (told, lab.stdout("jobs")):
        assert text.count("20 jobs (1-20) ended with: KeyError: lr in step") == 1
    assert told.count("\n") < 10


def test_the_queues_limit_names_a_batch_that_has_its_own(lab):
    lab.write("cmds.txt", "$JOB line hold")
    lab.stdout("batch", "cmds.txt", "--detach")
    lab.started()
    assert "gpuslots limit 1 --run" in lab.stdout("limit", 1, "--run", "queue")
