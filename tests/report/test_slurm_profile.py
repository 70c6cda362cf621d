"""`gpuslots report --slurm-profile`. tests/test_slurm.py gives such a profile to a real Slurm."""

import yaml

RULES = {
    "memory": (1, 'gpu_mem="8GB"', ""),
    "slots": (1, "jobs_per_gpu=4", ""),
    "devices": (1, "gpu_devices=1", ""),
    "limit": (1, 'gpu=2, gpu_time_limit="6h"', ""),
    "both": (1, 'gpu=1, runtime="2h", gpu_time_limit="6h"', ""),
    "estimate": (1, 'gpu=1, runtime="2h"', ""),
    "quarter": (1, 'gpu="0.25"', ""),
    "models": (1, 'gpu=1, gpu_model="a100|v100"', ""),
    "gres": (1, 'gres="mps:25"', ""),
    "extra": (1, """slurm_extra="'--gres=gpu:2 --no-kill'" """, ""),
    "cpu": (1, "", ""),
}
GPUS = dict.fromkeys(RULES, 1) | {"limit": 2, "extra": 2, "cpu": None}


def test_each_rule_gets_its_gpus_and_a_runtime_that_does_not_cut_it_short(lab):
    lab.rules(**RULES, later=(0, "gpu=1", ""))
    lab.snakemake().succeeds()
    lab.snakemake("--force", "cpu.0").succeeds()
    text = lab.stdout("report", "--slurm-profile")
    rules = yaml.safe_load(text)["set-resources"]
    assert {name: own.get("gpu") for name, own in rules.items()} == GPUS
    assert [rules[name]["runtime"] for name in ("limit", "both", "estimate", "memory")] == [360, 360, 190, 11]
    for comment in (
        "have not run here: later.",
        "gpu_model=a100|v100 is left out",
        "gpu_mem=8GB is left out",
    ):
        assert comment in text
