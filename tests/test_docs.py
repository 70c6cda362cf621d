"""The docs' snippets run, and the reference is complete."""

import json
import re
import shutil
import sys

import pytest

from snakemake_executor_plugin_gpuslots.cli.parser import build_parser
from snakemake_executor_plugin_gpuslots.ledger import records
from snakemake_executor_plugin_gpuslots.plugin.resources import NAMES
from snakemake_executor_plugin_gpuslots.settings.table import flags_of

from .lab import PACKAGE, REPO, require
from .made_up import write_history

PAGES = [*sorted(REPO.glob("*.md")), *sorted(REPO.glob("docs/*.md"))]
FILES = {
    "snakefile": "Snakefile",
    "yaml": "profiles/default/config.yaml",
    "json": "jobs.json",
    "csv": "runs.csv",
    "txt": "cmds.txt",
    "toml": "../gpuslots.toml",
}
REFERENCE = (REPO / "docs/reference.md").read_text()

# It stands in for vLLM, and is not ready at once.
SERVER = """
import http.server, sys
option = lambda name: sys.argv[sys.argv.index(name) + 1]
class Handler(http.server.BaseHTTPRequestHandler):
    asked = 0
    def do_GET(self):
        Handler.asked += 1
        self.send_response(200 if Handler.asked > 3 else 503)
        self.end_headers()
    def do_POST(self):
        question = self.rfile.read(int(self.headers["Content-Length"]))
        self.do_GET()
        self.wfile.write(f"{option('--gpu-memory-utilization')} ".encode() + question)
http.server.ThreadingHTTPServer.request_queue_size = 100
http.server.ThreadingHTTPServer(("127.0.0.1", int(option("--port"))), Handler).serve_forever()
"""


def blocks(page):
    return re.findall(r"^```(\w+)\n(.*?)^```", page.read_text(), re.MULTILINE | re.DOTALL)


@pytest.mark.parametrize(
    "page", [page for page in PAGES if "sh" in dict(blocks(page))], ids=lambda page: page.name
)
def test_snippets_run(lab, page):
    """A block of a file's kind is saved, and an `sh` block is run. `bash` blocks only install."""
    for text, program in (("recipe mpi", "mpirun"), ("curl ", "curl")):
        require(text not in page.read_text() or shutil.which(program), program)
    lab.write("bin/vllm", f"#!{sys.executable}\n{SERVER}").chmod(0o755)
    lab.env["PATH"] = f"{lab.work}/bin:{lab.env['PATH']}"
    lab.write("train.py", 'import sys\nif "--out" in sys.argv: open(sys.argv[-1], "w").write("{}")')
    write_history(lab.work, 10)
    for kind, text in blocks(page):
        if kind in FILES:
            lab.write(FILES[kind], text.replace("/var/lib", str(lab.root)))
        elif kind == "sh":
            assert "othing to " not in lab.start("bash", "-ec", text).succeeds()
    if "vllm serve" in page.read_text():
        answers = {path.read_text() for path in lab.work.glob("answers/*")}
        assert len(answers) == 50 and all(answer.startswith("0.5 ") for answer in answers)


def test_the_reference_lists_every_setting_resource_and_option():
    parser = build_parser()
    flags = {
        flag
        for command in [parser, *parser.commands.choices.values()]
        for flag in command._option_string_actions
    }
    settings = {f"--{name.replace('_', '-')}" for name in flags_of("snakemake")}
    expected = [*(f"--gpuslots{flag[1:]}" for flag in settings), *(flags - settings - {"-h", "--help"})]
    assert [flag for flag in expected if not re.search(rf"(?<![\w-]){flag}(?![\w-])", REFERENCE)] == []
    assert [name for name in NAMES if not re.search(f"`{name}[`=]", REFERENCE)] == []


def test_the_reference_lists_every_variable_and_json_key(lab):
    lab.hold("a", "--gpu-mem", "1GB")
    added = {name for name in lab.jobs()[0].env.keys() - lab.env.keys() if not re.search("ENV_|^_", name)} - {
        "_",
        "SHLVL",
        "PWD",
        "LC_CTYPE",
    }
    status = lab.status()
    names = [*added, *status, *status["devices"][0], *status["devices"][0]["leases"][0]]
    assert len(added) > 8 and [name for name in names if not re.search(f"`{name}[`=]", REFERENCE)] == []
    write_history(lab.work, 3)
    report = lab.report()
    assert [key for key in [*report, *report["rules"][0]] if f"`{key}`" not in REFERENCE] == []


def test_the_documented_lease_record_is_what_we_read_and_write():
    text = dict(blocks(REPO / "docs/internals.md"))["json"]
    assert json.loads(records.dump(records.load_lease(text.encode()))) == json.loads(text)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_and_source_files_exist(page):
    text = page.read_text()
    paths = [page.parent / link for link in re.findall(r"\]\((?!http)([^)#]+)", text)]
    for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#([^)]+)", text):
        headings = re.findall(r"^#+ (.*)", (page.parent / (target or page.name)).read_text(), re.MULTILINE)
        assert anchor in [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings]
    folders = "|".join(path.parent.name for path in (REPO / PACKAGE).glob("*/__init__.py"))
    paths += [REPO / PACKAGE / name for name in re.findall(rf"`((?:{folders})/\w+\.py)`", text)]
    assert [path for path in paths if not path.exists()] == []


@pytest.mark.parametrize("name", ["intro.md", "further.md"])
def test_the_pages_that_the_catalog_shows_have_no_relative_links(name):
    assert not re.findall(r"\]\((?!http)", (REPO / "docs" / name).read_text())
