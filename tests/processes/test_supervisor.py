"""What the supervisor of a GPU job does, with its owner and without."""

import csv
import os
import signal
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import psutil
import pytest

from ..lab import PATIENCE, alive, until
from ..terminal import Terminal


def supervisor_of(job):
    return next(p for p in psutil.Process(job.pid).parents() if p.name() == "gpu-supervisor")


def file_sizes(pid):
    """Of those that it has open."""
    sizes = []
    for path in Path(f"/proc/{pid}/fd").iterdir():
        with suppress(FileNotFoundError):
            sizes.append(path.stat().st_size if path.is_file() else 0)
    return sizes


def test_a_run_blocks_command_keeps_its_gpu_when_every_snakemake_is_killed(lab):
    lab.write(
        "Snakefile",
        """
        rule snakemake_train:
            resources: gpu=1
            run:
                shell("$JOB train hold; echo survived")
        """,
    )
    run = lab.snakemake()
    job = lab.started()
    supervisor, family = supervisor_of(job), psutil.Process(job.pid).parents()
    assert "snakemake" not in " ".join(supervisor.cmdline()) and "/" not in " ".join(supervisor.cmdline())
    named = [
        p for p in family[: family.index(psutil.Process(run.pid)) + 1] if "snakemake" in str(p.cmdline())
    ]
    for process in reversed(named):  # as `pkill -9 -f snakemake`
        process.kill()
    until(lambda: not any(alive(process.pid) for process in named))
    assert len(named) >= 2 and lab.run("next", "--gpus", 2, "--timeout", "1s").wait() == 124
    lab.release()
    until(lambda: lab.free() == "0,1")
    assert "survived" in run.output


@pytest.mark.parametrize("owner", ["snakemake", "run"])
def test_a_job_whose_supervisor_is_killed_is_ended_before_its_gpu_is_freed(lab, owner):
    lab.gpus.show(1)
    lab.rules(train=(1, "gpu=1", "; (setsid $JOB rank hold &); $JOB waits hold"))
    command = "(setsid $JOB rank hold &); $JOB waits hold"
    run = lab.snakemake() if owner == "snakemake" else lab.gpuslots("run", "--", "sh", "-c", command)
    jobs = [lab.started("rank"), lab.started("waits")]
    supervisor_of(jobs[0]).kill()
    lab.hold("next")
    assert not any(alive(job.pid) for job in jobs) and "supervisor" in run.fails()


def test_an_owner_that_is_killed_as_it_starts_the_supervisor_leaves_no_traceback(lab):
    when, action = "frame.f_code.co_qualname == 'Channel.send'", "os.kill(os.getpid(), signal.SIGKILL)"
    owner = lab.interrupted(when, action, "run", "--", lab.job_script, "a")
    assert owner.wait() == -signal.SIGKILL
    until(lambda: lab.free() == "0,1")
    assert "Traceback" not in owner.output and not lab.jobs()


def test_a_job_keeps_its_gpu_when_its_owner_and_its_supervisor_are_both_killed(lab):
    run = lab.hold("a")
    supervisor = supervisor_of(lab.started())
    run.kill(), run.wait(), supervisor.kill()
    until(lambda: not alive(supervisor.pid))
    assert lab.free() == "1"


@pytest.mark.parametrize("killed", [False, pytest.param(True, marks=pytest.mark.core)])
def test_a_time_limit_fails_the_job_even_after_snakemake_is_killed(lab, killed):
    lab.rules(
        slow=(1, 'gpu=1, gpu_time_limit="6s"', "; echo epoch 1; setsid $JOB rank hold & wait"),
        spared=(1, 'gpu=1, gpu_time_limit="none"', "sleep=1.5"),
    )
    run = lab.snakemake("--gpuslots-time-limit", "0.5s", "--keep-going")
    rank = lab.started("rank")
    lab.started("spared")
    if killed:
        run.kill()
    run.fails()
    until(lambda: lab.free() == "0,1")
    assert not list(lab.ledger.glob("*.lease"))
    (failure,) = lab.report()["failed_jobs"]
    assert (failure["rule"], failure["cause"], failure["last_lines"]) == ("slow", "time_limit", "epoch 1")
    assert not alive(rank.pid) and not (lab.work / "slow.0").exists()


def test_the_time_limit_is_one_deadline_for_all_of_a_jobs_commands(lab):
    lab.rules(train=(1, "gpu=1", "sleep=1", 'benchmark: repeat("times.{i}", 20)'))
    lab.snakemake("--gpuslots-time-limit", "2.5s").fails()
    assert 2 <= len(lab.jobs()) <= 3 and lab.report()["failed_jobs"][0]["cause"] == "time_limit"


@pytest.mark.core
def test_benchmark_measures_the_job_itself_however_short(lab):
    lab.write("hog.py", "import time; memory = b'x' * 200_000_000; time.sleep(1.5)")
    lab.rules(
        big=(1, "gpu=1", f"; {sys.executable} hog.py", 'benchmark: "big{i}.tsv"'),
        short=(1, "gpu=1", "", 'benchmark: repeat("short{i}.tsv", 10)'),
    )
    lab.snakemake().succeeds()
    with open(lab.work / "big0.tsv") as file:
        (row,) = csv.DictReader(file, delimiter="\t")
    assert 190 < float(row["max_rss"]) < 230 and len(lab.jobs("short")) == 10


def test_a_job_has_a_terminal_of_the_right_size_where_it_would_have_had_one(lab):
    probe = "[ -t 0 -a -t 1 -a ! -t 2 ]; echo size $(stty size <&9) out; echo apart >&2"
    lab.rules(train=(1, "gpu=1", f"; exec 9>&1; {probe}"))
    terminal = Terminal(lab, "sh", "-c", "snakemake --executor gpuslots -j 1 2> errors")
    terminal.expect("size 30 100 out\r\n")
    assert terminal.process.wait(PATIENCE) == 0 and "apart\n" in (lab.work / "errors").read_text()


def test_streams_that_go_to_one_place_keep_their_order(lab):
    lab.rules(train=(1, "gpu=1", "; for n in $(seq 300); do echo o$n; echo e$n >&2; done"))
    assert "".join(f"o{n}\ne{n}\n" for n in range(1, 301)) in lab.snakemake().succeeds()


def test_output_passes_whole_and_is_stored_nowhere(lab):
    lab.rules(train=(1, 'gpu_mem="4GB"', "; head -c 50000000 /dev/zero; $JOB printed hold"))
    run = lab.snakemake(stdout=subprocess.PIPE)
    assert run.stdout.read(50_000_000) == bytes(50_000_000)
    supervisor = supervisor_of(lab.started("printed"))
    assert max(file_sizes(supervisor.pid) + file_sizes(run.pid)) < 100_000
    assert supervisor.memory_info().rss < 25e6
    run.stdout.close()


def test_a_closed_reader_does_not_kill_the_job(lab):
    lab.rules(train=(1, "gpu=1", "hold; seq 100000"))
    run = lab.snakemake(stdout=subprocess.PIPE)
    run.stdout.close()
    lab.release()
    run.succeeds()


def test_a_paused_reader_does_not_hold_up_the_time_limit(lab):
    lab.rules(train=(1, 'gpu=1, gpu_time_limit="1s"', "; yes"))
    lab.snakemake(stdout=subprocess.PIPE).fails()
    assert lab.report()["failed_jobs"][0]["cause"] == "time_limit" and lab.free() == "0,1"


def test_a_stdout_that_snakemake_reads_passes_untouched(lab):
    lab.write(
        "Snakefile",
        """
        class Count:  # formatted in the job's own worker
            def __str__(self):
                return shell("echo ${{GPUSLOTS_COUNT:-0}}", read=True).strip()
        rule a:
            params: Count()
            resources: gpu=1
            shell: "echo counted {params}"
        """,
    )
    assert "counted 1" in lab.snakemake().succeeds()


def test_what_a_successful_job_leaves_lives_on_and_is_named(lab):
    lab.gpus.show(1)
    server = "(setsid env -u GPUSLOTS_LEASE sh -c '$JOB server hold mib=5000; echo still here' &)"
    lab.rules(
        first=(1, "gpu=1", f"; {server}; until grep -q server $EVENTS/log; do sleep 0.02; done"),
        second=(1, "gpu=1", "", 'input: "first.0"'),
    )
    run = lab.snakemake()
    left = lab.started("server")
    run.says("left by first[i=0]")
    assert alive(left.pid) and not lab.jobs("second")
    assert "left by first[i=0]" in lab.stdout("status", env={"COLUMNS": "120"})
    lab.release()
    run.succeeds()
    until(lambda: "still here" in run.output)


@pytest.mark.core
def test_a_job_that_fails_while_it_is_prepared_frees_its_gpu_while_others_run_on(lab):
    lab.write("in_the_way", "a file, where a folder should go")
    lab.rules(
        long=(1, "gpu=1", "hold"),
        first=(1, "", "; until grep -q long $EVENTS/log; do sleep 0.02; done"),
        bad=(2, "gpu=1", "", 'input: "first.0"', 'log: "in_the_way/a/{i}"'),
    )
    run = lab.snakemake()
    run.says("rule bad:")
    lab.run("colleague", job="").succeeds()
    assert run.poll() is None and not lab.jobs("bad")
    lab.release()
    run.fails()


def test_a_failed_pipe_ends_its_partners_whole_tree(lab):
    lab.write(
        "Snakefile",
        """
        rule read:
            input: "stream"
            resources: gpu=1
            shell: "until grep -q rank $EVENTS/log; do sleep 0.02; done; exit 3"
        rule write:
            output: pipe("stream")
            resources: gpu=1
            shell: "setsid $JOB rank hold & wait"
        """,
    )
    lab.snakemake().fails()
    assert not alive(lab.started("rank").pid) and lab.free() == "0,1"
    assert [(job["rule"], job["cause"]) for job in lab.report()["failed_jobs"]] == [
        ("read", "error"),
        ("write", "interrupted"),
    ]


@pytest.mark.parametrize(("limit", "jobs", "at_once"), [("-Sn 1024", 160, 160), ("-n 256", 60, 1)])
def test_many_jobs_run_under_a_low_limit_of_open_files(lab, limit, jobs, at_once):
    os.mkfifo(lab.work / "gate")
    gate = os.open(lab.work / "gate", os.O_RDWR)
    lab.rules(train=(jobs, "gpu=1", "; echo limit $(ulimit -Sn); read < gate"))
    command = f"ulimit {limit}; snakemake --executor gpuslots -j {jobs} --gpuslots-jobs-per-gpu 100"
    run = lab.start("bash", "-c", command)
    lab.started(count=at_once)
    os.write(gate, b"\n" * jobs)
    assert run.succeeds().count(f"limit {limit.split()[1]}\n") == jobs
    os.close(gate)


def test_a_job_starts_with_the_signals_and_the_group_that_it_has_locally(lab):
    show = "; grep -E 'Sig(Blk|Ign)' /proc/self/status; [ $(cut -d' ' -f5 /proc/self/stat) = $LEADER ]"
    lab.rules(train=(1, "gpu=1", show))

    def masks(*flags):
        run = lab.start("sh", "-c", 'LEADER=$$ exec snakemake -j 1 -F "$@"', "sh", *flags)
        lines = [line for line in run.succeeds().splitlines() if line.startswith("Sig")]
        return [int(line.split()[1], 16) & (1 << signal.SIGSYS) - 1 for line in lines]

    assert masks("--executor", "gpuslots") == masks() != []
