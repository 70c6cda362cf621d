"""A real terminal."""

import fcntl
import os
import pty
import select
import termios

from .lab import PATIENCE


class Terminal:
    """A command with a real terminal of its own."""

    def __init__(self, lab, *command):
        self.master, slave = pty.openpty()
        self.seen = ""
        termios.tcsetwinsize(slave, (30, 100))
        self.process = lab.start(
            *command,
            stdin=slave,
            stdout=slave,
            stderr=slave,
            preexec_fn=lambda: fcntl.ioctl(0, termios.TIOCSCTTY),
        )
        os.close(slave)

    def type(self, text):
        os.write(self.master, text.encode())

    def expect(self, text):
        while text not in self.seen:
            assert select.select([self.master], [], [], PATIENCE)[0], self.seen
            self.seen += os.read(self.master, 4096).decode(errors="replace")
        self.seen = self.seen.partition(text)[2]
