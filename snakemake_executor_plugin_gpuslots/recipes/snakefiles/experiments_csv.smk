# Run COMMAND --COLUMN VALUE ... for each row of a table.
#
#   gpuslots recipe experiments_csv > Snakefile
#   snakemake --executor gpuslots -j 8 \
#       --config experiments=runs.csv command="python train.py" outdir=results
#
# Optional: extra, flags, columns, fill, prologue, gpus, threads.

from snakemake_executor_plugin_gpuslots.recipes import experiments

recipe = experiments(config)


rule all:
    input:
        recipe.paths("done/{name}"),


rule experiment:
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
