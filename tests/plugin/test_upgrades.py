"""When Snakemake or pynvml is not as we expect. Each test alters a copy of the installed one."""

import re
import shutil
import sys
from pathlib import Path

import pytest
import snakemake

from ..lab import PACKAGE

SUPPORTED = "We support Snakemake 8.30 to 9."


@pytest.fixture
def alter(lab):
    copy = shutil.copytree(Path(snakemake.__file__).parent, lab.root / "site/snakemake")
    lab.env["PYTHONPATH"] += f":{copy.parent}"
    lab.rules(train=(4, "gpu=1", ""))

    def alter(files, old, new):
        paths = [path for path in copy.glob(files) if re.search(old, path.read_text())]
        assert paths, f"this Snakemake has no {old}"
        for path in paths:
            path.write_text(re.sub(old, new, path.read_text()))
        return copy

    return alter


def test_loading_the_plugin_imports_only_snakemakes_interface(lab):
    code = f"""
import sys, snakemake_interface_executor_plugins.executors.base, snakemake_interface_common.exceptions
before = set(sys.modules)
from {PACKAGE} import Executor, ExecutorSettings, common_settings
print(*{{name.partition(".")[0] for name in set(sys.modules) - before}} - sys.stdlib_module_names)
"""
    imported = set(lab.start(sys.executable, "-c", code).succeeds().split())
    assert imported - {"snakemake_interface_executor_plugins"} == {PACKAGE}


@pytest.mark.core
def test_a_module_that_has_moved_costs_only_our_executor(lab, alter):
    copy = alter("**/*.py", r"snakemake\.exceptions\b", "snakemake.errors")
    (copy / "exceptions.py").rename(copy / "errors.py")
    lab.snakemake().refuses("snakemake.exceptions", SUPPORTED)
    lab.start("snakemake", "-j", 2).succeeds()


def test_a_hook_that_is_gone_is_named(lab, alter):
    alter("**/*.py", r"\bupdate_available_resources\b", "book_resources")
    lab.snakemake().refuses("update_available_resources", SUPPORTED)
    lab.start("snakemake", "-j", 2).succeeds()


@pytest.mark.core
def test_a_selector_that_is_not_called_stops_the_run_before_any_output(lab, alter):
    alter("**/*scheduler.py", r"self\.job_selector\(needrun\)", "self.choose(needrun)")
    alter("**/*scheduler.py", r"    def job_selector\(", "    job_selector = None\n    def choose(")
    lab.write("train.0", "an earlier result")
    lab.snakemake("--keep-going", "--forceall").refuses("without asking us", SUPPORTED)
    assert not lab.jobs() and [path.read_text() for path in lab.work.glob("train.*")] == ["an earlier result"]


@pytest.mark.core
def test_a_shell_that_does_without_our_launch_is_refused_before_any_job(lab, alter):
    alter("shell.py", r"sp\.Popen\(", "__import__('subprocess').Popen(")
    lab.snakemake().refuses("cannot give a GPU", SUPPORTED)
    assert re.search(
        "failed +Snakemake: .*cannot give a GPU", " ".join(lab.gpuslots("doctor").fails().split())
    )
    assert not lab.jobs()


@pytest.mark.parametrize(
    ("file", "old", "new"),
    [
        ("shell.py", r"sp\.Popen\(", "(sp if jobid is None else __import__('subprocess')).Popen("),
        ("executors/local.py", r"self\.cached_or_run, job, run_wrapper", "run_wrapper"),
        ("executors/local.py", r"future = self\.run_single_job\(job\)", "future = self.pool.submit(int)"),
    ],
)
def test_a_job_that_ran_past_our_launch_stops_the_run_and_leaves_no_output(lab, alter, file, old, new):
    alter(file, old, new)
    snakefile = lab.work / "Snakefile"
    snakefile.write_text(snakefile.read_text().replace("$JOB", "touch {output}; $JOB"))
    lab.snakemake("--keep-going", "--retries", 2).refuses("without letting us choose", SUPPORTED)
    assert len(lab.jobs()) <= 2 and not list(lab.work.glob("train.*")) and lab.free() == "0,1"


def test_a_newer_snakemake_draws_one_warning(lab, alter):
    alter("__init__.py", r"__version__ = .*", '__version__ = "9.999.0"')
    assert lab.snakemake().succeeds().count("Snakemake 9.999.0 is newer than") == 1
    assert len(lab.jobs()) == 4


@pytest.mark.parametrize(
    ("source", "fix"),
    [("", "pip uninstall pynvml"), ("import a_missing_module", "pip install --force-reinstall nvidia-ml-py")],
)
def test_the_wrong_pynvml_costs_only_gpu_jobs(lab, source, fix):
    lab.env["PYTHONPATH"] += f":{lab.write('site/pynvml/__init__.py', source).parent.parent}"
    lab.rules(train=(1, "gpu=1", ""), other=(1, "", ""))
    lab.snakemake().refuses(fix)
    lab.gpuslots("status").refuses(fix)
    lab.snakemake("other.0").succeeds()
    lab.start("snakemake", "-j", 1).succeeds()
