"""The small process that forks a supervisor for each of a run's commands. It ends when its run does.

A fork of this process costs a fraction of a new Python's start, and a fork of the run itself would not be
safe, since that has threads. processes/supervised.py starts it, with a socket for its stdin.
"""

import ctypes
import gc
import os
import signal
import socket

from ..model.names import FORK_SERVER, SUPERVISOR
from .protocol import Channel
from .supervisor import supervise

_PR_SET_NAME = 15
_PR_SET_CHILD_SUBREAPER = 36


def serve() -> None:
    prctl = ctypes.CDLL(None).prctl
    prctl(_PR_SET_NAME, FORK_SERVER.encode(), 0, 0, 0)
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)  # The kernel then clears away the supervisors that end.
    requests = socket.socket(fileno=os.dup(0))
    os.dup2(1, 0)
    gc.freeze()  # A collection in a supervisor would copy all of our memory.
    while fds := socket.recv_fds(requests, 1, 1)[1]:
        with socket.socket(fileno=fds[0]) as connection:
            connection.set_inheritable(False)
            if os.fork():
                continue
            try:
                requests.close()
                prctl(_PR_SET_NAME, SUPERVISOR.encode(), 0, 0, 0)
                prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
                supervise(Channel(connection))
            finally:
                os._exit(0)
