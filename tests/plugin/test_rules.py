"""Every kind of rule gets its GPUs, and Snakemake's own features keep working."""

import importlib.util
import json
import sys

import pytest

from ..lab import require
from ..standin import Gpu

core = pytest.mark.core


@core
def test_more_jobs_than_threads_each_get_a_gpu_of_their_own_and_a_second_run_has_nothing_to_do(lab):
    lab.rules(train=(30, "gpu=1", "sleep=0.03"), other=(2, "", ""))
    output = lab.snakemake(jobs=3).succeeds()

    jobs = lab.jobs("train")
    assert len(jobs) == 30 and {job.gpus for job in jobs} == {"0", "1"} and lab.most_on_a_gpu() == 1
    assert len({job.env["GPUSLOTS_LEASE"] for job in jobs}) == 30
    for job in jobs:
        assert job.env["GPUSLOTS_UUIDS"] == lab.gpus.uuid(int(job.gpus))
        assert (job.env["GPUSLOTS_COUNT"], job.env["GPUSLOTS_SLOT"]) == ("1", "0")
        assert job.env["CUDA_DEVICE_ORDER"] == "PCI_BUS_ID"
        assert job.env["MASTER_PORT"] == job.env["PET_MASTER_PORT"]
        assert not job.env.keys() & {"GPUSLOTS_MEM_MB", "XLA_PYTHON_CLIENT_PREALLOCATE"}
        assert f"train[i={job.name[5:]}] starts on GPU {job.gpus}" in output
        assert f"train[i={job.name[5:]}] finished on GPU {job.gpus} after" in output
    ours = [line for line in output.splitlines() if line.startswith("gpuslots:")]
    assert ours[0] == "gpuslots: 2 GPUs: 0,1 (NVIDIA GeForce RTX 3090, 24.0 GiB), 1 slot each"
    assert (
        "30 GPU jobs in" in ours[-2] and ours[-2].endswith(": 30 done.") and "`gpuslots report`" in ours[-1]
    )
    assert output.count("the GPUs are taken by this run's other jobs") == 1
    assert not list(lab.ledger.iterdir())

    assert "Nothing to be done" in lab.snakemake("--gpuslots-devices", "1").succeeds()


@core
def test_a_cpu_jobs_environment_is_the_local_executors(lab):
    lab.rules(train=(1, "gpu=1", ""), other=(1, "", ""))
    lab.snakemake("--default-resources", "gpu=0").succeeds()
    lab.start("snakemake", "-j", 8, "--force", "other.0").succeeds()
    ours, theirs = lab.jobs("other")
    assert ours.env == theirs.env


@core
@pytest.mark.parametrize("flags", [[], ["--force-use-threads"]])
def test_script_wrapper_run_and_shadow_rules_see_their_gpu(lab, flags):
    note = 'import os\nopen(snakemake.output[0], "w").write(os.environ["CUDA_VISIBLE_DEVICES"])\n'
    lab.write("note.py", note)
    lab.write("wrapper/wrapper.py", note)
    lab.write("wrapper/environment.yaml", "dependencies: []\n")
    lab.write(
        "Snakefile",
        """
        envvars: "CUDA_VISIBLE_DEVICES"
        rule all:
            input: "script.out", "wrapper.out", "run.out", "shadow.out"
        rule a:
            output: "script.out"
            benchmark: "bench.tsv"
            resources: gpu=1
            script: "note.py"
        rule b:
            output: "wrapper.out"
            resources: gpu=1
            wrapper: "file:wrapper"
        rule c:
            output: "run.out"
            resources: gpu=1
            run:
                open(output[0], "w").write(os.environ["CUDA_VISIBLE_DEVICES"])
        rule d:
            output: "shadow.out"
            shadow: "minimal"
            resources: gpu=1
            shell: "printf $CUDA_VISIBLE_DEVICES > {output}"
        """,
    )
    lab.write("profiles/default/config.yaml", "executor: gpuslots\ngpuslots-devices: 1\n")
    # Snakemake 8 would call conda to record a wrapper's metadata.
    lab.snakemake("--drop-metadata", *flags, env={"CUDA_VISIBLE_DEVICES": "0,1"}).succeeds()
    assert [path.read_text() for path in lab.work.glob("*.out")] == ["1"] * 4
    assert len((lab.work / "bench.tsv").read_text().splitlines()) == 2
    assert sum(rule["jobs"] for rule in lab.report()["rules"]) == 4


APPTAINER = """#!/bin/sh
case "$*" in *--version*) echo apptainer version 1.3.0;; *) echo $APPTAINER_NV > $EVENTS/nv;; esac
"""


@core
def test_a_rule_in_a_container_that_lacks_nv_gets_it(lab):
    for name in ("apptainer", "singularity"):
        lab.write(f"bin/{name}", APPTAINER).chmod(0o755)
    lab.env["PATH"] += f":{lab.work}/bin"
    lab.rules(train=(1, "gpu=1", "", 'container: "docker://image"'))
    flags = ["--sdm", "apptainer"]
    if importlib.util.find_spec("snakemake_software_deployment_plugin_container"):
        flags = ["--sdm", "container", "--sdm-container-runtime", "apptainer"]
    assert "without --nv" in lab.snakemake("-n", *flags).succeeds()
    assert "without --nv" not in lab.snakemake("-n", *flags, env={"APPTAINER_NV": "1"}).succeeds()
    assert "without --nv" not in lab.snakemake("-n").succeeds()
    (lab.work / "image.sif").touch()
    lab.rules(train=(1, "gpu=1", "", 'container: "image.sif"'))
    lab.snakemake(*flags).succeeds()
    assert (lab.events / "nv").read_text() == "1\n"


def test_a_notebook_sees_its_gpu(lab):
    require(importlib.util.find_spec("papermill"), "papermill")
    source = 'import os\nopen(snakemake.output[0], "w").write(os.environ["CUDA_VISIBLE_DEVICES"])'
    cell = {
        "cell_type": "code",
        "source": source,
        "metadata": {},
        "outputs": [],
        "execution_count": None,
        "id": "a",
    }
    kernel = {"kernelspec": {"name": "python3", "display_name": "Python", "language": "python"}}
    kernel["language_info"] = {"name": "python"}
    lab.write(
        "note.py.ipynb", json.dumps({"cells": [cell], "metadata": kernel, "nbformat": 4, "nbformat_minor": 5})
    )
    lab.write("Snakefile", 'rule a:\n  output: "out"\n  resources: gpu=1\n  notebook: "note.py.ipynb"\n')
    lab.snakemake("--gpuslots-devices", "1").succeeds()
    assert (lab.work / "out").read_text() == "1"


@core
def test_jobs_after_a_checkpoint_get_gpus_and_cached_jobs_give_theirs_back(lab):
    lab.write(
        "Snakefile",
        """
        def parts(wildcards):
            return expand("part.{i}", i=range(int(open(checkpoints.count.get().output[0]).read())))
        rule all:
            input: parts
        checkpoint count:
            output: "count"
            shell: "echo 3 > {output}"
        rule part:
            output: "part.{i}"
            params: i=lambda wildcards: wildcards.i
            cache: True
            resources: gpu=2
            shell: "$JOB part{params.i}; touch {output}"
        """,
    )
    (lab.root / "cache").mkdir()
    env = {"SNAKEMAKE_OUTPUT_CACHE": str(lab.root / "cache")}
    assert "2 GPUs" in lab.snakemake("--cache", env=env).succeeds()
    for path in lab.work.glob("part.*"):
        path.unlink()
    lab.snakemake("--cache", env=env).succeeds()
    assert [job.gpus for job in lab.jobs()] == ["0,1"] * 3 and len(list(lab.work.glob("part.*"))) == 3


@core
def test_a_retry_may_ask_for_more_and_a_failed_job_frees_its_slot(lab):
    lab.rules(
        grow=(1, "gpu=lambda wildcards, attempt: attempt", "exit=$((2 - GPUSLOTS_COUNT))", "retries: 1"),
        bad=(3, "gpu=1", "exit=7"),
        good=(3, "gpu=1", ""),
    )
    output = lab.snakemake("--keep-going").fails()
    assert [job.env["GPUSLOTS_COUNT"] for job in lab.jobs("grow")] == ["1", "2"]
    assert output.count("failed with exit code 7") == 3
    assert sorted(path.name for path in lab.work.glob("g*.*")) == ["good.0", "good.1", "good.2", "grow.0"]


def test_a_retry_that_can_never_fit_fails_alone_and_running_jobs_finish(lab):
    lab.rules(
        grow=(1, "gpu=lambda wildcards, attempt: attempt**2", "exit=1", "retries: 1"),
        long=(1, "gpu=1", "hold"),
    )
    run = lab.snakemake()
    run.says("rule grow[i=0] cannot run: it asks for 4 GPUs")
    lab.release()
    run.fails()
    assert (lab.work / "long.0").exists()


PIPES = """
    rule all:
        input: expand("{{kind}}.{{i}}", kind=["read", "client"], i=range(2))
    rule write:
        output: pipe("stream.{{i}}")
        resources: {0}
        shell: "$JOB write{{wildcards.i}} > {{output}}"
    rule read:
        input: "stream.{{i}}"
        output: "read.{{i}}"
        resources: {0}
        shell: "cat {{input}} > {{output}}; $JOB read{{wildcards.i}}"
    rule server:
        output: service("socket.{{i}}")
        resources: {0}
        shell: "touch {{output}}; exec $JOB server{{wildcards.i}} hold"
    rule client:
        input: "socket.{{i}}"
        output: touch("client.{{i}}")
        resources: {0}
        shell: "$JOB client{{wildcards.i}}"
"""


@core
def test_pipes_and_services_get_all_their_gpus_at_once(lab):
    lab.gpus.show(5)
    lab.write("Snakefile", PIPES.format("gpu=1"))
    output = lab.snakemake(jobs=16).succeeds()
    gpus = {job.name: job.gpus for job in lab.jobs()}
    assert all(
        gpus[f"write{i}"] != gpus[f"read{i}"] and gpus[f"server{i}"] != gpus[f"client{i}"] for i in "01"
    )
    assert ": 8 done." in output and not list(lab.ledger.iterdir())


@core
def test_a_pipe_group_that_can_never_fit_is_refused_before_any_job_starts(lab):
    lab.write("Snakefile", PIPES.format("gpu=2"))
    lab.snakemake().refuses("cannot run: pipe() or service()", "jobs_per_gpu")
    assert not lab.jobs()


@core
def test_a_cluster_group_or_an_inherited_rule_runs_as_it_would_locally(lab):
    path = lab.rules(a=(1, "gpu=2", "", 'group: "g"'), b=(1, "gpu=2", "", 'group: "g"', 'input: "a.0"'))
    with open(path / "Snakefile", "a") as snakefile:
        snakefile.write('use rule a as c with:\n    output: touch("c.{i}")\n    resources: gpu=0\n')
    lab.snakemake("b.0", "c.1").succeeds()
    assert {job.name: job.gpus for job in lab.jobs()} == {"a0": "0,1", "b0": "0,1", "a1": ""}


@core
def test_only_a_rule_that_itself_asks_for_0_sees_no_gpu(lab):
    lab.rules(
        none=(1, "gpu=0", ""),
        silent=(1, "", ""),
        told=(1, "gpus=2", ""),
    )
    output = lab.snakemake("--default-resources", "gpu=0", "--set-resources", "told:gpu=0").succeeds()
    assert {job.name: job.gpus for job in lab.jobs()} == {
        "none0": "",
        "silent0": None,
        "told0": "",
    }
    assert output.count("will see none: none, told") == 1 and "round" not in output


HALVES = [
    pytest.param("gpu=0.5", [], id="constant"),  # Snakemake 8 itself refuses this one.
    pytest.param("gpu=lambda wildcards, attempt: attempt / 2", [], marks=core, id="callable"),
    pytest.param("gpu=1", ["--set-resources", "train:gpu=0.5"], marks=core, id="set-resources"),
    pytest.param("", ["--default-resources", "nvidia_gpu=0.5"], marks=core, id="default-resources"),
]


@pytest.mark.parametrize(("resources", "flags"), HALVES)
def test_an_unquoted_half_is_half_a_gpu(lab, resources, flags):
    lab.gpus.show(1)
    lab.rules(train=(3, resources, "hold"))
    run = lab.snakemake(*flags)
    lab.started(count=2)
    run.says("the GPUs are taken")
    lab.release()
    run.succeeds()
    assert [job.gpus for job in lab.jobs()] == ["0"] * 3 and lab.most_on_a_gpu() == 2


def test_only_a_number_below_one_is_kept_from_rounding_and_the_command_line_beats_it(lab):
    lab.rules(most=(1, "gpu=0.75", ""), more=(1, "gpu=1.6", ""), told=(1, "gpu=0.5", ""))
    lab.snakemake("--set-resources", "told:gpu=0").succeeds()
    assert lab.started("most").env["GPUSLOTS_MEM_FRACTION"].startswith("0.7")
    assert (lab.started("more").gpus, lab.started("told").gpus) == ("0,1", "")


@core
def test_a_rule_that_says_what_its_gpu_must_be_like_gets_one(lab):
    lab.gpus.show([Gpu(), Gpu("NVIDIA A100")])
    lab.rules(
        model=(1, 'gpu_model="a100"', ""),
        maker=(1, 'gpu_manufacturer="nvidia"', ""),
        polite=(1, "gpu_preemptible=True", ""),
        optional=(1, 'gpu=lambda wildcards: None, gpu_model="a100"', ""),
        silent=(1, "", ""),
    )
    lab.snakemake("--default-resources", "gpu_manufacturer=nvidia").succeeds()
    assert lab.started("model").gpus == "1"
    assert lab.started("maker").gpus and lab.started("polite").gpus
    assert lab.started("optional").gpus is lab.started("silent").gpus is None


@core
@pytest.mark.parametrize(
    "directive",
    ['script: "code/wrapper.py"', 'wrapper: "file:code"', 'shadow: "shallow"\n  script: "code/wrapper.py"'],
)
def test_a_requeued_job_runs_its_mended_script_but_never_an_outdated_snakefile(lab, directive):
    code = 'import os\nos.system("$JOB {0} hold")\nopen(snakemake.output[0], "w").write("{0}")\n'
    lab.write("code/wrapper.py", code.format("old"))
    lab.write("code/environment.yaml", "dependencies: []\n")
    rule = f'rule train:\n  output: "out"\n  resources: gpu=1\n  {directive}\n'
    lab.write("Snakefile", 'include: "train.smk"')
    lab.write("train.smk", rule)
    run = lab.snakemake("out", "--drop-metadata")  # Snakemake 8 would call conda to record a wrapper's.
    lab.started("old")
    lab.write("code/wrapper.py", code.format("new"))
    lab.write("train.smk", rule.replace("gpu=1", "gpu=2"))
    lab.gpuslots("requeue", "train").refuses("train.smk has changed", "A new run is needed")
    lab.write("train.smk", rule)
    lab.gpuslots("requeue", "train").succeeds()
    lab.started(count=2)
    lab.release()
    run.succeeds()
    assert (lab.work / "out").read_text() == "new"


@core
def test_a_workflow_with_no_gpu_job_needs_neither_a_gpu_nor_a_ledger(lab):
    lab.gpus.show(0)
    lab.ledger.write_text("a file in its place")
    lab.rules(other=(2, "", "sleep=1.5"))
    assert "warning" not in lab.snakemake("--gpuslots-hide-gpus").succeeds()
    assert [job.gpus for job in lab.jobs()] == ["", ""]


@core
def test_snakemakes_own_limits_still_hold(lab):
    lab.rules(big=(3, "gpu=1, mem_mb=600", "sleep=0.1"))
    output = lab.snakemake(
        "--resources", "mem_mb=1000", "gpu=2", "--max-jobs-per-timespan", "2/3s"
    ).succeeds()
    first, second, third = lab.jobs()
    assert first.end < second.start and second.end < third.start and third.start - first.start > 1.5
    assert output.count("Use --gpuslots-max-gpus") == 1


@core
def test_a_limited_rate_lets_a_job_start_once_the_oldest_start_has_left_the_timespan(lab):
    lab.rules(slow=(1, "gpu=1", "sleep=2.5", "priority: 1"), quick=(2, "gpu=1", ""))
    lab.snakemake("--max-jobs-per-timespan", "2/3s", jobs=1).succeeds()
    _, second, third = lab.jobs()
    assert third.start < second.start + 2.5


def test_jobs_that_arrive_by_queue_after_the_others_have_ended_get_gpus(lab):
    snakefile = """
        import os, queue, threading, time
        wanted, END = queue.Queue(), object()
        def feed():
            wanted.put("early.done")
            while not os.path.exists("early.done"):
                time.sleep(0.05)
            wanted.put("late.done")
            wanted.put(END)  # Snakemake itself fails on a sentinel that comes alone
        threading.Thread(target=feed, daemon=True).start()
        rule all:
            input: from_queue(wanted, finish_sentinel=END)
        rule train:
            output: touch("{name}.done")
            resources: gpu=1
            shell: "$JOB {wildcards.name}"
    """
    lab.write("Snakefile", snakefile)
    lab.snakemake("--queue-input-wait-time", 1).succeeds()
    assert [(job.name, job.gpus) for job in lab.jobs()] == [("early", "0"), ("late", "0")]


@core
def test_another_executor_in_the_same_process_is_untouched(lab):
    lab.rules(train=(1, "gpu=1", ""))
    code = """
import os
from pathlib import Path
from snakemake import api
from snakemake.settings import types
for executor in ("gpuslots", "local"):
    with api.SnakemakeApi() as snakemake:
        workflow = snakemake.workflow(types.ResourceSettings(cores=2), snakefile=Path("Snakefile"))
        workflow.dag().execute_workflow(executor=executor)
    os.remove("train.0")
"""
    lab.start(sys.executable, "-c", code).succeeds()
    assert [job.gpus for job in lab.jobs()] == ["0", None]
