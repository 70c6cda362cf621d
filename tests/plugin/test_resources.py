"""Each spelling of a request."""

from fractions import Fraction

import pytest
from msgspec.structs import replace

from snakemake_executor_plugin_gpuslots.model.errors import Refusal
from snakemake_executor_plugin_gpuslots.model.request import Request
from snakemake_executor_plugin_gpuslots.plugin.resources import NO_GPU, request_of


def asks(count, share=None, memory_mib=None, **more):
    return Request(count, share=share or Fraction(0 if memory_mib else 1), memory_mib=memory_mib, **more)


def own(**resources):
    request = request_of(resources, own=resources, overridden=())
    return request and replace(request, declared=None)


@pytest.mark.parametrize("name", ["gpu", "gpus", "GPU", "nvidia_gpu"])
@pytest.mark.parametrize(
    ("value", "expected"),
    [
        (2, asks(2)),
        (True, asks(1)),
        ("2", asks(2)),
        (" 2.0 ", asks(2)),
        ("a100:2", asks(2, models=("a100",))),
        ("gpu", asks(1)),
        ("gpu:2", asks(2)),
        ("gpu:tesla", asks(1, models=("tesla",))),
        ("'gpu:a100:1'", asks(1, models=("a100",))),
        ("lscratch:50,gpu:1", asks(1)),
        ("0.25", asks(1, Fraction(1, 4))),
        (str(1 / 3), asks(1, Fraction(1, 3))),
        (0, NO_GPU),
        ("", NO_GPU),
    ],
)
def test_counts(name, value, expected):
    assert own(**{name: value}) == expected


@pytest.mark.parametrize(
    ("resources", "expected"),
    [
        ({"gres": "gpu:tesla:2"}, asks(2, models=("tesla",))),
        ({"gres": "a100:2"}, None),
        ({"gres": "lscratch:50"}, None),
        ({"gres": ""}, None),
        ({"slurm_extra": "'--qos=long --gres=gpu:2'"}, asks(2)),
        ({"slurm_extra": "--gres 'lscratch:5,gpu:a40:3'"}, asks(3, models=("a40",))),
        ({"slurm_extra": "--gpus=2"}, asks(2)),
        ({"slurm_extra": "-G2 --gres-flags=enforce-binding"}, asks(2)),
        ({"slurm_extra": "--mail-type=END"}, None),
        ({"gpu": 1, "gpus": 3, "gres": "gpu:2"}, asks(3)),
        ({"gpu": 0, "gres": "gpu:2"}, asks(2)),
        ({"gpu": 2, "jobs_per_gpu": 4}, asks(2, Fraction(1, 4))),
        ({"jobs_per_gpu": 2}, asks(1, Fraction(1, 2))),
        ({"gpu": 1, "gpu_devices": 0}, asks(1, devices="0")),
        ({"gpu_mem": "8GB"}, asks(1, memory_mib=7630)),
        ({"gpu_mem": "8 GiB"}, asks(1, memory_mib=8192)),
        ({"gpu_mem": 8000}, asks(1, memory_mib=7630)),
        ({"gpu_mem_mb": 8000}, asks(1, memory_mib=7630)),
        ({"gpu": 2, "gpu_mem_mib": 8000}, asks(2, memory_mib=8000)),
        ({"gpu": 0, "gpu_mem": "8GB"}, NO_GPU),
        ({"gpu": 1, "gpu_model": "a100", "gpu_manufacturer": "nvidia"}, asks(1, models=("a100", "nvidia"))),
        ({"slurm_partition": "gpu", "tasks_per_gpu": 2, "gpu_model": "a100"}, None),
    ],
)
def test_combinations(resources, expected):
    assert own(**resources) == expected


def test_the_command_line_beats_the_rule_and_defaults_hide_nothing():
    assert request_of({"gpu": 1, "gpus": 4}, own={"gpus"}, overridden={"gpu"}) == asks(1)
    assert (
        request_of({"gpu_mem": "1GiB", "gpu_mem_mib": 9000}, {"gpu_mem_mib"}, {"gpu_mem"}).memory_mib == 1024
    )
    assert request_of({"gpu": 0, "jobs_per_gpu": 2}, own=(), overridden=()) is None
    assert request_of({"gpu": 0, "gpu_mem_mib": 900}, own={"gpu_mem_mib"}, overridden=()) == asks(
        1, memory_mib=900, declared="900 MiB"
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
