"""What a run learns of each job: its place in the order, its memory, its neighbours and the time left."""

import json
import os
import re

import pytest

from ..lab import until

AUTO = ("--gpuslots-jobs-per-gpu", "auto")
# With equal times, noise would decide the order, and a large job could come between any two small ones.
MODELS = """
MIB = {{"small": 1600, "it's large": 20000}}
SECONDS = {{"small": 1, "it's large": 0.4}}
rule all:
    input: expand("{{model}}.{{seed}}", model=MIB, seed=range({seeds}))
rule train:
    output: touch("{{model}}.{{seed}}")
    params:
        mib=lambda wildcards: MIB[wildcards.model],
        seconds=lambda wildcards: SECONDS[wildcards.model],
        name=lambda wildcards: wildcards.model[-5:],
    resources: {resources}
    shell: "$JOB {{params.name}} mib={{params.mib}} util=10 sleep={{params.seconds}}"
"""


def test_larger_inputs_start_first_unless_priority_says_otherwise(lab):
    lab.gpus.show(1)
    for number, size in enumerate([10**6, 10**9, 10**7, 10**8]):
        os.truncate(lab.write(f"in.{number}", ""), size)
    lab.rules(
        train=(4, "gpu=1", "sleep={params}", 'input: "in.{i}"', "params: lambda w: w.i == '1' and 0.5 or 0"),
        urgent=(1, "gpu=1", "", "priority: 1"),
    )
    lab.snakemake().succeeds()
    assert [job.name for job in lab.jobs()][:3] == ["urgent0", "train1", "train3"]


def test_folders_have_no_size_and_a_sample_stands_for_many_files(lab):
    for number in range(100):
        os.truncate(lab.write(f"parts/{number}", ""), 1000)
    lab.rules(
        whole=(1, "gpu=1", "", 'input: "parts"'),
        many=(1, "gpu=1", "", 'input: expand("parts/{n}", n=range(100))'),
    )
    lab.snakemake().succeeds()
    (history,) = (lab.work / ".snakemake/gpuslots").glob("*.jsonl")
    jobs = [line["job"] for line in map(json.loads, history.read_text().splitlines()) if line.get("job")]
    assert {job["rule"]: job.get("input_bytes") for job in jobs} == {"whole": None, "many": 100_000}


def test_each_setting_starts_before_any_is_repeated(lab):
    lab.gpus.show(4)
    lab.write(
        "Snakefile",
        """
        rule all:
            input: expand("{model}.{seed}", model=list("abc"), seed=range(2))
        rule train:
            output: touch("{model}.{seed}")
            resources: gpu=1
            shell: "$JOB {wildcards.model} hold"
        """,
    )
    lab.snakemake()
    lab.started(count=4)
    assert {job.name for job in lab.jobs()} == set("abc")


def test_auto_books_each_model_its_own_memory_and_the_report_has_a_lambda_to_paste(lab):
    lab.gpus.show(1)
    lab.write("Snakefile", MODELS.format(seeds=5, resources="gpu=1"))
    lab.snakemake(*AUTO).succeeds()
    assert lab.most_on_a_gpu("small") > 1 and lab.most_on_a_gpu("large") == 1
    for name, least, most in (("small", 1678, 2500), ("large", 20972, 25770)):
        shares = [int(job.env.get("GPUSLOTS_MEM_MB", least)) for job in lab.jobs(name)]
        assert least <= min(shares) <= max(shares) <= most

    report = lab.report("--by", "model")
    assert {row["value"]: row["peak_memory_mb"] for row in report["by"]} == {
        "small": 1678,
        "it's large": 20972,
    }
    assert re.search(r"train +small +5 +0 .* 1\.6 GiB", lab.stdout("report", "--by", "model"))
    lab.gpuslots("report", "--by", "modle").refuses("Choose among model, seed")
    line = report["rules"][0]["resources"].removeprefix("resources: ")
    assert "lambda wildcards" in line
    lab.write("Snakefile", MODELS.format(seeds=7, resources=line))
    lab.snakemake().succeeds()
    assert lab.jobs("small")[-1].env["GPUSLOTS_MEM_MB"] == "2200"
    assert lab.report()["rules"][0]["resources"] == f"resources: {line}"


def test_a_guess_is_never_more_than_the_gpu_has(lab):
    lab.gpus.show(1)
    lab.rules(train=(1, "gpu=1", "mib=23500 util=10 sleep=0.6"))
    for _ in range(2):
        lab.snakemake(*AUTO, "--forceall").succeeds()
    assert 24642 < int(lab.jobs()[1].env["GPUSLOTS_MEM_MB"]) <= 24576 * 2**20 / 1e6


def test_auto_stops_sharing_where_jobs_slow_each_other_and_remembers_it(lab):
    lab.gpus.show(1)
    lab.rules(train=(7, "gpu=1", "mib=1000 util=10 work=700 contention=3"))
    lab.snakemake(*AUTO).succeeds()
    assert [sum(map(job.overlaps, lab.jobs())) for job in lab.jobs()] == [1, 1, 1, 2, 2, 1, 1]
    lab.snakemake(*AUTO, "--force", "train.0", "train.1").succeeds()
    assert not lab.jobs()[-1].overlaps(lab.jobs()[-2])
    assert "run alone, since they slow each other" in lab.report()["rules"][0]["sharing"]
    assert "so sharing would gain nothing" in lab.report("--run", "1")["rules"][0]["advice"]


def test_status_the_run_and_the_report_tell_the_time_left_or_that_it_is_unknown(lab):
    lab.rules(train=(6, "gpu=1", "hold"))
    run = lab.snakemake()
    lab.started(count=2)
    state = until(lambda: (found := lab.status())["runs"] and found["runs"][0]["jobs_running"] and found)
    (listed,) = state["runs"]
    expected = {"pid": run.pid, "name": "work", "jobs_done": 0, "jobs_running": 2, "jobs_total": 6}
    assert listed.items() >= {**expected, "seconds_left": None, "limit": None}.items()
    assert state["devices"][0]["leases"][0].items() >= {"seconds_left": None, "run": listed["id"]}.items()
    assert "the time left is unknown until more is known of rule train" in lab.stdout(
        "report", env={"COLUMNS": "200"}
    )

    lab.release("train0")
    run.says(" left (until ")
    assert until(lambda: (listed := lab.status()["runs"][0])["jobs_done"] == 1 and listed["seconds_left"] > 0)
    assert "1 of 6 jobs done; about" in lab.stdout("report") and lab.report()["seconds_left"] > 0
    assert re.search(r"\(work\): 1 of 6 done, about \d+ s left", lab.stdout("status"))
    lab.release()
    assert run.succeeds().count(" left (until ") == 1 and not lab.status()["runs"]


@pytest.mark.parametrize(("flags", "hours"), [((), 3), (("--gpuslots-max-gpus", "1"), 5)])
def test_declared_runtimes_give_the_time_left_at_once(lab, flags, hours):
    lab.rules(train=(5, 'gpu=1, runtime="1h"', "hold"), plot=(1, "", "", 'input: "train.0"'))
    run = lab.snakemake(*flags)
    run.says("plus the unknown time of rule plot")
    lab.started()
    state = lab.status()
    assert state["runs"][0]["seconds_left"] == pytest.approx(hours * 3600, abs=150)
    assert state["devices"][0]["leases"][0]["seconds_left"] == pytest.approx(3600, abs=150)
