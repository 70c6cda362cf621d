# Run COMMAND under Open MPI: one rank for each of `gpus` GPUs, or `n_procs` ranks on CPUs.
#
#   gpuslots recipe mpi > Snakefile
#   snakemake --executor gpuslots -j 8 \
#       --config gpus=4 command="python train.py" outdir=results
#
# Optional: prologue, threads.

from snakemake_executor_plugin_gpuslots.recipes import mpi

recipe = mpi(config)


rule all:
    input:
        recipe.paths("done/{name}"),


rule ranks:
    output:
        touch(recipe.path("done/{name}")),
    log:
        recipe.log,
    params:
        command=recipe.command,
        rerun_if_changed=recipe.signature,
    threads: recipe.threads
    resources:
        gpu=recipe.gpus,
    shell:
        "{params.command}"
