"""Plot accuracy against learning rate, with a line for each width."""

import sys

import numpy as np
from matplotlib.figure import Figure

table = np.genfromtxt(sys.argv[1], delimiter=",", names=True)
figure = Figure(figsize=(5, 3.5), layout="constrained")
axes = figure.subplots()
for hidden, marker in zip(np.unique(table["hidden"]), "os^", strict=False):
    rows = table[table["hidden"] == hidden]
    axes.plot(rows["lr"], rows["accuracy"], marker=marker, label=f"{hidden:.0f} hidden units")
axes.set(xscale="log", xlabel="learning rate", ylabel="accuracy on held-out digits")
axes.legend()
figure.savefig(sys.argv[2], dpi=150)
