"""Each spelling of a request."""

from fractions import Fraction

import pytest
from msgspec.structs import replace

from snakemake_executor_plugin_gpuslots.model.errors import Refusal
from snakemake_executor_plugin_gpuslots.model.request import Request
from snakemake_executor_plugin_gpuslots.plugin import dialects
from snakemake_executor_plugin_gpuslots.plugin.resources import NAMES, NO_GPU, request_of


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
        ({"slurm_partition": "gpu", "tasks_per_gpu": 2, "gpu_model": ""}, None),
        ({"gpu_model": "a100"}, asks(1, models=("a100",))),
        ({"gpu": 0, "gpu_model": "a100"}, NO_GPU),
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


@pytest.mark.parametrize(
    ("resources", "expected"),
    [
        ({"gres": "shard:1"}, asks(1)),
        ({"gres": "shard:a100:4"}, asks(1, models=("a100",))),
        ({"gres": "mps:25"}, asks(1, Fraction(1, 4))),
        ({"gres": "gpu:rtx3090:1"}, asks(1, models=("rtx3090",))),
        ({"slurm_extra": "'--gpus=1 --gres=gpumem:80g'"}, asks(1, least_gpu_mib=76294)),
        ({"slurm_extra": "--gres=gpu:1,VRAM:20G"}, asks(1, least_gpu_mib=19074)),
        ({"slurm_extra": "--gpus a100:2 -p gpu"}, asks(2, models=("a100",))),
        ({"slurm_extra": "--tres-per-task=gres/gpu:2"}, asks(2)),
        ({"slurm_extra": "-G 1 -C 'a100|h100' --mem-per-gpu=4G"}, asks(1, models=("a100|h100",))),
        ({"gpu": 1, "constraint": "v100&avx2", "slurm_partition": "gpu"}, asks(1, models=("v100",))),
        ({"lsf_extra": "-R a100 -gpu num=2"}, asks(2, models=("a100",))),
        ({"lsf_extra": '-gpu "mode=shared:num=2:gmem=10G"'}, asks(2, least_gpu_mib=9537)),
        ({"lsf_extra": "-R rusage[ngpus_physical=3]"}, asks(3)),
        ({"lsf_extra": "-gpu -"}, asks(1)),
        ({"sge_extra": "-l gpu=1"}, asks(1)),
        ({"pbs_extra": "-l select=1:ncpus=4:ngpus=2"}, asks(2)),
        ({"request_gpus": 2, "gpus_minimum_memory": 8000}, asks(2, least_gpu_mib=7630)),
        ({"_gpus": 1, "htcondor_gpus_min_mem_mb": 8000}, asks(1, least_gpu_mib=7630)),
        ({"nvidia_gpu": "nvidia-tesla-t4"}, asks(1, models=("nvidia-tesla-t4",))),
        ({"gpu": 1, "tmpdir": "/scratch/gpu01", "cpus_per_gpu": 4, "mem_mb": 100}, asks(1)),
    ],
)
def test_other_clusters_ways_to_ask_are_understood_without_a_warning(resources, expected):
    assert own(**resources) == expected and dialects.ignored(resources, NAMES, has_gpu=True) == {}


@pytest.mark.parametrize(
    ("name", "value", "has_gpu", "hint"),
    [
        ("gpu_id", 1, True, "'gpu_devices'"),
        ("gpu_memory", 9, True, "'gpu_mem'"),
        ("vram_gb", 9, True, "'gpu_mem'"),
        ("gpu_type", "a100", True, "'gpu_model'"),
        ("num_gpus", 1, False, "'gpu'"),
        ("gpu_capability", "8.6", True, None),
        ("require_gpus", "Capability > 7", True, None),
        ("slurm_extra", "--gres=gpu:1,gpu_cc:80", True, None),
        ("slurm_partition", "gpu", False, "add gpu=1"),
        ("gres", "a100:2", False, "add gpu=1"),
        ("constraint", "a100", False, "add gpu=1"),
        ("extra", "--gres=gpu:1", False, "add gpu=1"),
        ("extra", "--gres=gpu:4", True, None),
        ("accelerators", 1, False, "add gpu=1"),
    ],
)
def test_what_is_not_understood_is_named_with_a_hint_that_is_right_or_none(name, value, has_gpu, hint):
    found = dialects.ignored({name: value, "mem_mb": 100}, NAMES, has_gpu)
    assert list(found) == [name] and (hint in found[name] if hint else not found[name])


def test_a_cpu_rules_ordinary_resources_draw_no_warning():
    resources = {
        "slurm_extra": "--mail-type=END -N 1",
        "constraint": "avx512",
        "gres": "lscratch:50",
        "gpu": 0,
    }
    assert dialects.ignored(resources | {"tmpdir": "/gpu/tmp", "runtime": 100}, NAMES, has_gpu=False) == {}
