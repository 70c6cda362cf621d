"""Score each model on the held-out digits."""

import sys

import numpy as np

data_path, table_path, *model_paths = sys.argv[1:]
data = np.load(data_path)
with open(table_path, "w") as table:
    print("hidden,lr,accuracy", file=table)
    for model in map(np.load, model_paths):
        w1, b1, w2, b2 = (model[f"arr_{i}"] for i in range(4))
        guesses = (np.tanh(data["test_x"] @ w1 + b1) @ w2 + b2).argmax(1)
        print(f"{model['hidden']},{model['lr']},{(guesses == data['test_y']).mean():.4f}", file=table)
