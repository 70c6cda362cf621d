"""Runs commands in the foreground, and sees to their terminal, their signals and their exit code."""

import os
import select
import signal
import termios
from collections.abc import Callable, Sequence
from contextlib import suppress

from ..model.errors import Refusal
from ..model.text import plain
from ..processes.causes import shell_code
from ..processes.supervised import Supervised

_PASSED_ON = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGQUIT, signal.SIGUSR1, signal.SIGUSR2)
_PATIENCE_SECONDS = 5  # A command has this long to answer INT or HUP in its own way.
_POLL_MILLISECONDS = 50
_FROM_TERMINAL = 0x80  # This is SI_KERNEL, which marks a signal that a key has caused.


class Children:
    """Our commands stay in our process group, so the terminal, Ctrl-C and Ctrl-Z reach them by themselves.

    Every other thread must block those signals before the first command starts, or it would take them.
    """

    def __init__(self, is_kernel: bool = False) -> None:
        """A Jupyter kernel takes INT as "stop this cell"."""
        self._is_kernel = is_kernel
        self.running: list[Supervised] = []
        self._signals = {number for number in _PASSED_ON if signal.getsignal(number) != signal.SIG_IGN}
        self._mask = signal.pthread_sigmask(signal.SIG_BLOCK, [])
        self.exit_code = 0  # It is that of the first command that failed.
        self._ctrl_c = False
        self._interactive = False

    def start(self, command: Sequence[str], start: Callable[..., Supervised]) -> Supervised:
        """`start` takes the command, and options for `Supervised`."""
        signal.pthread_sigmask(signal.SIG_BLOCK, self._signals)
        try:
            child = start(
                command,
                close_fds=False,  # Our caller may have passed us some, as for `<(...)`.
                patience=_PATIENCE_SECONDS,
                blocked_signals=list(self._mask),
            )
        except OSError as error:
            self._end_all()
            raise Refusal(
                f"cannot start '{plain(command[0])}': {error.strerror}. Check its #! line."
            ) from None
        self.running.append(child)
        return child

    def wait(self) -> tuple[int, Supervised | None]:
        """Return the first failure's exit code and command, or 0 and None. A failure ends the others."""
        while self.running:
            ended = self._poll()
            self._pass_on_signals()
            for child in ended:
                self.running.remove(child)
                child.wait()
                if child.ending and child.ending.returncode:
                    self.exit_code = shell_code(child.ending.returncode)
                    self._end_all()
                    return self.exit_code, child
        return 0, None

    def exit_like(self, code: int) -> int:
        """Die of Ctrl-C if the command did: only then does a shell stop the loop that we are in."""
        if self._ctrl_c and code == 128 + signal.SIGINT:
            signal.signal(signal.SIGINT, signal.SIG_DFL)
            signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGINT])
            signal.raise_signal(signal.SIGINT)
        return code

    def _poll(self) -> list[Supervised]:
        poller = select.poll()
        for child in self.running:
            poller.register(child, select.POLLIN)
        ready = {fd for fd, _ in poller.poll(_POLL_MILLISECONDS)}
        return [child for child in self.running if child.fileno() in ready]

    def _pass_on_signals(self) -> None:
        # We give no timeout. If a stop outlasted it, CPython would return uninitialised memory as a signal.
        heard = list(iter(lambda: signal.sigtimedwait(self._signals, 0), None))
        # We look after the signals, so that we know of a prompt that opened just before its Ctrl-C.
        self._interactive = self._interactive or _reads_keys()
        for info in heard:
            self._pass_on(info)

    def _end_all(self) -> None:
        for child in self.running:
            child.terminate()
        while self.running:
            self.running.pop().wait()

    def _pass_on(self, info: signal.struct_siginfo) -> None:
        number = info.si_signo
        keyed = info.si_code == _FROM_TERMINAL and number in (signal.SIGINT, signal.SIGQUIT)
        self._ctrl_c = keyed and number == signal.SIGINT
        stops_a_cell = self._is_kernel and number == signal.SIGINT
        # Jupyter sends INT to our whole process group.
        has_had_it = keyed or (stops_a_cell and str(info.si_pid) == os.environ.get("JPY_PARENT_PID"))
        # A prompt such as Python's or a debugger's takes Ctrl-C as "stop this line".
        may_go_on = stops_a_cell or (keyed and self._interactive)
        for child in self.running:
            if number == signal.SIGTERM:
                child.terminate()
            elif not has_had_it:
                with suppress(OSError):  # We may not signal a command such as sudo.
                    os.kill(child.pid, number)
            if number in (signal.SIGINT, signal.SIGHUP) and not may_go_on:
                child.interrupt()


def is_a_kernel(command: Sequence[str]) -> bool:
    """Jupyter passes a kernel of any language a file with the ports that it should listen on."""
    for path in (word.rpartition("=")[2] for word in command if word.endswith(".json")):
        with suppress(OSError):
            if os.path.isfile(path) and os.path.getsize(path) < 4096:
                with open(path, "rb") as file:
                    if b'"iopub_port"' in file.read():
                        return True
    return False


def _reads_keys() -> bool:
    with suppress(termios.error, OSError):
        return os.tcgetpgrp(0) == os.getpgrp() and not termios.tcgetattr(0)[3] & termios.ICANON
    return False
