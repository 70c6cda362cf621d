# Run COMMAND for each chunk of tasks, with TASK_INDEX, TASK_STEPSIZE and TASK_LAST set.
#
#   gpuslots recipe task_array > Snakefile
#   snakemake --executor gpuslots -j 8 \
#       --config n_tasks=100 tasks_per_job=10 command="python work.py" outdir=results
#
# Optional: prologue, gpus (0 for CPUs alone), threads.

from snakemake_executor_plugin_gpuslots.recipes import task_array

recipe = task_array(config)


rule all:
    input:
        recipe.paths("done/{name}"),


rule chunk:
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
