"""Each spelling of a request."""

from fractions import Fraction

import pytest

from snakemake_executor_plugin_gpuslots.plugin.resources import NO_CARD, ask_of
from snakemake_executor_plugin_gpuslots.policy.errors import Refusal
from snakemake_executor_plugin_gpuslots.policy.request import Ask


def own(**resources):
    return ask_of(resources, own=resources, overridden=())


@pytest.mark.parametrize("name", ["gpu", "gpus", "GPU", "nvidia_gpu"])
@pytest.mark.parametrize(
    ("value", "expected"),
    [
        (2, Ask(2)),
        (True, Ask(1)),
        ("2", Ask(2)),
        (" 2.0 ", Ask(2)),
        ("a100:2", Ask(2, models=("a100",))),
        ("gpu", Ask(1)),
        ("gpu:2", Ask(2)),
        ("gpu:tesla", Ask(1, models=("tesla",))),
        ("'gpu:a100:1'", Ask(1, models=("a100",))),
        ("lscratch:50,gpu:1", Ask(1)),
        ("0.25", Ask(1, Fraction(1, 4))),
        (str(1 / 3), Ask(1, Fraction(1, 3))),
        (0, NO_CARD),
        ("", NO_CARD),
    ],
)
def test_counts(name, value, expected):
    assert own(**{name: value}) == expected


@pytest.mark.parametrize(
    ("resources", "expected"),
    [
        ({"gres": "gpu:tesla:2"}, Ask(2, models=("tesla",))),
        ({"gres": "a100:2"}, None),
        ({"gres": "lscratch:50"}, None),
        ({"gres": ""}, None),
        ({"slurm_extra": "'--qos=long --gres=gpu:2'"}, Ask(2)),
        ({"slurm_extra": "--gres 'lscratch:5,gpu:a40:3'"}, Ask(3, models=("a40",))),
        ({"slurm_extra": "--gpus=2"}, Ask(2)),
        ({"slurm_extra": "-G2 --gres-flags=enforce-binding"}, Ask(2)),
        ({"slurm_extra": "--mail-type=END"}, None),
        ({"gpu": 1, "gpus": 3, "gres": "gpu:2"}, Ask(3)),
        ({"gpu": 0, "gres": "gpu:2"}, Ask(2)),
        ({"gpu": 2, "jobs_per_gpu": 4}, Ask(2, Fraction(1, 4))),
        ({"jobs_per_gpu": 2}, Ask(1, Fraction(1, 2))),
        ({"gpu": 1, "gpu_devices": 0}, Ask(1, devices="0")),
        ({"gpu_mem": "8GB"}, Ask(1, memory_mib=7630)),
        ({"gpu_mem": "8 GiB"}, Ask(1, memory_mib=8192)),
        ({"gpu_mem": 8000}, Ask(1, memory_mib=7630)),
        ({"gpu_mem_mb": 8000}, Ask(1, memory_mib=7630)),
        ({"gpu": 2, "gpu_mem_mib": 8000}, Ask(2, memory_mib=8000)),
        ({"gpu": 0, "gpu_mem": "8GB"}, NO_CARD),
        ({"gpu": 1, "gpu_model": "a100", "gpu_manufacturer": "nvidia"}, Ask(1, models=("a100", "nvidia"))),
        ({"slurm_partition": "gpu", "tasks_per_gpu": 2, "gpu_model": "a100"}, None),
    ],
)
def test_combinations(resources, expected):
    assert own(**resources) == expected


def test_the_command_line_beats_the_rule_and_defaults_hide_nothing():
    assert ask_of({"gpu": 1, "gpus": 4}, own={"gpus"}, overridden={"gpu"}) == Ask(1)
    assert ask_of({"gpu_mem": "1GiB", "gpu_mem_mib": 9000}, {"gpu_mem_mib"}, {"gpu_mem"}).memory_mib == 1024
    assert ask_of({"gpu": 0, "jobs_per_gpu": 2}, own=(), overridden=()) is None
    assert ask_of({"gpu": 0, "gpu_mem_mib": 900}, own={"gpu_mem_mib"}, overridden=()) == Ask(
        1, memory_mib=900
    )


@pytest.mark.parametrize(
    ("name", "value"),
    [
        *[("gpu", value) for value in ("lots", -1, "gpu:-1", "1.5", "a100:", "1e99", "0,1", "9" * 5000)],
        ("gres", "gpu:a100:many"),
        ("jobs_per_gpu", 0),
        ("gpu_mem", 8),
        ("gpu_mem", "8,5GB"),
        ("gpu_mem_mb", "8GB"),
        ("gpu_mem_mib", -5),
    ],
)
def test_nonsense_is_refused_by_name(name, value):
    with pytest.raises(Refusal, match=f"^{name}='"):
        own(**{name: value})
