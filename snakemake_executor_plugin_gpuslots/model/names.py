"""The names by which we know our own processes."""

# This is what `ps` calls them.
FORK_SERVER = "gpu-forkserver"
SUPERVISOR = "gpu-supervisor"
RUNNER = "gpuslots-runner"

RUNNER_MODULE = "snakemake_executor_plugin_gpuslots.plain_jobs.runner"
LABEL_VARIABLE = "_GPUSLOTS_LABEL"  # It tells which job has left a process behind.
