"""Models, as cluster users write them."""

import pytest

from snakemake_executor_plugin_gpuslots.model.gpu import Gpu


@pytest.mark.parametrize(
    ("name", "matches", "others"),
    [
        (
            "NVIDIA GeForce RTX 3090",
            "rtx3090 RTX_3090 3090 geforce-rtx-3090 nvidia a100|3090 3090_24g",
            "309 tesla3 amd",
        ),
        ("NVIDIA GeForce GTX 1080 Ti", "gtx1080ti 1080ti gtx1080", "rtx3090 108"),
        (
            "NVIDIA A100-SXM4-80GB",
            "a100 a100_80gb a100-80g a10080gb v100,a100 nvidia-tesla-a100",
            "a10 a100-40gb tesla",
        ),
        ("Tesla V100-PCIE-32GB", "tesla teslav100 v100 v100-32g", "v10 v100s"),
        ("NVIDIA A100-SXM4-40GB MIG 1g.10gb", "1g.10gb a100_1g.10gb", "2g.10gb"),
    ],
)
def test_models(name, matches, others):
    gpu = Gpu(0, "GPU-0", name, 24576)
    assert [model for model in matches.split() if not gpu.is_a(model)] == []
    assert [model for model in others.split() if gpu.is_a(model)] == []
