"""What each release stored still opens, and what it offered is still there."""

import fcntl
import json
import os
import shutil
from operator import itemgetter

import pytest

from snakemake_executor_plugin_gpuslots.ledger.locks import try_lock, try_to_own

from ..lab import require
from . import FIXTURES, VERSIONS
from .inputs import BATCHES, RECIPES, recipe_flags
from .interface import names_in_reference, observe

every_release = pytest.mark.parametrize("version", VERSIONS)
since_0_2 = pytest.mark.parametrize("version", VERSIONS[1:])


def fixture(version, name):
    return json.loads((FIXTURES / version / name).read_text())


def like(new, old, but=()):
    """`new`, cut down to the keys that `old` has."""
    if isinstance(old, dict):
        return {key: old[key] if key in but else like(new[key], old[key], but) for key in old}
    if isinstance(old, list):
        return [like(a, b, but) for a, b in zip(new, old, strict=True)]
    return pytest.approx(new) if isinstance(new, float) else new


@every_release
def test_its_history_gives_the_same_report(lab, version):
    lab.write(".snakemake/gpuslots/history.jsonl", (FIXTURES / version / "history.jsonl").read_text())
    old = fixture(version, "report.json")
    assert like(lab.report(), old, but=["advice"]) == old


@every_release
def test_its_history_still_teaches_auto(lab, version):
    lab.write(".snakemake/gpuslots/history.jsonl", (FIXTURES / version / "history.jsonl").read_text())
    lab.rules(train=(1, "gpu=1", ""))
    lab.snakemake("--gpuslots-jobs-per-gpu", "auto").succeeds()
    assert 5243 < int(lab.jobs()[0].env["GPUSLOTS_MEM_MB"]) < 6500


def test_a_lease_of_another_version_holds_its_gpus_whole(lab):
    lab.ledger.mkdir()
    with open(shutil.copy(FIXTURES / "0.3/half-of-gpu-0.lease", lab.ledger)) as lease:
        fcntl.flock(lease, fcntl.LOCK_EX)
        lab.hold("a", "--jobs-per-gpu", 8)
        waiter = lab.run("b", "--jobs-per-gpu", 8, "--devices", 0)
        waiter.says("another version of gpuslots")
    assert [job.gpus for job in (lab.started("a"), lab.started("b"))] == ["1", "0"]


def test_every_name_in_its_reference_is_still_in_ours():
    assert not set(fixture("0.3", "reference.json")) - names_in_reference()


@every_release
def test_every_name_that_it_had_is_still_there(lab, version):
    now = observe(lab, version)
    missing = {
        kind: set(names) - set(now[kind]) for kind, names in fixture(version, "interface.json").items()
    }
    assert not any(missing.values()), missing


@since_0_2
def test_its_usage_records_give_the_same_sums(lab, version):
    lab.configure(f'usage-dir = "{lab.root}/usage"')
    (lab.root / "usage").mkdir()
    shutil.copyfile(FIXTURES / version / "usage.jsonl", lab.root / f"usage/{os.geteuid()}.jsonl")
    usage = ("usage", "--since", "all", "--json")
    old = fixture(version, "usage.json")
    assert like(json.loads(lab.stdout(*usage)), old, but=["user"]) == old
    lab.run("more", job="").succeeds()
    assert json.loads(lab.stdout(*usage))["users"][0]["jobs"] == 3


def unpack(lab, version, name):
    for path, text in fixture(version, name).items():
        lab.write(path, "").write_text(text)


def half_done_batch(lab, version, kind):
    unpack(lab, version, f"batch-{kind}.json")
    name, _, more = BATCHES[kind]
    return "batch", name, *more


@since_0_2
@pytest.mark.parametrize("kind", BATCHES)
def test_a_batch_that_it_left_half_done_goes_on(lab, version, kind):
    batch = half_done_batch(lab, version, kind)
    lab.gpuslots(*batch).succeeds()
    assert sorted(job.name for job in lab.jobs()) == ["b", "c", "d"]
    results = [path.read_text() for path in lab.work.glob("batches/*/?.json")]
    assert results == (["whole\n"] * 4 if kind == "list" else [])
    assert "nothing to do" in lab.gpuslots(*batch).succeeds()


@since_0_2
def test_its_table_runs_again_with_another_command(lab, version):
    batch = half_done_batch(lab, version, "table-in-outdir")
    lab.gpuslots(*batch[:-2], "bash", "program").succeeds()
    assert sorted(job.name for job in lab.jobs()) == ["a", "b", "c", "d"]


@pytest.mark.parametrize("recipe", RECIPES)
def test_a_recipe_copied_from_it_reruns_nothing_and_still_runs(lab, recipe):
    require(recipe != "mpi" or shutil.which("mpirun"), "Open MPI")
    unpack(lab, "0.3", f"recipe-{recipe}.json")
    assert "Nothing to be done" in lab.snakemake(*recipe_flags(recipe)).succeeds()
    lab.snakemake("--forceall", *recipe_flags(recipe)).succeeds()
    assert len(lab.jobs()) == 2


def stored_queue(lab):
    """The labels of its jobs say what became of each. The job that was "cancelled unseen" finished first."""
    lab.stdout("limit", "all")
    (folder,) = lab.root.glob("state/gpuslots/*")
    shutil.rmtree(folder)
    return shutil.copytree(FIXTURES / "0.3/queue", folder)


def test_a_queue_whose_runner_was_killed_opens_whole_and_starts_no_job_twice(lab):
    folder = stored_queue(lab)
    old = fixture("0.3", "jobs.json")["jobs"]
    assert like(lab.submitted(), old, but=["seconds", "log"]) == old
    assert "limit on GPUs is 1" in lab.stdout("jobs")
    lab.gpuslots("wait", cwd="/").refuses("6 of 9 jobs done")
    starts = [(folder / f"logs/{number}.log") for number in range(1, 12)]
    assert [path.read_text().count("\nstarted kept") if path.exists() else 0 for path in starts] == [
        *(1, 1, 1, 1, 2, 1, 1, 2),
        *(0, 1, 1),
    ]
    waited = sorted(
        (job for job in lab.submitted() if job["id"] in (5, 8, 10, 11)), key=itemgetter("started")
    )
    assert [job["id"] for job in waited] == [11, 5, 8, 10]


@pytest.mark.parametrize("alive", ["runner", "job"])
def test_while_it_is_at_work_its_queue_is_listed_and_left_as_it_is(lab, alive):
    folder = stored_queue(lab)
    before = (folder / "jobs.sqlite").read_bytes()
    with open(folder / ("runner.lock" if alive == "runner" else "running/7.1"), "r+b") as file:
        assert try_to_own(file.fileno()) if alive == "runner" else try_lock(file.fileno(), fcntl.LOCK_EX)
        states = [job["state"] for job in lab.submitted()]
        assert states[2:4] == ["done", "failed"] and (states[6] == "running") == (alive == "job")
        for command in ("submit true", "cancel 10", "requeue 2", "wait 10", "limit 2"):
            lab.gpuslots(*command.split()).refuses("0.3 is still at work", "kill")
        assert (folder / "jobs.sqlite").read_bytes() == before
    assert lab.submit("new") == "12"
