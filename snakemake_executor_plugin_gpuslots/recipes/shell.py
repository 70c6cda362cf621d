"""What one line of bash does, as far as that bears on running it as a job of its own."""

import re
import shlex
import subprocess
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cache
from itertools import pairwise

import tree_sitter_bash
from tree_sitter import Language, Node, Parser, Query, QueryCursor

from ..gpus.machine import CHOOSING_VARIABLES

_SETS_UP = {
    *("cd", "pushd", "popd", "source", ".", "set", "shopt", "ulimit", "umask", "alias", "trap"),
    *("module", "ml", "export", "unset", "declare", "typeset", "readonly", "workon", "deactivate"),
}
_DOES_NOTHING = {"echo", "printf", "exit", "return", "true", ":", "pwd", "test", "[", "date"}
_KEYWORDS = {"do", "done", "then", "else", "elif", "fi", "esac", "}"}
_ONLY_READS = {"echo", "printf", "grep", "egrep", "sed", "awk"}
_SHELLS = ("bash", "sh", "zsh", "dash")
_NAMES = "|".join(CHOOSING_VARIABLES)
# To pass on the job's own list, or to hide all GPUs, takes none from others.
_CHOICE = re.compile(rf"""(?<![\w$\{{])({_NAMES})\+?=(?!["']?(\$\{{?({_NAMES})\}}?|-1)?["']?([\s;&|)]|$))""")
_UNSETTING = re.compile(rf"(?:^unset\b.*?|\s-u\s*|--unset[= ])\b({_NAMES})\b")
_DETACHES = re.compile(r"(nohup )?(setsid (-f|--fork)|screen -(d ?-?m|m ?-?d)|tmux new\S* (.* )?-d)")
_ACTIVATES = re.compile(r"(micro)?(conda|mamba) (de)?activate|spack (load|env)|eval .*(hook|init)|exec$")
_OPEN_HEREDOC = re.compile(r"(?<!<)<<(?!<)")
_QUERY = """
(command) @command
(declaration_command) @command
(unset_command) @command
(function_definition) @function
(variable_assignment) @assignment
(for_statement variable: (_) @loop_variable)
(simple_expansion (variable_name) @read)
(expansion (variable_name) @read)
(subscript name: (variable_name) @read)
"&" @background
"""


@dataclass(slots=True)
class Effects:
    """Of one line."""

    is_whole: bool = True  # else it is a part of a loop, an `if`, a quote or a here-document
    work: list[str] = field(default_factory=list)  # its commands that are more than set-up, as written
    programs: list[str] = field(default_factory=list)  # the first word of each of those
    sets_up: bool = False  # it changes its shell, other than by a plain variable
    assigns: set[str] = field(default_factory=set)  # for the rest of its shell
    reads: set[str] = field(default_factory=set)
    chooses_gpu: str | None = None  # by this variable
    leaves_running: bool = False
    waits_for_others: bool = False


def read(text: str) -> Effects:
    parser, cursor = _tools()
    root = parser.parse(text.encode()).root_node
    if root.has_error:
        return _unreadable(text)
    found = cursor.captures(root)
    line = Effects(sets_up="function" in found)
    line.reads = set(map(_text, found.get("read", ())))
    line.assigns = set(map(_text, found.get("loop_variable", ())))
    commands = sorted(found.get("command", ()), key=lambda node: node.start_byte)
    for node in found.get("assignment", ()):
        _note_assignment(line, node)
    for node in commands:
        _note_command(line, node)
    _note_background(line, commands, found.get("background", []))
    return line


@cache
def _tools() -> tuple[Parser, QueryCursor]:
    bash = Language(tree_sitter_bash.language())
    return Parser(bash), QueryCursor(Query(bash, _QUERY))


def _text(node: Node) -> str:
    return (node.text or b"").decode()


def _name(command: Node) -> str:
    return _text(command.child_by_field_name("name") or command.children[0])


def _is_inside_set_up(node: Node) -> bool:
    """As in `day=$(date)`, or in a function."""
    while parent := node.parent:
        if parent.type in ("command_substitution", "function_definition"):
            return True
        node = parent
    return False


def _note_assignment(line: Effects, node: Node) -> None:
    text = _text(node)
    if choice := _CHOICE.match(text):
        line.chooses_gpu = choice[1]
    if node.parent and node.parent.type != "command":  # else it is for that command alone
        line.assigns.add(re.split(r"\W", text)[0])


def _note_command(line: Effects, node: Node) -> None:
    name = _name(node)
    text = _text(node)
    line.is_whole &= name not in _KEYWORDS
    line.leaves_running |= bool(_DETACHES.match(text))
    if name.rpartition("/")[2] not in _ONLY_READS and "_VISIBLE_" in text:
        choice = _CHOICE.search(text) or _UNSETTING.search(text)
        line.chooses_gpu = line.chooses_gpu or (choice[1] if choice else None)
    if name in _SHELLS and "&" in text:
        line.leaves_running |= any(read(script).leaves_running for script in _scripts_in(text))
    if name in ("read", "mapfile", "getopts"):
        line.assigns.update(text.split()[1:])
    if name in _SETS_UP or _ACTIVATES.match(text):
        line.sets_up = True
    elif name not in _DOES_NOTHING and not _is_inside_set_up(node):
        line.work.append(text)
        line.programs.append(name)


def _scripts_in(command: str) -> list[str]:
    """What follows the -c of a shell."""
    with suppress(ValueError):
        words = shlex.split(command)
        return [word for before, word in pairwise(words) if re.fullmatch(r"-\w*c", before)]
    return []


def _note_background(line: Effects, commands: list[Node], ampersands: list[Node]) -> None:
    """A line may start something in the background if it then waits for it, or ends it."""
    starts = [node.start_byte for node in ampersands if node.parent and "expression" not in node.parent.type]
    if "coproc" in line.programs:
        starts += [node.start_byte for node in commands if _name(node) == "coproc"]
    if not starts:
        line.waits_for_others = "wait" in line.programs
        return
    later = [_text(node) for node in commands if node.start_byte > max(starts)]
    is_awaited = any(re.match(r"(wait(?! -n)|kill|pkill)\b", text) for text in later)
    is_trapped = any(re.match(r"trap .*\b(kill|wait)\b", _text(node)) for node in commands)
    line.leaves_running |= "disown" in line.programs or not (is_awaited or is_trapped)


def _unreadable(text: str) -> Effects:
    """The parser does not know all of bash. So bash says if it is whole, and patterns tell the rest."""
    choice = _CHOICE.search(text)
    words = text.split()
    return Effects(
        is_whole=_bash_accepts(re.sub("[0-9]+", "0", text)),  # a sweep's lines differ mostly in numbers
        work=[] if words[0] in _SETS_UP and not re.search("[;&|]", text) else [text],
        sets_up=words[0] in _SETS_UP,
        assigns=set(re.findall(r"(\w+)=", text)),
        chooses_gpu=choice[1] if choice else None,
        leaves_running=bool(re.search(r"(?<![&\\])&$", text)) and " #" not in text,
    )


@cache
def _bash_accepts(text: str) -> bool:
    """It only warns of a here-document that does not end."""
    check = subprocess.run(["bash", "-O", "extglob", "-n"], input=text.encode(), capture_output=True)
    return check.returncode == 0 and not (check.stderr and _OPEN_HEREDOC.search(text))
