# Run one job on several GPUs, with one process for each.
#
#   gpuslots recipe multi_gpu > Snakefile
#   snakemake --executor gpuslots -j 8 \
#       --config gpus=4 command="python train.py" outdir=results
#
# Optional: launcher (launch or torchrun), prologue, threads.

from snakemake_executor_plugin_gpuslots.recipes import multi_gpu

recipe = multi_gpu(config)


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
