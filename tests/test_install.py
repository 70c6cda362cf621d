"""The package as users install it, and the example."""

import csv
import shutil
import sys
import sysconfig

from .lab import PACKAGE, REPO


def install(lab, source):
    """Outside the checkout. The dependencies come from this environment; our own package must not."""
    copy, venv = lab.root / "checkout", lab.root / "venv"
    shutil.copytree(REPO, copy, ignore=shutil.ignore_patterns(".*", "__pycache__", "results"))
    pip = (sys.executable, "-m", "pip", "--quiet")
    if source == "wheel":
        lab.start(*pip, "wheel", "--no-deps", "--no-build-isolation", "-w", lab.root, copy).succeeds()
        (target,) = lab.root.glob("*.whl")
    else:
        commit = (
            "git init -q && git add . && git -c user.name=test -c user.email=test@localhost commit -qm test"
        )
        lab.start("sh", "-c", commit, cwd=copy).succeeds()
        target = f"git+{copy.as_uri()}"
    lab.start(sys.executable, "-m", "venv", "--without-pip", venv).succeeds()
    (site,) = venv.glob("lib/*/site-packages")
    (site / "dependencies.pth").write_text(sysconfig.get_path("purelib"))
    python = venv / "bin/python"
    lab.start(
        python, *pip[1:], "install", "--no-deps", "--no-build-isolation", "--ignore-installed", target
    ).succeeds()
    shutil.copytree(copy / "example_workflow", lab.work, dirs_exist_ok=True)
    shutil.rmtree(copy)
    assert str(site) in lab.start(python, "-c", f"import {PACKAGE} as p; print(p.__file__)").succeeds()
    lab.gpus.show(0)
    return venv


def test_installed_from_a_wheel_it_runs_the_example(lab):
    venv = install(lab, "wheel")
    example = (venv / "bin/python", "-m", "snakemake", "--executor", "gpuslots", "-j", 8)
    assert lab.start(*example).succeeds().count("trained on the CPU") == 12
    scores = [float(row["accuracy"]) for row in csv.DictReader((lab.work / "results/accuracy.csv").open())]
    assert len(scores) == 12 and max(scores) > 0.9
    assert (lab.work / "results/accuracy.png").read_bytes().startswith(b"\x89PNG")
    assert "Nothing to be done" in lab.start(*example).succeeds()
    lab.start(venv / "bin/gpuslots", "report", "--html", "report.html").succeeds()


def test_installed_from_git_it_has_its_command_and_its_recipes(lab):
    venv = install(lab, "git")
    lab.write("cmds.txt", "touch one")
    lab.start(venv / "bin/gpuslots", "batch", "cmds.txt", "--fallback-gpus", 1).succeeds()
    assert (lab.work / "one").exists()
    assert "rule chunk" in lab.start(venv / "bin/gpuslots", "recipe", "task_array").succeeds()
