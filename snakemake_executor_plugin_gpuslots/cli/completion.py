"""`gpuslots --print-completion`: a script for bash or zsh, which shtab makes from our parser."""

import argparse
from typing import Any

import shtab

_TAKE_FILES = ("FILE", "FILE|JOB", "COMMAND")  # These are metavars.


def script_for(shell: str, parser: argparse.ArgumentParser, commands: Any) -> str:
    for command in commands.choices.values():
        for action in command._actions:
            if action.metavar in (*_TAKE_FILES, "DIR"):
                action.complete = shtab.DIRECTORY if action.metavar == "DIR" else shtab.FILE
    script: str = shtab.complete(parser, shell)
    return script
