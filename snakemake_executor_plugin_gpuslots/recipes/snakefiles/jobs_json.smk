# Run COMMAND ARGS --out OUTDIR/NAME.json for each entry of a JSON object of names and argument lists.
#
#   gpuslots recipe jobs_json > Snakefile
#   snakemake --executor gpuslots -j 8 \
#       --config jobs=jobs.json command="python evaluate.py" outdir=results
#
# Optional: prologue, gpus, threads.

import os

from snakemake_executor_plugin_gpuslots.recipes import job_list

recipe = job_list(config)
results = dict(zip(recipe.names, recipe.paths("{name}.json")))
empty = [name for name, path in results.items() if os.path.isfile(path) and not os.path.getsize(path)]


rule all:
    input:
        results.values(),
        # Asking for a job's other, temporary output is what runs it again.
        recipe.paths("logs/{name}.again", empty),


rule job:
    output:
        ensure(recipe.path("{name}.json"), non_empty=True),
        temp(touch(recipe.path("logs/{name}.again"))),
    log:
        recipe.log,
    params:
        command=recipe.command,
    threads: recipe.threads
    resources:
        gpu=recipe.gpus,
    shell:
        "{params.command}"
