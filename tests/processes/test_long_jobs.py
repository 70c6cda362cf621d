"""Grace, requeue and preemption."""

import json
import os
import signal
import sys
from pathlib import Path

import pytest

from ..lab import PATIENCE, alive, until
from ..users import ALICE, BOB

# On TERM it saves until the test lets it end, and then exits with 0.
SAVES = """
trap '$JOB saving$1 hold; exit 0' TERM
$JOB $1 hold &
wait
"""


def leases(lab):
    return [lease for gpu in lab.status()["devices"] for lease in gpu["leases"]]


def preemptible(lab, *names, flags=()):
    lab.write("saves.sh", SAVES)
    for count, name in enumerate(names, len(lab.jobs()) + 1):
        lab.stdout(
            "submit", "--preemptible", "--grace", "2m", "--label", name, *flags, "bash", "saves.sh", name
        )
        lab.started(count=count)


@pytest.mark.parametrize("how", ["cancel", "time limit"])
def test_a_job_keeps_its_lease_for_its_grace_and_status_says_that_it_is_stopping(lab, how):
    lab.write("saves.sh", SAVES)
    limit = ', gpu_time_limit="1s"' if how == "time limit" else ""
    lab.rules(train=(1, f'gpu=1, gpu_grace="2m"{limit}', "; gpuslots launch -- bash saves.sh a"))
    run = lab.snakemake()
    lab.started("a")
    if how == "cancel":
        lab.stdout("cancel", "train")
    saving = lab.started("saving")
    until(lambda: leases(lab)[0]["stopping"])
    assert "(stopping)" in lab.stdout("status")
    lab.start("sleep", 11).succeeds()  # past the default
    assert alive(saving.pid) and lab.free() == "1"
    lab.release()
    run.fails()
    assert not (lab.work / "train.0").exists()


def test_a_short_grace_ends_a_job_that_does_not_answer_and_a_second_ctrl_c_a_long_one(lab):
    deaf = ("sh", "-c", "trap '' TERM INT; $JOB deaf hold")
    assert lab.gpuslots("run", "--grace", "0.1s", "--time-limit", "0.5s", "--", *deaf).wait(8) == 124
    lab.write("cmds.txt", deaf[2])
    run = lab.gpuslots("batch", "cmds.txt", "--grace", "1h")
    job = lab.started(count=2)
    os.killpg(run.pid, signal.SIGINT)
    until(lambda: leases(lab)[0]["stopping"])
    os.killpg(run.pid, signal.SIGINT)
    assert run.wait(PATIENCE) == 130 and not alive(job.pid)


@pytest.mark.parametrize("front_end", [pytest.param("workflow", marks=pytest.mark.core), "batch"])
def test_a_requeued_job_is_not_done_not_failed_and_keeps_its_place(lab, front_end):
    lab.gpus.show(1)
    lab.write("saves.sh", SAVES)
    lab.write("cmds.txt", "bash saves.sh a i=0\nbash saves.sh b i=1")
    lab.rules(train=(2, "gpu=1", "; trap 'wait; exit 0' TERM; bash saves.sh a{wildcards.i} & wait"))
    if front_end == "batch":
        run = lab.gpuslots("batch", "cmds.txt", "--on-fail", "touch told")
    else:
        run = lab.snakemake("--gpuslots-on-fail", "touch told")
    first = lab.started("a")
    until(lambda: lab.status()["runs"])
    lab.gpuslots("requeue", "i=1").refuses("only a running job")
    lab.stdout("requeue", "i=0")
    lab.release(lab.started("saving").name)
    again = lab.started("a", 2)
    assert (again.name, again.env["GPUSLOTS_ATTEMPT"]) == (first.name, "2")
    lab.release()
    assert "Error in" not in run.succeeds() and ": 2 done." in run.output and not (lab.work / "told").exists()
    report = lab.report()
    assert [job["cause"] for job in report["retried_attempts"]] == ["requeued"]
    assert report["failed_jobs"] == [] and report["rules"][0]["failures"] == 0


def test_jobs_that_a_pipe_joins_give_way_together(lab):
    lab.write(
        "Snakefile",
        """
        rule read:
            input: "pipe"
            output: "out"
            shell: "$JOB read; cat {input} > {output}"
        rule write:
            output: pipe("pipe")
            resources: gpu=2, gpu_preemptible=True
            shell: "($JOB write hold; echo whole) > {output}"
        """,
    )
    run = lab.snakemake()
    lab.started(count=2)
    lab.run("urgent", job="").succeeds()
    lab.started("write", 2)
    lab.release()
    run.succeeds()
    assert len(lab.jobs("read")) == 2 and (lab.work / "out").read_text() == "whole\n"


def test_the_youngest_gives_way_and_only_as_many_as_are_needed(lab):
    preemptible(lab, "old", "young")
    assert [lease["preemptible"] for lease in leases(lab)] == [True, True]
    urgent = lab.run("urgent", "--timeout", "0.5s")
    urgent.says("young (user root) is giving way")
    lab.started("savingyoung")
    lab.release("savingyoung")
    assert lab.started("urgent").gpus == "1"
    lab.release("urgent")
    lab.started("young", 2)
    assert not lab.jobs("savingold")


def test_a_waiter_gets_two_gpus_whose_jobs_take_different_times_to_stop(lab):
    preemptible(lab, "quick", "slow")
    lab.submit("next", "--preemptible", "--runtime", "1s")
    lab.run("wide", "--gpus", 2)
    lab.started("saving", 2)
    lab.release("savingquick")
    until(lambda: len(leases(lab)) == 1)
    until(lambda: "kept for wide" in lab.submitted()[0]["reason"])
    lab.release("savingslow")
    assert lab.started(count=5).name == "wide"


@pytest.mark.parametrize("lack", ["a GPU", "patience", "cores", "a mark"])
def test_no_job_is_stopped_in_vain(lab, lack):
    lab.hold("ordinary")
    preemptible(lab, "long")
    lab.rules(train=(1, "gpu=1", ""), busy=(1, "", "hold", "priority: 1"))
    waiter = {
        "a GPU": lambda: lab.run("a", "--gpus", 2),
        "patience": lambda: lab.run("a", "--timeout", 0),
        "cores": lambda: lab.snakemake(jobs=1),
        "a mark": lambda: lab.snakemake("--gpuslots-preemptible"),
    }[lack]()
    waiter.says("waits")
    lab.stdout("queue", "--run", "queue")  # so the owner has looked since
    assert "giving way" not in waiter.output and not any(lease["stopping"] for lease in leases(lab))


@pytest.mark.parametrize("blow", [signal.SIGKILL, signal.SIGSTOP])
def test_a_job_whose_owner_does_not_answer_counts_as_ordinary(lab, blow):
    preemptible(lab, "long", flags=("--gpus", 2))
    os.kill(until(lambda: lab.status()["runs"])[0]["pid"], blow)
    lab.run("a").says("cannot give way, since the run that started it is dead or does not answer")


def test_a_colleagues_sweep_takes_its_fair_share_and_no_more(lab, by):
    lab.gpus.show(4)
    for name, jobs in (("alice", 5), ("bob", 4)):
        lab.write(f"{name}.txt", "".join(f"$JOB {name}{n} hold\n" for n in range(jobs))).chmod(0o644)
    alice = by(ALICE, "batch", "alice.txt", "--preemptible", "--outdir", "a")
    lab.started("alice", 4)
    bob = by(BOB, "batch", "bob.txt", "--outdir", "b")
    lab.started("bob", 2)
    bob.says("the GPUs are taken")
    assert sorted(lease["user"] for lease in leases(lab)) == [str(ALICE)] * 2 + [str(BOB)] * 2
    assert alice.output.count("gives way") == 2
    lab.release()
    assert "5 done" in alice.succeeds() and "4 done" in bob.succeeds()


def test_a_short_job_may_use_gpus_that_are_kept_behind_a_notebook(lab):
    lab.hold("notebook")
    lab.run("wide", "--gpus", 2).says("waits")
    until(lambda: lab.status()["devices"][1]["kept_for"])
    assert lab.run("unknown", "--timeout", 0, job="").wait() == 124
    lab.run("short", "--runtime", "1m", "--timeout", 0, job="").succeeds()


def test_a_users_commands_can_be_told_apart_and_cancelled(lab):
    for name in "abc":
        lab.write(f"{name}.py", f"import os; os.execl(os.environ['JOB'], 'job', '{name}', 'hold')")
    runs = [lab.gpuslots("run", "--", "python", f"{name}.py", "--seed", 1) for name in "ab"]
    lab.started(count=2)
    runs.append(lab.gpuslots("run", "--", "python", "c.py"))
    until(lambda: lab.status()["waiting"])
    listed = json.loads(lab.stdout("queue", "--json"))
    assert sorted(job["command"] for job in listed["running"]) == [
        "python a.py --seed 1",
        "python b.py --seed 1",
    ]
    lab.gpuslots("cancel", "python").refuses("3 commands")
    lab.stdout("cancel", "c.py")
    lab.stdout("cancel", next(lease["pid"] for lease in leases(lab) if lease["label"] == "b.py"))
    assert [run.wait(PATIENCE) for run in runs[1:]] == [143, 143]
    lab.stdout("cancel", "python")
    assert runs[0].wait(PATIENCE) == 143


@pytest.mark.slow
def test_a_jupyter_kernel_survives_an_interrupt(lab):
    command = ["gpuslots", "run", "--", sys.executable, "-m", "ipykernel_launcher", "-f", "{connection_file}"]
    lab.write("jupyter/kernels/gpu/kernel.json", json.dumps({"argv": command, "display_name": "GPU"}))
    client = """
        import time
        from jupyter_client.manager import start_new_kernel
        manager, client = start_new_kernel(kernel_name="gpu")
        client.execute_interactive("import os, time; kept = os.environ['GPUSLOTS_COUNT']")
        client.execute("print('sleeps', flush=True); time.sleep(600)")
        while client.get_iopub_msg()["msg_type"] != "stream":
            pass
        manager.interrupt_kernel()
        print(client.get_shell_msg()["content"]["ename"])
        time.sleep(6)  # past the time that other commands get
        client.execute_interactive("print('it has', kept)", timeout=30)
        manager.shutdown_kernel()
    """
    output = lab.start(
        sys.executable, lab.write("client.py", client), env={"JUPYTER_PATH": "jupyter"}
    ).succeeds()
    assert "KeyboardInterrupt" in output and "it has 1" in output


@pytest.mark.slow
def test_a_training_that_is_preempted_twice_ends_with_the_same_weights(lab):
    from ..test_docs import blocks

    page = Path(__file__).parents[2] / "docs/long-jobs.md"
    lab.write("train.py", dict(blocks(page))["python"])
    lab.gpus.show(1)
    lab.start(sys.executable, "train.py", "straight").succeeds()
    lab.stdout("submit", "--preemptible", "--grace", "1m", sys.executable, "train.py", "stopped")
    for attempt in (1, 2):
        until(lambda: lab.stdout("logs", 1).count("starts at step") == attempt)  # noqa: B023
        lab.run("urgent", job="").succeeds()
    lab.stdout("wait")
    assert lab.submitted()[0]["attempts"] == 3 and lab.stdout("logs", 1).count("starts at step 0") == 1
    same = "import torch; a, b = (torch.load(f'{n}.pt') for n in ('straight', 'stopped'))"
    lab.start(sys.executable, "-c", f"{same}; assert all(a[key].equal(b[key]) for key in a)").succeeds()
