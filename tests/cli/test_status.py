"""`gpuslots status`."""

import getpass

from ..lab import until


def test_it_shows_holders_outside_processes_and_waiters(lab):
    lab.gpus.show(3)
    label = "train[model=a-rather-long-name, learning_rate=0.0001, seed=12]"
    lab.gpuslots(
        "run", "--label", label, "--gpu-mem", "8GB", "--", lab.job_script, "a", "hold", "mib=4000", "util=60"
    )
    job, outsider = lab.started(), lab.outside(1, 9000)
    lab.run("wide", "--gpus", "3").says("waits")

    status = lab.status()
    leased, busy, idle = status["devices"]
    assert status["version"] == 1 and [gpu["state"] for gpu in status["devices"]] == [
        "leased",
        "busy",
        "idle",
    ]
    assert (leased["index"], leased["uuid"], leased["utilisation"]) == (0, lab.gpus.uuid(0), 60)
    (lease,) = leased["leases"]
    assert (lease["user"], lease["pid"], lease["label"]) == (getpass.getuser(), job.pid, label)
    assert (lease["memory_used_mb"], leased["unmanaged"], idle["leases"]) == (4194, [], [])
    assert [process["pid"] for process in busy["unmanaged"]] == [outsider.pid]
    (waiter,) = status["waiting"]
    assert waiter["label"] == "wide" and "GPU 1 is busy" in waiter["reason"]
    assert lab.free() == "2"

    screen = lab.stdout("status", env={"COLUMNS": "80"})
    assert max(map(len, screen.splitlines())) <= 80 and "…" not in screen
    assert all(
        text in screen
        for text in ("3.9 / 24.0 GiB", "60%", str(job.pid), "seed=12]", "no lease", "8GB", "is busy")
    )


def test_free_keeps_to_the_inherited_list_and_status_creates_nothing(lab):
    assert lab.stdout("status", "--free", env={"CUDA_VISIBLE_DEVICES": "1"}) == "1\n"
    assert not lab.ledger.exists()


def test_a_full_machine_fits_80_columns(lab):
    lab.gpus.show(8)
    for name in ("language_model_sweep", "evaluate"):
        lab.snakemake(cwd=lab.rules(name, **{name: (20, "gpu_mem='6GB'", "mib=5000 util=20 hold")}), jobs=15)
    lab.started(count=30)
    until(lambda: len(lab.status()["waiting"]) == 2)
    lines = lab.stdout(env={"COLUMNS": "80"}).splitlines()
    assert max(map(len, lines)) <= 80 and len(lines) < 60
    assert sum("[i=" in line and "6GB" in line for line in lines) == 30
