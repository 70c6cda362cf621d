"""Trains a network on random data for a fixed number of steps: `python torch_job.py small 5000`."""

import sys

import torch
from torch import nn


def small():
    """Each kernel is over before Python has launched the next."""
    layers = nn.Linear(784, 512), nn.ReLU(), nn.Linear(512, 512), nn.ReLU(), nn.Linear(512, 784)
    return nn.Sequential(*layers), (128, 784)


def large():
    """A transformer of 150 million parameters, with 16,384 tokens in a batch."""
    layers = (nn.TransformerEncoderLayer(1024, 16, 4096, batch_first=True) for _ in range(12))
    return nn.Sequential(*layers), (32, 512, 1024)


if __name__ == "__main__":
    with torch.device("cuda"):
        model, shape = {"small": small, "large": large}[sys.argv[1]]()
        data = torch.randn(shape)
    optimiser = torch.optim.AdamW(model.parameters(), lr=1e-4)
    for _ in range(int(sys.argv[2])):
        with torch.autocast("cuda", torch.bfloat16):
            loss = nn.functional.mse_loss(model(data), data)
        optimiser.zero_grad()
        loss.backward()
        optimiser.step()
    assert loss.isfinite()
