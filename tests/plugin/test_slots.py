"""Sharing, limits and logs within one run."""

from itertools import pairwise

import pytest

from snakemake_executor_plugin_gpuslots.processes.output import log_name


@pytest.mark.core
def test_idle_gpus_go_first_and_an_exclusive_rule_has_no_neighbour(lab):
    lab.rules(small=(6, "gpu=1", "hold", "priority: 1"), whole=(1, "gpu=1, jobs_per_gpu=1", "sleep=0.1"))
    lab.write(
        "profile/config.yaml", "gpuslots-jobs-per-gpu: 2\ngpuslots-devices: 1,0\ngpuslots-hide-gpus: true\n"
    )
    run = lab.snakemake("--profile", "profile")
    lab.started(count=4)
    places = {job.name: (job.gpus, job.env["GPUSLOTS_SLOT"]) for job in lab.jobs()}
    assert sorted(places.values()) == [("0", "0"), ("0", "1"), ("1", "0"), ("1", "1")]
    assert len({job.env["MASTER_PORT"] for job in lab.jobs()}) == 4
    lab.release()
    run.succeeds()
    (whole,) = lab.jobs("whole")
    assert lab.most_on_a_gpu() == 2
    assert not any(job.gpus == whole.gpus and job.overlaps(whole) for job in lab.jobs("small"))


@pytest.mark.core
def test_cpu_jobs_pass_jobs_that_wait_for_a_gpu(lab):
    lab.gpus.show(1)
    lab.rules(train=(6, "gpu=1", "hold", "priority: 1"), other=(5, "", ""))
    run = lab.snakemake(jobs=2)
    lab.started("other", 5)
    lab.started("train")
    assert len(lab.jobs("train")) == 1
    lab.release()
    run.succeeds()


def test_spellings_fractions_and_device_pools_reach_the_job(lab):
    lab.gpus.show(4)
    lab.rules(
        quarter=(4, 'gpu="0.25", gpu_devices="3"', "hold"),
        slurm=(1, """slurm_extra="'--gres=gpu:tesla:2'", slurm_partition="gpu", gpus=1""", "hold"),
        moved=(1, "gpus=4, gpu_memory=9, tasks_per_gpu=1", "hold"),
    )
    run = lab.snakemake("--set-resources", "moved:gpu=1", "moved:gpu_devices='2,3'")
    lab.started(count=6)
    lab.release()
    assert run.succeeds().count("no GPU here is a 'tesla'") == 1
    assert (
        run.output.count("Did you mean")
        == run.output.count("'gpu_memory', which we ignore. Did you mean 'gpu_mem'")
        == 1
    )
    assert [job.gpus for job in lab.jobs("quarter")] == ["3"] * 4
    assert (lab.jobs("slurm")[0].gpus, lab.jobs("moved")[0].gpus) == ("0,1", "2")


def test_max_gpus_takes_whichever_gpus_are_free(lab):
    lab.gpus.show(4)
    lab.hold("colleague")
    lab.rules(train=(5, "gpu=1", "hold"))
    run = lab.snakemake("--gpuslots-max-gpus", 2)
    run.says("may hold only 2")
    lab.started("train", 2)
    lab.release(*(f"train{i}" for i in range(5)))
    run.succeeds()
    assert {job.gpus for job in lab.jobs("train")} == {"1", "2"}


def test_starts_on_one_gpu_are_staggered(lab):
    lab.gpus.show(1)
    lab.rules(train=(3, "gpu=1", "hold"))
    run = lab.snakemake("--gpuslots-jobs-per-gpu", 3, "--gpuslots-stagger", "1s")
    lab.started(count=3)
    lab.release()
    assert "staggered" in run.succeeds()
    # The jobs note their starts themselves, a moment after they are launched.
    assert all(b.start - a.start > 0.7 for a, b in pairwise(lab.jobs()))


@pytest.mark.core
def test_each_gpu_job_has_a_log_and_wildcards_stay_text(lab):
    lab.write(
        "Snakefile",
        """
        rule all:
            input: "out/a/b $(touch x)\\x1b[31m.txt", "out/fails.txt"
        rule train:
            output: "out/{name}.txt"
            resources: gpu=1
            shell:
                "echo to-stdout; printf to-stderr > /dev/stderr; touch {output:q}; "
                "[ {wildcards.name:q} != fails ]"
        """,
    )
    output = lab.snakemake("--gpuslots-log-dir", "logs/gpu", "--keep-going").fails()
    good, bad = sorted((lab.work / "logs/gpu").iterdir())
    assert good.name == "train.name=a%2Fb%20%24%28touch%20x%29%1B%5B31m.log" and not (lab.work / "x").exists()
    lines = good.read_text().splitlines()
    assert [line.split(":")[0] for line in lines] == [
        *("# time", "# rule", "# wildcards", "# cards", "# command"),
        *("to-stdout", "to-stderr", "# exit code", "# seconds"),
    ]
    assert lines[2] == "# wildcards: name=a/b $(touch x)\\x1b[31m" and lines[-2] == "# exit code: 0"
    assert "# exit code: 1" in bad.read_text() and f"is in logs/gpu/{bad.name}" in output
    assert not any("\x1b" in line for line in output.splitlines() if line.startswith("gpuslots:"))


def test_log_names_are_short_and_distinct():
    names = [
        log_name("r", wildcards)
        for wildcards in ({}, {"a": "x" * 999}, {"a": "x" * 998}, {"a": "1,b=2"}, {"a": "1", "b": "2"})
    ]
    assert len(set(names)) == 5 and max(map(len, names)) < 255


def test_a_multi_gpu_job_is_not_starved_by_its_own_runs_stream(lab):
    lab.gpus.show(4)
    path = lab.rules(
        small=(40, "gpu=1", "sleep=0.1"),
        first=(1, "", "sleep=0.1"),
        wide=(1, "gpu=4", "", 'input: "first.0"'),
    )
    lab.snakemake(cwd=path).succeeds()
    assert [job.name for job in lab.jobs()].index("wide0") < 30 and lab.most_on_a_gpu() == 1


def test_priority_comes_first_then_the_longest_path_and_history_beats_runtime(lab):
    lab.gpus.show(1)
    lab.rules(
        short=(1, "gpu=1, runtime=1", "sleep=0.9"),
        long=(1, "gpu=1, runtime=30", "sleep=0.45"),
        urgent=(1, "gpu=1, runtime=1", "", "priority: 5"),
        head=(1, "gpu=1, runtime=2", ""),
        tail=(1, "runtime='1h'", "", 'input: "head.0"'),
    )
    lab.snakemake().succeeds()
    lab.snakemake("--forceall").succeeds()
    order = [job.name[:-1] for job in lab.jobs() if job.gpus]
    assert order[:2] == ["urgent", "head"] and order[4:] == ["urgent", "short", "long", "head"]


@pytest.mark.core
def test_temp_files_are_used_up_before_more_are_made(lab):
    lab.write(
        "Snakefile",
        """
        rule all:
            input: expand("used.{i}", i=range(3))
        rule make:
            output: temp(touch("made.{i}"))
            shell: "$JOB make"
        rule use:
            input: "made.{i}"
            output: touch("used.{i}")
            shell: "$JOB use"
        """,
    )
    lab.snakemake(jobs=1).succeeds()
    assert [job.name for job in lab.jobs()] == ["make", "use"] * 3


def test_cpu_jobs_that_feed_idle_gpus_go_first(lab):
    lab.rules(
        other=(2, "runtime=100", ""),
        prepare=(1, "runtime=1", ""),
        train=(1, "gpu=1, runtime=1", "", 'input: "prepare.0"'),
    )
    lab.snakemake(jobs=1).succeeds()
    assert lab.jobs()[0].name == "prepare0"
