"""`gpuslots recipe`: list the shipped Snakefiles, or print one."""

from argparse import Namespace

from ..model.errors import Refusal
from ..model.text import plain
from ..recipes import SNAKEFILES
from ..settings.table import Options


def main(arguments: Namespace, options: Options) -> int:
    if arguments.name is None:
        for name, path in SNAKEFILES.items():
            print(f"{name:16} {path.read_text().splitlines()[0].removeprefix('# ')}")
        print("\n`gpuslots recipe NAME > Snakefile` saves one. Its first lines say how to run it.")
    elif found := SNAKEFILES.get(arguments.name.lower().replace("-", "_").removesuffix(".smk")):
        print(found.read_text(), end="")
    else:
        raise Refusal(f"there is no recipe '{plain(arguments.name)}'. Choose among {', '.join(SNAKEFILES)}.")
    return 0
