"""A ledger that is broken, deleted, or holds what others put there."""

import fcntl
import json
import os
import resource
import shutil
import signal
import subprocess
import time

import pytest

from ..lab import until


@pytest.fixture
def plant(lab):
    """Put a file into the ledger, and hold its lock."""
    lab.ledger.mkdir()
    held = []

    def plant(name, data):
        if data is None:
            os.mkfifo(lab.ledger / name)
        else:
            (lab.ledger / name).write_bytes(data if isinstance(data, bytes) else json.dumps(data).encode())
        held.append(os.open(lab.ledger / name, os.O_RDONLY | os.O_NONBLOCK))
        fcntl.flock(held[-1], fcntl.LOCK_EX)
        return held[-1]

    yield plant
    for fd in held:
        os.close(fd)


def lease(lab, **changes):
    """A record of format 2, as docs/internals.md gives it."""
    gpus = [{"uuid": lab.gpus.uuid(0), "slot": 0, "share": "1", "memory_mib": None}]
    return {
        "version": 2,
        "cards": gpus,
        "run": "r",
        "label": "x",
        "pid": os.getpid(),
        "since": time.monotonic(),
    } | changes


def test_a_symlink_or_a_file_in_the_ledgers_place_is_refused(lab):
    lab.ledger.symlink_to(lab.work)
    lab.rules(train=(1, "gpu=1", ""), other=(1, "", ""))
    lab.snakemake().refuses("symbolic link", "--gpuslots-lock-dir")
    lab.gpuslots("status").refuses("symbolic link")
    lab.run("a", "--lock-dir", "Snakefile").refuses("Not a directory", "--lock-dir")
    assert not lab.jobs()


def test_a_ledger_that_takes_no_more_bytes_starts_no_job(lab):
    def no_room():
        resource.setrlimit(resource.RLIMIT_FSIZE, (64, 64))

    run = lab.run("a", "--timeout", 0, preexec_fn=no_room, stderr=subprocess.PIPE)
    assert b"No space left on device" in run.communicate()[1]
    assert run.returncode == 124 and not lab.jobs() and not list(lab.ledger.iterdir())


def test_a_file_system_without_flock_is_refused(lab):
    env = lab.preload("#include <errno.h>\nint flock(int fd, int how) { errno = ENOLCK; return -1; }\n")
    lab.run("a", env=env).refuses("does not support flock", "local disk")
    assert not lab.jobs()


def test_a_ledger_that_breaks_in_mid_run_keeps_jobs_waiting_until_it_is_back(lab):
    lab.rules(train=(4, "gpu=1", "hold"))
    run = lab.snakemake()
    lab.started(count=2)
    run.send_signal(signal.SIGSTOP)  # or it could make a new directory between our two steps
    os.waitid(os.P_PID, run.pid, os.WSTOPPED)
    lab.ledger.rename(lab.root / "moved")
    lab.ledger.symlink_to(lab.work)
    run.send_signal(signal.SIGCONT)
    run.says("symbolic link")
    lab.release()
    until(lambda: len(list(lab.work.glob("train.*"))) == 2)
    assert len(lab.jobs()) == 2
    lab.ledger.unlink()
    run.succeeds()
    assert len(lab.jobs()) == 4


def test_cpu_jobs_go_on_while_the_ledger_is_broken(lab):
    lab.rules(
        first=(1, "", f"; rm -r {lab.ledger}; ln -s /nowhere {lab.ledger}"),
        second=(1, "", "", 'input: "first.0"'),
        train=(1, "gpu=1", "", 'input: "second.0"'),
    )
    lab.snakemake("--gpuslots-timeout", "1s").refuses("symbolic link")
    assert [job.name for job in lab.jobs()] == ["first0", "second0"]


def test_deleting_the_ledger_frees_no_gpu_even_if_the_owner_is_dead(lab):
    lab.hold("owned")
    owner = lab.hold("orphan")
    owner.kill()
    shutil.rmtree(lab.ledger)
    waiter = lab.run("next", "--gpus", "2", job="")
    waiter.says("a job whose record was deleted")
    lab.release()
    waiter.succeeds()
    assert lab.most_on_a_gpu() == 1 and lab.free() == "0,1"


def test_a_nested_command_still_finds_its_lease_in_a_deleted_ledger(lab):
    lab.gpuslots("run", "--", "sh", "-c", f"rm -r {lab.ledger}; gpuslots run --timeout 0 -- true").succeeds()


def test_a_locked_record_that_cannot_be_understood_blocks_every_gpu_until_it_is_unlocked(lab, plant):
    good = lease(lab)
    bad = [
        b"",
        json.dumps(good).encode()[:-9],
        b"\xff\x00\x1b[2J",
        b"[" * 100_000,
        b" " * 20_000_000 + json.dumps(good).encode(),
        None,
        [],
        {"version": 3},
        good | {"cards": []},
        good | {"cards": [{"uuid": lab.gpus.uuid(0), "share": "-1"}]},
        good | {"cards": [{"uuid": lab.gpus.uuid(0), "share": "1/0"}]},
        good | {"pid": 10**30},
        good | {"since": float("nan")},
        good | {"label": 5},
    ]
    for number, data in enumerate(bad):
        fd = plant(f"{number}.lease", data)
        assert lab.free() == "", data
        fcntl.flock(fd, fcntl.LOCK_UN)
    assert lab.free() == "0,1"


def test_the_waiting_message_names_an_unreadable_record(lab, plant):
    plant("odd.lease", b"?")
    assert f"unreadable record {lab.ledger}/odd.lease" in lab.run("a", "--timeout", "0").fails()


def test_a_newer_versions_record_holds_its_gpus_whole(lab, plant):
    plant("a.lease", {"version": 3, "cards": [{"uuid": lab.gpus.uuid(0), "share": [1, 8]}]})
    lab.hold("a", "--jobs-per-gpu", "8")
    lab.hold("b", "--jobs-per-gpu", "8")
    assert [job.gpus for job in lab.jobs()] == ["1", "1"]


def test_links_unlocked_files_and_broken_tickets_are_ignored(lab, plant):
    (lab.ledger / "link.lease").symlink_to("/dev/zero")
    os.mkfifo(lab.ledger / "fifo.lease")
    (lab.ledger / "folder.lease").mkdir()
    (lab.ledger / "dead.lease").write_text(json.dumps(lease(lab)))
    ticket = {"version": 2, "run": "r", "pid": 1, "looked": time.monotonic() + 4}
    plant("a.ticket", b"{")
    plant("b.ticket", ticket | {"wants": [{"requests": []}]})
    plant("c.ticket", ticket | {"wants": [{"requests": [{"count": 0, "cards": []}]}]})
    plant("d.ticket", ticket | {"wants": [{"requests": [{"count": 2, "cards": ["nowhere", "else"]}]}]})
    lab.run("a", "--gpus", "2", "--timeout", "0", job="").succeeds()


def test_terminal_escapes_and_markup_in_a_record_print_as_text(lab, plant):
    plant("a.lease", lease(lab, label="\x1b[2J\n[bold]x[/]\x9b\ud800"))
    assert "\\x1b[2J\\n[bold]x[/]\\x9b\\ud800" in lab.stdout("status", env={"COLUMNS": "200"})


def test_no_argument_or_environment_value_reaches_the_ledger(lab):
    lab.gpus.show(1)
    lab.gpuslots("run", "--env", "KEY=secret", "--", lab.job_script, "a", "hold", "token=secret")
    lab.started()
    lab.rules(train=(1, "gpu=1", "token=secret"))
    lab.snakemake("--config", "key=secret", env={"KEY": "secret"}).says("waits")
    assert lab.status()["waiting"]
    until(lambda: {path.suffix for path in lab.ledger.iterdir()} == {".lease", ".ticket", ".run"})
    assert not any(b"secret" in path.read_bytes() for path in lab.ledger.iterdir())
