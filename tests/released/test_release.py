"""What each release stored still opens, what it offered is still there, and it can run beside us."""

import fcntl
import json
import os
import shutil
import sys
import time

import pytest

from ..lab import PACKAGE, require
from . import COMMITS, FIXTURES
from .batches import BATCHES
from .interface import observe

GPUSLOTS = (sys.executable, "-m", PACKAGE)
ON_THE_CLOCK = ("seconds", "seconds_left", "idle_seconds", "kept_for")


def fixture(version, name):
    return json.loads((FIXTURES / version / name).read_text())


def like(new, old, but=()):
    """`new`, cut down to the keys that `old` has."""
    if isinstance(old, dict):
        return {key: old[key] if key in but else like(new[key], old[key], but) for key in old}
    if isinstance(old, list):
        return [like(a, b, but) for a, b in zip(new, old, strict=True)]
    return pytest.approx(new) if isinstance(new, float) else new


def test_the_release_is_what_runs_under_its_variables(lab, release):
    where = lab.start(sys.executable, "-c", f"import {PACKAGE} as p; print(p.__file__)", env=release)
    assert where.succeeds().startswith(release["PYTHONPATH"])


def test_its_history_gives_the_same_report(lab, version):
    lab.write(".snakemake/gpuslots/history.jsonl", (FIXTURES / version / "history.jsonl").read_text())
    old = fixture(version, "report.json")
    assert like(lab.report(), old, but=["advice"]) == old


def test_its_history_still_teaches_auto(lab, version):
    lab.write(".snakemake/gpuslots/history.jsonl", (FIXTURES / version / "history.jsonl").read_text())
    lab.rules(train=(1, "gpu=1", ""))
    lab.snakemake("--gpuslots-jobs-per-gpu", "auto").succeeds()
    assert 5243 < int(lab.jobs()[0].env["GPUSLOTS_MEM_MB"]) < 6500


def test_it_opens_our_history(lab, release):
    lab.rules(train=(3, "gpu=1", "mib=5000 util=10 sleep=0.5"), bad=(1, "gpu=1", "exit=3"))
    lab.snakemake("--keep-going").fails()
    old = json.loads(lab.start(*GPUSLOTS, "report", "--json", env=release).succeeds())
    assert like(lab.report(), old, but=["advice"]) == old and len(old["rules"]) == 2


def refresh(ticket):
    """As if its run were about to rewrite it. Version 0.1 goes by the file's time, and 0.2 by `looked`."""
    fields = json.loads(ticket.read_text())
    if "looked" in fields:
        ticket.write_text(json.dumps(fields | {"looked": time.monotonic() + 4}))
    os.utime(ticket, (time.time() + 4,) * 2)


def test_its_ledger_records_open_whole(lab, version):
    lab.gpus.show(4)
    shutil.copytree(FIXTURES / version / "ledger", lab.ledger)
    held = [os.open(path, os.O_RDONLY) for path in lab.ledger.iterdir()]
    for fd in held:
        fcntl.flock(fd, fcntl.LOCK_EX)
    refresh(*lab.ledger.glob("*.ticket"))
    old = fixture(version, "status.json")
    assert like(lab.status(), old, but=["user", *ON_THE_CLOCK]) == old
    assert lab.run("a", "--timeout", 0, "--gpu-mem", "6GB").wait() == 124


def test_every_name_that_it_had_is_still_there(lab, version):
    now = observe(lab, version)
    missing = {
        kind: set(names) - set(now[kind]) for kind, names in fixture(version, "interface.json").items()
    }
    assert not any(missing.values()), missing


def test_its_usage_records_give_the_same_sums_and_it_reads_ours(lab, installed):
    lab.configure(f'usage-dir = "{lab.root}/usage"')
    (lab.root / "usage").mkdir()
    shutil.copyfile(FIXTURES / "0.2/usage.jsonl", lab.root / f"usage/{os.geteuid()}.jsonl")
    usage = ("usage", "--since", "all", "--json")
    old = fixture("0.2", "usage.json")
    assert like(json.loads(lab.stdout(*usage)), old, but=["user"]) == old
    lab.run("more", job="").succeeds()
    assert json.loads(lab.stdout(*usage, env=installed("0.2")))["users"][0]["jobs"] == 3


def unpack(lab, kind):
    for name, text in fixture("0.2", f"batch-{kind}.json").items():
        lab.write(name, text)
    name, _, more = BATCHES[kind]
    return "batch", name, *more


@pytest.mark.parametrize("kind", BATCHES)
def test_a_batch_that_it_left_half_done_goes_on(lab, kind):
    batch = unpack(lab, kind)
    lab.gpuslots(*batch).succeeds()
    assert sorted(job.name for job in lab.jobs()) == ["b", "c", "d"]
    results = [path.read_text() for path in lab.work.glob("batches/*/?.json")]
    assert results == (["whole\n"] * 4 if kind == "list" else [])
    assert "nothing to do" in lab.gpuslots(*batch).succeeds()


def test_its_table_runs_again_with_another_command(lab):
    batch = unpack(lab, "table-in-outdir")
    lab.gpuslots(*batch[:-2], "bash", "program").succeeds()
    assert sorted(job.name for job in lab.jobs()) == ["a", "b", "c", "d"]


RECIPES = [
    ("jobs_json", "jobs=jobs.json"),
    ("experiments_csv", "experiments=runs.csv"),
    ("task_array", "n_tasks=2"),
    ("multi_gpu", "gpus=2"),
    ("mpi", "gpus=2"),
]


@pytest.mark.parametrize(
    ("version", "recipe", "config"),
    [
        *((version, *recipe) for version in COMMITS for recipe in RECIPES),
        ("0.2", "commands", "commands=cmds.txt"),
    ],
)
def test_a_recipe_copied_from_it_reruns_nothing_and_still_runs(lab, public, version, release, recipe, config):
    require(recipe != "mpi" or shutil.which("mpirun"), "Open MPI")
    shutil.copy(public / version / f"source/example_workflow/recipes/{recipe}.smk", lab.work / "Snakefile")
    lab.write("cmds.txt", "sh work.sh --seed 1\nsh work.sh | cat\n")
    lab.write("jobs.json", '{"a": [1], "b": ["x y"]}')
    lab.write("runs.csv", "lr,fast\n0.1,true\n0.2,false\n")
    lab.write("work.sh", '$JOB work; if [ "${2:-}" = --out ]; then echo result > "$3"; fi')
    settings = ("--config", "command=sh work.sh", config)
    lab.snakemake(*settings, env=release).succeeds()
    assert "Nothing to be done" in lab.snakemake(*settings).succeeds() and len(lab.jobs()) == 2
    lab.snakemake("--forceall", *settings).succeeds()
    assert len(lab.jobs()) == 4


@pytest.mark.parametrize("holder", ["old", "new"])
def test_each_waits_for_the_others_lease_and_shares_a_gpu_with_it(lab, release, holder):
    lab.gpus.show(1)
    first, second = (release, {}) if holder == "old" else ({}, release)

    def run(name, env, *flags):
        return lab.start(*GPUSLOTS, "run", *flags, "--", lab.job_script, name, "hold", "mib=9000", env=env)

    run("a", first, "--gpu-mem", "10GB")
    lab.started("a")
    run("b", second, "--gpu-mem", "10GB")
    lab.started("b")
    third = run("c", second, "--gpu-mem", "10GB")
    third.says("waits")
    assert "busy" not in third.output
    lab.release("a")
    lab.started("c")
    assert lab.most_on_a_gpu() == 2


@pytest.mark.parametrize("stream", ["old", "new"])
def test_each_gets_its_turn_beside_the_others_stream_of_jobs(lab, release, stream):
    first, second = (release, {}) if stream == "old" else ({}, release)
    many = lab.snakemake(cwd=lab.rules("a", many=(2000, "gpu=1", "sleep=0.2")), env=first)
    lab.started(count=2)
    folder = lab.rules("b", one=(4, "gpu=1", "sleep=0.1"), two=(2, "gpu=2", "sleep=0.1"))
    lab.snakemake(cwd=folder, env=second).succeeds()
    lab.started("many", len(lab.jobs("many")) + 2)
    many.terminate()
    many.wait()
    assert lab.most_on_a_gpu() == 1


def test_its_jobs_are_not_frozen_by_ours_nor_ours_by_its_when_one_waits_behind_a_notebook(
    lab, version, release
):
    def run(env, *arguments):
        return lab.start(*GPUSLOTS, "run", *arguments, "--", "true", env=env)

    def short_reservations(env):
        return [] if env and version == "0.1" else ["--keep-for", "1s"]

    lab.hold("notebook")
    for wide, small in (({}, release), (release, {})):
        waiter = run(wide, "--gpus", 2, *short_reservations(wide))
        waiter.says("waits")
        run(small, *short_reservations(small)).succeeds()
        waiter.kill()
