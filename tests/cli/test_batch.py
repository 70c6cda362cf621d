"""`gpuslots batch` and `gpuslots recipe`."""

import json
import os
import signal
import subprocess

import pytest

from snakemake_executor_plugin_gpuslots.recipes import SNAKEFILES

from ..lab import REPO, alive, until


def names(lab):
    return [job.name for job in lab.jobs()]


@pytest.mark.core
def test_lines_run_in_order_and_a_second_call_runs_only_what_is_new_or_failed(lab):
    lab.gpus.show(1)
    lab.write("profiles/default/config.yaml", "executor: none-such")
    tricky = """echo {a} '{"b": "$c"}' "it's" $UNSET | sed -n 1p > tricky; $JOB \\\n  a"""
    lines = ["# a sweep", tricky, "", "$JOB b sleep=1", "echo why; $JOB c; test -e mended", "$JOB b sleep=1"]
    (lab.work / "cmds.txt").write_bytes(b"\xef\xbb\xbf" + "\r\n".join(lines).encode())
    run = lab.gpuslots("batch", "cmds.txt")
    assert run.wait() == 1 and names(lab) == ["a", "b", "c", "b"], run.output
    assert (lab.work / "tricky").read_text() == """{a} {"b": "$c"} it's\n"""
    assert "of 4 jobs done; about" in run.output
    assert all(line.startswith("gpuslots: ") for line in run.output.splitlines())
    last = run.output.splitlines()[-1]
    assert "test -e mended` failed with exit code 1" in last
    assert (lab.work / last.split()[-1]).read_text().count("\nwhy\n") == 1
    assert lab.report()["rules"][0]["jobs_done"] == 3

    lab.write("mended", "")
    lab.write("cmds.txt", "\n".join(["$JOB new", *reversed(lines), "$JOB b sleep=1  "]))
    assert lab.stdout("batch", "cmds.txt", "--dry-run").splitlines() == ["$JOB new", lines[4], lines[3]]
    lab.gpuslots("batch", "cmds.txt").succeeds()
    assert sorted(names(lab)[4:]) == ["b", "c", "new"]
    assert "nothing to do" in lab.gpuslots("batch", "cmds.txt").succeeds()


def test_it_takes_requests_retries_and_settings(lab):
    lab.gpus.show(3)
    lab.write("cmds.txt", "$JOB a; test -e again || { touch again; false; }")
    flags = ("--gpus", "2", "--gpu-mem", "8GB", "--threads", "3", "--retries", "1", "--devices", "2,1")
    lab.gpuslots("batch", *flags, "cmds.txt", "--log-dir", "my logs").succeeds()
    first, _ = lab.jobs()
    assert (first.gpus, first.env["GPUSLOTS_MEM_MB"], first.env["OMP_NUM_THREADS"]) == ("2,1", "8000", "3")
    assert len(list(lab.work.glob("my logs/*.log"))) == 1
    lab.gpuslots("batch", "cmds.txt", "--force", "--gpus", "all", "--prologue", "export A=1").succeeds()
    assert (lab.jobs()[2].gpus, lab.jobs()[2].env["A"]) == ("0,1,2", "1")


def test_a_table_and_a_job_list_run_at_once_and_can_be_steered(lab):
    lab.gpus.show(4)
    lab.write("runs.csv", "model;lr\nname;1/s\nvit;0.1\nresnet;0.2\n")
    lab.write("jobs.JSON", json.dumps({"small": ["a; b", 1]}))
    script = lab.write("program", 'echo "$@" >> calls; $JOB job hold; [ "$3" != --out ] || echo {} > "$4"')
    table = lab.gpuslots("batch", "runs.csv", "--", "sh", script)
    listed = lab.gpuslots("batch", "jobs.JSON", "--", "sh", script)
    lab.started(count=4)
    until(lambda: len(lab.status()["runs"]) == 2)
    assert "line 2 runs as an experiment, but '1/s' looks like a unit" in table.output
    lab.gpuslots("batch", "runs.csv", "--", "sh", script).refuses("a batch is running")
    assert "experiment[model=vit, lr=0.1]" in lab.stdout("queue", "--run", table.pid)
    lab.stdout("cancel", "model=name", "--run", table.pid)
    lab.release()
    listed.succeeds()
    assert table.wait() == 1 and "--model name --lr 1/s` was cancelled" in table.output
    calls = sorted((lab.work / "calls").read_text().splitlines())
    assert calls[1:3] == ["--model resnet --lr 0.2", "--model vit --lr 0.1"]
    assert calls[3].startswith("a; b 1 --out ") and (lab.work / calls[3].split()[-1]).read_text() == "{}\n"


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGKILL])
def test_it_resumes_after_it_was_stopped_and_tells_colleagues_no_argument(lab, number):
    lab.gpus.show(1)
    lab.write("cmds.txt", "$JOB a\nKEY=hunter2 $JOB b hold token=hunter2 seed=3\n")
    run = lab.gpuslots("batch", "cmds.txt")
    job = lab.started("b")
    until(lambda: [listed for listed in lab.status()["runs"] if listed["jobs_done"]])
    assert "seed=3" in (status := lab.stdout("status", "--json")) and "hunter2" not in status
    os.killpg(run.pid, number)
    assert run.wait() == {signal.SIGINT: 130, signal.SIGKILL: -9}[number]
    until(lambda: not alive(job.pid))
    lab.release()
    lab.gpuslots("batch", "cmds.txt").succeeds()
    assert names(lab) == ["a", "b", "b"]


def test_the_lines_may_come_through_a_pipe(lab):
    run = lab.gpuslots("batch", "-", stdin=subprocess.PIPE)
    run.communicate(b"$JOB a\n$JOB b\n")
    run.succeeds()
    assert sorted(names(lab)) == ["a", "b"]


@pytest.mark.parametrize(
    ("name", "text", "more", "said"),
    [
        ("c.txt", "# nothing\n", [], "holds no command"),
        ("c.txt", "true\nA=1 CUDA_VISIBLE_DEVICES=1 python x.py", [], "line 2 sets CUDA_VISIBLE_DEVICES"),
        ("c.txt", "screen -dm python x.py", [], "line 1 hands its work to a server"),
        ("c.txt", "for s in 1 2; do\n  python x.py $s\ndone", [], "line 1 is no whole command"),
        ("c.txt", "true", ["--gpus", "3"], "may use only 2"),
        ("c.txt", "true", ["--gpu-mem", "8"], "Write 8GB"),
        ("c.txt", "true", ["--retry", "1"], "Did you mean --retries?"),
        ("r.csv", "a\n1", [], "batch r.csv -- python train.py"),
        ("r.csv", "a\n1", ["true"], "put -- before a command"),
        ("r.csv", "1,2\n3,4", ["--", "true"], "--columns a,b"),
    ],
)
def test_bad_input_is_refused_before_anything_runs(lab, name, text, more, said):
    lab.write(name, text)
    run = lab.gpuslots("batch", name, *more)
    assert "starts on" not in run.refuses(said) and run.returncode == 2


def test_recipes_are_listed_and_printed_from_one_copy(lab):
    listed = lab.stdout("recipe")
    for name, path in SNAKEFILES.items():
        assert name in listed and path.samefile(REPO / f"example_workflow/recipes/{name}.smk")
    assert lab.stdout("recipe", "Task-Array") == SNAKEFILES["task_array"].read_text()
    lab.gpuslots("recipe", "../cli").refuses("task_array")


def test_auto_and_the_report_know_a_tables_columns(lab):
    lab.gpus.show(1)
    lab.write("runs.csv", "\n".join(["mib,seed", "20000,1", *(f"2000,{seed}" for seed in range(1, 7))]))
    script = lab.write("program", "exec $JOB $2 mib=$2 util=10 sleep=1.5")
    lab.gpuslots("batch", "runs.csv", "--jobs-per-gpu", "auto", "--", "sh", script).succeeds()
    assert lab.most_on_a_gpu("2000") > 1
    assert [(row["value"], row["jobs_done"]) for row in lab.report("--by", "mib")["by"]] == [
        ("2000", 6),
        ("20000", 1),
    ]


def test_rows_of_like_length_start_in_the_files_order(lab):
    lab.gpus.show(1)
    rows = [(model, seed) for model in "cab" for seed in "312"]
    lab.write("runs.csv", "\n".join(["model,seed", *map(",".join, rows)]))
    lab.gpuslots("batch", "runs.csv", "--", "sh", lab.write("program", "$JOB $2$4 sleep=0.0$4")).succeeds()
    assert names(lab) == list(map("".join, rows))
