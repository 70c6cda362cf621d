"""`gpuslots --help` and `--print-completion`."""

import re
import shutil

import pytest

from snakemake_executor_plugin_gpuslots.cli.parser import build_parser

from ..lab import require


def test_the_help_lists_each_command_once_under_what_a_user_wants_to_do(lab):
    text = lab.stdout("--help")
    assert sorted(re.findall(r"^  ([a-z]+) ", text, re.MULTILINE)) == sorted(build_parser().commands.choices)
    assert text.index("To run commands") < text.index("  submit") < text.index("To see what")
    assert lab.stdout("cancel", "--help").startswith("usage: gpuslots cancel")


@pytest.mark.parametrize(
    ("typed", "expected"),
    [("sub", "submit"), ("submit --aft", "--after"), ("batch run", "runs.csv"), ("report run", "runs.csv")],
)
def test_bash_completes_commands_options_and_files(lab, typed, expected):
    lab.write("runs.csv", "")
    script = f"""
        source <(gpuslots --print-completion bash)
        COMP_WORDS=(gpuslots {typed}) COMP_CWORD={len(typed.split())}
        _shtab_gpuslots 2> /dev/null
        echo "${{COMPREPLY[@]}}"
    """
    assert lab.start("bash", "-c", script).succeeds().split() == [expected]


def test_zsh_reads_its_script(lab):
    require(shutil.which("zsh"), "zsh")
    script = """
        autoload compinit && compinit -u -D
        eval "$(gpuslots --print-completion zsh)"
        for hook in $precmd_functions; do $hook; done
        echo $_comps[gpuslots]
    """
    assert lab.start("zsh", "-fc", script).succeeds() == "_shtab_gpuslots\n"
    lab.gpuslots("--print-completion", "fish").refuses("bash", "zsh")
