"""What the releases were given to work on: a batch of each kind with jobs a to d, and each recipe."""

# The variable that has a job's name holds more arguments for job.sh.
PROGRAM = """
[ "${3:-}" != --out ] || echo half > "$4"
$JOB "$2" $(printenv "$2") || exit 1
[ "${3:-}" != --out ] || echo whole > "$4"
"""

BATCHES = {
    "lines": ("cmds.txt", "".join(f"sh program --name {name}\n" for name in "abcd"), []),
    "table": ("runs.csv", "name\na\nb\nc\nd\n", ["--", "sh", "program"]),
    "table-in-outdir": ("runs.csv", "name\na\nb\nc\nd\n", ["--outdir", "out", "--", "sh", "program"]),
    "list": (
        "jobs.json",
        '{"a": ["-n", "a"], "b": ["-n", "b"], "c": ["-n", "c"], "d": ["-n", "d"]}',
        ["--", "sh", "program"],
    ),
}

# Each recipe's setting, and the files that they name. Every recipe then has two processes to run.
RECIPES = {
    "commands": "commands=cmds.txt",
    "jobs_json": "jobs=jobs.json",
    "experiments_csv": "experiments=runs.csv",
    "task_array": "n_tasks=2",
    "multi_gpu": "gpus=2",
    "mpi": "gpus=2",
}
RECIPE_FILES = {
    "cmds.txt": "sh work.sh --seed 1\nsh work.sh | cat\n",
    "jobs.json": '{"a": [1], "b": ["x y"]}',
    "runs.csv": "lr,fast\n0.1,true\n0.2,false\n",
    "work.sh": '$JOB work; if [ "${2:-}" = --out ]; then echo result > "$3"; fi',
}


def recipe_flags(name):
    return "--config", "command=sh work.sh", RECIPES[name]
