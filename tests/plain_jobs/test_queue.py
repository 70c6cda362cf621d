"""`submit`, `jobs`, `logs` and `wait`, and steering the queue."""

import json
import os
import re
import shutil
import subprocess
import sys

import pytest

from snakemake_executor_plugin_gpuslots.gpus.cuda import OLLAMA_VULKAN
from snakemake_executor_plugin_gpuslots.gpus.machine import GPU_VARIABLES
from snakemake_executor_plugin_gpuslots.model.arguments import may_name_gpu_variable

from ..lab import PATIENCE, alive, until
from ..standin import StandIn
from ..users import ALICE, BOB, as_user


def states(lab):
    return [job["state"] for job in lab.submitted()]


def names(lab):
    return [job.name for job in lab.jobs()]


def test_a_loop_becomes_a_sweep_in_order_and_wait_names_what_failed(lab):
    loop = (
        'for n in 1 2 3 4 5; do id=$(gpuslots submit $JOB job$n hold exit=$((n == 3))); echo "id $id"; done'
    )
    assert re.findall(r"id (\d)", lab.start("bash", "-c", loop).succeeds()) == list("12345")
    lab.started(count=2)
    assert states(lab) == ["running"] * 2 + ["waiting"] * 3
    until(lambda: "taken by" in lab.submitted()[4]["reason"])
    for number in range(1, 4):
        lab.release(f"job{number}")
        assert lab.started(count=number + 2).name == f"job{number + 2}"
    lab.release()
    waiter = lab.gpuslots("wait")
    assert "job 3, `" in waiter.refuses("failed with exit code 1", "4 of 5") and waiter.returncode == 1
    assert lab.gpuslots("wait", 3).wait() == 1 and lab.most_on_a_gpu() == 1
    assert lab.submitted()[2].items() >= {"exit_code": 1, "attempts": 1, "directory": str(lab.work)}.items()
    until(lambda: not lab.status()["runs"])


def test_a_job_has_what_it_was_submitted_with_and_nothing_of_the_runners(lab):
    lab.submit("first", env={"ONLY_FIRST": "1"})
    script = 'cat; printf "%s|" "$@" "$PWD" "$A" "${ONLY_FIRST-}" "$(umask)" "$PYTHONUNBUFFERED"; kill 0'
    folder = lab.write("a b/run.sh", f"#!/bin/sh\n{script}").parent
    (folder / "run.sh").chmod(0o755)
    words = ["--gpus", "$(touch x)", "", "caf\udce9"]
    lab.stdout("submit", "--env", "A=b", "./run.sh", *words, cwd=folder, umask=0o027)
    lab.gpuslots("wait", 2).fails()
    log = lab.stdout("logs", 2, errors="surrogateescape")
    assert "|".join([*words, str(folder), "b", "", "0027", "1"]) in log
    assert states(lab) == ["running", "failed"] and lab.submitted()[1]["command"][1:] == words


def test_the_inherited_list_confines_that_job_alone(lab):
    confined = {"CUDA_VISIBLE_DEVICES": "1"}
    submit = lab.gpuslots("submit", lab.job_script, "a", "hold", env=confined, stdout=subprocess.DEVNULL)
    assert "confines this job to GPU 1" in submit.succeeds()
    lab.started("a")
    lab.submit("b")
    assert (lab.started("a").gpus, lab.started("b").gpus) == ("1", "0")


def test_a_job_from_inside_a_lease_has_none_of_it_and_outlives_its_failure(lab):
    lab.gpus.show(3)
    inner = "gpuslots submit --gpus 2 $JOB inner hold; gpuslots wait; exit 1"
    outer = lab.gpuslots(
        "run", "--gpu-mem", "8GB", "--", "sh", "-c", inner, env={"CUDA_VISIBLE_DEVICES": "1,2"}
    )
    outer.refuses("would hold this job's GPUs")
    job = lab.started("inner")
    assert job.gpus == "1,2" and not {"GPUSLOTS_MEM_MB", "TF_FORCE_GPU_ALLOW_GROWTH"} & job.env.keys()


@pytest.mark.parametrize(
    ("arguments", "code", "text"),
    [
        ("submit no-such-program", 127, "not found"),
        ("submit A=1 true", 127, "--env"),
        ("submit env CUDA_VISIBLE_DEVICES=1 true", 2, "--devices"),
        ("submit --gpus 3 true", 2, "Ask for 2 or fewer"),
        ("submit --gpu-mem 99GB true", 2, "Ask for less"),
        ("submit --gpus 0 --gpu-mem 1GB true", 2, "holds GPUs"),
        ("submit --log /proc/x/y true", 2, "cannot write there"),
        ("submit --grace 5 true", 2, "no unit"),
        ("submit", 2, "no command"),
        *((f"{command} 7", 2, "no submitted job '7'") for command in ("wait", "logs", "cancel", "requeue")),
    ],
)
def test_bad_input_is_refused_at_once(lab, arguments, code, text):
    process = lab.gpuslots(*arguments.split())
    process.refuses(text)
    assert process.returncode == code and not (lab.root / "state").exists()


def test_a_loop_asks_the_driver_once_but_other_gpus_and_other_requests_are_refused_at_once(lab, library):
    lab.submit("a")
    until(lambda: lab.submit("b") and "taken by" in (lab.submitted()[-1]["reason"] or ""))
    lab.submit("c")
    imports = lab.gpuslots("submit", "true", env={"PYTHONPROFILEIMPORTTIME": "1"}).succeeds()
    assert "pynvml" not in imports
    lab.gpuslots("submit", "--gpus", 3, "true").refuses("Ask for 2 or fewer")
    other = StandIn(lab.root / "container", shutil.copytree(library, lab.root / "its driver"))
    other.show(3)
    lab.gpuslots("submit", "true", env=other.env).refuses("sees other GPUs")


@pytest.mark.parametrize("command", ["submit --gpus 0 --retries 1 true", "jobs"])
def test_the_commands_that_scripts_call_in_loops_import_nothing_slow(lab, command):
    lab.submit("a", "--gpus", 0)
    lab.started()
    imports = lab.gpuslots(*command.split(), env={"PYTHONPROFILEIMPORTTIME": "1"}).succeeds()
    assert "sqlite3" in imports
    assert not re.findall(r" (msgspec|dataclasses|pathlib|shutil|logging|psutil)$", imports, re.MULTILINE)


def test_the_quick_test_finds_every_variable_that_confines_a_job():
    assert all(map(may_name_gpu_variable, set(GPU_VARIABLES) - {OLLAMA_VULKAN}))


def test_steering_and_a_directory_that_has_gone(lab):
    lab.stdout("limit", 0)
    folder = lab.write("gone/file", "").parent
    for name in "abcd":
        lab.submit(name, job=f"hold seed={name}", cwd=folder if name == "d" else lab.work)
    until(lambda: "paused" in lab.submitted()[0]["reason"])
    (folder / "file").unlink()
    folder.rmdir()
    assert "Dropped 1 waiting job: 2" in lab.stdout("cancel", "seed=b")
    lab.stdout("prioritize", 3)
    assert json.loads(lab.stdout("queue", "--json"))["waiting"][0]["label"] == "job 3 (job.sh)"
    lab.stdout("limit", 1, "--run", "queue")
    running = lab.started("c")
    assert "Ending 1 running job" in lab.stdout("cancel", 3)
    lab.started("a")
    lab.release()
    lab.gpuslots("wait").refuses("its directory", "has gone", "was cancelled")
    assert states(lab) == ["done", "cancelled", "cancelled", "failed"] and not alive(running.pid)
    lab.stdout("requeue", 2)
    lab.gpuslots("wait").succeeds()
    assert names(lab) == ["c", "a", "b"]


def test_retries_requeues_and_the_hook(lab):
    hook = 'echo "$GPUSLOTS_LABEL $GPUSLOTS_EXIT_CODE $GPUSLOTS_LOG" >> told'
    flags = ("--retries", 1, "--on-fail", hook, "--label", "my job", "--log", "logs/my.log")
    lab.submit("a", *flags, job="hold exit=3")
    lab.started()
    follower = lab.gpuslots("logs", "-f", "my job")
    lab.stdout("requeue", 1)
    lab.started(count=2)
    lab.release()
    assert follower.succeeds().count("# exit code") == 3
    assert [job.env["GPUSLOTS_ATTEMPT"] for job in lab.jobs()] == ["1", "2", "3"]
    told = until(lambda: (lab.work / "told").exists() and (lab.work / "told").read_text())
    assert told == f"my job 3 {lab.work}/logs/my.log\n"


def test_each_job_has_its_own_limits(lab):
    lab.hold("colleague", "--devices", 0)
    lab.submit("impatient", "--devices", 0, "--timeout", "0.5s")
    lab.submit("patient", "--devices", 0)
    lab.submit("slow", "--time-limit", "1s")
    lab.gpuslots("wait", 1, 3).refuses("timed out", "time limit")
    assert states(lab) == ["failed", "waiting", "failed"]


def test_auto_learns_from_submitted_jobs(lab):
    lab.gpus.show(1)
    for seed in range(6):
        lab.submit("train", "--jobs-per-gpu", "auto", job=f"mib=2000 util=10 sleep=1 seed={seed}")
    lab.stdout("wait")
    assert lab.most_on_a_gpu() > 1


def test_a_submitted_workflow_leases_its_own_gpus_and_cancel_gives_its_jobs_their_grace(lab):
    lab.write(
        "saves.sh", "trap 'sleep 5; touch saved; exit 1' INT; trap 'touch termed' TERM; $JOB saves hold"
    )
    lab.rules(train=(1, 'gpu=2, gpu_grace="1m"', "; bash saves.sh"))
    lab.stdout("submit", "--gpus", 0, "snakemake", "--executor", "gpuslots", "-j", 1)
    assert lab.started("saves").gpus == "0,1"
    until(lambda: "Also run" in lab.stdout("jobs"))
    lab.stdout("cancel", 1)
    lab.gpuslots("wait").refuses("was cancelled")
    assert (lab.work / "saved").exists() and not (lab.work / "termed").exists()
    assert "1 interrupted" in lab.stdout("logs", 1)


def test_at_most_16_jobs_without_gpus_run_and_they_need_no_gpu(lab):
    lab.gpus.show(0)
    lab.start("sh", "-c", "for n in $(seq 17); do gpuslots submit --gpus 0 $JOB a hold; done").succeeds()
    assert lab.started(count=16).gpus is None
    until(lambda: "at most 16" in (lab.submitted()[16]["reason"] or ""))
    assert len(json.loads(lab.stdout("queue", "--json"))["running"]) == 16


def test_submitted_scripts_wait_for_their_own_jobs_and_not_for_each_other(lab):
    for name in "ab":
        lab.stdout(
            "submit", "--gpus", 0, "sh", "-ec", f"$JOB gate hold; gpuslots submit $JOB {name}; gpuslots wait"
        )
    lab.release()
    lab.stdout("wait", 1, 2)
    assert states(lab) == ["done"] * 4


def test_jobs_fits_80_columns_and_shows_what_tells_jobs_apart(lab):
    lab.stdout("limit", 0)
    common = [f"--option{number}=a-long-value" for number in range(9)]
    for model in ("mlp", "\x1b[2Jvit"):
        lab.stdout("submit", sys.executable, "train.py", *common, "--model", model)
    for seed in "12":
        lab.stdout("submit", "sh", "job.sh", env={"SEED": seed})
    text = lab.stdout("jobs")
    assert max(map(len, text.splitlines())) <= 80 and "\x1b" not in text
    assert "train.py model=mlp" in text and "job.sh SEED=2" in text


def test_colleagues_see_a_label_and_no_argument(lab, by):
    (lab.root / "state/gpuslots").mkdir(parents=True)
    (lab.root / "state/gpuslots").chmod(0o1777)
    for _ in range(3):
        by(ALICE, "submit", "bash", lab.job_script, "a", "hold", "token=hunter2").succeeds()
    lab.started(count=2)
    assert "hunter2" in by(ALICE, "queue").succeeds()
    assert '"label": "job.sh"' in by(BOB, "status", "--json").succeeds()
    assert "no submitted jobs" in by(BOB, "jobs").succeeds()

    def files_with_the_token(uid):
        grep = ["grep", "-rls", "hunter2", lab.root / "state", lab.ledger]
        return subprocess.run(grep, stdout=subprocess.PIPE, **as_user(uid)).stdout

    assert files_with_the_token(ALICE) and not files_with_the_token(BOB)


def test_logs_of_a_workflows_job(lab):
    lab.rules(own=(1, "gpu=1", "hold; echo mine > {log}", 'log: "log.{i}"'), none=(2, "gpu=1", ""))
    run = lab.snakemake()
    lab.started("own")
    until(lambda: lab.gpuslots("logs", "own").wait() == 0)
    follower = lab.gpuslots("logs", "-f", "own")
    lab.release()
    run.succeeds()
    assert follower.succeeds() == "mine\n"
    lab.gpuslots("logs", "none").refuses("2 jobs match")
    lab.gpuslots("logs", "none", "i=1").refuses("no log file", "--gpuslots-log-dir")


def test_doctor_warns_if_logging_out_would_end_the_runner(lab, by, python):
    lab.write("etc/systemd/logind.conf.d/lab.conf", "[Login]\nKillUserProcesses = yes\nKillExcludeUsers=\n")
    script = "mount -t overlay none -o lowerdir=etc:/etc /etc && gpuslots doctor"
    process = lab.start(
        "unshare", "-m", "sh", "-c", script, env={"PATH": os.path.dirname(sys.executable) + ":/usr/bin"}
    )
    process.wait(PATIENCE)
    assert "warning  logout" in process.output and "ok       logout" in lab.stdout("doctor")
