"""The engine's front end for plain commands. A batch and the queue's runner each fill in what is theirs."""

import os
import threading
from abc import abstractmethod
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack, suppress
from typing import IO, Any, NamedTuple

from ..broker.broker import Broker
from ..engine.attempt import Attempt, Logs, Stopped
from ..engine.front_end import FrontEnd, Sequel
from ..engine.loop import Loop, NotItsFault
from ..history.file import History
from ..history.origins import origin_of, scripts_named_in
from ..model.errors import Refusal
from ..model.text import plain
from ..processes.end_file import EndFile


class Command(NamedTuple):
    """All that one attempt needs to start."""

    words: list[str]
    environment: Mapping[str, str]
    log: str
    end_file: EndFile
    options: Mapping[str, Any]  # These are for `Supervised`.
    stdin: str | bytes | None = None  # This is a file's path, or the input itself.
    outputs: Mapping[int, str] = {}  # These files get its streams too, by each stream's number.
    results: Sequence[str] = ()  # These are the files that it is known to make.


class CommandFailed(Exception):
    """A command has failed, and its exit code tells the rest."""


class CommandFrontEnd(FrontEnd):
    """Each attempt has a thread. The methods are for the engine's thread, unless they say otherwise."""

    def __init__(self, broker: Broker, history: History, most_jobs: int) -> None:
        self.loop = Loop(self, broker, history, most_jobs)
        self.engine = self.loop.engine
        self._is_stopping = False

    @abstractmethod
    def prepare(self, attempt: Attempt) -> Command | None:
        """The attempt's thread calls this. None means "not now", and a Refusal fails the job."""

    def judge(self, attempt: Attempt, exited_well: bool) -> bool:
        """The attempt's thread asks, after its end, whether the job is done. A Refusal says why not."""
        return exited_well

    @abstractmethod
    def returned(self, attempt: Attempt) -> None:
        """The attempt's job is to run again, and must be offered anew."""

    @property
    def stopping(self) -> bool:
        return self._is_stopping

    def stop(self) -> None:
        """Start no more jobs. Even a signal handler may call this."""
        self._is_stopping = True
        self.wake()

    def wake(self) -> None:
        self.loop.inbox.post(self.next_round)

    def next_round(self) -> None:
        for attempts in self.engine.admit().values():
            for attempt in attempts:
                threading.Thread(target=self.loop.guarded, args=(self._work, attempt), daemon=True).start()

    def conclude(self, attempt: Attempt, is_done: bool, why: str = "") -> None:
        job = attempt.job
        was_tried = attempt.was_opened or bool(why)
        may_retry = not was_tried or job.retries_spent < job.spec.retries
        sequel = self.engine.conclude([job], is_done, may_retry, why)
        if sequel is Sequel.RETRY and was_tried:
            job.retries_spent += 1
        if sequel is not Sequel.NOTHING:
            self.returned(attempt)

    def _work(self, attempt: Attempt) -> None:
        is_done = False
        why = ""
        try:
            is_done = self.judge(attempt, exited_well=self._run(attempt))
        except Refusal as refusal:
            why = str(refusal)
        finally:
            self.loop.inbox.post(self._go_on, attempt, is_done, why)

    def _run(self, attempt: Attempt) -> bool:
        command = self.prepare(attempt)
        if command is None:
            self.loop.inbox.call(self.engine.dismiss, [attempt.job], succeeded=True)
            return False

        def body(start: Callable[..., Any]) -> None:
            started = _start(command, start)
            started.wait()
            if not started.ending.succeeded:
                raise CommandFailed

        scripts = scripts_named_in(" ".join(command.words), command.options.get("cwd", ""))
        attempt.outcome.origin = origin_of(scripts, command.results)
        with suppress(CommandFailed, NotItsFault, Refusal, Stopped):
            self.loop.run(
                attempt, body, Logs(command.log, attempt.job.command or "", is_private=True), command.end_file
            )
            return True
        return False

    def _go_on(self, attempt: Attempt, is_done: bool, why: str) -> None:
        # The job still counts as running if it was not prepared.
        self.engine.dismiss([attempt.job], succeeded=True)
        self.conclude(attempt, is_done, why)
        self.next_round()


def _start(command: Command, start: Callable[..., Any]) -> Any:
    directory = command.options.get("cwd")
    if directory and not os.path.isdir(directory):
        raise Refusal(f"its directory {plain(directory)} has gone")
    with ExitStack() as opened:
        stdin, also_to = _open_streams(command, opened)
        try:
            return start(
                command.words,
                env=command.environment,
                stdin=stdin,
                also_to=also_to,
                awaits_leftovers=True,
                is_only_command=True,
                **command.options,
            )
        except OSError as error:
            raise Refusal(f"cannot start '{plain(command.words[0])}': {error.strerror}") from None


def _open_streams(command: Command, opened: ExitStack) -> tuple[int, dict[int, int]]:
    """Return the descriptor of its stdin, and those of its `outputs`."""

    def open_file(path: str | int, mode: str) -> IO[bytes]:
        return opened.enter_context(open(path, mode, buffering=0))

    try:
        if isinstance(command.stdin, bytes):
            stdin = open_file(os.memfd_create("stdin"), "r+b")
            stdin.write(command.stdin)
            stdin.seek(0)
        else:
            stdin = open_file(command.stdin or os.devnull, "rb")
        files = {path: open_file(path, "ab").fileno() for path in set(command.outputs.values())}
    except OSError as error:
        raise Refusal(f"cannot open {plain(str(error.filename))}: {error.strerror}") from None
    return stdin.fileno(), {number: files[path] for number, path in command.outputs.items()}
