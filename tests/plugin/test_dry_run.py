"""`snakemake -n` with our executor. test_refusals.py shows that it refuses what the real run does."""

import re

import pytest

from ..standin import HANGS, VERSION_MISMATCH

pytestmark = pytest.mark.core


def table(output):
    lines = output.partition("will ask for this:\n")[2].partition("\n\n")[0].splitlines()
    return [re.split(r"  +", line) for line in lines]


def test_it_shows_what_each_rule_will_ask_for_and_takes_no_lease(lab):
    lab.hold("colleague", "--gpus", 2)
    lab.rules(
        large=(1, 'gpu=2, gpu_time_limit="6h", mem_mb=2000', ""),
        late=(1, "gpu=lambda wildcards, input: int(open(input[0]).read())", "", 'input: "other.0"'),
        other=(1, "", ""),
        quarter=(2, "jobs_per_gpu=4", ""),
        small=(3, 'gpu_mem="8GB"', ""),
    )
    files = set(lab.ledger.iterdir())
    assert table(lab.snakemake("-n", "--gpuslots-log-dir", "logs").succeeds()) == [
        ["rule", "jobs", "GPUs", "of each GPU", "RAM", "time limit"],
        ["large", "1", "2", "all", "1.9 GiB", "6h 00m"],
        ["late", "1", "?", "?", "?", "?"],
        ["other", "1", "0", "-", "auto", "-"],
        ["quarter", "2", "1", "1/4", "auto", "-"],
        ["small", "3", "1", "8GB", "auto", "-"],
    ]
    assert len(lab.jobs()) == 1 and set(lab.ledger.iterdir()) == files
    assert not (lab.work / "logs").exists() and not (lab.work / ".snakemake/gpuslots").exists()


def test_it_shows_a_rule_that_has_used_a_gpu_without_declaring_it(lab):
    lab.rules(train=(1, "", f"hold mib=500 on={lab.gpus.uuid(0)}"))
    run = lab.snakemake()
    run.says("declares no GPU")
    lab.release()
    run.succeeds()
    assert table(lab.snakemake("-n", "--forceall").succeeds())[1][2] == "1 (not declared, but used before)"


def test_a_machine_with_no_gpu_gives_the_dry_run_but_refuses_what_no_machine_could_run(lab):
    lab.gpus.show(0)
    lab.write("profiles/default/config.yaml", "executor: gpuslots\n")
    lab.rules(train=(1, 'gpu=8, gpu_model="a100"', ""))
    output = lab.start("snakemake", "-n").succeeds()
    assert "this machine has no GPU" in output and table(output)[1][:3] == ["train", "1", "8"]
    lab.rules(train=(1, "gpu=8, gpu_time_limit=6", ""))
    lab.start("snakemake", "-n").refuses("gpu_time_limit='6'", "no unit")


@pytest.mark.parametrize("error", [VERSION_MISMATCH, HANGS])
def test_the_driver_matters_neither_to_another_executor_nor_to_rules_without_gpus(lab, error):
    lab.gpus.break_driver(error)
    lab.rules(train=(1, "gpu=8, gpu_time_limit=6", ""), other=(1, "", ""))
    assert "gpuslots:" not in lab.start("snakemake", "-n").succeeds()
    assert table(lab.snakemake("-n", "other.0").succeeds())[1][:3] == ["other", "1", "0"]
