"""Everything that a script can see of gpuslots, collected by using it."""

import json
import re
import sys

from ..lab import PACKAGE, until


def keys(value, path=""):
    """Each key of a JSON value, with the type under it."""
    if isinstance(value, dict):
        return {key for name, inner in value.items() for key in keys(inner, f"{path}.{name}")}
    if isinstance(value, list):
        return {key for inner in value for key in keys(inner, f"{path}[]")}
    return {f"{path}: {'number' if type(value) in (int, float) else type(value).__name__}"}


def flags(text):
    return set(re.findall(r"^  (?:-h, )?(--[\w-]+)", text, re.MULTILINE))


def observe(lab):
    lab.gpus.show(2)
    lab.outside(1, 9000)
    lab.rules(train=(4, 'gpu_mem="8GB"', "hold mib=4000 util=10 sleep=0.6"))
    run = lab.snakemake("--gpuslots-log-dir", "logs")
    job = lab.started(count=3)
    status = until(lambda: (found := lab.status())["waiting"] and found)
    lab.release()
    run.succeeds()
    log = (lab.work / "logs/train.i=0.log").read_text()

    lab.gpuslots("run", "--", "gpuslots", "launch", "--", lab.job_script, "rank").succeeds()
    code = f"import json, {PACKAGE}.recipes as r; print(json.dumps([r.__all__, dir(r.Recipe)]))"
    exports, methods = json.loads(lab.start(sys.executable, "-c", code).succeeds())
    seen = {
        "snakemake flags": {f for f in flags(lab.start("snakemake", "--help").succeeds()) if "gpuslots" in f},
        "gpuslots flags": flags(lab.stdout("--help")),
        **{
            f"{name} flags": flags(lab.stdout(name, "--help"))
            for name in ("status", "run", "launch", "report")
        },
        "job variables": job.env.keys() - lab.env.keys() - {"_", "SHLVL", "PWD", "LC_CTYPE"},
        "rank variables": lab.started("rank").env.keys() - lab.env.keys() - {"_", "SHLVL", "PWD", "LC_CTYPE"},
        "status keys": keys(status),
        "report keys": keys(lab.report()),
        "log headers": set(re.findall(r"^# ([\w ]+):", log, re.MULTILINE)),
        "recipes exports": set(exports),
        "Recipe's methods": {name for name in methods if not name.startswith("_")},
    }
    return {kind: sorted(names) for kind, names in seen.items()}
