"""`gpuslots run`."""

import os
import signal
import socket
import subprocess
import sys
import tomllib

import pytest

from ..lab import PACKAGE, PATIENCE, REPO, alive, until
from ..terminal import Terminal


def test_it_passes_on_stdin_arguments_variables_descriptors_and_the_exit_code(lab):
    script = 'cat - "$2"; echo "$A|$1|$CUDA_VISIBLE_DEVICES"; exit 42'
    command = """gpuslots run --env A=b=c --devices 1,0 --gpus all -- sh -c "$0" sh '--x $(y)' <(echo fd)"""
    run = lab.start("bash", "-c", command, script, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
    assert run.communicate(b"in\n")[0] == b"in\nfd\nb=c|--x $(y)|1,0\n" and run.returncode == 42
    assert run.output == "gpuslots: sh starts on GPUs 1,0\n"


@pytest.mark.parametrize(
    ("arguments", "code", "text"),
    [
        ("--devices 0,1 -- true", 2, "Add --gpus 1 or --gpus all"),
        ("--gpus 3 -- true", 2, "Ask for 2 or fewer"),
        ("--gpus 0 -- true", 2, "--gpus '0'"),
        ("--gpu-mem 8 -- true", 2, "8GB"),
        ("--timeout soon -- true", 2, "--timeout 'soon'"),
        ("--time-limit 30 -- true", 2, "no unit. Write it like 30s, 30m"),
        ("--env A -- true", 2, "NAME=VALUE"),
        ("--env CUDA_VISIBLE_DEVICES=1 -- true", 2, "--devices"),
        ("--gpu 2 -- true", 2, "no option '--gpu'. Did you mean --gpus?"),
        ("--gpuslots-devices=1 -- true", 2, "Did you mean --devices?"),
        ("--verbose -- true", 2, "See `gpuslots run --help`"),
        ("--", 2, "no command"),
        ("-- no-such-program", 127, "not found"),
        ("-- /etc/passwd", 126, "interpreter"),
    ],
)
def test_bad_input_is_refused(lab, arguments, code, text):
    run = lab.gpuslots("run", *arguments.split())
    run.refuses(text)
    assert run.returncode == code


def test_it_names_its_commands_and_its_version(lab):
    lab.gpuslots("stat").refuses("status", "batch")
    version = tomllib.loads((REPO / "pyproject.toml").read_text())["project"]["version"]
    assert lab.stdout("--version") == f"gpuslots {version}\n"


@pytest.mark.parametrize("limit", ["-Sn 256", "-n 64"])
def test_it_works_under_a_low_limit_of_open_files(lab, limit):
    output = lab.start("sh", "-c", f"ulimit {limit}; gpuslots run -- sh -c 'ulimit -Sn'").succeeds()
    assert output.split()[-1] == limit.split()[-1]


@pytest.mark.parametrize("closed", [">&-", "2>&-", "<&-", "<&- >&- 2>&-"])
def test_a_closed_stream_stays_closed_and_costs_nothing(lab, closed):
    command = "sh -c 'for n in 0 1 2; do [ -e /proc/$$/fd/$n ] && touch open.$n; done; exit 7'"
    run = lab.start("sh", "-c", f"gpuslots run -- {command} {closed}", stdout=subprocess.PIPE)
    assert run.communicate()[0] == b"" and run.returncode == 7 and "Traceback" not in run.output
    assert len(list(lab.work.glob("open.*"))) == 3 - len(closed.split())


def test_each_message_is_one_write(lab):
    ours, theirs = socket.socketpair(type=socket.SOCK_DGRAM)  # which keeps writes apart
    with ours, theirs:
        lab.gpuslots("run", "--", "true", stderr=theirs).succeeds()
        assert ours.recv(1000) == b"gpuslots: true starts on GPU 0\n"


def test_a_time_limit_ends_the_tree_even_if_the_command_exits_with_0(lab):
    run = lab.gpuslots(
        "run", "--time-limit", "1s", "--", "sh", "-c", "trap 'exit 0' TERM; setsid $JOB a hold & wait"
    )
    run.refuses("time limit of 1.0 s")
    assert run.returncode == 124 and not alive(lab.started().pid)


def test_a_request_gets_all_its_gpus_or_none(lab):
    lab.hold("holder", "--devices", "1")
    wide = lab.run("wide", "--gpus", "2", "--timeout", "1s")
    wide.says("waits")
    assert [len(gpu["leases"]) for gpu in lab.status()["devices"]] == [0, 1]
    assert wide.wait() == 124 and "timed out" in wide.output


@pytest.mark.parametrize("name", ["INT", "TERM", "HUP", "USR1"])
def test_signals_reach_the_command_and_no_rank_is_left(lab, name):
    script = f"trap 'exit 9' {name}; setsid $JOB rank hold & wait"
    run = lab.gpuslots("run", "--", "bash", "-c", script)
    rank = lab.started()
    run.send_signal(signal.Signals[f"SIG{name}"])
    assert run.wait() == 9 and not alive(rank.pid) and lab.free() == "0,1"


def test_a_command_that_is_killed_gives_a_shells_exit_code(lab):
    assert lab.gpuslots("run", "--", "sh", "-c", "kill -9 $$").wait() == 137


# Fills the answer with a signal beforehand, as uninitialised memory now and then does.
STALE_ANSWER = """
    #define _GNU_SOURCE
    #include <signal.h>
    #include <sys/syscall.h>
    #include <unistd.h>
    int sigtimedwait(const sigset_t *set, siginfo_t *info, const struct timespec *timeout) {
        info->si_signo = SIGUSR1;
        return syscall(SYS_rt_sigtimedwait, set, info, timeout, 8);
    }
"""


def test_stopping_and_resuming_it_sends_the_command_no_signal(lab):
    pause = "owner=$(cut -d' ' -f4 /proc/$PPID/stat); for i in 1 2 3; do "
    pause += "sleep 0.05; kill -STOP $owner; sleep 0.3; kill -CONT $owner; done; sleep 0.05"
    lab.gpuslots("run", "--", "sh", "-c", pause, env=lab.preload(STALE_ANSWER)).succeeds()


def test_an_error_of_our_own_leaves_the_gpu_to_the_running_command(lab):
    when = "frame.f_code.co_qualname == 'Children.wait'"
    owner = lab.interrupted(when, "raise MemoryError", "run", "--", lab.job_script, "a", "hold")
    assert "MemoryError" in owner.fails()
    job = lab.started()
    assert lab.free() == "1"
    lab.release()
    until(lambda: lab.free() == "0,1")
    assert not alive(job.pid)


def test_a_command_that_cannot_start_leaves_no_lease(lab):
    lab.write("script", "#!/nowhere\n").chmod(0o755)
    lab.gpuslots("run", "--", "./script").refuses("#! line")
    assert not list(lab.ledger.iterdir())


def test_ctrl_c_ends_the_tree_and_the_shells_loop(lab):
    loop = "for i in 1 2; do gpuslots run -- sh -c 'setsid $JOB rank hold & wait'; done"
    terminal = Terminal(lab, "bash", "-c", loop)
    rank = lab.started()
    terminal.type("\x03")
    assert terminal.process.wait(PATIENCE) == -signal.SIGINT and not alive(rank.pid)


def test_a_dropped_terminal_ends_the_tree(lab):
    terminal = Terminal(lab, "gpuslots", "run", "--", "sh", "-c", "setsid $JOB rank hold & wait")
    rank = lab.started()
    os.close(terminal.master)
    assert terminal.process.wait(PATIENCE) == 129 and not alive(rank.pid)


def test_an_interactive_command_has_the_terminal_and_survives_ctrl_c(lab):
    code = """
import signal, sys, time, tty
signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGINT])
tty.setcbreak(0)
print("prompt")
signal.sigwait([signal.SIGINT])  # a handler would not run for a signal that came just before the read
print("interrupted")
sys.stdin.read(1)
time.sleep(5.5)  # past the time that other commands get to answer Ctrl-C
"""
    terminal = Terminal(lab, "gpuslots", "run", "--", sys.executable, "-c", code)
    terminal.expect("prompt")
    terminal.type("\x03")
    terminal.expect("interrupted")
    terminal.type("q")
    assert terminal.process.wait(PATIENCE) == 0


def test_ctrl_c_while_waiting_leaves_nothing(lab):
    lab.hold("holder", "--gpus", "2")
    waiter = lab.run("waiter")
    until(lambda: list(lab.ledger.glob("*.ticket")))
    waiter.send_signal(signal.SIGINT)
    waiter.refuses()
    assert waiter.returncode == 130 and not list(lab.ledger.glob("*.ticket"))


def test_it_imports_neither_snakemake_nor_rich(lab):
    output = lab.start(sys.executable, "-X", "importtime", "-m", PACKAGE, "run", "--", "true").succeeds()
    modules = {line.split("|")[-1].strip().partition(".")[0] for line in output.splitlines()}
    assert "pynvml" in modules and not modules & {"snakemake", "snakemake_interface_common", "rich", "jinja2"}


def test_watch_redraws_the_screen_until_ctrl_c(lab):
    lab.env["TERM"] = "xterm"
    terminal = Terminal(lab, "gpuslots", "status", "--watch")
    terminal.expect("free")
    lab.hold("newcomer")
    terminal.expect("newcomer")
    terminal.type("\x03")
    terminal.expect("\x1b[?1049l")  # back to the ordinary screen
    assert terminal.process.wait(PATIENCE) == 0
