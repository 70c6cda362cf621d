"""The machine's settings file: defaults, caps, and GPUs that are out of service."""

import json

import pytest

from ..lab import until
from ..users import BOB


def most_at_once(jobs):
    return max(sum(other.start <= job.start < other.end for other in jobs) for job in jobs)


def test_the_file_gives_defaults_and_a_flag_beats_them(lab):
    lab.config.write_bytes(b'\xef\xbb\xbf# our lab\r\nBusy_Mem = "3GB"\r\ntimeout = "0.2s"\r\nmax-gpus = 1')
    lab.outside(0, 1000)
    assert (lab.free(), lab.free("--busy-mem", "0")) == ("0,1", "1")
    lab.run("pair", "--gpus", "2").refuses(f"max-gpus in {lab.config} allows 1")
    lab.hold("pair", "--gpus", "2", "--max-gpus", "all")
    assert lab.run("late").wait() == 124
    checks = json.loads(lab.stdout("doctor", "--json", "--busy-mem", "1GiB"))["checks"]
    (shown,) = (check["detail"] for check in checks if check["name"] == "settings")
    for text in ("busy-mem 1.0 GiB (--busy-mem)", f"max-gpus 1 ({lab.config})", "stagger 0.0 s (default)"):
        assert text in shown


@pytest.mark.parametrize(
    ("text", "said"),
    [
        (
            "max-gpu-per-user = 2",
            "'max-gpu-per-user' is not a setting of this file. Did you mean max-gpus-per-user?",
        ),
        ("busy-mem = 3GB", "not valid TOML"),
        ('keep-for = "soon"', "keep-for 'soon': it is not a duration"),
        ('[out-of-service]\n1 = "fan"\nmax-gpus = 2', "Move it above"),
        ('usage-dir = "usage"', "give a whole path"),
        ("#" * 100_000, "larger than 64 KiB"),
    ],
    ids=lambda text: text[:12],
)
def test_a_broken_file_stops_new_commands_but_not_status(lab, text, said):
    lab.configure(text)
    lab.run("job").refuses(str(lab.config), said)
    assert said in lab.gpuslots("status").succeeds()


def test_a_live_run_follows_the_file_and_keeps_the_last_good_one(lab):
    lab.gpus.show(3)
    lab.configure('max-gpus-per-user = 2\n[out-of-service]\n0 = "fan"')
    lab.rules(a=(4, "gpu=1", "hold", "priority: 1"), pair=(1, "gpu=2", ""))
    run = lab.snakemake("--gpuslots-timeout", "1h")
    lab.started(count=2)
    assert {job.gpus for job in lab.jobs()} == {"1", "2"}

    lab.configure("max-gpus-per-usr = 3")
    run.says("This run keeps the settings that it has")
    lab.snakemake(cwd=lab.rules("other", b=(1, "gpu=1", ""))).refuses("Did you mean max-gpus-per-user?")
    assert len(lab.jobs()) == 2

    lab.configure("max-gpus-per-user = 3")
    assert lab.started(count=3).gpus == "0"
    lab.configure("max-gpus-per-user = 1")
    run.says("pair[i=0] waits: it needs more, but each user may hold only 1 GPU")
    lab.release()
    run.says("a[i=3] finished")
    assert not lab.jobs("pair")
    lab.config.unlink()
    run.succeeds()


def test_the_cap_for_a_user_holds_across_runs_that_start_together(lab):
    lab.gpus.show(6)
    lab.configure("max-gpus-per-user = 2")
    lab.run("three", "--gpus", "3").refuses("max-gpus-per-user", "allows 2")
    folders = [lab.rules(name, **{name: (3, "gpu=1", "sleep=0.3")}) for name in "ab"]
    runs = [lab.snakemake(cwd=folder) for folder in folders]
    runs += [lab.run(f"c{n}", "--runtime", f"{n + 1}s", job="sleep=0.5") for n in range(6)]  # in no one line
    for run in runs:
        run.succeeds()
    assert most_at_once(lab.jobs()) == 2


def test_a_command_inside_a_lease_does_not_count_again(lab):
    lab.configure("max-gpus-per-user = 1")
    lab.gpuslots("run", "--", "gpuslots", "run", "--", lab.job_script, "inner").succeeds()
    lab.hold("first")
    assert "other runs of user" in lab.run("second", "--timeout", "0.1s").fails()


def test_a_job_that_can_use_only_a_gpu_that_is_out_of_service_waits_for_it(lab):
    lab.configure(f'[out-of-service]\n"{lab.gpus.uuid(1)}" = "the fan"\n7 = "gone"')
    assert [device["out_of_service"] for device in lab.status()["devices"]] == [None, "the fan"]
    shown = lab.gpuslots().succeeds()
    assert "out of service: the fan" in shown and "'7', which is no GPU here" in shown
    assert lab.free() == "0"
    lab.run("all", "--gpus", "all", job="").succeeds()
    run = lab.run("one", "--devices", "1", job="")
    run.says("GPU 1 is out of service: the fan")
    lab.configure("")
    run.succeeds()
    assert [job.gpus for job in lab.jobs()] == ["0", "1"]
    until(lambda: lab.free() == "0,1")


def test_at_the_cap_a_users_larger_job_gets_its_turn_and_a_colleague_is_not_held_up(lab, by):
    lab.gpus.show(4)
    lab.configure("max-gpus-per-user = 2")
    lab.rules(stream=(300, "gpu=1", "sleep=0.$((RANDOM % 5 + 3))"))
    lab.snakemake()
    lab.started(count=3)
    lab.hold("pair", "--gpus", "2")
    by(BOB, "run", "--gpus", "2", "--", "true").succeeds()
    pair = lab.started("pair")
    assert len(lab.jobs("stream")) < 200 and not any(job.overlaps(pair) for job in lab.jobs("stream"))


def test_a_live_run_leaves_a_gpu_that_is_taken_out_of_service(lab):
    lab.rules(train=(4, "gpu=1", "hold"))
    run = lab.snakemake()
    lab.started(count=2)
    lab.configure('[out-of-service]\n0 = "fan"')
    run.says("GPU 0 is out of service: fan")
    lab.release()
    run.succeeds()
    assert [job.gpus for job in lab.jobs()[2:]] == ["1", "1"]
