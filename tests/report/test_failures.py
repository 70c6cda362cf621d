"""Why jobs failed, earlier runs, and the table of jobs."""

import csv
import html
import io

import pytest

from snakemake_executor_plugin_gpuslots.history.file import FOLDER, Entry, History
from snakemake_executor_plugin_gpuslots.model.job import Outcome

from ..made_up import QUIET

OOM = "torch.OutOfMemoryError: CUDA out of memory."


@pytest.mark.core
def test_with_no_flag_and_no_log_each_failure_has_its_cause_and_last_lines(lab):
    lab.write(
        "noisy.sh",
        r"seq 100000; printf '1%%\r100%%\n\033[31mboom\033[0m \033]0;<img src=x>\a\377\n' >&2; exit 3",
    )
    lab.rules(
        noisy=(1, "gpu=1", "; sh noisy.sh"),
        crash=(1, "gpu=1", "; kill -SEGV $$"),
        killed=(1, "gpu=1", "; sh -c 'kill -9 $$'; true"),
        logged=(1, "gpu=1", f"; echo {OOM} > {{log}}; exit 1", 'log: "my.{i}.log"'),
        cpu=(1, "", "exit=4"),
    )
    assert "`gpuslots report --failed`" in lab.snakemake("--keep-going").fails()
    failed = {job["rule"]: job for job in lab.report()["failed_jobs"]}
    assert {rule: (job["cause"], job["exit_code"]) for rule, job in failed.items()} == {
        "noisy": ("error", 3),
        "crash": ("signal", 139),
        "killed": ("signal", 137),
        "logged": ("out_of_memory", 1),
        "cpu": ("error", 4),
    }
    noisy = failed["noisy"]
    assert noisy["wildcards"] == {"i": "0"} and len(noisy["gpus"]) == 1 and noisy["log"] is None
    assert "100000\n100%\nboom " in noisy["last_lines"] and len(noisy["last_lines"]) <= 4000
    assert (failed["logged"]["log"], failed["logged"]["last_lines"]) == ("my.0.log", OOM)

    text = lab.stdout("report", "--failed")
    expected = [
        "noisy[i=0] failed with exit code 3",
        "killed by SIGSEGV",
        "its RAM",
        "Log: my.0.log",
        "on GPU",
    ]
    assert [part for part in expected if part not in text] == [] and "\x1b" not in text
    lab.gpuslots("report", "--html", "page.html").succeeds()
    page = (lab.work / "page.html").read_text()
    assert "<img" not in page and "\x1b" not in page and "\\x1b]0;<img src=x>" in html.unescape(page)


def test_a_job_that_leaves_out_its_output_or_never_starts_is_explained_too(lab):
    lab.hold("colleague", "--devices", 0)
    lab.write(
        "Snakefile",
        """
        rule lazy:
            output: "missing"
            resources: gpu=1
            shell: "echo all is well"
        rule pinned:
            resources: gpu=1, gpu_devices=0
            shell: "true"
        """,
    )
    output = lab.snakemake("lazy", "pinned", "-k", "--latency-wait", 0, "--gpuslots-timeout", "0.5s").fails()
    failed = {job["rule"]: job for job in lab.report()["failed_jobs"]}
    assert "missing output" in failed["lazy"]["note"] and failed["lazy"]["last_lines"] == "all is well"
    assert "timed out" in failed["pinned"]["note"] and ": 2 failed." in output
    assert lab.report()["never_started"]["wait_seconds"]["others"] >= 0.5


def test_the_advice_knows_of_a_job_that_ran_out_on_a_whole_gpu(lab):
    lab.rules(train=(4, "gpu=1", f"mib=1024 sleep=0.5; [ {{wildcards.i}} != 3 ] || (echo {OOM}; exit 1)"))
    lab.snakemake("--keep-going").fails()
    (rule,) = lab.report()["rules"]
    assert rule["resources"] is None and "train[i=3] ran out of memory" in rule["advice"]


def test_jobs_are_counted_once_and_a_rerun_does_not_hide_the_run_before(lab):
    twice = "; [ {wildcards.i} -ge 2 -o -e tried{wildcards.i} ] || (touch tried{wildcards.i}; exit 1)"
    lab.rules(train=(6, "gpu=1", twice, "retries: 1"))
    assert "6 GPU jobs in" in (output := lab.snakemake().succeeds())
    assert "6 done, 2 of them on a second try." in output and "2 of them on a second" in lab.stdout("report")
    lab.snakemake("--force", "train.5").succeeds()

    (rule,), first = lab.report("--run", 1)["rules"], lab.report("--run", 1)
    assert [rule[key] for key in ("jobs", "failures", "jobs_done", "jobs_failed")] == [8, 2, 6, 0]
    assert not first["failed_jobs"] and len(first["retried_attempts"]) == 2
    assert lab.report()["rules"][0]["jobs"] == 1 and "--runs" in lab.stdout("report")
    listed = lab.stdout("report", "--runs", env={"COLUMNS": "120"}).splitlines()
    assert [line.split()[0] for line in listed if " done" in line] == ["1", "2"]
    lab.gpuslots("report", "--run", 3).refuses("--run '3'", "from 1 to 2")
    rows = list(csv.DictReader(io.StringIO(lab.stdout("report", "--run", 1, "--csv"))))
    assert sorted((row["wildcards.i"], row["attempts"]) for row in rows) == list(
        zip("012345", "221111", strict=True)
    )


def test_no_cell_of_the_csv_can_be_a_formula(lab):
    values = ["=1+1", "+A1", "-A1", "@SUM(A1)", " =A1", "\t=A1", "a;=A1", "a\n=A1", "-0.5", "a,b"]
    History(lab.work / FOLDER, QUIET).append(
        *(Entry("r", job=Outcome("r", {"x": x}, 0, ["0", "1"])) for x in values)
    )
    rows = list(csv.DictReader(io.StringIO(lab.stdout("report", "--csv"))))
    assert [row["wildcards.x"] for row in rows] == [
        *("'=1+1", "'+A1", "'-A1", "'@SUM(A1)", "' =A1", "\\t=A1", "a;'=A1", "a\\n=A1", "-0.5", "a,b")
    ]
