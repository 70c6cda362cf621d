"""GPUs that fail jobs, that the driver calls broken, or that hang."""

import signal

import pytest

from .. import standin
from ..lab import alive, until

ECC = "RuntimeError: CUDA error: uncorrectable ECC error encountered"


def fails_on(lab, condition, text=ECC):
    return f"; if {condition.format(gpu='$GPUSLOTS_UUIDS')}; then echo {text} >&2; exit 1; fi; sleep 0.1"


@pytest.mark.parametrize("retries", [0, pytest.param(2, marks=pytest.mark.core)])
def test_a_gpu_that_fails_every_job_costs_no_job_and_no_retry(lab, retries):
    lab.gpus.show(3)
    broken = fails_on(lab, f"[ {{gpu}} = {lab.gpus.uuid(1)} ]")
    lab.rules(train=(20, "gpu=1", broken, f"retries: {retries}"), last=(1, "", "hold"))
    run = lab.snakemake()
    run.says("This run avoids GPU 1 for 10 min")
    assert "uncorrectable ECC" in until(lambda: lab.status()["devices"][1]["suspect"])
    assert "suspect" in lab.stdout("status")
    lab.release()
    assert "20 done, 1 of them on a second try" in run.succeeds()
    assert [job.gpus for job in lab.jobs("train")].count("1") == 1
    assert [attempt["cause"] for attempt in lab.report()["retried_attempts"]] == ["broken_gpu"]
    assert "GPU 1 is avoided: train[" in lab.stdout("report")


def test_bad_jobs_that_all_land_on_one_gpu_blame_no_gpu(lab):
    lab.rules(train=(24, "gpu=1", fails_on(lab, "[ $(({{wildcards.i}} % 3)) = 0 ]", "bad setting")))
    output = lab.snakemake("--keep-going").fails()
    assert len(lab.jobs()) == 24 and "16 done; 8 failed" in output and lab.report()["notices"] == []


def test_a_job_that_fails_alike_on_a_second_gpu_clears_both(lab):
    lab.rules(
        bad=(1, "gpu=1", fails_on(lab, "true"), "priority: 1"),
        good=(2, "gpu=1", "hold", 'input: "gate.0"'),
        gate=(1, "", "hold"),
    )
    run = lab.snakemake("--keep-going")
    run.says("neither is blamed")
    lab.release("gate0")
    lab.started("good", 2)
    lab.release()
    run.fails()
    assert (
        sorted(job.gpus for job in lab.jobs("bad"))
        == sorted(job.gpus for job in lab.jobs("good"))
        == ["0", "1"]
    )
    assert [job["cause"] for job in lab.report()["failed_jobs"]] == ["error"]


def test_a_jobs_word_does_not_remove_the_last_gpu(lab):
    lab.gpus.show(1)
    lab.rules(bad=(1, "gpu=1", fails_on(lab, "true"), "priority: 1"), good=(2, "gpu=1", ""))
    assert "2 done; 1 failed" in lab.snakemake("--keep-going").fails()
    assert len(lab.jobs()) == 3 and lab.report()["failed_jobs"][0]["cause"] == "broken_gpu"


@pytest.mark.parametrize(
    ("fault", "text"),
    [
        ({"xid": 79}, "Xid 79"),
        ({"ecc": 1}, "ECC"),
        ({"recovery": 1}, "needs a reset"),
        ({"remap_failed": 1}, "remap"),
        ({"error": standin.RESET_REQUIRED}, "does not answer"),
    ],
)
def test_on_the_drivers_word_a_failed_job_runs_again_elsewhere(lab, fault, text):
    lab.rules(train=(4, "gpu=1", "hold" + fails_on(lab, f"[ {{gpu}} = {lab.gpus.uuid(1)} ]", "crashed")))
    run = lab.snakemake()
    lab.started(count=2)
    lab.gpus.change(1, **fault)
    lab.release()
    assert text in run.succeeds() and [job.gpus for job in lab.jobs()[2:]] == ["0"] * 3
    assert text in lab.report()["notices"][0]["text"]


def test_a_programs_own_xid_and_old_ecc_errors_blame_no_gpu(lab):
    lab.gpus.change(0, ecc=3)
    lab.rules(train=(4, "gpu=1", "hold sleep=1.2"))
    run = lab.snakemake()
    lab.started(count=2)
    lab.gpus.change(1, xid=31)
    lab.release()
    assert "warning" not in run.succeeds() and {job.gpus for job in lab.jobs()[2:]} == {"0", "1"}


@pytest.mark.parametrize("failure", ["exit=1", "; kill -9 $$"])
def test_an_ordinary_retry_starts_at_once_and_prefers_a_gpu_that_it_has_not_tried(lab, failure):
    lab.gpus.show(3)
    lab.hold("colleague", "--devices", 2)
    lab.rules(flaky=(1, "gpu=1", failure, "retries: 2"))
    assert "timed out" not in lab.snakemake("--gpuslots-timeout", "1s").fails()
    assert [job.gpus for job in lab.jobs("flaky")] == ["0", "1", "0"]


@pytest.mark.parametrize("holder", ["outside", "notebook"])
def test_but_not_for_one_that_may_never_be_free(lab, holder):
    lab.outside(0, 9000) if holder == "outside" else lab.hold("notebook")
    lab.rules(flaky=(1, "gpu=1", "exit=1", "retries: 1"))
    lab.snakemake("--gpuslots-keep-for", "1s" if holder == "notebook" else "1h").fails()
    assert [job.gpus for job in lab.jobs("flaky")] == ["1", "1"]


def test_a_call_that_hangs_costs_that_gpu_alone(lab):
    lab.rules(train=(6, "gpu=1", "hold"), last=(1, "", "hold"))
    run = lab.snakemake()
    lab.started("train", 2)
    lab.gpus.change(1, error=standin.HANGS)
    lab.release(*(f"train{i}" for i in range(6)))
    status, command = lab.gpuslots("status"), lab.run("command", "--devices", 0, job="")
    lab.started("train", 6)
    assert {job.gpus for job in lab.jobs("train")[2:]} == {"0"} and "GPU 1 does not answer" in run.output
    assert "GPU 1 is left out" in status.succeeds() and command.succeeds()
    run.send_signal(signal.SIGINT)
    assert "Traceback" not in run.fails() and not alive(lab.started("last").pid)


def test_ctrl_c_works_while_the_whole_driver_hangs(lab):
    lab.gpus.break_driver(standin.HANGS)
    command = lab.interrupted("frame.f_code.co_qualname == 'Deadline._wait'", "pass", "run", "--", "true")
    command.send_signal(signal.SIGINT)
    assert command.wait(10) == 130
