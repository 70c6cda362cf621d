"""What a line and its prologue come to in a real bash, as a batch's job and as a rule's."""

import os
import signal
from types import SimpleNamespace

import pytest

from snakemake_executor_plugin_gpuslots.recipes.lines import read_lines

from ..lab import PATIENCE, alive, until

PROGRAMS = {
    "crash": "exit 3",
    "segfault": "kill -SEGV $$",
    "server": "exec sleep 600",
    # It ends once the shell has no other child, so the background jobs have ended and bash has heard of it.
    "later": 'while [ "$(cat /proc/$PPID/task/$PPID/children)" != "$$ " ]; do sleep 0.02; done',
    # It waits for the line's last command and for the test, and then runs its arguments.
    "outlive": 'until [ -e ended ]; do sleep 0.02; done; $JOB left hold; "$@"',
}


@pytest.fixture
def start(lab):
    for name, code in PROGRAMS.items():
        lab.write(f"bin/{name}", f"#!/bin/sh\n{code}\n").chmod(0o755)
    lab.env["PATH"] = f"{lab.work}/bin:{lab.env['PATH']}"

    def start(text, batch=True, **config):
        values = {"batch": batch, "commands": "cmds.txt", "piped": text.encode(), "logdir": "."}
        recipe = read_lines(values | config)
        (name,) = recipe.names
        if batch:
            return lab.start("bash", "-eo", "pipefail", "-c", recipe.jobs[name].script(recipe.prologue))
        return lab.start("bash", "-euo", "pipefail", "-c", recipe.command(SimpleNamespace(name=name)))

    return start


@pytest.mark.parametrize("batch", [True, False], ids=["batch", "rule"])
@pytest.mark.parametrize(
    ("line", "code"),
    [
        ("crash; echo ok", 3),
        ("crash || true; echo $UNSET", 0),
        ("set +e\ncrash; echo ok", 0),
        ("time { crash; echo ok; }", 3),
        ("crash & crash & wait", 3),
        ("crash & true & later; wait; exit 9", 3),
        ("segfault & true & later; wait; exit 9", 139),
        ("no-such-program & true & later; wait", 127),
        ("crash | cat & true & later; wait", 3),
        ("(crash) & { true; } & later; wait", 3),
        ('for c in crash true; do eval "$c &"; later; done; wait', 3),
        ("(crash & later; wait)", 3),
        ("time { crash | cat & later; wait; }", 3),
        ("echo 'crash &' > x; . ./x; later; wait", 3),
        ("crash & later", 3),
        ("crash & wait || exit 7", 7),
        ("set +e\ncrash & wait; echo ok", 0),
        ("set -u\ntrue & true & wait; wait", 0),
        ("crash & wait $!", 3),
        ("crash & wait $! || true; true & wait", 0),
        ("crash & wait $! || true; wait", 0),
        ("crash & wait -n || true; wait", 0),
        ("crash & segfault & later; wait $! || true; wait", 3),
        ("server & (true & wait); kill $!", 0),
        ("server & true; kill $!", 0),
        ("server & true; kill $!; wait", 0),
        ("server & true; kill -HUP $!; later; wait", 0),
        ("(exit 130) & yes | head -1 & wait", 0),
        ("server & true; kill -9 $!; wait", 137),
        ("server & true; kill -9 $!; later", 0),
        ("server & trap 'kill $!' EXIT", 0),
        ("true & crash && true", 3),
        ("for i in {1..50}; do server & kill $!; done; wait", 0),
        ("server & crash; kill $!", 3),
        ("test 'é & b' = \"é & b\" & test $((3 & 1)) = 1 & wait # &", 0),
    ],
)
def test_a_line_fails_if_a_command_or_a_background_job_of_it_does(start, line, code, batch):
    assert start(line, batch).wait(PATIENCE) == code


@pytest.mark.parametrize(("then", "code"), [("true", 0), ("crash", 3)])
@pytest.mark.parametrize(
    "line",
    [
        "outlive THEN &",
        "nohup outlive THEN > /dev/null 2>&1 & disown",
        "(outlive THEN &)",
        "bash -c 'outlive THEN &'",
        'eval "outlive THEN &"',
        "echo 'outlive THEN &' > script; sh script",
        "setsid -f outlive THEN > /dev/null 2>&1",
        """python -c 'import subprocess; subprocess.Popen(["outlive", "THEN"])'""",
    ],
)
def test_a_rule_waits_for_what_its_line_leaves_and_fails_with_it(lab, start, line, then, code):
    separator = "" if line.endswith("&") else ";"
    rule = start(f"{line.replace('THEN', then)}{separator} touch ended", batch=False)
    job = lab.started("left")
    assert rule.poll() is None
    lab.release()
    assert rule.wait() == code
    assert not alive(job.pid)


def test_a_rule_waits_neither_for_a_daemon_nor_for_its_prologues_server(start):
    daemon = """python -c 'import subprocess; subprocess.Popen("server", start_new_session=True)'"""
    assert start(f"{daemon} &", batch=False, prologue="server &").wait() == 0


def test_a_rules_script_may_end_its_server(start):
    line = "bash -c 'server & kill $!; server & kill -9 $!'"
    assert start(line, batch=False).wait() == 0


def test_after_ctrl_c_a_rule_lasts_until_its_line_has_saved(lab, start):
    rule = start("""bash -c 'trap "$JOB saves hold; exit 1" INT; $JOB works hold'""", batch=False)
    lab.started("works")
    os.killpg(rule.pid, signal.SIGINT)
    lab.started("saves")
    assert rule.poll() is None
    lab.release()
    assert rule.wait() != 0


@pytest.mark.parametrize(
    ("prologue", "runs"),
    [
        ("cd /missing && export MODE=full", False),
        ("A=é\ncd /missing 2> /dev/null && export MODE=full\nB=1", False),
        ("cd . && source missing && true; true", False),
        ("[ -d . ] && . ./missing && true", False),
        ("if true; then pushd /missing && true; fi", False),
        ("CONDA_EXE=false; conda activate missing && true", False),
        ("module load missing && true", False),
        ("mkdir /dev/null/x && cd /dev/null/x", False),
        ("[ -f x ] && source x", True),
        ("[ -f x ] && source x && cd /missing\ntrue", True),
        ("command -v missing && conda activate lab", True),
        ("cd /missing && export MODE=full || echo never mind", True),
        ("if cd /missing && true; then false; fi", True),
        ("mkdir x && cd $_ && test -d ../x", True),
    ],
)
def test_a_job_fails_where_its_prologue_cannot_set_it_up(lab, start, prologue, runs):
    assert (start("$JOB a", prologue=prologue).wait() == 0) == runs
    assert len(lab.jobs()) == runs


def test_a_rule_of_the_commands_recipe_is_done_only_after_its_background_job(lab):
    lab.write("Snakefile", lab.stdout("recipe", "commands"))
    lab.write("cmds.txt", "$JOB good hold &\nbash -c '$JOB bad hold exit=3 &'")
    run = lab.snakemake("--keep-going", "--config", "commands=cmds.txt")
    lab.started(count=2)
    lab.release("bad")
    until(lambda: "Error in rule" in run.output)
    assert not list(lab.work.glob("results/done/*"))
    lab.release()
    run.fails()
    assert [marker.name[:3] for marker in lab.work.glob("results/done/*")] == ["JOB"]


def test_a_result_lands_in_outdir_although_the_prologue_changes_the_directory(lab):
    lab.write("jobs.json", '{"a": []}')
    lab.write("src/program", 'echo result > "$2"')
    flags = ("--outdir", "my out", "--prologue", "cd src")
    lab.gpuslots("batch", "jobs.json", *flags, "--", "sh", "program").succeeds()
    assert (lab.work / "my out/a.json").read_text() == "result\n"


@pytest.mark.parametrize(("name", "text"), [("runs.csv", "out\nx"), ("jobs.json", '{"a": []}')])
def test_a_byte_that_is_not_utf_8_reaches_the_job(lab, name, text):
    byte = os.fsdecode(b"\xe9")
    lab.write(name, text)
    lab.write("program", 'echo "$A$1" > seen; echo result > "$3"')
    lab.gpuslots(
        "batch", name, "--prologue", f"cd . && export A={byte}", "--", "sh", "program", byte
    ).succeeds()
    assert (lab.work / "seen").read_bytes() == b"\xe9\xe9\n"
