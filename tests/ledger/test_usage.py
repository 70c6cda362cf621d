"""The record of who used how much."""

import json
import os
import time

import pytest

from snakemake_executor_plugin_gpuslots.ledger import usage
from snakemake_executor_plugin_gpuslots.model.lease import Lease, Part

from ..lab import until
from ..users import ALICE, BOB


@pytest.fixture
def folder(lab):
    lab.configure(f'usage-dir = "{lab.root}/usage"')
    return lab.root / "usage"


def users(lab, *flags):
    return {user.pop("user"): user for user in json.loads(lab.stdout("usage", "--json", *flags))["users"]}


def line(days_ago, hours, **more):
    end = time.time() - days_ago * 86400
    use = {"start": end - hours * 3600, "end": end, "gpu_seconds": hours * 3600, "idle_gpu_seconds": 0}
    return json.dumps({"version": 1, **use, **more}) + "\n"


def test_without_a_directory_the_command_says_how_to_begin(lab):
    lab.gpuslots("usage").refuses("usage-dir", str(lab.config))


def test_leases_count_by_their_gpus_and_idle_ones_show(lab, folder):
    lab.gpus.show(3)
    runs = [lab.hold("secret-idle", "--gpus", "2"), lab.hold("busy", job="mib=500 util=90 hold")]
    until(lambda: (lab.status()["devices"][0]["leases"][0]["idle_seconds"] or 0) > 1)
    assert lab.status()["devices"][2]["leases"][0]["idle_seconds"] == 0
    lab.release()
    for run in runs:
        run.succeeds()
    (me,) = users(lab).values()
    idle, busy = (job.end - job.start for job in lab.jobs())
    assert me["jobs"] == 2 and 2 * idle + busy <= me["gpu_hours"] * 3600 < 2 * (2 * idle + busy)
    assert 1 < me["idle_gpu_hours"] * 3600 < me["gpu_hours"] * 3600 - busy / 2
    assert "secret" not in next(folder.iterdir()).read_text()


def test_a_lease_is_recorded_after_snakemake_was_killed(lab, folder):
    lab.rules(train=(2, "gpu=1", "hold"))
    run = lab.snakemake()
    lab.started(count=2)
    run.kill()
    run.wait()
    lab.release()
    until(lambda: lab.free() == "0,1")
    assert [user["jobs"] for user in users(lab).values()] == [2]


def test_a_file_counts_for_its_owner_and_junk_counts_for_nobody(lab, folder, by):
    by(ALICE, "run", "--", "true").succeeds()
    forged = {
        f"{BOB}.jsonl": line(1, 5, user=str(BOB))
        + line(40, 2)
        + "\0junk\n"
        + line(1, 1, gpu_seconds=1e12)
        + "{",
        "open.jsonl": line(1, 100),
    }
    for name, text in forged.items():
        (folder / name).write_text(text)
        os.chown(folder / name, ALICE, ALICE)
    (folder / "open.jsonl").chmod(0o666)
    (folder / "link.jsonl").symlink_to(folder / f"{BOB}.jsonl")
    os.mkfifo(folder / "pipe.jsonl")
    by(BOB, "run", "--", "true").succeeds()
    figures = {name: (user["jobs"], round(user["gpu_hours"])) for name, user in users(lab).items()}
    assert figures == {str(ALICE): (2, 5), str(BOB): (1, 0)}
    assert round(users(lab, "--since", "all")[str(ALICE)]["gpu_hours"]) == 7
    assert "5.0" in by(BOB, "usage").succeeds()


def test_years_of_leases_stay_small_and_keep_their_sum(tmp_path):
    old = "".join(line(number / 20, 0.5) for number in range(20 * 365 * 3))
    (tmp_path / f"{os.geteuid()}.jsonl").write_text(old)
    for _ in range(400):
        usage.record(str(tmp_path), Lease((Part("GPU-1"),), "run", "job", 1, time.monotonic() - 1800), 1)
    (total,) = usage.totals(str(tmp_path), 0, pytest.fail).values()
    assert total.jobs == 22_300 and total.gpu_seconds == pytest.approx(22_300 * 1800)
    assert sum(file.stat().st_size for file in tmp_path.iterdir()) < 300_000
