"""The machine's GPUs: one back end for each kind, sampling, and whose each process is."""
