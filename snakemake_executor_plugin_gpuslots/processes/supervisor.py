"""The small process that one command runs under. processes/supervised.py starts it, and is its owner.

It adopts every orphan of the command, so all that a job starts stays its descendant. It holds the lease,
copies the output, enforces the time limit and ends the tree, and it goes on doing so if its owner is killed.

One starts for every GPU job, so it imports only what is built into Python: `os` and `signal` together
would take a third of its start.
"""

import _ctypes
import _signal  # type: ignore[import-not-found]
import _thread
import fcntl
import marshal
import posix
import resource
import select
import sys
import time

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

# What the owner may say.
INTERRUPT = b"i"
END = b"e"
GIVE_WAY = b"g"  # as END, but with a grace that is bounded
KILL = b"k"
HEARD = b"h"  # of the command's exit code
# What others may say: a supervisor above us, or a command once the owner is gone.
END_SIGNAL = _signal.SIGRTMIN
KILL_SIGNAL = _signal.SIGRTMIN + 1

GRACE_SECONDS = 10.0  # between TERM and KILL, unless the user says otherwise
DYING_SECONDS = 10.0  # after KILL: a process in the driver may take its time to die, or never do
RUNNER_MODULE = b"snakemake_executor_plugin_gpuslots.plain_jobs.runner"
TAIL_BYTES = 64 * 1024
_CATCH_UP_SECONDS = 0.5  # for a slow reader, before we report without it
# For what a command has left to end by itself, as the `tee` of `2> >(tee log)` does. And for our owner to
# tell us of a Ctrl-C that the command has answered already.
_LAST_WORDS_SECONDS = 0.2
_ANSWER_SECONDS = 1.0
_FIRST_LOCK_FD = 300  # scripts close low descriptors without a thought, as in `exec 3>log`
_PR_SET_NAME = 15
_PR_SET_CHILD_SUBREAPER = 36
_NEVER = float("inf")


class Copier:
    """Passes a stream on and keeps its end. It has a thread, so that a paused reader stalls nothing else."""

    def __init__(self, target: int) -> None:
        self.target = target
        self.tail = b""
        self.finished = False
        self._terminal = posix.isatty(target)
        try:
            self._source, self.inlet = _terminal_like(target) if self._terminal else posix.pipe()
        except OSError:  # the machine is out of terminals
            self._terminal = False
            (self._source, self.inlet) = posix.pipe()
        posix.set_blocking(self._source, False)
        self._backlog: list[bytes] = []  # read, and not yet written
        self._at_end = False
        self._lock = _thread.allocate_lock()

    def run(self) -> None:
        while not self._at_end:
            _wait_for(self._source, select.POLLIN)
            with self._lock:
                self._take()
            while self._backlog:
                self._write(self._backlog[0])
                with self._lock:
                    del self._backlog[0]
        posix.close(self.target)
        self.finished = True

    def catch_up(self) -> bytes:
        """The tail, with all that the job has written so far."""
        deadline = time.monotonic() + _CATCH_UP_SECONDS
        while True:
            with self._lock:
                if not self._backlog and (self._at_end or not _wait_for(self._source, select.POLLIN, 0)):
                    return self.tail
                if self._backlog and time.monotonic() > deadline:
                    for _ in range(32):  # more than a pipe holds, but a leftover could write for ever
                        self._take()
                    return self.tail
            time.sleep(0.0005)

    def _take(self) -> None:
        try:
            data = posix.read(self._source, TAIL_BYTES)
        except BlockingIOError:
            return
        except OSError:  # how a terminal says that its last writer has gone
            data = b""
        self._at_end = not data
        if data:
            self.tail = (self.tail + data)[-TAIL_BYTES:]
            self._backlog.append(data)

    def _write(self, data: bytes) -> None:
        while data:
            try:
                if self._terminal:
                    _copy_size(self.target, self._source)
                data = data[posix.write(self.target, data) :]
            except BlockingIOError:
                _wait_for(self.target, select.POLLOUT)
            except OSError:  # a full disk or a closed reader must not cost the job its life
                return


class Supervisor:
    """Its main thread does all but the copying. `spec` is as `Supervised` made it."""

    def __init__(self, owner: int, spec: "dict[str, Any]") -> None:
        self._owner: int | None = owner  # a socket
        self._spec = spec
        self._pid = 0
        self._code: int | None = None
        self._limit = spec["deadline"] or _NEVER
        self._term_at = _NEVER
        self._kill_at = _NEVER
        self._grace = GRACE_SECONDS if spec["grace"] is None else spec["grace"]
        self._nested: set[int] = set()  # supervisors below us, whose jobs have a grace of their own
        self._timed_out = False
        self._interrupted = False
        self._ending = False  # TERM has gone out
        self._answered = False  # the owner has heard of the command's end
        self._wakeups, writer = posix.pipe2(posix.O_NONBLOCK | posix.O_CLOEXEC)
        _signal.set_wakeup_fd(writer, warn_on_full_buffer=False)
        for number in (_signal.SIGCHLD, END_SIGNAL, KILL_SIGNAL):
            _signal.signal(number, lambda *_: None)
            _signal.pthread_sigmask(_signal.SIG_UNBLOCK, [number])
        posix.set_inheritable(owner, False)

    def run(self) -> None:
        try:
            self._start()
        except OSError as error:
            self._tell(-(error.errno or 1))
            return
        self._tell(self._pid)
        self._await_command()
        self._leave_trace(self._code, self._timed_out, self._ending or self._interrupted)
        self._tell((self._code, self._timed_out, self._tails()))
        self._await_answer()
        posix.waitpid(self._pid, 0)  # not sooner, since `benchmark:` looks the PID up
        self._pid = 0
        self._settle()
        self._outlast_leftovers()

    def _await_command(self) -> None:
        while self._code is None:
            self._step()
        if self._code == 0:
            self._limit = _NEVER
        last_words = time.monotonic() + _LAST_WORDS_SECONDS
        while self._others() and (seconds := last_words - time.monotonic()) > 0:
            self._step(seconds)
        may_still_save = self._spec["grace"] is not None or self._nested
        while self._interrupted and may_still_save and not self._ending and self._others():
            self._step()
        if self._interrupted or self._ending:
            self._end_tree()

    def _await_answer(self) -> None:
        """An owner that is stopped, as by Ctrl-Z, must not keep the GPUs of a job that is over."""
        is_over = self._timed_out or self._spec["is_only_command"]
        give_back_at = time.monotonic() + _ANSWER_SECONDS if is_over else _NEVER
        while self._owner is not None and not self._answered:
            self._step(give_back_at - time.monotonic())
            if time.monotonic() >= give_back_at:
                give_back_at = _NEVER
                if self._code:
                    self._end_tree()
                self._act_for_owner("give_back")

    def _outlast_leftovers(self) -> None:
        """What a job leaves behind would die of SIGPIPE without us, and nobody could tell whose it is."""
        for fd in self._locks:
            posix.close(fd)
        if self._spec["trace"] is not None:
            posix.close(self._spec["trace"])
        self._limit = _NEVER
        self._term_at = _NEVER
        self._kill_at = _NEVER
        self._tell(self._others() or not self._copied(_CATCH_UP_SECONDS / 10))
        while self._others():
            self._step()
        self._copied(_NEVER)

    def _start(self) -> None:
        spec = self._spec
        _prctl(_PR_SET_CHILD_SUBREAPER, 1)
        _prctl(_PR_SET_NAME, spec["name"])
        inlets = self._make_copiers()
        # The job has the locks too, in case we are killed as well.
        resource.setrlimit(resource.RLIMIT_NOFILE, spec["open_files"])
        floor = max(10, min(_FIRST_LOCK_FD, spec["open_files"][0] - 100))
        self._locks = [fcntl.fcntl(fd, fcntl.F_DUPFD, floor) for fd in spec["locks"]]
        for fd in spec["locks"]:
            posix.close(fd)
        if spec["trace"] is not None:
            posix.set_inheritable(spec["trace"], False)
        self._leave_trace(posix.getpid())
        if spec["ignores_hangup"]:  # and so does the command
            _signal.signal(_signal.SIGHUP, _signal.SIG_IGN)
        spare_group = _new_process_group()
        self._pid = posix.posix_spawn(
            spec["program"],
            spec["command"],
            spec["environment"],
            file_actions=[(posix.POSIX_SPAWN_DUP2, inlet, fd) for fd, inlet in inlets.items()],
            setsigmask=spec["blocked_signals"],
            setsigdef=(_signal.SIGPIPE, _signal.SIGXFSZ),  # Python ignores these
            setsid=spec["own_session"],
        )
        # Most jobs stay in their owner's process group, where the terminal reaches them. We must not.
        _leave_session(by_way_of=spare_group)
        for fd in {*spec["inherited"], *inlets.values()} - {copier.target for copier in self._copiers}:
            posix.close(fd)
        for copier in self._copiers:
            _thread.start_new_thread(copier.run, ())

    def _leave_trace(self, *numbers: int | None) -> None:
        """See processes/trace.py."""
        if self._spec["trace"] is None:
            return
        try:  # noqa: SIM105 (contextlib is slow to import)
            posix.write(self._spec["trace"], b" ".join(b"%d" % (number or 0) for number in numbers) + b"\n")
        except OSError:
            pass

    def _make_copiers(self) -> dict[int, int]:
        """Streams that go to one place share a copier, which keeps their order."""
        log = self._spec["log"]
        by_place = dict[object, Copier]()
        inlets = {}
        if log is not None:
            posix.set_inheritable(log, False)
        for fd in self._spec["copied"]:
            target = fd if log is None else log
            place = posix.fstat(target)[1:3]  # inode and device
            by_place[place] = by_place.get(place) or Copier(target)
            inlets[fd] = by_place[place].inlet
        self._copiers = list(by_place.values())
        return inlets

    def _settle(self) -> None:
        """Only a command that succeeded undisturbed may leave a process behind."""
        is_orphan = self._owner is None and not self._answered
        if is_orphan and self._code in (-_signal.SIGKILL, 128 + _signal.SIGKILL):
            # Probably killed along with the owner, as a `run:` block is. What it started is the job.
            while not self._ending and self._others():
                self._step()
        if self._code or self._ending or self._interrupted:
            self._end_tree()
        if is_orphan or (self._owner is None and self._code):
            self._act_for_owner("finish", self._code, self._timed_out, self._tails())

    def _act_for_owner(self, function: str, *arguments: object) -> None:
        """See processes/orphan.py."""
        if not self._spec["orphan"]:
            return
        sys.path[:], module, details = self._spec["orphan"]
        try:
            getattr(__import__(module, fromlist=[function]), function)(details, self._locks, *arguments)
        except Exception:  # such as after an upgrade; closing our descriptors frees the lease too
            return

    def _tails(self) -> list[bytes]:
        return [copier.catch_up() for copier in self._copiers]

    def _step(self, most: float = _NEVER) -> None:
        """Sleep until something happens, and deal with it."""
        self._listen(most)
        self._keep_deadlines()
        self._reap()

    def _listen(self, most: float) -> None:
        poller = select.poll()
        poller.register(self._wakeups, select.POLLIN)
        if self._owner is not None:
            poller.register(self._owner, select.POLLIN)
        now = time.monotonic()
        until_next_kill = max(self._kill_at - now, 0.02)
        seconds = min(self._limit - now, self._term_at - now, until_next_kill, most, 86400)
        for fd, _ in poller.poll(max(0, seconds * 1000)):
            try:
                data = posix.read(fd, 4096)
            except OSError:
                data = b""
            if fd == self._owner:
                self._hear(data)
            elif KILL_SIGNAL in data:
                self._hear(KILL)
            elif END_SIGNAL in data:
                self._hear(END)

    def _keep_deadlines(self) -> None:
        now = time.monotonic()
        if now >= self._limit:
            self._timed_out = True
            self._limit = _NEVER
            self._stop(now)
        if now >= self._term_at and self._nested:
            self._nested &= set(_descendants())
            self._term_at = now + self._spec["patience"]
        if now >= self._term_at:
            self._terminate()
        if now >= self._kill_at:
            for pid in _descendants():
                _kill(pid, _signal.SIGKILL)

    def _reap(self) -> None:
        """Adopted orphans go at once. The command itself stays a zombie for now."""
        for child in _children(posix.getpid()):
            if child != self._pid:
                posix.waitpid(child, posix.WNOHANG)
            elif ended := posix.waitid(posix.P_PID, child, posix.WEXITED | posix.WNOHANG | posix.WNOWAIT):
                self._code = ended.si_status if ended.si_code == posix.CLD_EXITED else -ended.si_status

    def _hear(self, data: bytes) -> None:
        now = time.monotonic()
        if not data:
            self._owner = None
        if INTERRUPT in data:
            self._interrupted = True
            self._term_at = min(self._term_at, now + self._spec["patience"])
        if GIVE_WAY in data:
            self._grace = min(self._grace, self._spec["most_grace"])
        if END in data or GIVE_WAY in data:
            self._stop(now)
        if KILL in data:
            self._ending = True
            self._kill_at = now
        self._answered |= HEARD in data

    def _stop(self, now: float) -> None:
        if not self._spec["stops_as_by_ctrl_c"]:
            self._term_at = now
        elif self._pid and not self._interrupted:
            self._nested = set(filter(self._is_supervisor, _descendants()))
            self._hear(INTERRUPT)
            _kill(-self._pid, _signal.SIGINT)

    def _terminate(self) -> None:
        self._term_at = _NEVER
        if not self._ending:
            self._ending = True
            self._kill_at = time.monotonic() + self._grace
            self._send_term()

    def _send_term(self) -> None:
        """Once for each process, or it might break off its saving. So a supervisor sees to its own."""
        tree = _children(posix.getpid())
        nested = []
        for pid in tree:
            if self._is_supervisor(pid):
                nested.append(pid)
            else:
                tree += _children(pid)
        for number in (_signal.SIGTERM, _signal.SIGCONT):  # a stopped process runs no trap
            for pid in tree:
                _kill(pid, number)
        for pid in nested:
            _kill(pid, END_SIGNAL)

    def _is_supervisor(self, pid: int) -> bool:
        return bool(_text(f"/proc/{pid}/comm") == self._spec["name"] + b"\n")

    def _end_tree(self) -> None:
        self._terminate()
        while self._others() and time.monotonic() < self._kill_at + DYING_SECONDS:
            self._step()

    def _others(self) -> bool:
        """Whether anything is left besides the command itself."""
        return any(child != self._pid for child in _children(posix.getpid()))

    def _copied(self, seconds: float) -> bool:
        deadline = time.monotonic() + seconds
        pause = 0.0002
        while not all(copier.finished for copier in self._copiers):
            if time.monotonic() > deadline:
                return False
            time.sleep(pause := min(2 * pause, 1))
        return True

    def _tell(self, message: "Any") -> None:
        data = marshal.dumps(message)
        data = len(data).to_bytes(4) + data
        try:
            while data and self._owner is not None:
                data = data[posix.write(self._owner, data) :]
        except OSError:
            self._owner = None


def _new_process_group() -> int:
    """Its leader is a child that ends at once. The group lasts until we have waited for that."""
    if not (leader := posix.fork()):
        posix.setpgid(0, 0)
        posix._exit(0)
    return leader


def _leave_session(by_way_of: int) -> None:
    """All of gVisor can hang if a process calls setsid while it is in the same group as its child."""
    posix.waitid(posix.P_PID, by_way_of, posix.WEXITED | posix.WNOWAIT)
    try:  # noqa: SIM105 (contextlib is slow to import)
        posix.setpgid(0, by_way_of)
    except OSError:  # a signal has ended its leader too soon
        pass
    posix.waitpid(by_way_of, 0)
    posix.setsid()


def _children(pid: int) -> list[int]:
    """Without a queue's runner, which outlives whoever happened to start it."""
    return [child for child in _all_children(pid) if not _is_runner(child)]


def _is_runner(pid: int) -> bool:
    return RUNNER_MODULE in _text(f"/proc/{pid}/cmdline").split(b"\0")[1:5]


def _all_children(pid: int) -> list[int]:
    try:
        threads = posix.listdir(f"/proc/{pid}/task")
    except OSError:
        return []
    if not posix.access(f"/proc/{pid}/task/{pid}/children", posix.F_OK):  # some kernels are built without it
        return [
            int(name) for name in posix.listdir("/proc") if name.isdigit() and _status(name, b"PPid") == pid
        ]
    listed = (int(child) for own in threads for child in _text(f"/proc/{pid}/task/{own}/children").split())
    return [child for child in listed if _status(child, b"Tgid") == child]  # gVisor lists their threads too


def _status(pid: int | str, field: bytes) -> int | None:
    _, found, rest = _text(f"/proc/{pid}/status").partition(b"\n" + field + b":")
    return int(rest.split()[0]) if found else None


def _text(path: str) -> bytes:
    try:
        with open(path, "rb", buffering=0) as file:
            return file.readall()
    except OSError:
        return b""


def _descendants() -> list[int]:
    """Parents first: a shell whose child died first would run its next command."""
    tree = _children(posix.getpid())
    for pid in tree:
        tree += _children(pid)
    return tree


def _kill(pid: int, number: int) -> None:
    try:  # noqa: SIM105 (contextlib is slow to import)
        posix.kill(pid, number)
    except OSError:
        pass


def _wait_for(fd: int, event: int, milliseconds: int | None = None) -> bool:
    poller = select.poll()
    poller.register(fd, event)
    return bool(poller.poll(milliseconds))


def _terminal_like(real: int) -> tuple[int, int]:
    import termios

    master, slave = posix.openpty()
    modes = termios.tcgetattr(slave)
    modes[1] &= ~termios.OPOST  # the real terminal does that
    termios.tcsetattr(slave, termios.TCSANOW, modes)
    _copy_size(real, master)
    return master, slave


def _copy_size(real: int, master: int) -> None:
    import termios

    fcntl.ioctl(master, termios.TIOCSWINSZ, fcntl.ioctl(real, termios.TIOCGWINSZ, bytes(8)))


def _prctl(option: int, value: int | bytes) -> None:
    """As `ctypes.CDLL(None).prctl`, without the Python half of ctypes."""
    low: Any = _ctypes
    low.call_function(low.dlsym(low.dlopen(None), "prctl"), (option, value, 0, 0, 0))
