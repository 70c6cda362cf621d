"""Tests start Snakemake hundreds of times, and a quarter of each start goes on collecting garbage."""

import atexit
import gc

gc.set_threshold(1_000_000)
atexit.register(gc.freeze)
