"""Reads a line of bash for what bears on running it as a job, and makes its failures count."""

import re
import subprocess
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cache, lru_cache

import tree_sitter_bash
from tree_sitter import Language, Node, Parser, Query, QueryCursor

from ..processes.escapes import scripts_in

_SETS_UP = {
    *("cd", "pushd", "popd", "source", ".", "set", "shopt", "ulimit", "umask", "alias", "trap"),
    *("module", "ml", "export", "unset", "declare", "typeset", "readonly", "workon", "deactivate"),
}
_ACTIVATES = re.compile(
    r"(micro)?(conda|mamba|pyenv) (de)?activate|spack (load|env)|eval .*(hook|init)|exec$"
)
_UNDOES = re.compile(r"cd (-|[./]+)$|popd|unset|set |(\w+ )?deactivate|module (unload|purge)")
_MUST_WORK = re.compile(
    r"(cd|pushd|mkdir|source|\.|eval|workon|ml|ulimit|\w+ activate|(module|spack) (load|add|use|swap|env)) "
)
_DOES_NOTHING = {"echo", "printf", "exit", "return", "true", ":", "pwd", "test", "[", "date", "let"}
# These commands prepare for jobs or show what has been set up. Nobody needs a GPU for one.
_CHORE = re.compile(
    r"(mkdir|cp|mv|ln|rm|chmod|ls|cat|head|grep|tee|git|which|type|hostname|whoami|printenv|\w+-smi)( |$)"
    r"|(\S+ (-m )?)?pip3? |\w*(conda|mamba) (?!run)|command -v |env$|\S+ (--version|-V)$"
)
_KEYWORDS = {"do", "done", "then", "else", "elif", "fi", "esac", "}"}
_OWN_SHELL = ("command_substitution", "process_substitution", "subshell", "function_definition")
_TIME = re.compile(rb"\btime( +-p)?(?= +([{(]|(for|while|until|if) ))")
_OPEN_HEREDOC = re.compile(r"(?<!<)<<(?!<)")
_QUERY = """
(command) @command
(declaration_command) @command
(unset_command) @command
(function_definition) @function
(variable_name) @variable
(subscript index: (word) @arithmetic)
(c_style_for_statement condition: (_) @arithmetic)
"&" @background
"""


@dataclass(slots=True)
class Effects:
    """What one line does."""

    is_whole: bool = True  # It is false for a part of a loop, an `if`, a quote or a here-document.
    work: list[str] = field(default_factory=list)  # These are its commands that are more than set-up.
    programs: list[str] = field(default_factory=list)  # Each is the first word of one of those commands.
    is_job: bool = False  # Some of its work is more than a chore.
    leaves_set_up: bool = False  # It changes its shell, and then does nothing but chores.
    assigns: set[str] = field(default_factory=set)  # It sets these variables for the rest of its shell.
    reads: set[str] = field(default_factory=set)  # It reads these variables before it has set them.


def read(text: str) -> Effects:
    found = _parse(text)
    if found is None:
        return _unreadable(text)
    line = Effects(leaves_set_up="function" in found)
    for node in sorted(found.get("command", ()), key=lambda node: node.start_byte):
        _note_command(line, node)
    _note_variables(line, found)
    return line


def variables_read(text: str) -> set[str]:
    """Return `read(text).reads`, but parse only one of the lines that differ in nothing but numbers."""
    if "$" not in text and "((" not in text:
        return set()
    alike = _read_once(re.sub("[0-9]+", "0", text))
    has_numbered_names = any("0" in name for name in alike.reads)
    has_numbered_names |= any("0" in name for name in alike.assigns)
    return read(text).reads if has_numbered_names else alike.reads


_read_once = lru_cache(maxsize=1000)(read)


@cache
def strict_prologue(prologue: str) -> str:
    """Make a failed `cd`, `source` or the like end the shell also before `&&`, where `set -e` does not."""
    insertions = []
    for node in (_parse(prologue) or {}).get("command", ()):
        later = set(_kinds_after(node))
        is_handled = later & {"||", "then", "do_group"} or _is_inside(node, "negated_command")
        if _MUST_WORK.match(_text(node)) and "&&" in later and not is_handled:
            insertions += [(node.start_byte, "{ "), (node.end_byte, " || exit; }")]
    return _with(insertions, prologue)


def after_each_start(line: str, command: str) -> str:
    """Make the line run this command whenever it has started a job in the background."""
    return _with(list(_at_starts(line, command, may_group="kill" not in line)), line)


def _at_starts(code: str, command: str, may_group: bool) -> Iterator[tuple[int, str]]:
    found = _parse(code) or {}
    for node in found.get("background", ()):
        if not (job := node.prev_sibling) or not node.parent or "expression" in node.parent.type:
            continue
        # Of a pipeline that has ended, bash keeps only the last command's exit code. A group keeps that of
        # `pipefail`, but a `kill` would end only the group's shell.
        if may_group and "|" in _text(job):
            yield from [(job.start_byte, "{ "), (job.end_byte, "; }")]
        yield node.end_byte, f" {command};"
    for node in found.get("command", ()):
        quoted = node.children[-1]
        if _name(node) == "eval" and quoted.type.endswith("string") and "\\" not in _text(quoted):
            for offset, text in _at_starts(_text(quoted)[1:-1], command, may_group):
                yield quoted.start_byte + 1 + offset, text


def _with(insertions: list[tuple[int, str]], code: str) -> str:
    """Insert each text at its offset in bytes."""
    data = bytearray(code.encode(errors="surrogateescape"))
    for offset, text in sorted(insertions, reverse=True):
        data[offset:offset] = text.encode()
    return data.decode(errors="surrogateescape")


def _parse(text: str) -> dict[str, list[Node]] | None:
    """Return the nodes that the query names, or None if the parser does not understand the text."""
    parser, cursor = _tools()
    # The parser takes the keyword `time` for a program. Blanks in its place keep all offsets as they are.
    data = _TIME.sub(lambda time: b" " * len(time[0]), text.encode(errors="replace"))
    root = parser.parse(data).root_node
    found = cursor.captures(root)
    has_stray_keyword = any(_name(node) in _KEYWORDS for node in found.get("command", ()))
    return None if root.has_error or has_stray_keyword else found


@cache
def _tools() -> tuple[Parser, QueryCursor]:
    bash = Language(tree_sitter_bash.language())
    return Parser(bash), QueryCursor(Query(bash, _QUERY))


def _text(node: Node) -> str:
    return (node.text or b"").decode(errors="replace")


def _name(command: Node) -> str:
    return _text(command.child_by_field_name("name") or command.child(0) or command)


def _is_inside(node: Node, *kinds: str) -> bool:
    while parent := node.parent:
        if parent.type in kinds:
            return True
        node = parent
    return False


def _kinds_after(node: Node) -> Iterator[str]:
    """Yield the kind of each node that follows this one, or follows one that holds it."""
    while parent := node.parent:
        yield from (sibling.type for sibling in parent.children if sibling.start_byte >= node.end_byte)
        node = parent


def _note_command(line: Effects, node: Node) -> None:
    name = _name(node)
    text = _text(node)
    if name in _SETS_UP or _ACTIVATES.match(text):
        if not _is_inside(node, *_OWN_SHELL):
            line.leaves_set_up = not (line.work and _UNDOES.match(text))
    elif name not in _DOES_NOTHING and not _is_inside(node, "command_substitution", "function_definition"):
        line.work.append(text)
        line.programs.append(name)
        if not _CHORE.match(text):
            line.is_job = True
            line.leaves_set_up = False


def _note_variables(line: Effects, found: dict[str, list[Node]]) -> None:
    for _, is_set, name in sorted(_uses(found)):
        if is_set:
            line.assigns.add(name)
        elif name not in line.assigns and name.isidentifier():
            line.reads.add(name)


def _uses(found: dict[str, list[Node]]) -> Iterator[tuple[int, bool, str]]:
    """For each use of a variable, yield where it takes effect, whether it sets the variable, and the name."""
    for node in found.get("variable", ()):
        parent = node.parent or node
        if parent.type == "variable_assignment":
            if parent.parent and parent.parent.type != "command":  # Otherwise only that command gets it.
                yield parent.end_byte, True, _text(node)
        elif parent.type not in ("declaration_command", "unset_command"):
            yield node.start_byte, parent.type == "for_statement", _text(node)
    for node in found.get("arithmetic", ()):
        yield from ((node.start_byte, False, name) for name in re.findall(r"\w+", _text(node)))
    for node in found.get("command", ()):
        text = _text(node)
        if _name(node) in ("read", "mapfile", "getopts"):
            yield from ((node.end_byte, True, name) for name in text.split()[1:])
        elif _name(node) == "let":
            for name, equals in re.findall(r"(\w+)(=?)", text)[1:]:
                yield node.end_byte, bool(equals), name
        elif "'" in text and "$" in text:
            for script in scripts_in(text):
                yield from ((node.start_byte, False, name) for name in read(script).reads)


def _unreadable(text: str) -> Effects:
    """The parser does not know all of bash. So bash says if the text is whole, and patterns tell the rest."""
    sets_up = text.split()[0] in _SETS_UP and not re.search("[;&|]", text)
    return Effects(
        is_whole=_bash_accepts(re.sub("[0-9]+", "0", text)),  # A sweep's lines differ mostly in numbers.
        work=[] if sets_up else [text],
        is_job=not sets_up,
        leaves_set_up=sets_up,
        assigns=set(re.findall(r"(\w+)=", text)),
        reads=set(re.findall(r"\$\W{0,2}([A-Za-z_]\w*)", text)),
    )


@cache
def _bash_accepts(text: str) -> bool:
    data = text.encode(errors="replace")
    check = subprocess.run(["bash", "-O", "extglob", "-n"], input=data, capture_output=True)
    # Bash only warns of a here-document that does not end.
    return check.returncode == 0 and not (check.stderr and _OPEN_HEREDOC.search(text))
