"""This module finds the rules that a checkpoint will lead to, which Snakemake knows only after its run.

We name a rule only if nothing else could be meant, since a rule that the run does not need must not stop it.
"""

import dis
import re
from collections.abc import Iterator, Mapping
from types import CodeType
from typing import Any

from . import internals

_WILDCARD = re.compile(r"\{(?:[^{}]|\{[^{}]*\})*\}")  # Its constraint may have braces too.


def later_rules(dag: Any) -> list[Any]:
    """Return the rules that have no job yet, but which an input that waits for a checkpoint will need."""
    outputs = internals.outputs_by_rule(dag)
    with_jobs = internals.rules_with_jobs(dag)
    inputs = list(internals.inputs_awaiting_checkpoints(dag))
    found = []
    while inputs:
        rule = _only_maker(inputs.pop(), outputs)
        if rule and rule not in with_jobs and rule not in found:
            found.append(rule)
            inputs += internals.inputs_of(rule)
    return found


def _only_maker(wanted: object, outputs: Mapping[Any, list[str]]) -> Any:
    """Return the one rule whose output a pattern or a function names. Return None if there is a doubt."""
    texts = [wanted] if isinstance(wanted, str) else []
    names: tuple[str, ...] = ()
    if code := getattr(wanted, "__code__", None):
        if _has_branches(code):
            return None
        texts = list(_strings_in(code))
        names = code.co_names if "rules" in code.co_names else ()  # It may say `rules.train.output`.
    makers = [
        rule
        for rule, patterns in outputs.items()
        if not rule.is_checkpoint and (rule.name in names or any(_is_spelt(own, texts) for own in patterns))
    ]
    return makers[0] if len(makers) == 1 else None


def _is_spelt(pattern: str, texts: list[str]) -> bool:
    """Tell whether the texts have all that stands between the pattern's wildcards."""
    pieces = list(filter(None, _WILDCARD.split(pattern)))
    return bool(pieces) and all(any(piece in text for text in texts) for piece in pieces)


def _strings_in(code: CodeType) -> Iterator[str]:
    for constant in code.co_consts:
        if isinstance(constant, str):
            yield constant
        elif isinstance(constant, CodeType):  # A comprehension has code of its own.
            yield from _strings_in(constant)


def _has_branches(code: CodeType) -> bool:
    """Each `with` makes one conditional jump too, which is not the user's."""
    operations = [instruction.opname for instruction in dis.get_instructions(code)]
    return sum("_IF_" in name for name in operations) > operations.count("WITH_EXCEPT_START")
