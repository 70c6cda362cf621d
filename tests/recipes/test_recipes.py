"""The recipes, as users run them."""

import json
import shutil
import sys

import pytest

from ..lab import REPO, require

NASTY = ["$(touch x)", "a; b", "{y}", "a/b, é", "007", "it's", ""]

PROGRAM = """
import json, os, sys
arguments = sys.argv[1:]
with open("calls", "a") as calls:
    calls.write(json.dumps([arguments, dict(os.environ)]) + "\\n")
print("hello")
if "--out" in arguments:
    open(arguments[-1], "w").write("" if "nothing" in arguments else "result")
"""


@pytest.fixture
def cook(lab):
    lab.write("my program.py", PROGRAM)

    def cook(recipe, *flags, command=f"{sys.executable} 'my program.py'", **config):
        (lab.work / "calls").write_text("")
        settings = [
            f"{key}={value}" for key, value in {"command": command, "outdir": "my out", **config}.items()
        ]
        return lab.snakemake(
            "-s", REPO / f"example_workflow/recipes/{recipe}.smk", *flags, "--config", *settings
        )

    return cook


def calls(lab):
    return sorted(map(json.loads, (lab.work / "calls").read_text().splitlines()), key=lambda call: call[0])


def arguments(lab):
    return [call[0] for call in calls(lab)]


@pytest.mark.core
def test_a_job_list_passes_text_unchanged_skips_results_and_reruns_empty_ones(lab, cook):
    jobs = {"a/b, é $(touch x)": NASTY, "done": ["1"], "empty": [1.10], "logs": []}
    lab.write("jobs.json", "\ufeff" + json.dumps(jobs).replace("1.1", "1.10"))
    lab.write("my out/done.json", "made by something else")
    lab.write("my out/empty.json", "")

    assert (
        "'my program.py' 1.10 --out 'my out/empty.json'"
        in cook("jobs_json", "-n", "-p", jobs="jobs.json").succeeds()
    )
    assert (lab.work / "my out/empty.json").exists() and not calls(lab)
    cook("jobs_json", jobs="jobs.json", prologue="B=$UNSET # a comment\nexport A=$B.b").succeeds()
    assert arguments(lab) == [
        [*NASTY, "--out", "my out/a/b, é $(touch x).json"],
        ["--out", "my out/logs.json"],
        ["1.10", "--out", "my out/empty.json"],
    ]
    assert all(env["A"] == ".b" and env["GPUSLOTS_COUNT"] == "1" for _, env in calls(lab))
    assert (lab.work / "my out/logs/empty.log").read_text() == "hello\n" and not (lab.work / "x").exists()

    lab.write("my out/logs.json", "")
    lab.write("jobs.json", json.dumps(jobs | {"empty": ["changed"]}))
    cook("jobs_json", jobs="jobs.json").succeeds()
    assert arguments(lab) == [["--out", "my out/logs.json"]]
    assert (lab.work / "my out/done.json").read_text() == "made by something else"


def test_a_table_runs_each_row_once_however_it_is_rearranged(lab, cook):
    rows = ["$(touch x),007,TRUE,1", '"a/b, é",{y},false,0', "a; b,,true,1"]
    config = {"experiments": "runs.csv", "extra": "--note 'a b'", "flags": "amp"}
    lab.write("runs.csv", "\n".join(["model,seed,fast,amp", *rows]))
    cook("experiments_csv", **config).succeeds()
    assert arguments(lab) == [
        ["--model", "$(touch x)", "--seed", "007", "--fast", "--amp", "--note", "a b"],
        ["--model", "a/b, é", "--seed", "{y}", "--note", "a b"],
        ["--model", "a; b", "--fast", "--amp", "--note", "a b"],
    ]
    assert len(list((lab.work / "my out/logs").iterdir())) == 3

    lab.write("runs.csv", "\n".join(["model,seed,fast,amp", "new,1,maybe,0", *reversed(rows)]))
    cook("experiments_csv", **config).succeeds()
    assert arguments(lab) == [["--model", "new", "--seed", "1", "--fast", "maybe", "--note", "a b"]]

    cook("experiments_csv", **config | {"extra": "--changed"}).succeeds()
    assert len(calls(lab)) == 4


@pytest.mark.parametrize("gpus", [1, 0])
def test_a_task_array_runs_in_chunks_on_gpus_or_on_cpus_alone(lab, cook, gpus):
    lab.gpus.show(gpus)
    cook("task_array", n_tasks=10, tasks_per_job=4, gpus=gpus).succeeds()
    seen = [[env[name] for name in ("TASK_INDEX", "TASK_STEPSIZE", "TASK_LAST")] for _, env in calls(lab)]
    assert sorted(seen) == [["1", "4", "4"], ["5", "4", "8"], ["9", "4", "10"]]
    assert {env["CUDA_VISIBLE_DEVICES"] for _, env in calls(lab)} == {"0" * gpus}


def test_multi_gpu_starts_a_rank_for_each_gpu_from_a_configfile(lab):
    lab.write("my program.py", PROGRAM)
    lab.write(
        "config.yaml",
        f"""command: "{sys.executable} 'my program.py' {{rank}} 007"\ngpus: 2\noutdir: "007"\n""",
    )
    lab.snakemake(
        "-s", REPO / "example_workflow/recipes/multi_gpu.smk", "--configfile", "config.yaml"
    ).succeeds()
    assert arguments(lab) == [["0", "007"], ["1", "007"]]
    assert (lab.work / "007/logs/multi_gpu.log").read_text() == "hello\n"


@pytest.mark.parametrize(("config", "ranks", "gpus"), [({"gpus": 2}, 2, "0,1"), ({"n_procs": 3}, 3, "")])
def test_mpi_ranks_get_the_leases_variables(lab, cook, config, ranks, gpus):
    require(shutil.which("mpirun"), "Open MPI")
    # As in an allocation of two machines, where `srun` and `ssh` would reach the other.
    for program in ("srun", "ssh"):
        lab.write(f"bin/{program}", "#!/bin/sh\nexit 1").chmod(0o755)
    lab.env["PATH"] = f"{lab.work}/bin:{lab.env['PATH']}"
    lab.env |= {"SLURM_JOBID": "1", "SLURM_NODELIST": "a.invalid,b.invalid", "SLURM_TASKS_PER_NODE": "1(x2)"}
    cook("mpi", threads=6, **config).succeeds()
    envs = [env for _, env in calls(lab)]
    assert sorted(int(env["OMPI_COMM_WORLD_RANK"]) for env in envs) == list(range(ranks))
    for env in envs:
        assert env["OMP_NUM_THREADS"] == env["MKL_NUM_THREADS"] == str(6 // ranks)
        assert env["CUDA_VISIBLE_DEVICES"] == gpus and env["MAIN_ADDR"] == env["MASTER_ADDR"] == "127.0.0.1"
        assert env["MAIN_PORT"] == env["MASTER_PORT"] == envs[0].get("PET_MASTER_PORT", envs[0]["MAIN_PORT"])


@pytest.mark.parametrize(
    ("recipe", "config", "expected"),
    [
        ("task_array", {"n_tasks": 2, "outdir": "007"}, "--configfile"),
        ("jobs_json", {"jobs": "missing.json"}, "cannot read jobs=missing.json"),
    ],
)
def test_bad_settings_are_refused_without_a_traceback(cook, recipe, config, expected):
    cook(recipe, **config).refuses(expected)
