"""With `--fill`, a table's cells take the place of their columns' names in the command."""

import re
import shlex
from collections.abc import Mapping

from ..model.errors import Refusal
from ..model.text import plain
from .config import Config, messages

LIST_COLUMN = "item"  # In a plain list, `{}` stands for this column.

_PLACE = re.compile(r"(?<!\$)\{([^{}\s]*)\}")  # We leave ${name} to the shell, or to Hydra.
_RUNS_CODE = re.compile(r"(.*/)?((ba|da|z)?sh|python[0-9.]*)")


class Template:
    """The command into which each row's cells go. Without `fill`, its braces stay as they are."""

    def __init__(self, words: list[str], config: Config) -> None:
        self._words = words
        self._config = config
        self._fills = config.is_on("fill")
        self._names = {name for word in words for name in _PLACE.findall(word)}
        self.takes_a_list = self._fills and "" in self._names

    def columns_among(self, columns: list[str], path: str) -> set[str]:
        """Return the columns that the command takes in braces. They do not become options."""
        if self.takes_a_list:
            return {LIST_COLUMN}
        named = self._names.intersection(columns)
        if not self._fills:
            for name in sorted(self._names.intersection([*columns, ""]))[:1]:
                fill = self._config.asking("fill")
                messages.warn(f"{{{name}}} stays in the command as it is. Add {fill} to have it replaced.")
            return set()
        by_lower_case = {column.lower(): column for column in columns}
        for name in sorted(self._names - named):
            if meant := by_lower_case.get(name.lower()):
                raise Refusal(
                    f"the command has {{{name}}}, and {path} has the column {meant}. Spell them alike."
                )
            if name.isidentifier():
                messages.warn(f"{{{name}}} stays in the command as it is, since {path} has no such column.")
        if not named:
            raise Refusal(
                f"{self._config.spell('fill')} finds nothing to replace in the command. Write a column of "
                f"{path} in braces, like {{{columns[0]}}}, or write {{}} if it is a plain list."
            )
        return named

    def filled(self, cells: Mapping[str, str], where: str) -> list[str]:
        if not self._fills:
            return self._words
        values = {"": cells[LIST_COLUMN]} if self.takes_a_list else cells
        for code in self._code():
            for cell in filter(None, map(values.get, _PLACE.findall(code))):
                if shlex.quote(cell) != cell:
                    raise Refusal(
                        f"{where}: '{plain(cell[:60])}' would be run as code, since it goes into the text "
                        f"after "
                        """-c. Pass it as an argument instead, like: bash -c 'prog "$1"' - {column}"""
                    )
        return [_PLACE.sub(lambda place: values.get(place[1], place[0]), word) for word in self._words]

    def _code(self) -> list[str]:
        triples = zip(self._words, self._words[1:], self._words[2:], strict=False)
        return [
            code
            for runs, flag, code in triples
            if _RUNS_CODE.fullmatch(runs) and re.fullmatch(r"-\w*c", flag)
        ]
