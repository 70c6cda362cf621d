"""An id that was printed is a job that is stored, and no job starts twice."""

import json
import os
import random
import resource
import shutil
import signal
import sqlite3
import subprocess
import time
from collections import Counter
from contextlib import closing, suppress

import psutil
import pytest

from ..lab import alive, require, until
from .test_queue import names, states


def folder(lab):
    (found,) = lab.root.glob("state/gpuslots/*")
    return found


def ours(lab, name):
    for process in psutil.process_iter():
        with suppress(psutil.Error):
            if process.name() == name and str(lab.root) in f"{process.cmdline()}{process.open_files()}":
                yield process


def kill_runner(lab):
    runner = until(lambda: next(ours(lab, "gpuslots-runner"), None))
    runner.kill()
    until(lambda: not alive(runner.pid))


def change(lab, statement):
    with closing(sqlite3.connect(folder(lab) / "jobs.sqlite")) as database, database:
        database.execute(statement)


def test_50_submits_at_once(lab):
    submits = [lab.gpuslots("submit", lab.job_script, n, stdout=subprocess.PIPE) for n in range(50)]
    assert sorted(int(submit.communicate()[0]) for submit in submits) == list(range(1, 51))
    lab.stdout("wait")
    assert sorted(map(int, names(lab))) == list(range(50)) and lab.most_on_a_gpu() == 1


def test_a_job_that_is_submitted_as_the_runner_leaves_is_run(lab):
    # This runner stops itself once it has found nothing to do, while it still has the lock.
    pause = """
        import os, signal, sys
        def watch(frame, event, argument):
            if frame.f_code.co_qualname == "Loop.close":
                sys.setprofile(None)
                os.kill(os.getpid(), signal.SIGSTOP)
        if "PAUSE" in os.environ and os.getcwd() == "/":
            del os.environ["PAUSE"]
            sys.setprofile(watch)
    """
    lab.add_to_python_path(lab.write("pause/sitecustomize.py", pause).parent)
    lab.submit("first", job="", env={"PAUSE": "1"})
    runner = until(lambda: next(ours(lab, "gpuslots-runner"), None))
    until(lambda: runner.status() == psutil.STATUS_STOPPED)
    lab.submit("second", job="")
    runner.resume()
    lab.started("second")


def test_when_the_runner_is_killed_jobs_go_on_and_their_ends_are_known(lab):
    lab.gpus.show(3)
    for name, more in (("good", ""), ("bad", "exit=3"), ("unwanted", ""), ("next", "")):
        lab.submit(name, "--on-fail", "touch told", job=f"hold {more}")
    lab.started(count=3)
    kill_runner(lab)
    lab.release("good", "bad")
    lab.stdout("cancel", 3)
    until(lambda: states(lab) == ["done", "failed", "cancelled", "waiting"])
    assert "No runner" in lab.stdout("jobs") and not list(ours(lab, "gpuslots-runner"))
    lab.release()
    lab.gpuslots("wait").refuses("failed with exit code 3", "2 of 4")
    until((lab.work / "told").exists)
    assert len(lab.jobs()) == 4


def test_a_new_runner_counts_the_jobs_of_the_last(lab):
    lab.stdout("limit", 1)
    lab.submit("first")
    lab.started()
    kill_runner(lab)
    lab.submit("second")
    until(lambda: "may hold only 1" in lab.submitted()[1]["reason"])
    lab.stdout("requeue", 1)
    lab.started(count=2)
    lab.release()
    lab.stdout("wait")
    assert sorted(names(lab)) == ["first", "first", "second"]


@pytest.mark.parametrize("seed", range(2))
def test_kills_at_random_moments_lose_no_job_and_start_none_twice(lab, seed):
    rng = random.Random(seed)
    loop = "for n in $(seq 25); do gpuslots submit $JOB $n sleep=0.1; done; gpuslots wait"
    user = lab.start("sh", "-c", loop)
    kills = 0
    while user.poll() is None:
        time.sleep(rng.uniform(0, 1.5))
        for runner in ours(lab, "gpuslots-runner"):
            with suppress(psutil.Error):
                runner.kill()
                kills += 1
        if kills > 12:
            user.wait()
    lab.gpuslots("wait").wait()
    starts = Counter(names(lab))
    jobs = lab.submitted()
    assert kills and len(jobs) == 25 and max(starts.values()) == 1
    # Only a job whose supervisor had yet to get it can be left without a record.
    assert all(job["state"] == ("done" if starts[job["command"][1]] else "interrupted") for job in jobs)


def test_after_a_reboot_running_jobs_are_interrupted_and_waiting_ones_wait(lab):
    for name in "abc":
        lab.submit(name)
    lab.started(count=2)
    kill_runner(lab)
    for process in [*ours(lab, "gpu-supervisor"), *(psutil.Process(job.pid) for job in lab.jobs())]:
        process.send_signal(signal.SIGKILL)
    shutil.rmtree(lab.ledger)
    until(lambda: states(lab) == ["interrupted", "interrupted", "waiting"])
    lab.release()
    lab.gpuslots("wait").refuses("was interrupted")
    assert sorted(names(lab)) == ["a", "b", "c"]


def test_a_full_disk_gets_no_id_and_loses_no_job(lab):
    require(os.geteuid() == 0 and shutil.which("unshare"), "root, and unshare")
    script = """
        mkdir "$XDG_STATE_HOME" && mount -t tmpfs -o size=2m none "$XDG_STATE_HOME" || exit
        gpuslots submit --gpus 2 $JOB a hold && gpuslots submit $JOB b || exit
        until grep -q "start a" $EVENTS/log; do sleep 0.05; done
        cat /dev/zero > "$XDG_STATE_HOME/filler"
        echo "id: '$(gpuslots submit $JOB c --long=$(head -c 99999 /dev/zero | tr '\\0' x))'"
        touch $EVENTS/go
        until grep -q "end a" $EVENTS/log; do sleep 0.05; done
        rm "$XDG_STATE_HOME/filler"
        gpuslots wait
    """
    output = lab.start("unshare", "-m", "sh", "-c", script).succeeds()
    assert "id: ''" in output and "disk has room" in output and "2 of 2 jobs done" in output
    assert names(lab) == ["a", "b"]


def test_a_store_that_cannot_be_made_gets_no_id(lab):
    def no_room():
        resource.setrlimit(resource.RLIMIT_FSIZE, (0, 0))

    submit = lab.gpuslots(
        "submit", "true", preexec_fn=no_room, stdout=subprocess.PIPE, stderr=subprocess.PIPE
    )
    printed, said = submit.communicate()
    assert (printed, submit.returncode) == (b"", 2) and b"cannot use your queue" in said


def test_a_damaged_or_newer_store_is_refused_and_left_as_it_is(lab):
    lab.submit("a", job="")
    lab.stdout("wait")
    until(lambda: not list(ours(lab, "gpuslots-runner")))
    change(lab, "PRAGMA user_version = 3")
    lab.gpuslots("submit", "true").refuses("newer gpuslots")
    store = folder(lab) / "jobs.sqlite"
    store.write_bytes(b"garbage" * 1000)
    for command in ("submit true", "jobs", "wait", "cancel 1"):
        lab.gpuslots(*command.split()).refuses("damaged", str(store))
    assert store.read_bytes() == b"garbage" * 1000
    store.unlink()
    assert lab.submit("b") == "2"  # the log of job 1 is still there


def test_two_hosts_with_one_home_have_a_queue_each(lab):
    lab.submit("here")
    there = lab.on_host(
        "other", "sh", "-c", "gpuslots submit $JOB there >&2; gpuslots wait; gpuslots jobs --json"
    )
    (job,) = json.loads(there.succeeds().splitlines()[-1])["jobs"]
    assert job["command"][1] == "there" and states(lab) == ["running"]


def test_after_30_days_only_a_jobs_variables_are_forgotten(lab):
    lab.submit("a", job="", env={"KEY": "hunter2"})
    lab.stdout("wait")
    until(lambda: not list(ours(lab, "gpuslots-runner")))
    change(lab, "UPDATE jobs SET ended = ended - 31 * 86400")
    lab.stdout("wait", lab.submit("b", job=""))
    assert [job["id"] for job in lab.submitted()] == [1, 2] and "exit code: 0" in lab.stdout("logs", 1)
    assert b"hunter2" not in (folder(lab) / "jobs.sqlite").read_bytes()
    lab.gpuslots("requeue", 1).refuses("its variables are gone")
