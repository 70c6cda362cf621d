"""`gpuslots report FILE` and `gpuslots report JOB`."""

import json
import os
import shutil
import subprocess

import pytest

from snakemake_executor_plugin_gpuslots.history import file
from snakemake_executor_plugin_gpuslots.history.file import FOLDER, Entry, History
from snakemake_executor_plugin_gpuslots.history.git import Git, checkout_at
from snakemake_executor_plugin_gpuslots.model.job import Notice

from ..lab import alive, until
from ..made_up import QUIET

SNAKEFILE = """
    rule all:
        input: expand("out/{i}.txt", i=range(config.get("jobs", 1)))
    rule train:
        output: "out/{i}.txt"
        resources: gpu=1
        params: token=os.environ.get("TOKEN", "none")
        shell: "bash train.sh {wildcards.i} {params.token} > {output}"
"""


def git(lab, *arguments):
    command = ["git", "-c", "user.name=test", "-c", "user.email=test@example.org", *arguments]
    return subprocess.run(command, cwd=lab.work, check=True, capture_output=True, text=True).stdout.strip()


def commit(lab):
    git(lab, "commit", "-qam", "A change")
    return git(lab, "rev-parse", "HEAD")


@pytest.fixture(autouse=True)
def first_commit(lab):
    lab.write("Snakefile", SNAKEFILE)
    lab.write("train.sh", '$JOB train$1 mib=500 sleep=0.3 $HOLD; echo "the result"\n')
    lab.write("model.py", "layers = 1\n")
    git(lab, "init", "-q")
    git(lab, "add", ".")
    return commit(lab)


def made(lab, *words, **options):
    (job,) = json.loads(lab.stdout("report", "--json", *words, **options))["jobs"]
    return job


@pytest.mark.core
def test_an_output_tells_its_gpu_its_command_and_its_commit(lab, first_commit):
    lab.snakemake(env={"TOKEN": "hunter2-hunter2"}).succeeds()
    job = made(lab, "out/0.txt")
    (gpu,) = job["gpus"]
    assert (job["label"], job["state"], job["host"]) == ("train[i=0]", "done", os.uname().nodename)
    assert job["command"] == "bash train.sh 0 ${TOKEN} > out/0.txt"
    assert (job["commit"], job["uncommitted"], list(job["scripts"])) == (first_commit, None, ["train.sh"])
    assert gpu["uuid"] == lab.jobs()[0].env["GPUSLOTS_UUIDS"] and gpu["name"] and job["driver"]
    assert job["peak_memory_mb"] == 524
    assert made(lab, "train", "i=0") == made(lab, "0.txt", cwd=lab.work / "out") == job
    assert first_commit in lab.stdout("report", "out/0.txt")
    stored = (lab.work / FOLDER / "history.jsonl").read_text()
    assert "hunter2" not in stored and "the result" not in stored
    assert "Nothing to be done" in lab.snakemake(env={"TOKEN": "hunter2-hunter2"}).succeeds()


def test_it_says_so_of_a_file_that_has_changed_or_that_no_job_made(lab):
    lab.snakemake().succeeds()
    assert "changed" not in lab.stdout("report", "out/0.txt")
    lab.write("out/0.txt", "by hand\n")
    assert "out/0.txt has changed since this job made it" in lab.stdout("report", "out/0.txt")
    assert lab.report("out/0.txt")["changed_since"]
    (lab.work / "out/0.txt").unlink()
    assert "no longer exists" in lab.stdout("report", "out/0.txt")
    lab.gpuslots("report", "model.py").refuses("model.py was not made by a job")
    lab.gpuslots("report", "nothing").refuses("neither a file nor a job")
    lab.gpuslots("report", "out/0.txt", "--csv").refuses("only with --json")


def test_a_job_has_the_code_of_its_start_and_the_report_says_which_ran_which(lab, first_commit):
    lab.gpus.show(1)
    for number in range(2):
        lab.stdout("submit", "--env", "HOLD=hold", "--", "bash", "train.sh", number)
    lab.started()
    lab.write("model.py", "layers = 2\n")
    second_commit = commit(lab)
    lab.write("model.py", "layers = 3\n")
    lab.release()
    lab.gpuslots("wait", "1-2").succeeds()
    until(lambda: made(lab, 2)["commit"])
    first, second = made(lab, 1), made(lab, 2)
    assert (first["commit"], first["uncommitted"]) == (first_commit, None)
    assert second["commit"] == second_commit and second["uncommitted"]
    text = " ".join(lab.stdout("report").split())
    assert (
        "ran different code" in text and f"1 job with commit {first_commit[:10]}: train.sh[job id=1" in text
    )


def test_a_resumed_workflow_that_mixes_two_versions_of_a_script_is_told_so_also_without_git(lab):
    shutil.rmtree(lab.work / ".git")
    lab.snakemake("--config", "jobs=2").succeeds()
    assert "different code" not in lab.stdout("report")
    lab.write("train.sh", "echo another result\n")
    lab.snakemake("--config", "jobs=3").succeeds()
    versions = lab.report()["different_code"]
    assert [sorted(own["jobs"]) for own in versions] == [["train[i=0]", "train[i=1]"], ["train[i=2]"]]
    assert made(lab, "out/2.txt")["commit"] is None and "unknown" in lab.stdout("report", "out/2.txt")


@pytest.mark.core
def test_a_rules_script_and_a_file_in_a_directory_output(lab):
    lab.write("make.py", "import os; os.mkdir(snakemake.output[0]); open('model/weights', 'w')")
    lab.write("Snakefile", 'rule make:\n    output: directory("model")\n    script: "make.py"')
    lab.snakemake().succeeds()
    assert list(made(lab, "model/weights")["scripts"]) == ["make.py"]
    assert not lab.report("model/weights")["changed_since"] and not lab.report("model")["changed_since"]


def test_a_batchs_marker_and_a_file_that_its_line_names(lab, first_commit):
    lab.write("lines", "bash train.sh 1 > one.txt\nbash train.sh 2 > two.txt\n")
    lab.gpuslots("batch", "lines", "--outdir", "sweep").succeeds()
    job = made(lab, "two.txt")
    assert "train.sh 2" in job["command"] and job["commit"] == first_commit
    assert job in [made(lab, marker) for marker in (lab.work / "sweep/done").iterdir()]
    lab.gpuslots("report", "model.py").refuses("not made by a job")


def test_a_slow_git_delays_no_job_and_does_not_stay(lab):
    slow = lab.write("bin/git", "#!/bin/sh\necho $$ >> $EVENTS/git; exec sleep 600\n")
    slow.chmod(0o755)
    lab.snakemake(env={"PATH": f"{slow.parent}:{lab.env['PATH']}"}).succeeds()
    assert made(lab, "out/0.txt")["commit"] is None
    pids = [int(pid) for pid in (lab.events / "git").read_text().split()]
    assert pids
    until(lambda: not any(map(alive, pids)))


def test_git_leaves_the_index_alone(lab, first_commit):
    os.utime(lab.work / "model.py", (1, 1))  # An ordinary `git status` would now rewrite the index.
    before = (lab.work / ".git/index").stat()
    lab.snakemake().succeeds()
    assert (lab.work / ".git/index").stat().st_ino == before.st_ino
    assert made(lab, "out/0.txt")["commit"] == first_commit


def test_a_change_that_may_have_come_after_the_start_is_never_put_down_to_the_job(lab):
    asker = Git()
    repository = asker.repository_of(str(lab.work))
    before = asker.look_at(repository)
    changed = lab.write("model.py", "layers = 2\n").stat().st_ctime
    after = asker.look_at(repository)
    assert checkout_at(changed + 1, before, after) == after.checkout != before.checkout
    assert checkout_at(changed - 0.001, before, after) == before.checkout
    assert checkout_at(changed - 0.001, before._replace(began=0), after) is None
    assert checkout_at(changed - 0.001, None, after) is None


def test_a_rotated_history_still_tells_of_a_result_but_a_new_run_does_not_read_it(lab, first_commit):
    lab.snakemake().succeeds()
    history = History(lab.work / FOLDER, QUIET)
    for _ in range(3):
        history.append(Entry("filler", notice=Notice(0, "x" * file.MAX_BYTES)))
        history.append(Entry("filler", end=1))
    assert history.runs(0) == []
    assert made(lab, "out/0.txt")["commit"] == first_commit
