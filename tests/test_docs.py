"""The docs' snippets run, and the reference is complete."""

import json
import re
import shutil

import pytest

from snakemake_executor_plugin_gpuslots.broker.settings import SETTINGS
from snakemake_executor_plugin_gpuslots.cli.parser import build_parser
from snakemake_executor_plugin_gpuslots.ledger import records
from snakemake_executor_plugin_gpuslots.plugin.resources import NAMES

from .lab import PACKAGE, REPO, require
from .made_up import write_history

PAGES = [REPO / "README.md", REPO / "CONTRIBUTING.md", *sorted(REPO.glob("docs/*.md"))]
FILES = {
    "snakefile": "Snakefile",
    "yaml": "profiles/default/config.yaml",
    "json": "jobs.json",
    "csv": "runs.csv",
}
REFERENCE = (REPO / "docs/reference.md").read_text()


def blocks(page):
    return re.findall(r"^```(\w+)\n(.*?)^```", page.read_text(), re.MULTILINE | re.DOTALL)


@pytest.mark.parametrize(
    "page", [page for page in PAGES if "sh" in dict(blocks(page))], ids=lambda page: page.name
)
def test_snippets_run(lab, page):
    """A block of a file's kind is saved, and an `sh` block is run. `bash` blocks only install."""
    if "mpi.smk" in page.read_text():
        require(shutil.which("mpirun"), "Open MPI")
    lab.write("train.py", 'import sys\nif "--out" in sys.argv: open(sys.argv[-1], "w").write("{}")')
    write_history(lab.work, 10)
    for kind, text in blocks(page):
        if kind in FILES:
            lab.write(FILES[kind], text)
        elif kind == "sh":
            env = {"RECIPES": str(REPO / "example_workflow/recipes")}
            assert "Nothing to be done" not in lab.start("bash", "-ec", text, env=env).succeeds()


def test_the_reference_lists_every_setting_resource_and_option():
    commands = build_parser()._subparsers._group_actions[0].choices
    flags = {flag for name in ("run", "launch", "status") for flag in commands[name]._option_string_actions}
    settings = {f"--{name.replace('_', '-')}" for name in SETTINGS}
    expected = [*(f"--gpuslots{flag[1:]}" for flag in settings), *(flags - settings - {"-h", "--help"})]
    assert [flag for flag in expected if flag not in REFERENCE] == []
    assert [name for name in NAMES if not re.search(f"`{name}[`=]", REFERENCE)] == []


def test_the_reference_lists_every_variable_and_json_key(lab):
    lab.hold("a", "--gpu-mem", "1GB")
    added = {name for name in lab.jobs()[0].env.keys() - lab.env.keys() if "ENV_" not in name} - {
        "_",
        "SHLVL",
        "PWD",
        "LC_CTYPE",
    }
    status = lab.status()
    names = [*added, *status, *status["devices"][0], *status["devices"][0]["leases"][0]]
    assert len(added) > 8 and [name for name in names if f"`{name}" not in REFERENCE] == []
    write_history(lab.work, 3)
    report, page = lab.report(), (REPO / "docs/report.md").read_text()
    assert [key for key in [*report, *report["rules"][0]] if f"`{key}`" not in page] == []


def test_the_documented_lease_record_is_what_we_read_and_write():
    text = dict(blocks(REPO / "docs/sharing.md"))["json"]
    assert json.loads(records.dump(records.load_lease(text.encode()))) == json.loads(text)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_and_source_files_exist(page):
    text = page.read_text()
    paths = [page.parent / link for link in re.findall(r"\]\((?!http)([^)#]+)", text)]
    paths += [
        REPO / PACKAGE / name
        for name in re.findall(
            r"`((?:plugin|cli|broker|jobs|history|gpus|ledger|scheduling|model)/\w+\.py)`", text
        )
    ]
    assert [path for path in paths if not path.exists()] == []
