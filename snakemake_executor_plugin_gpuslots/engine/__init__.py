"""One run: the state of each job, from waiting to its end. It knows nothing of Snakemake."""
