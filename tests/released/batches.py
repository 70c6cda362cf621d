"""A batch of each kind, with jobs a to d."""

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
