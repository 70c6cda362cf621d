# One Slurm allocation, with gpuslots packing the jobs onto the GPUs that Slurm granted.
#
#   srun --gres=gpu:2 --cpus-per-task=8 snakemake --workflow-profile profiles/slurm-allocation --cores 8
executor: gpuslots
gpuslots-jobs-per-gpu: auto
