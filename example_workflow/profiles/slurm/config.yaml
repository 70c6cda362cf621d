# The same Snakefile, with each job submitted to Slurm. Needs snakemake-executor-plugin-slurm.
#
#   snakemake --workflow-profile profiles/slurm
#
# It suits only this example, whose rules say gpu=1 and are short. For your own workflow, print a
# profile with `gpuslots report --slurm-profile`.
executor: slurm
jobs: 16
default-resources:
  runtime: 10
  mem_mb: 1000
  # Most clusters also want these:
  # slurm_partition: gpu
  # slurm_account: my_lab
