"""Train a network with one hidden layer: on the leased GPU if PyTorch sees it, else on the CPU."""

import argparse
import os

import numpy as np

STEPS = 500


def gpu():
    """PyTorch, if it is installed and sees a GPU."""
    if os.environ.get("GPUSLOTS_UUIDS", "").startswith("GPU-pretend"):
        return None  # spares a laptop PyTorch's slow import
    try:
        import torch
    except ImportError:
        return None
    return torch if torch.cuda.is_available() else None


def train(xp, x, targets, w1, b1, w2, b2, lr):
    """Gradient descent, in the few operations that NumPy and PyTorch spell alike."""
    for _ in range(STEPS):
        hidden = xp.tanh(x @ w1 + b1)
        scores = xp.exp(hidden @ w2 + b2)
        error = (scores / scores.sum(1)[:, None] - targets) / len(x)
        back = error @ w2.T * (1 - hidden**2)
        w1, b1 = w1 - lr * x.T @ back, b1 - lr * back.sum(0)
        w2, b2 = w2 - lr * hidden.T @ error, b2 - lr * error.sum(0)
    return w1, b1, w2, b2


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data")
    parser.add_argument("model")
    parser.add_argument("--hidden", type=int, required=True)
    parser.add_argument("--lr", type=float, required=True)
    args = parser.parse_args()

    data, random = np.load(args.data), np.random.default_rng(0)
    shapes = [(64, args.hidden), args.hidden, (args.hidden, 10), 10]
    arrays = [
        data["train_x"],
        np.eye(10)[data["train_y"]],
        *(random.normal(0, 0.1, shape) for shape in shapes),
    ]
    arrays = [array.astype(np.float32) for array in arrays]
    if torch := gpu():
        where = f"GPU {os.environ.get('CUDA_VISIBLE_DEVICES', 0)} ({torch.cuda.get_device_name()})"
        weights = [w.cpu().numpy() for w in train(torch, *(torch.tensor(a).cuda() for a in arrays), args.lr)]
    else:
        where = "the CPU (PyTorch is not installed, or sees no GPU)"
        weights = train(np, *arrays, args.lr)
    np.savez(args.model, *weights, hidden=args.hidden, lr=args.lr)
    print(f"hidden={args.hidden} lr={args.lr}: trained on {where}")


main()
