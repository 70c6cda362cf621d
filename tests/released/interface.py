"""Everything that a script can see of gpuslots, collected by using it."""

import json
import re
import sys

from ..lab import PACKAGE, REPO, until


def keys(value, path=""):
    """Each key of a JSON value, with the type under it."""
    if isinstance(value, dict):
        return {key for name, inner in value.items() for key in keys(inner, f"{path}.{name}")}
    if isinstance(value, list):
        return {key for inner in value for key in keys(inner, f"{path}[]")}
    return {f"{path}: {'number' if type(value) in (int, float) else type(value).__name__}"}


def flags(text):
    return set(re.findall(r"^  (?:-h, )?(--[\w-]+)", text, re.MULTILINE))


def json_keys(lab, *arguments):
    return keys(json.loads(lab.stdout(*arguments, "--json")))


def added_variables(lab, job):
    added = job.env.keys() - lab.env.keys() - {"SHLVL", "PWD", "LC_CTYPE"}
    return {name for name in added if not name.startswith("_")}


def observe(lab, version):
    """What that release had, as the installed gpuslots has it."""
    seen = _since_0_1(lab)
    if version != "0.1":
        seen |= _since_0_2(lab)
    if version not in ("0.1", "0.2"):
        seen |= _since_0_3(lab)
    return {kind: sorted(names) for kind, names in seen.items()}


def _since_0_1(lab):
    lab.gpus.show(2)
    lab.outside(1, 9000)
    lab.rules(train=(4, 'gpu_mem="8GB"', "hold mib=4000 util=10 sleep=0.6"))
    run = lab.snakemake("--gpuslots-log-dir", "logs")
    job = lab.started(count=3)
    status = until(lambda: _if_measured(lab.status()))
    lab.release()
    run.succeeds()
    log = (lab.work / "logs/train.i=0.log").read_text()
    report = keys(lab.report())
    # A report says what came of sharing only once a job has run alone too.
    lab.snakemake("--forceall", "train.0", "train.1", jobs=1).succeeds()
    report |= keys(lab.report())

    lab.gpuslots("run", "--", "gpuslots", "launch", "--", lab.job_script, "rank").succeeds()
    code = f"import json, {PACKAGE}.recipes as r; print(json.dumps([r.__all__, dir(r.Recipe)]))"
    exports, methods = json.loads(lab.start(sys.executable, "-c", code).succeeds())
    return {
        "snakemake flags": {f for f in flags(lab.start("snakemake", "--help").succeeds()) if "gpuslots" in f},
        "gpuslots flags": flags(lab.stdout("--help")),
        **_flags_of(lab, "status", "run", "launch", "report"),
        "job variables": added_variables(lab, job),
        "rank variables": added_variables(lab, lab.started("rank")),
        "status keys": keys(status),
        "report keys": report,
        "log headers": set(re.findall(r"^# ([\w ]+):", log, re.MULTILINE)),
        "recipes exports": set(exports),
        "Recipe's methods": {name for name in methods if not name.startswith("_")},
    }


def _if_measured(status):
    """Until its jobs have been sampled, some of a status's values are null."""
    leases = status["devices"][0]["leases"]
    measured = all(lease["memory_used_mb"] and lease.get("idle_seconds", 0) is not None for lease in leases)
    published = all(run["jobs_running"] for run in status.get("runs", ())) and status.get("runs") != []
    return status["waiting"] and measured and published and status


def _since_0_2(lab):
    lab.configure(f'usage-dir = "{lab.root}/usage"')
    (lab.events / "go").unlink()
    lab.write("cmds.txt", "$JOB line1 hold exit=3\n$JOB line2 seed=2\n")
    batch = lab.gpuslots("batch", "cmds.txt", "--retries", "1")
    line = lab.started("line")
    until(lambda: lab.status()["runs"])
    queue = json_keys(lab, "queue")
    lab.release()
    batch.fails()
    checks = json.loads(lab.stdout("doctor", "--json"))
    return {
        **_flags_of(lab, "batch", "recipe", "queue", "cancel", "prioritize", "limit", "usage", "doctor"),
        "batch variables": added_variables(lab, line),
        "queue keys": queue,
        "usage keys": json_keys(lab, "usage"),
        "doctor keys": keys(checks),
        "doctor's checks": {check["name"] for check in checks["checks"]},
        "keys of failures": {
            key for key in json_keys(lab, "report") if "_jobs[" in key or "attempts[" in key
        },
        "keys of --by": {key for key in json_keys(lab, "report", "--by", "seed") if key.startswith(".by")},
        "keys of --runs": json_keys(lab, "report", "--runs"),
        "CSV columns": lab.stdout("report", "--csv", "--run", "1").splitlines()[0].split(","),
        "recipes": re.findall(r"^(\w+)  ", lab.stdout("recipe"), re.MULTILINE),
    }


def _since_0_3(lab):
    lab.submit("submitted", "--on-fail", "env -0 > draft; mv draft told", job="exit=3")
    lab.gpuslots("wait").fails()
    told = until(lambda: (lab.work / "told").exists() and (lab.work / "told").read_text())
    return {
        **_flags_of(lab, "submit", "jobs", "wait", "logs", "requeue"),
        "submitted variables": added_variables(lab, lab.started("submitted")),
        "on-fail variables": set(re.findall(r"(?:^|\0)(GPUSLOTS_\w+)=", told)) - lab.env.keys(),
        "jobs keys": json_keys(lab, "jobs"),
    }


def names_in_reference():
    """The flags, variables, resources, keys and values that the reference has in backticks."""
    code = " ".join(re.findall(r"`([^`\n]+)`", (REPO / "docs/reference.md").read_text()))
    return set(re.findall(r"(?<![\w./-])-{0,2}[A-Za-z_][\w-]+", code))


def _flags_of(lab, *commands):
    return {f"{name} flags": flags(lab.stdout(name, "--help")) for name in commands}
