"""Running commands in the foreground: their terminal, their signals and their exit code."""

import math
import os
import shutil
import signal
import termios
import time
from collections.abc import Mapping, Sequence
from contextlib import suppress

from ..jobs import processes
from ..model.errors import Refusal
from ..model.text import plain
from . import messages

_PASSED_ON = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGQUIT, signal.SIGUSR1, signal.SIGUSR2)
_PATIENCE_SECONDS = 5  # for a command to answer SIGINT or SIGHUP in its own way
_POLL_SECONDS = 0.02
_FROM_TERMINAL = 0x80  # SI_KERNEL


def command_in(words: list[str], subcommand: str) -> list[str]:
    command = words[1:] if words[:1] == ["--"] else words
    if not command:
        raise Refusal(f"no command given. Write it last: gpuslots {subcommand} -- python train.py")
    return command


def cannot_start(program: str, environment: Mapping[str, str]) -> int | None:
    """The exit code that a shell would give, if the program is not there to run."""
    if shutil.which(program, path=environment.get("PATH")):
        return None
    if os.path.exists(program):
        messages.say(
            f"'{plain(program)}' is not a program that can be run. Put its interpreter first, like python."
        )
        return 126
    messages.say(
        f"'{plain(program)}': command not found. Give the program and each argument as separate words."
    )
    return 127


class Children:
    """They stay in our process group, so that the terminal, Ctrl-C and Ctrl-Z reach them by themselves.

    Create this before any thread: a thread that had not blocked the signals would take them.
    """

    def __init__(self, lease_id: str | None = None) -> None:
        self._tree = processes.Tree(lease_id)
        self._pids: list[int] = []
        self._signals = {number for number in _PASSED_ON if signal.getsignal(number) != signal.SIG_IGN}
        signal.signal(signal.SIGCHLD, signal.SIG_DFL)  # if it were ignored, exit codes would be lost
        self._mask = signal.pthread_sigmask(signal.SIG_BLOCK, self._signals)
        self._ctrl_c = self._interactive = False
        self._deadline = math.inf  # for ending them, once a signal has asked for that

    @property
    def running(self) -> bool:
        return bool(self._pids)

    def start(
        self,
        command: Sequence[str],
        environment: Mapping[str, str],
        fds: Sequence[int] = (),
        null: Sequence[int] = (),
    ) -> int:
        """The command inherits `fds`, and has /dev/null for the descriptors in `null`."""
        for fd in (self._tree.marker, *fds):
            os.set_inheritable(fd, True)
        try:
            pid = os.posix_spawn(
                shutil.which(command[0], path=environment.get("PATH")) or command[0],
                list(command),
                environment,
                file_actions=[(os.POSIX_SPAWN_OPEN, fd, os.devnull, os.O_RDWR, 0) for fd in null],
                setsigmask=self._mask,
                setsigdef=(signal.SIGPIPE, signal.SIGXFSZ),  # Python ignores these
            )
        except OSError as error:
            processes.end([self._tree])
            raise Refusal(
                f"cannot start '{plain(command[0])}': {error.strerror}. Check its #! line."
            ) from None
        self._pids.append(pid)
        self._tree.adopt(pid)
        return pid

    def wait(self) -> tuple[int, int | None]:
        """The first failure's exit code and PID, or 0 and None. Only success may leave a process behind."""
        while self._pids:
            time.sleep(_POLL_SECONDS)
            # Before the signals, so that we hear the Ctrl-C of which a command has died.
            failure = self._reap()
            # Never with a timeout: if a stop outlasts it, CPython returns uninitialised memory as a signal.
            heard = list(iter(lambda: signal.sigtimedwait(self._signals, 0), None))
            # After the signals, so that we know of a prompt that opened just before its Ctrl-C.
            self._interactive = self._interactive or _reads_keys()
            for info in heard:
                self._pass_on(info)
            if (
                failure
                or time.monotonic() >= self._deadline
                or (self._deadline < math.inf and not self._pids)
            ):
                processes.end([self._tree])
            if failure:
                return failure
        return 0, None

    def exit_like(self, code: int) -> int:
        """Die of Ctrl-C if the command did: only then does a shell stop the loop that we are in."""
        if self._ctrl_c and code == 128 + signal.SIGINT:
            signal.signal(signal.SIGINT, signal.SIG_DFL)
            signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGINT])
            signal.raise_signal(signal.SIGINT)
        return code

    def _reap(self) -> tuple[int, int] | None:
        for pid in list(self._pids):
            ended, status = os.waitpid(pid, os.WNOHANG)
            if ended:
                self._pids.remove(pid)
                if code := os.waitstatus_to_exitcode(status):
                    return 128 - code if code < 0 else code, pid
        return None

    def _pass_on(self, info: signal.struct_siginfo) -> None:
        number = info.si_signo
        keyed = info.si_code == _FROM_TERMINAL and number in (signal.SIGINT, signal.SIGQUIT)
        self._ctrl_c = keyed and number == signal.SIGINT
        if number == signal.SIGTERM:
            self._deadline = 0
        elif not keyed:  # else the terminal has told them itself
            for pid in self._pids:
                with suppress(PermissionError):  # as for sudo
                    os.kill(pid, number)
        # A prompt such as Python's or a debugger's takes Ctrl-C as "stop this line".
        if number in (signal.SIGINT, signal.SIGHUP) and not (keyed and self._interactive):
            self._deadline = min(self._deadline, time.monotonic() + _PATIENCE_SECONDS)


def _reads_keys() -> bool:
    with suppress(termios.error, OSError):
        return os.tcgetpgrp(0) == os.getpgrp() and not termios.tcgetattr(0)[3] & termios.ICANON
    return False
