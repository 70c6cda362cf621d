"""Split scikit-learn's copy of the UCI handwritten digits (E. Alpaydin and C. Kaynak)."""

import sys

import numpy as np
from sklearn.datasets import load_digits

images, labels = load_digits(return_X_y=True)
images = (images / 16).astype(np.float32)
test, train = np.split(np.random.default_rng(0).permutation(len(labels)), [len(labels) // 4])
np.savez(sys.argv[1], train_x=images[train], train_y=labels[train], test_x=images[test], test_y=labels[test])
