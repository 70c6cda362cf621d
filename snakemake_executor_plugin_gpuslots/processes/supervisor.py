"""The process that one command runs under.

It adopts every orphan of the command, so all that a job starts stays its descendant. It holds the lease,
copies the output, enforces the time limit, stops the job and records its end. It goes on with all that if its
owner is killed.
"""

import fcntl
import math
import os
import resource
import select
import signal
import time
from collections.abc import Callable
from contextlib import suppress

from ..model.failure import Failure
from . import procfs
from .copier import Copier
from .leftovers import LOOK_SECONDS, GpuPids, Leftovers
from .protocol import (
    GRACE_SECONDS,
    STOP_SIGNALS,
    Channel,
    Ending,
    Launch,
    LeaseLocks,
    Signal,
    Started,
    Stop,
    write_head,
)
from .stopping import STEP_SECONDS, Stopper

# What a command has left gets this long to end by itself, as the `tee` of `2> >(tee log)` does. In that time
# our owner also tells us of a Ctrl-C that the command has answered already.
_LAST_WORDS_SECONDS = 0.2
_ANSWER_SECONDS = 1.0  # An owner that takes longer to answer is probably paused.
_ROOM_SECONDS = 60  # If its output finds no room on a full disk for this long, a command's job fails.
_LATE_ROOM_SECONDS = 600  # After that, we go on trying for this long.
# When RAM runs out, the kernel should pick a job. It then counts each as larger by so many thousandths of the
# RAM, which leaves it to pick a large one.
_OOM_STEP = 50
_FIRST_HIGH_FD = 300  # Scripts close low descriptors without a thought, as in `exec 3>log`.
_CAUSES = {number: cause for cause, number in STOP_SIGNALS.items()}
_SHUTDOWN_SIGNALS = (signal.SIGTERM, signal.SIGHUP)


def supervise(owner: Channel) -> None:
    launch, fds = owner.receive()
    if not launch:
        return
    try:
        supervisor = Supervisor(owner, launch, fds)
    except OSError as error:
        owner.send(error)
        return
    supervisor.run()


class Supervisor:
    """Making one starts the command. Its main thread does everything but copy output and ask the driver."""

    def __init__(self, owner: Channel, launch: Launch, fds: list[int]) -> None:
        self._owner: Channel | None = owner
        self._launch = launch
        self._returncode: int | None = None
        self._stopped_for: Failure | None = None
        self._grace = GRACE_SECONDS if launch.grace is None else launch.grace
        self._patience = launch.patience if launch.grace is None else launch.grace
        self._deadline = launch.deadline or math.inf
        self._stop_at = math.inf  # Our patience with an interrupted command ends then.
        self._stopper: Stopper | None = None
        self._leftovers: Leftovers | None = None
        self._pids_on_gpus = GpuPids()
        self._is_dismissed = False
        self._take_on_limits()
        self._fds = dict(zip(launch.descriptors, self._moved_up(fds), strict=True))
        self._end_file = None if launch.end_file is None else self._fds[launch.end_file]
        self._leases = [self._with_our_fds(launch.lease)] if launch.lease else []
        self._copiers: list[Copier] = []
        self._kills_for_ram = procfs.kills_for_ram()
        self._record(None)
        self._signals, writer = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
        signal.set_wakeup_fd(writer, warn_on_full_buffer=False)
        self._listen_for([signal.SIGCHLD])
        self._pid = self._spawn()
        # These come only now, since the command would not inherit an ignored HUP if we handled it.
        self._listen_for([*_CAUSES, *_SHUTDOWN_SIGNALS])

    def run(self) -> None:
        self._tell(Started(self._pid, os.getpid()))
        self._wait_until(lambda: self._returncode is not None)
        ending = self._conclude()
        self._record(ending)
        self._tell(ending)
        self._await_owner(is_job_over=self._launch.is_only_command or bool(ending.stopped_for))
        self._close_end_file()
        if self._leases and not self._is_dismissed:
            self._await_work()
            self._end_leases(records_usage=True)
        self._outlast_leftovers()

    # Starting the command

    def _take_on_limits(self) -> None:
        """The command inherits them from us."""
        resource.setrlimit(resource.RLIMIT_NOFILE, self._launch.open_files)
        if self._launch.limits:
            self._launch.limits.take_on()

    def _moved_up(self, fds: list[int]) -> list[int]:
        """Put descriptors above those that the command expects, and those that it may close."""
        most, _ = resource.getrlimit(resource.RLIMIT_NOFILE)
        floor = max(min(_FIRST_HIGH_FD, most - 100), *self._launch.streams, 9) + 1
        moved = [fcntl.fcntl(fd, fcntl.F_DUPFD_CLOEXEC, floor) for fd in fds]
        for fd in fds:
            os.close(fd)
        return moved

    def _with_our_fds(self, lease: LeaseLocks) -> LeaseLocks:
        return lease._replace(fds=[self._fds[fd] for fd in lease.fds])

    def _spawn(self) -> int:
        launch = self._launch
        streams = {number: self._fds[fd] for number, fd in launch.streams.items()}
        inlets = self._make_copiers(streams)
        # The command gets the locks too, in case we are killed.
        for fd in [self._end_file, *(fd for lease in self._leases for fd in lease.fds)]:
            if fd is not None:
                os.set_inheritable(fd, True)
        self._become_like_the_command()
        actions: list[tuple[int, ...]] = [(os.POSIX_SPAWN_CLOSE, fd) for fd in (0, 1, 2) if fd not in streams]
        actions += [(os.POSIX_SPAWN_DUP2, fd, number) for number, fd in (streams | inlets).items()]
        # Most commands join their owner's process group, where the terminal's keys reach them.
        group = {"setpgroup": launch.group} if launch.group and not launch.own_session else {}
        own_score = int(procfs.read("self/oom_score_adj") or 0)
        _set_oom_score(own_score + _OOM_STEP)
        pid = os.posix_spawn(
            launch.program,
            list(launch.command),
            launch.environment,
            file_actions=actions,
            setsigmask=launch.blocked_signals,
            setsigdef=(signal.SIGPIPE, signal.SIGXFSZ),  # Python ignores these.
            setsid=launch.own_session,
            **group,  # type: ignore[arg-type]
        )
        _set_oom_score(own_score)
        if group or launch.own_session:  # gVisor can hang if we do this while our child is in our group.
            os.setsid()
        os.chdir("/")
        unused = {self._fds[launch.directory], *streams.values(), *inlets.values()}
        for fd in unused:
            os.close(fd)
        for copier in self._copiers:
            copier.thread.start()
        return pid

    def _become_like_the_command(self) -> None:
        """The command inherits all of this from us."""
        launch = self._launch
        os.fchdir(self._fds[launch.directory])
        if launch.umask is not None:
            os.umask(launch.umask)
        if launch.ignores_hangup:
            signal.signal(signal.SIGHUP, signal.SIG_IGN)

    def _make_copiers(self, streams: dict[int, int]) -> dict[int, int]:
        """Streams that go to one place share a copier, which keeps their order. Return each one's inlet."""
        log = self._launch.log
        by_place: dict[object, Copier] = {}
        inlets = {}
        for number in filter(streams.__contains__, self._launch.copied):
            target = streams[number] if log is None else self._fds[log]
            file = self._fds.get(self._launch.also_to.get(number, -1))
            info = os.fstat(target)
            place = info.st_dev, info.st_ino, file
            by_place[place] = by_place.get(place) or Copier(os.dup(target), file)
            inlets[number] = by_place[place].inlet
        self._copiers = list(by_place.values())
        return inlets

    def _listen_for(self, numbers: list[int]) -> None:
        """All other signals stay blocked, as the fork server has them, so only KILL parts us from the job."""
        for number in numbers:
            signal.signal(number, lambda *_: None)
        signal.pthread_sigmask(signal.SIG_UNBLOCK, numbers)

    # After the command's end

    def _conclude(self) -> Ending:
        """Wait for what the command has left, or end that, and tell how the job has ended."""
        if not self._launch.awaits_leftovers:
            self._deadline = math.inf
        self._wait_until(self._is_alone, _LAST_WORDS_SECONDS)
        if self._returncode == 0 and self._launch.awaits_leftovers:
            self._await_work()
        if self._owner is None and self._returncode in (-signal.SIGKILL, 128 + signal.SIGKILL):
            # It was probably killed along with its owner, as a `run:` block is. What it started is the job.
            self._wait_until(lambda: self._is_alone() or self._stopper is not None)
        leftover_failure = (
            self._leftovers.failure if self._leftovers and self._launch.awaits_leftovers else None
        )
        returncode = self._returncode or leftover_failure or 0
        if returncode or self._stopped_for:
            self._end_the_rest()
        self._deadline = math.inf
        tails = [copier.catch_up() for copier in self._copiers]
        if self._launch.awaits_leftovers and not returncode:  # Its output may be its only result.
            self._wait_until(self._has_written_all, _ROOM_SECONDS, LOOK_SECONDS)
        return Ending(
            returncode,
            time.time(),
            self._stopped_for,
            grace_ran_out=bool(self._stopper and self._stopper.has_killed and self._stopper.grace),
            ram_ran_out=bool(returncode) and procfs.kills_for_ram() > self._kills_for_ram,
            leftover_failed=returncode != self._returncode,
            output_error=next((copier.error for copier in self._copiers if copier.error), None),
            leftover_pid=None if self._launch.awaits_leftovers else next(iter(self._adopted()), None),
            tails=tails,
        )

    def _await_work(self) -> None:
        """Wait while what the command has left is working. It may be stopped meanwhile."""
        while not self._is_alone() and self._leftovers and not self._stopped_for:
            self._leftovers.look(self._adopted())
            if self._leftovers.have_gone_idle:
                return
            self._wait_until(self._is_alone, LOOK_SECONDS)
        self._end_the_rest()

    def _end_the_rest(self) -> None:
        # After Ctrl-C, a program may still be saving behind a shell that has gone.
        if self._stop_at < math.inf:
            self._wait_until(lambda: self._is_alone() or self._stopper is not None)
        if not self._is_alone():
            stopper = self._begin_to_stop()
            self._wait_until(lambda: self._is_alone() or stopper.has_given_up)

    def _has_written_all(self) -> bool:
        return bool(self._stopped_for) or not any(copier.awaits_room for copier in self._copiers)

    def _await_owner(self, is_job_over: bool) -> None:
        """An owner that is paused, as by Ctrl-Z, must not keep the GPUs of a job that is over."""

        def has_answered() -> bool:
            return self._owner is None or self._is_dismissed

        self._wait_until(has_answered, _ANSWER_SECONDS)
        if not has_answered() and is_job_over and self._is_alone():
            self._end_leases(records_usage=False)
        self._wait_until(has_answered)

    def _name_job_in_leases(self) -> None:
        with suppress(ImportError):  # Our environment may have been deleted.
            from ..ledger.lease import name_job_for_owner

            for lease in self._leases:
                name_job_for_owner(lease.fds[0], self._pid, os.getpid())

    def _end_leases(self, records_usage: bool) -> None:
        with suppress(ImportError):  # Our environment may have been deleted. Then closing frees the leases.
            from ..ledger.lease import end_for_owner

            for lease in self._leases:
                end_for_owner(lease.path, lease.fds, lease.usage_dir if records_usage else None, lease.weight)

    def _outlast_leftovers(self) -> None:
        """What a job leaves behind would die of SIGPIPE if we no longer copied its output."""
        for lease in self._leases:
            for fd in lease.fds:
                os.close(fd)
        self._wait_until(self._is_alone)
        gives_up_at = time.monotonic() + _LATE_ROOM_SECONDS
        for copier in self._copiers:
            while copier.thread.is_alive() and not (copier.error and time.monotonic() > gives_up_at):
                copier.thread.join(LOOK_SECONDS)

    def _close_end_file(self) -> None:
        if self._end_file is None:
            return
        if not self._is_dismissed:  # Closing alone would leave the lock to what the job has left running.
            with suppress(OSError):
                fcntl.flock(self._end_file, fcntl.LOCK_UN)
        os.close(self._end_file)

    def _record(self, ending: Ending | None) -> None:
        if self._end_file is None:
            return
        write_head(self._end_file, os.getpid(), ending)
        if ending and ending.returncode:
            with suppress(OSError):
                os.pwrite(self._end_file, b"".join(ending.tails), os.fstat(self._end_file).st_size)

    # Events

    def _wait_until(
        self, condition: Callable[[], bool], seconds: float = math.inf, pause: float = 86400
    ) -> None:
        """Deal with whatever happens meanwhile. We test the condition after each event and `pause`."""
        end = time.monotonic() + seconds
        while not condition() and (now := time.monotonic()) < end:
            wake_at = min(
                end, self._deadline, self._stop_at, now + (STEP_SECONDS if self._stopper else pause)
            )
            self._listen(max(0, wake_at - now))
            self._reap()
            self._keep_deadlines()

    def _listen(self, seconds: float) -> None:
        poller = select.poll()
        poller.register(self._signals, select.POLLIN)
        if self._owner:
            poller.register(self._owner, select.POLLIN)
        for fd, _ in poller.poll(seconds * 1000):
            if fd == self._signals:
                for number in os.read(fd, 4096):
                    self._on_signal(number)
            elif self._owner:
                self._on_message(*self._owner.receive())

    def _on_signal(self, number: int) -> None:
        if number in _CAUSES:
            self._stop(_CAUSES[number])
        elif number in _SHUTDOWN_SIGNALS:  # The job has probably had this signal too, and may be saving.
            self._interrupt(max(self._patience, self._grace))

    def _on_message(self, message: object, fds: list[int]) -> None:
        match message:
            case None:
                self._owner = None
                if self._returncode is None:
                    self._name_job_in_leases()
            case Stop(cause, most_grace):
                self._grace = min(self._grace, most_grace)
                self._stop(cause)
            case LeaseLocks():
                self._leases.append(message._replace(fds=fds))
            case Signal.INTERRUPT:
                self._interrupt(self._patience)
            case Signal.KILL:
                self._kill()
            case Signal.DISMISS:
                self._is_dismissed = True

    def _reap(self) -> None:
        """The command stays a zombie, since Snakemake's `benchmark:` looks its PID up after its end."""
        if self._returncode is None:
            self._returncode = _returncode_of(self._pid)
            if self._returncode == 0:
                self._leftovers = Leftovers(self._pids_on_gpus, self._kills_for_ram)
        for pid in self._adopted():
            if (returncode := _returncode_of(pid)) is not None:
                if self._leftovers:
                    self._leftovers.note_end(pid, returncode)
                os.waitpid(pid, 0)

    def _keep_deadlines(self) -> None:
        now = time.monotonic()
        if now >= self._deadline:
            self._deadline = math.inf
            self._stop(Failure.TIME_LIMIT)
        if now >= self._stop_at:
            self._stop_at = now + self._patience
            if not self._is_waiting_for_nested_jobs():
                self._begin_to_stop()
        if self._stopper:
            self._stopper.step(procfs.children(os.getpid()))

    # Stopping the job

    def _stop(self, cause: Failure) -> None:
        is_second_cancel = cause is self._stopped_for is Failure.CANCELLED
        was_running = self._stopped_for is None
        if was_running or cause is Failure.CANCELLED:
            self._stopped_for = cause
        if not self._launch.stops_as_by_ctrl_c:
            self._begin_to_stop()
        elif is_second_cancel:
            self._kill()
        elif was_running:
            self._interrupt(self._patience)
            procfs.send([-self._pid], signal.SIGINT)

    def _interrupt(self, patience: float) -> None:
        self._stopped_for = self._stopped_for or Failure.INTERRUPTED
        if not self._stopper:
            self._stop_at = min(self._stop_at, time.monotonic() + patience)

    def _kill(self) -> None:
        self._stopped_for = self._stopped_for or Failure.INTERRUPTED
        self._grace = 0
        self._begin_to_stop()

    def _begin_to_stop(self) -> Stopper:
        self._stop_at = math.inf
        self._stopper = self._stopper or Stopper(self._grace, self._pids_on_gpus)
        self._stopper.grace = self._grace
        return self._stopper

    def _is_waiting_for_nested_jobs(self) -> bool:
        """A workflow that we have sent a Ctrl-C gives each of its jobs their own grace."""
        tree = procfs.with_descendants([self._pid])
        return self._launch.stops_as_by_ctrl_c and any(map(procfs.is_supervisor, tree))

    def _adopted(self) -> list[int]:
        return [child for child in procfs.children(os.getpid()) if child != self._pid]

    def _is_alone(self) -> bool:
        """Tell whether the command has left nothing running. Ask only after its end."""
        return not self._adopted()

    def _tell(self, message: object) -> None:
        if self._owner:
            self._owner.send(message)


def _set_oom_score(score: int) -> None:
    with suppress(OSError), open("/proc/self/oom_score_adj", "wb", buffering=0) as file:
        file.write(b"%d" % min(score, 1000))


def _returncode_of(child: int) -> int | None:
    """Return None while it runs. Afterwards it stays a zombie."""
    ended = os.waitid(os.P_PID, child, os.WEXITED | os.WNOHANG | os.WNOWAIT)
    if not ended:
        return None
    return ended.si_status if ended.si_code == os.CLD_EXITED else -ended.si_status
