"""A batch says "all is done" only when it is."""

import csv
import io
import json
import os
import re
import signal
import subprocess

import pytest

from ..lab import alive, until
from ..terminal import Terminal
from ..users import ALICE, BOB, as_user
from .test_queue import names


def batch(lab, *flags, **options):
    return lab.gpuslots("batch", "cmds.txt", *flags, **options)


def test_a_crash_before_a_pipe_fails_and_e_holds_unless_the_file_unsets_it(lab):
    lab.write(
        "cmds.txt", "#!/bin/bash\nfalse 2>&1 | tee log\nfalse; $JOB b\nyes | head -1\nset +e\nfalse; $JOB a"
    )
    output = batch(lab).refuses("1 done; 3 failed", "SIGPIPE", "`head`")
    assert names(lab) == ["a"] and "all is done" not in output


def test_j_limits_how_many_lines_run_at_once(lab):
    lab.write("cmds.txt", "$JOB a hold\n$JOB b hold")
    run = batch(lab, "-j", 1)
    lab.started("a")
    run.says("cores or other resources are all in use")
    assert names(lab) == ["a"] and lab.free() == "1"
    lab.release()
    assert "2 done" in run.succeeds()


def test_a_line_shares_a_shell_with_its_prologue(lab):
    lab.write("cmds.txt", "echo $OUT/model > seen\n$JOB a seed=1")
    batch(lab, "--prologue", "false; OUT=wrong").refuses("2 failed")
    batch(lab, "--prologue", "OUT=results").succeeds()
    assert (lab.work / "seen").read_text() == "results/model\n"
    batch(lab, "--prologue", "export CUDA_VISIBLE_DEVICES=0").refuses("the prologue sets")
    lab.gpuslots("batch", "--rerun", "seed=1", "cmds.txt", "--keep-done").succeeds()
    batch(lab, "--rerun", "seed=2").refuses("matches no job")
    assert names(lab) == ["a", "a"] and (lab.work / "seen").read_text() == "results/model\n"


@pytest.mark.parametrize("kind", ["lines", "list"])
def test_after_an_interrupted_force_the_rest_runs(lab, kind):
    lab.gpus.show(1)
    lab.write("cmds.txt", "$JOB a $MORE\n$JOB b")
    lab.write("jobs.json", '{"a": ["a"], "b": ["b"]}')
    lab.write("program", '$JOB $1 $MORE && echo {} > "$3"')
    call = ("batch", "cmds.txt") if kind == "lines" else ("batch", "jobs.json", "--", "sh", "program")
    lab.gpuslots(*call).succeeds()
    forced = lab.gpuslots(*call[:2], "--force", *call[2:], env={"MORE": "hold"})
    lab.started(count=3)
    os.killpg(forced.pid, signal.SIGINT)
    assert forced.wait() == 130
    lab.gpuslots(*call).succeeds()
    assert names(lab) == ["a", "b", "a", "a", "b"]


@pytest.mark.parametrize("calls_again", ["after the end", "while it runs"])
def test_a_line_that_ends_well_after_its_batch_was_killed_is_done(lab, calls_again):
    lab.write("cmds.txt", "$JOB good hold\n$JOB bad hold exit=$CODE")
    first = batch(lab, env={"CODE": "1"})
    lab.started(count=2)
    first.kill()
    if calls_again == "after the end":
        lab.release()
        until(lambda: lab.free() == "0,1")
    second = batch(lab, env={"CODE": "0"})
    if calls_again == "while it runs":
        second.says("an earlier start of it still runs")
        lab.release()
    second.succeeds()
    assert sorted(names(lab)) == ["bad", "bad", "good"]


def test_no_line_starts_twice_from_two_hosts(lab):
    lab.write("cmds.txt", "$JOB a hold")
    first = lab.on_host("ws1", "gpuslots", "batch", "cmds.txt")
    lab.started()
    assert "is on host ws1" in until(lambda: (report := lab.gpuslots("report")).wait() == 0 and report.output)
    first.kill()
    refusal = batch(lab).refuses("on host ws1", "If that host is gone")
    lab.release()
    until(lambda: not alive(lab.started().pid) and not list(lab.root.glob("ledger*/*.lease")))
    os.unlink(lab.work / re.search(r"delete (\S+)", refusal)[1])
    batch(lab).succeeds()
    assert names(lab) == ["a"]


def test_the_file_is_the_same_batch_by_any_path_and_a_line_that_is_added_is_named(lab):
    lab.write("real/cmds.txt", "$JOB a hold\n")
    (lab.work / "cmds.txt").symlink_to("real/cmds.txt")
    run = batch(lab)
    lab.started()
    lab.write("real/cmds.txt", "$JOB a hold\n$JOB b\n")
    assert "--outdir" not in batch(lab).refuses("when it has ended")
    lab.release()
    assert "has 1 new line" in run.succeeds() and "all is done" not in run.output
    lab.gpuslots("batch", lab.work / "real/cmds.txt").succeeds()
    assert names(lab) == ["a", "b"]


def test_sweeps_that_are_piped_in_run_side_by_side_and_a_common_line_runs_once(lab):
    lab.gpus.show(4)
    runs = [lab.gpuslots("batch", "-", stdin=subprocess.PIPE) for _ in "ab"]
    runs[0].says("`gpuslots submit`")
    for run, name in zip(runs, "ab", strict=True):
        run.stdin.write(f"$JOB both hold\n$JOB {name} hold\n".encode())
        run.stdin.close()
    lab.started(count=3)
    lab.release()
    assert all(run.succeeds() for run in runs) and sorted(names(lab)) == ["a", "b", "both"]


def test_a_log_has_every_attempt_and_what_python_printed_before_its_time_limit(lab):
    lab.write("cmds.txt", "python -c 'import time; print(6 * 7); time.sleep(600)'")
    batch(lab, "--retries", 1, "--time-limit", "1.5s").refuses("time limit")
    (log,) = lab.work.glob("batches/*/logs/*")
    assert log.read_text().count("\n42\n") == log.read_text().count("# command: python") == 2


def test_its_user_sees_and_matches_any_option(lab):
    lab.write("cmds.txt", "sh train.sh --model mlp --seed 1\nsh train.sh --model=linear --seed 1 | tee out")
    lab.write("train.sh", "echo $*; $JOB train hold")
    run = batch(lab)
    lab.started(count=2)
    until(lambda: lab.status()["runs"])
    assert "mlp" not in lab.stdout("status", "--json") and "--model mlp" in lab.stdout("queue")
    assert "--model mlp --seed 1\n" in lab.stdout("logs", "model=mlp")
    lab.stdout("cancel", "model=linear")
    lab.release()
    run.refuses("was cancelled")
    rows = {row["wildcards.model"]: row for row in csv.DictReader(io.StringIO(lab.stdout("report", "--csv")))}
    assert rows["mlp"]["command"] == "sh train.sh --model mlp --seed 1" and "model=mlp" in rows["mlp"]["log"]
    assert [row["value"] for row in lab.report("--by", "model")["by"]] == ["linear", "mlp"]


def test_colleagues_see_only_a_tables_small_numbers(lab, by):
    lab.write("runs.csv", "token,flags,lr,fast\nhunter2,x,0.1,False\n").chmod(0o600)
    script = lab.write("program", "$JOB a hold")
    lab.work.chmod(0o777)
    run = lab.gpuslots("batch", "runs.csv", "--", "sh", script, umask=0o022)
    lab.started()
    assert "experiment[token=hunter2, flags=x" in run.output and "--fill" in run.output
    assert lab.status()["devices"][0]["leases"][0]["label"] == "experiment[lr=0.1]"
    lab.release()
    run.succeeds()
    search = f"(find . {lab.ledger}; grep -r hunter2 . {lab.ledger}) 2>/dev/null | grep hunter2"
    assert lab.start("sh", "-c", search, **as_user(BOB)).wait() == 1


def test_each_batch_has_its_own_report_and_its_advice_is_flags(lab):
    lab.write("bad.txt", "$JOB bad exit=1")
    lab.write("cmds.txt", "\n".join(f"$JOB good seed={n} mib=3000 util=10 sleep=0.6" for n in range(3)))
    advised = re.search(r"`gpuslots (report.*?)`", lab.gpuslots("batch", "bad.txt").fails())[1]
    assert " left " not in batch(lab).succeeds().partition("finished")[0]
    assert "$JOB bad exit=1" in lab.stdout(*advised.split())
    assert "--gpus 1 --gpu-mem 3.8GB" in (report := lab.stdout("report")) and "rule " not in report
    batch(lab, "--force", "--gpus", 3).refuses("the jobs of cmds.txt cannot run")
    assert "nothing to do" in batch(lab).succeeds()
    lab.gpuslots("report", "--slurm-profile").refuses("gpuslots recipe")


def test_fill_is_part_of_a_batchs_identity(lab):
    lab.write("runs.csv", "name\nx\n")
    call = ("batch", "runs.csv", "--", "sh", lab.write("program", '$JOB "$1"'), "{name}")
    assert "Add --fill" in lab.gpuslots(*call).succeeds()
    lab.gpuslots(*call[:2], "--fill", *call[2:]).succeeds()
    assert names(lab) == ["{name}", "x"]


def test_a_result_is_removed_before_each_attempt_and_after_a_failure(lab):
    lab.write("jobs.json", '{"a/b": ["exit 1"], "empty": [": > $1"]}')
    lab.write("program", '[ ! -e "$3" ] || touch stale; echo half > "$3"; sh -c "$1" - "$3"')
    lab.gpuslots("batch", "jobs.json", "--retries", 1, "--outdir", "out", "--", "sh", "program").refuses(
        "is missing or empty", "2 failed"
    )
    assert not list(lab.work.glob("out/**/*.json")) and not (lab.work / "stale").exists()


@pytest.mark.parametrize("file", ["cmds.txt", "-"])
def test_detach_checks_the_file_and_then_submits_the_batch(lab, file):
    with open(lab.write("cmds.txt", "cd x\n$JOB a")) as lines:
        lab.gpuslots("batch", file, "--detach", stdin=lines).refuses("line 1")
    with open(lab.write("cmds.txt", "$JOB a hold")) as lines:
        assert lab.stdout("batch", file, "--detach", "--gpus", 2, stdin=lines) == "1\n"
    assert lab.started().gpus == "0,1"
    lab.release()
    lab.stdout("wait")
    assert "all is done" in lab.stdout("logs", 1)


def test_a_recipe_goes_on_where_a_batch_has_stopped(lab):
    lab.write("cmds.txt", "$JOB a\n$JOB $NAME exit=$CODE | cat")
    batch(lab, "--prologue", "NAME=b CODE=1").fails()
    lab.write("Snakefile", lab.stdout("recipe", "commands"))
    config = ("--config", "commands=cmds.txt", "outdir=batches/cmds.txt")
    lab.snakemake(*config, "prologue=NAME=c CODE=1").fails()
    lab.snakemake(*config, "prologue=NAME=d CODE=0").succeeds()
    assert sorted(names(lab)) == ["a", "b", "c", "d"]
    assert "nothing to do" in batch(lab, "--keep-done").succeeds()


def test_it_runs_without_flock_in_its_directory_and_for_a_user_with_no_name_or_home(lab, by):
    no_flock = f"""
        #include <errno.h>
        #include <stdio.h>
        #include <string.h>
        #include <sys/syscall.h>
        #include <unistd.h>
        int flock(int fd, int how) {{
            char link[64], path[4096] = "";
            snprintf(link, sizeof link, "/proc/self/fd/%d", fd);
            if (readlink(link, path, sizeof path - 1) > 0 && strstr(path, "{lab.work}"))
                return errno = ENOSYS, -1;
            return syscall(SYS_flock, fd, how);
        }}
    """
    lab.env |= lab.preload(no_flock)
    del lab.env["HOME"], lab.env["USER"]
    lab.write("cmds.txt", "$JOB a hold").chmod(0o644)
    first = by(ALICE, "batch", "cmds.txt")
    lab.started()
    by(ALICE, "batch", "cmds.txt").refuses("a batch is running")
    lab.release()
    first.succeeds()


def test_term_lets_running_lines_finish_and_a_timeout_ends_the_batch(lab):
    lab.write("cmds.txt", "$JOB a hold\n$JOB b")
    run = batch(lab, "--max-gpus", 1)
    lab.started()
    lab.write("other.txt", "$JOB c")
    lab.gpuslots("batch", "other.txt", "--gpus", 2, "--timeout", "0.2s").refuses("timed out")
    run.terminate()
    until(lambda: not lab.status()["waiting"])
    lab.release()
    assert (
        run.wait() == 1
        and json.loads(lab.stdout("report", "--json", "--run", 1))["rules"][0]["jobs_done"] == 1
    )


@pytest.mark.parametrize("front_end", ["batch", "workflow"])
def test_when_the_terminal_closes_jobs_get_int_and_their_grace(lab, front_end):
    lab.write("saves.sh", "trap 'sleep 4; touch saved.$1; exit 0' INT; $JOB saves hold")
    lab.write("cmds.txt", "bash saves.sh a\nbash saves.sh b")
    lab.rules(a=(1, "gpu=1", "; bash saves.sh a"), b=(1, "", "; bash saves.sh b"))
    terminal = Terminal(lab, "bash", "--norc", "-i")
    workflow = "snakemake --executor gpuslots -j 2 --gpuslots-grace 30s\n"
    terminal.type("gpuslots batch cmds.txt --grace 30s\n" if front_end == "batch" else workflow)
    lab.started("saves", 2)
    os.close(terminal.master)
    until(lambda: lab.report()["state"] != "running")
    assert len(list(lab.work.glob("saved.?"))) == 2
    assert [job["cause"] for job in lab.report()["failed_jobs"]] == ["interrupted"] * 2


@pytest.mark.parametrize("change", ["the variable MODEL", "the prologue", "the list of arguments"])
def test_a_finished_job_counts_only_for_the_same_work(lab, change):
    lab.write("write.sh", 'for last; do :; done; $JOB job; echo result > "$last"')
    lab.write("cmds.txt", "$JOB job model=$MODEL")

    def call(value, *flags):
        lab.write("jobs.json", json.dumps({"a": [value]}))
        arguments = {
            "the variable MODEL": ["cmds.txt", *flags],
            "the prologue": ["cmds.txt", "--prologue", f"MODEL={value}", *flags],
            "the list of arguments": ["jobs.json", *flags, "--", "sh", "write.sh"],
        }
        return lab.gpuslots(
            "batch", *arguments[change], env={"MODEL": value, "UNNAMED": str(len(lab.processes))}
        )

    call("resnet").succeeds()
    assert "nothing to do" in call("resnet").succeeds()
    call("vit").refuses(f"{change} has changed", "--force", "--keep-done")
    assert "nothing to do" in call("vit", "--keep-done").succeeds() and len(lab.jobs()) == 1
    call("vit", "--force").succeeds()
    assert "nothing to do" in call("vit").succeeds() and len(lab.jobs()) == 2
    assert "vit" not in next(lab.work.glob("batches/*/.gpuslots/record.jsonl")).read_text()
