# Run each line of a file as a shell command.
#
#   gpuslots recipe commands > Snakefile
#   snakemake --executor gpuslots -j 8 \
#       --config commands=cmds.txt outdir=results
#
# Optional: prologue, gpus, threads.

from snakemake_executor_plugin_gpuslots.recipes import command_lines

recipe = command_lines(config)


rule all:
    input:
        recipe.paths("done/{name}"),


rule command:
    output:
        touch(recipe.path("done/{name}")),
    log:
        recipe.log,
    params:
        command=recipe.command,
    threads: recipe.threads
    resources:
        gpu=recipe.gpus,
    shell:
        "{params.command}"
