"""Turns between real runs: nothing starves, nothing freezes, and a wait is explained truly."""

import getpass
import signal
import subprocess
import sys
import time

import pytest

from ..lab import PACKAGE, until

USER = getpass.getuser()


def test_a_job_that_waits_behind_a_notebook_keeps_gpus_idle_only_for_a_while(lab):
    lab.gpus.show(4)
    lab.hold("notebook", "--gpu-mem", "4GB")
    wide = lab.run("wide", "--gpus", 4, "--keep-for", "6s", job="")
    kept = until(lambda: lab.status()["devices"][3]["kept_for"])
    small = lab.run("small", job="")
    small.says(f"GPUs 1,2,3 are kept for wide (user {USER}) until ")
    assert lab.free() == "" and "kept for wide" in lab.stdout("status")
    small.succeeds()
    assert lab.jobs("small")[0].start > kept["until"] - 0.1 and lab.free() == "1,2,3"
    lab.release()
    wide.succeeds()


def test_short_jobs_and_those_of_unknown_length_use_gpus_that_are_kept_for_much_later(lab):
    lab.gpus.show(4)
    lab.snakemake(cwd=lab.rules("a", long=(1, 'gpu=1, runtime="72h"', "hold")))
    lab.started()
    lab.run("wide", "--gpus", 4)
    until(lambda: lab.status()["devices"][3]["kept_for"])
    lab.snakemake(cwd=lab.rules("b", short=(4, "gpu=1, runtime=1", ""))).succeeds()
    lab.run("unknown", "--timeout", 0, job="").succeeds()
    assert "until about" in lab.run("longer", "--runtime", "80h", "--timeout", 0).fails()


def test_a_user_who_holds_a_gpu_gets_two_more_beside_a_stream(lab):
    lab.gpus.show(3)
    lab.snakemake(cwd=lab.rules("a", many=(2000, "gpu=1", "sleep=0.15")))
    lab.started(count=3)
    after = "; until grep -q held $EVENTS/log; do sleep 0.02; done"
    lab.snakemake(
        cwd=lab.rules(
            "b", held=(1, "gpu=1", "hold"), gate=(1, "", after), two=(1, "gpu=2", "", 'input: "gate.0"')
        )
    )
    two = lab.started("two")
    assert sum(lab.jobs("gate")[0].end < job.start < two.start for job in lab.jobs("many")) < 30


def test_a_multi_gpu_job_drains_the_streams_rather_than_wait_for_the_notebook(lab):
    lab.gpus.show(3)
    lab.hold("notebook", "--devices", 0)
    lab.rules(many=(2000, "jobs_per_gpu=2", "sleep=0.2$RANDOM"))
    lab.snakemake()
    lab.started("many", 8)
    lab.run("two", "--gpus", 2, job="").succeeds()
    assert sorted(lab.jobs("two")[0].gpus.split(",")) == ["1", "2"]


def test_a_job_without_cores_keeps_no_gpu_from_a_colleague(lab):
    lab.rules(long=(1, "", "hold", "threads: 3", "priority: 1"), pair=(1, "gpu=2", "", "threads: 2"))
    run = lab.snakemake(jobs=4)
    run.says("cores or other resources")
    assert lab.status()["waiting"][0]["reason"].startswith("its own run's cores")
    lab.run("colleague", "--gpus", 2, "--timeout", 0, job="").succeeds()
    lab.release()
    run.succeeds()


def test_a_job_of_many_threads_is_not_starved_by_cpu_jobs(lab):
    lab.rules(
        many=(300, "runtime=1000", "sleep=0.0$RANDOM"),
        gate=(1, "", "", "priority: 1"),
        train=(1, "gpu=1, runtime=1", "", "threads: 4", 'input: "gate.0"'),
    )
    lab.snakemake(jobs=4)
    train = lab.started("train")
    assert sum(job.start < train.start for job in lab.jobs("many")) < 30


def test_jobs_that_fit_are_not_held_up_by_a_slightly_larger_one_of_their_rule(lab):
    lab.gpus.show(1)
    lab.outside(0, 1000)
    sizes = "gpu_mem_mib=lambda w: [24000, 22600, 22700][int(w.i)]"
    lab.rules(train=(3, sizes, "sleep=1"))
    run = lab.snakemake("--gpuslots-busy-mem", "3GB", "--gpuslots-timeout", "0.5s", "--keep-going")
    run.refuses("train[i=0]: timed out", "lacks the memory")
    assert sorted(job.name for job in lab.jobs()) == ["train1", "train2"]


def test_a_wait_is_put_down_to_each_holder_by_how_many_it_holds(lab):
    lab.gpus.show(4)
    lab.hold("colleague", "--gpus", 3)
    lab.rules(train=(2, "gpu=1", "sleep=1"))
    run = lab.snakemake()
    assert f"3 held by {USER}, 1 by this run" in run.succeeds()
    report = lab.report()
    assert report["wait_seconds"]["others"] == pytest.approx(3 * report["wait_seconds"]["own"], rel=0.1)
    assert report["waited_for"] == {
        f"held by {USER}": pytest.approx(report["wait_seconds"]["others"], abs=0.01)
    }
    assert f"of that, held by {USER}" in lab.stdout("report")


def test_alike_commands_start_in_order_though_some_are_killed_or_stopped(lab):
    lab.gpus.show(1)
    lab.hold("holder")
    waiters = {}
    for name in "abcdefghijkl":
        waiters[name] = lab.run(name, job="")
        waiters[name].says("waits")
    assert len(lab.status()["waiting"]) == 12 and "same request goes first" in waiters["l"].output
    waiters["a"].kill(), waiters["e"].kill(), waiters["h"].send_signal(signal.SIGSTOP)
    assert lab.run("impatient", "--timeout", "0.2s").wait() == 124
    lab.release()
    waiters["l"].succeeds()
    waiters["h"].send_signal(signal.SIGCONT)
    waiters["h"].succeeds()
    assert "".join(job.name for job in lab.jobs()[1:]) == "bcdfgijklh"


def test_a_turn_that_a_live_run_does_not_take_is_anyones(lab):
    lab.gpus.show(1)
    deaf = f"""
        import time
        from {PACKAGE}.ledger.ledger import Ledger
        from {PACKAGE}.model.lease import Ticket, Want
        from {PACKAGE}.model.request import Request
        from {PACKAGE}.settings.table import Options
        ledger = Ledger(Options(lock_dir="{lab.ledger}"), inside=None)
        wants = (Want((Request(1, ("{lab.gpus.uuid(0)}",)),)),)
        while True:
            ledger.post(Ticket("deaf", 1, since=1, wants=wants, looked=time.monotonic()))
            print("posted", flush=True)
            time.sleep(0.5)
    """
    lab.start(sys.executable, lab.write("deaf.py", deaf)).says("posted")
    waiter = lab.run("a", job="")
    waiter.says(f"1 promised to {USER}")
    waiter.succeeds()


STEPPING_CLOCK = """
    #define _GNU_SOURCE
    #include <stdlib.h>
    #include <sys/syscall.h>
    #include <time.h>
    #include <unistd.h>
    int clock_gettime(clockid_t clock, struct timespec *time) {
        int result = syscall(SYS_clock_gettime, clock, time);
        if (clock == CLOCK_REALTIME && !access("stepped", F_OK)) time->tv_sec += atoi(getenv("STEP"));
        return result;
    }
"""


@pytest.mark.parametrize("step", [7200, -3600])
def test_a_step_of_the_clock_neither_fires_a_timeout_nor_stalls_a_stagger(lab, step):
    lab.gpus.show(1)
    lab.hold("colleague")
    lab.rules(train=(2, "jobs_per_gpu=2", "hold"))
    env = lab.preload(STEPPING_CLOCK) | {"STEP": str(step)}
    run = lab.snakemake("--gpuslots-timeout", "1h", "--gpuslots-stagger", "1s", env=env)
    run.says("wait")
    lab.write("stepped", "")
    time.sleep(1)  # for it to look at least once more
    assert lab.status()["waiting"][0]["seconds"] < 600
    lab.release("colleague")
    lab.started("train", 2)
    lab.release()
    run.succeeds()
    assert 0 < lab.report()["seconds"] < 600


def test_a_ticket_that_cannot_be_written_is_reported(lab):
    lab.hold("holder", "--gpus", 2)
    source = """
        #include <errno.h>
        #include <fcntl.h>
        #include <stdio.h>
        #include <string.h>
        int rename(const char *old, const char *new) {
            return strstr(new, ".ticket") ? (errno = ENOSPC, -1) : renameat(AT_FDCWD, old, AT_FDCWD, new);
        }
    """
    waiter = lab.run("a", job="", env=lab.preload(source), stdout=subprocess.DEVNULL)
    waiter.says("other runs cannot see that we wait")
    lab.release()
    assert waiter.succeeds().count("No space left") == 1
