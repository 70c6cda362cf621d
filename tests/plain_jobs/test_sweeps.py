"""Looking after many submitted jobs: their logs, their report, and cleaning up."""

import json

from ..lab import until
from .test_queue import names, states
from .test_store import change, folder


def files_with(lab, word):
    paths = (path for path in folder(lab).rglob("*") if path.is_file())
    return {path.name for path in paths if word.encode() in path.read_bytes()}


def test_logs_prints_the_last_lines_of_several_jobs(lab):
    for code in "011":
        lab.stdout("submit", "sh", "-c", f"seq 100; exit {code}")
    lab.gpuslots("wait").fails()
    assert lab.stdout("logs", "-n", 3, 1).startswith("100\n# exit code: 0\n")
    assert lab.stdout("logs", "-n", 999, 1) == lab.stdout("logs", 1)
    headings = "==> job 2 (sh) <==\n==> job 3 (sh) <==\n"
    assert lab.stdout("logs", "-n", 0, "--failed") == lab.stdout("logs", "-n", 0, "2-3") == headings


def test_clean_leaves_no_trace_of_this_directorys_ended_jobs_and_touches_nothing_else(lab):
    other = lab.write("../other/file", "").parent
    lab.stdout("submit", "sh", "-c", "echo hunter2; exit 1", env={"KEY": "hunter2"})
    lab.stdout("submit", "--log", "mine.log", "echo", "hunter2")
    lab.stdout("submit", "echo", "elsewhere", cwd=other)
    lab.submit("running")
    lab.gpuslots("wait", "1-3").fails()
    assert files_with(lab, "hunter2") >= {"jobs.sqlite", "history.jsonl", "runner.log", "1.log"}
    assert "Would remove 2 jobs and 1 log: 1-2." in lab.stdout("clean", "--dry-run")
    assert "no ended job" in lab.stdout("clean", "--older-than", "1h")
    assert "Removed 2 jobs and 1 log: 1-2." in lab.stdout("clean")
    assert states(lab) == ["done", "running"] and "hunter2" in (lab.work / "mine.log").read_text()
    lab.release()
    lab.stdout("wait")
    until(lambda: not lab.status()["runs"])
    assert not files_with(lab, "hunter2") and "history.jsonl" in files_with(lab, "elsewhere")
    assert "Removed 2 jobs" in lab.stdout("clean", "--run", "queue")
    assert lab.submit("new") == "5"


def test_clean_keeps_a_failed_job_that_another_may_still_run_after(lab):
    lab.stdout("submit", "--after", lab.stdout("submit", "false").strip(), "true")
    lab.gpuslots("wait").fails()
    change(lab, "UPDATE jobs SET ended = ended - 31 * 86400 WHERE id = 1")
    assert "Kept 1 job that others still need: 1." in lab.stdout("clean", "--older-than", "30d")
    lab.gpuslots("requeue", 2).refuses("needs a job that has not succeeded")


def test_a_waiting_job_waits_again_for_one_that_is_requeued_and_a_chain_moves_up_whole(lab):
    lab.gpus.show(1)
    lab.stdout("wait", lab.submit("a", job=""))
    lab.stdout("limit", 0)
    lab.submit("other", job="")
    for name, after in (("b", 1), ("c", 3), ("d", 4)):
        lab.submit(name, "--after", after, job="")
    lab.stdout("requeue", 1)
    assert lab.submitted()[2]["reason"] == "it runs after job 1"
    lab.stdout("prioritize", 5)
    lab.stdout("limit", "all")
    lab.stdout("wait")
    assert names(lab) == ["a", "a", "b", "c", "d", "other"]


def test_the_report_covers_this_directorys_jobs_across_runners(lab):
    other = lab.write("../other/file", "").parent
    lab.submit("same", job="mib=1000")
    lab.submit("elsewhere", job="", cwd=other)
    until(lambda: states(lab) == ["done"] * 2 and not lab.status()["runs"])
    lab.submit("same", job="mib=1000")
    lab.stdout("submit", "--label", "bug", "sh", "-c", "echo KeyError; exit 1")
    lab.gpuslots("wait").fails()
    lab.submit("strays", job=f"hold mib=1000 on={lab.gpus.uuid(1)}")
    until(lambda: lab.report()["notices"])
    lab.release()
    lab.stdout("wait")
    report = lab.report()
    assert {rule["name"]: rule["jobs_done"] for rule in report["rules"]} == {"job.sh": 3, "bug": 0}
    assert "job 5" in report["notices"][0]["text"] and "| KeyError" in lab.stdout("report", "--failed")
    assert "4 jobs: 3 done; 1 failed" in lab.stdout("report")
    assert json.loads(lab.stdout("report", "--json", cwd=other))["notices"] == []
    assert "gpuslots report" not in (folder(lab) / "runner.log").read_text()


def test_no_command_prints_a_variables_value_unless_it_is_a_short_number(lab):
    lab.stdout("limit", 0)
    for number in "23":
        secret = f"hunter{number}"
        lab.stdout("submit", "echo", "hi", env={"HF_TOKEN": secret})
        lab.stdout("submit", "--env", f"HF_TOKEN={secret}", "--env", f"SEED={number}", "false")
        lab.stdout("submit", "env", f"HF_TOKEN={secret}", "false")
        lab.stdout("submit", "sh", "-c", f"HDR='Bearer {secret}' false")
    listed = lab.stdout("jobs")
    assert "echo hi HF_TOKEN=..." in listed and "SEED=3" in listed
    printed = [listed, lab.stdout("queue"), lab.stdout("queue", "--json"), lab.stdout("limit", "all")]
    printed += [lab.gpuslots("wait").fails(), lab.stdout("logs", "1-8"), lab.stdout("report", "--csv")]
    assert "hunter" not in "".join(printed) and files_with(lab, "hunter") == {"jobs.sqlite"}
