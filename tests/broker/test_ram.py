"""RAM and threads, with real jobs of a few hundred MB under a small `ram` setting."""

import itertools
import json
import os
import shutil
import sys
from pathlib import Path

import pytest
import yaml

from ..lab import require, until
from ..users import ALICE, BOB

# It takes so many MB, shares them with so many forked workers, and then runs job.sh.
TAKE = """
    import os, subprocess, sys
    block = b"x" * (int(sys.argv[1]) * 10**6)
    end, keep = os.pipe()
    for _ in range(int(sys.argv[2])):
        if not os.fork():
            os.close(keep)
            os._exit(len(os.read(end, 1)))
    sys.exit(subprocess.call([os.environ["JOB"], *sys.argv[3:]]))
"""


@pytest.fixture(autouse=True)
def small_machine(lab):
    lab.gpus.show(4)
    lab.configure('ram = "1000MB"')
    lab.write("take.py", TAKE)


def overlap(jobs):
    return any(a.overlaps(b) for a, b in itertools.combinations(jobs, 2))


def leases(lab):
    status = lab.status()
    found = [*status["ram"]["leases"], *(own for device in status["devices"] for own in device["leases"])]
    return {lease["label"]: lease for lease in found}


def taking(lab, jobs, mb, arguments, resources="gpu=1"):
    lab.write(
        "Snakefile",
        f"""
        rule all:
            input: expand("out.{{i}}", i=range({jobs}))
        rule train:
            output: touch("out.{{i}}")
            resources: {resources}
            shell: "python take.py {mb} 0 train{{wildcards.i}} {arguments}"
        """,
    )


@pytest.mark.parametrize("resources", ["gpu=1, mem_mb=800", 'mem="800MB"', "mem_mib=lambda wildcards: 762"])
def test_of_two_runs_that_each_declare_most_of_the_ram_one_waits_and_says_for_what(lab, resources):
    first = lab.snakemake(cwd=lab.rules("a", first=(1, resources, "hold")))
    lab.started("first")
    folder = lab.rules("b", second=(1, resources, ""))
    second = lab.snakemake(cwd=folder)
    second.says("second[i=0] waits: it books 762 MiB of RAM, and 192 MiB is free: 762 MiB held by")
    status = lab.status()
    assert (status["ram"]["total_mb"], status["ram"]["booked_mb"]) == (1000, 800)
    assert leases(lab)["first[i=0]"]["ram_booked_mb"] == 800
    assert "(first[i=0]" in status["waiting"][0]["reason"]
    assert "RAM: 0.7 of 0.9 GiB booked" in lab.stdout("status")
    until(lambda: "of RAM" in lab.stdout("queue", cwd=folder))
    lab.release()
    first.succeeds()
    second.succeeds()
    assert not overlap(lab.jobs())
    assert json.loads(lab.stdout("report", "--json", cwd=folder))["wait_seconds"]["ram"] > 0


def test_users_see_each_others_ram(lab, by):
    def run(user, name):
        command = f"umask 0; exec {lab.job_script} {name} hold"
        return by(user, "run", "--mem", "800MB", "--", "sh", "-c", command)

    alice = run(ALICE, "alice")
    lab.started()
    bob = run(BOB, "bob")
    bob.says(f"held by {ALICE}")
    lab.release()
    alice.succeeds()
    bob.succeeds()
    assert not overlap(lab.jobs())


def test_jobs_that_declare_more_than_there_is_run_one_at_a_time_and_hold_up_no_other_run(lab):
    lab.rules(basecall=(4, "gpu=1, mem_mb=65000", "hold"), tiny=(1, "", ""))
    run = lab.snakemake(jobs=10000)
    lab.started("basecall")
    lab.started("tiny")
    lab.run("other", "--mem", "900MB", "--timeout", 0, job="").succeeds()
    lab.release()
    assert run.succeeds().count("declares 60.5 GiB of RAM, but there are only 954 MiB") == 1
    assert not overlap(lab.jobs("basecall"))


@pytest.mark.parametrize(
    ("resources", "flags"),
    [("gpu=1", ["--default-resources", "mem_mb=900"]), ("gpu=1, mem_mb=900", ["--gpuslots-ram", "none"])],
)
def test_default_resources_are_no_declaration_and_none_turns_booking_off(lab, resources, flags):
    lab.rules(train=(3, resources, "hold"))
    run = lab.snakemake(*flags)
    lab.started(count=3)
    lab.release()
    run.succeeds()


def test_jobs_that_just_fit_run_together(lab):
    lab.rules(train=(3, "mem_mb=300", "hold"))
    lab.snakemake("--gpuslots-ram", "900MB")
    assert lab.started(count=3)


def test_set_resources_declares_ram_also_where_the_ledger_cannot_be_used(lab):
    lab.ledger.write_text("not a folder")
    lab.rules(prepare=(3, "", "sleep=0.3"))
    lab.snakemake("--set-resources", "prepare:mem_mb=600").succeeds()
    assert len(lab.jobs()) == 3 and not overlap(lab.jobs())


def test_a_second_run_books_what_the_jobs_took_and_the_report_tells_it(lab):
    taking(lab, 3, 300, "sleep=1.5", resources='gpu=1, gpu_time_limit="1h"')
    lab.snakemake().succeeds()
    assert overlap(lab.jobs())
    (rule,) = lab.report()["rules"]
    assert 300 <= rule["peak_ram_mb"] <= 340
    line = lab.stdout("report", env={"COLUMNS": "200"}).partition("resources:")[2].splitlines()[0]
    assert "mem_mb=400" in line and "gpu_time_limit='1h'" in line
    lab.snakemake("--forceall", "--gpuslots-ram", "500MB").says("of RAM")
    lab.processes[-1].succeeds()
    assert not overlap(lab.jobs()[3:])


def test_a_job_counts_with_what_it_takes_and_its_forked_workers_count_once(lab):
    first = lab.gpuslots("run", "--label", "first", "--", sys.executable, "take.py", 400, 4, "first", "hold")
    lab.started()
    until(lambda: 400 <= (leases(lab)["first"]["ram_used_mb"] or 0) <= 450)
    lab.run("fits", "--mem", "500MB", "--timeout", 0, job="").succeeds()
    lab.run("too large", "--mem", "700MB", "--timeout", 0, job="").refuses("timed out", "of RAM")
    lab.release()
    first.succeeds()


def test_the_wait_compares_what_a_rule_books_with_what_it_has_taken(lab):
    taking(lab, 2, 20, "sleep=1", resources="gpu=1, mem_mb=900")
    lab.snakemake().succeeds()
    assert "(jobs like it have taken at most" in lab.snakemake("--forceall").succeeds()


def test_a_large_job_is_not_starved_by_a_stream_of_small_ones(lab):
    lab.rules(small=(200, "mem_mb=250", "sleep=0.3"))
    lab.snakemake()
    lab.started("small", 4)
    lab.run("large", "--mem", "950MB", job="").succeeds()
    (large,) = lab.jobs("large")
    assert len(lab.jobs("small")) < 150 and not any(map(large.overlaps, lab.jobs("small")))


def test_the_jobs_of_a_pipe_book_together(lab):
    lab.hold("holder", "--mem", "400MB")
    lab.write(
        "Snakefile",
        """
        rule reader:
            input: "stream"
            output: "out"
            resources: gpu=1, mem_mb=400
            shell: "$JOB reader; cat {input} > {output}"
        rule writer:
            output: pipe("stream")
            resources: mem_mb=400
            shell: "$JOB writer; echo data > {output}"
        """,
    )
    run = lab.snakemake()
    run.says("it books 762 MiB of RAM")
    assert len(lab.jobs()) == 1
    lab.release()
    run.succeeds()


@pytest.mark.parametrize("gpus", [0, 2])
def test_nested_jobs_book_from_their_parent_and_count_once(lab, gpus):
    inner = "gpuslots run --mem 600MB -- $JOB inner$i hold"
    lab.write("outer.sh", f"for i in 1 2; do {inner} & done; wait")
    lab.stdout("submit", "--gpus", gpus, "--mem", "900MB", "--", "sh", "outer.sh")
    lab.started("inner")
    until(lambda: "of RAM" in lab.stdout("logs", 1))
    assert lab.status()["ram"]["booked_mb"] == 900
    lab.release()
    lab.gpuslots("wait", 1).succeeds()
    assert len(lab.jobs()) == 2 and not overlap(lab.jobs())


def test_a_parent_that_declares_nothing_does_not_bound_its_nested_jobs(lab):
    lab.write("outer.sh", "for i in 1 2; do gpuslots run --mem 900MB -- $JOB inner$i hold & done; wait")
    outer = lab.gpuslots("run", "--gpus", 2, "--", "sh", "outer.sh")
    lab.started("inner", 2)
    lab.release()
    outer.succeeds()


def test_a_submitted_job_says_whose_ram_it_waits_for(lab):
    lab.hold("holder", "--mem", "800MB")
    lab.submit("late", "--gpus", 0, "--mem", "800MB", job="")
    until(lambda: "(holder" in lab.stdout("jobs", env={"COLUMNS": "200"}))
    lab.release()
    lab.gpuslots("wait", 1).succeeds()
    assert not overlap(lab.jobs())


def test_a_slurm_allocation_bounds_the_runs_inside_it(lab):
    inside = {"SLURM_JOB_ID": "7", "SLURM_MEM_PER_NODE": "600"}
    lab.hold("first", "--mem", "400MB", env=inside)
    lab.run("second", "--mem", "400MB", "--timeout", 0, job="", env=inside).refuses("of RAM")
    lab.run("outside", "--mem", "400MB", "--timeout", 0, job="").succeeds()
    checks = json.loads(lab.stdout("doctor", "--json", env=inside))["checks"]
    detail = next(check["detail"] for check in checks if check["name"] == "RAM")
    assert "may book 954 MiB" in detail and "600 MiB by Slurm job 7" in detail


@pytest.mark.parametrize("neighbour", [True, False])
def test_a_job_that_the_kernel_kills_beside_others_runs_again_once_with_more_booked(lab, neighbour):
    require(os.geteuid() == 0 and shutil.which("unshare"), "root, and unshare")
    if neighbour:
        lab.hold("neighbour", "--mem", "300MB")
    # The job does what the kernel would, with a count of kills that only this run sees.
    lab.write("vmstat", "oom_kill 0\n")
    lab.write("killed.sh", "$JOB killed; echo oom_kill $(wc -l < $EVENTS/log) > vmstat; kill -9 $$")
    lab.write("Snakefile", 'rule killed:\n    resources: mem_mb=300\n    shell: "bash killed.sh"')
    script = "mount --bind vmstat /proc/vmstat && exec snakemake --executor gpuslots -j2"
    output = lab.start("unshare", "--mount", "sh", "-c", script).fails()
    assert len(lab.jobs("killed")) == 1 + neighbour
    assert ("ran out of RAM beside neighbour" in output) == neighbour
    assert "out_of_ram" in lab.stdout("report", "--json")


def test_the_kernel_would_pick_a_job_before_its_supervisor(lab):
    lab.hold("job")
    lease = leases(lab)["job"]
    scores = [
        int(Path(f"/proc/{pid}/oom_score_adj").read_text()) for pid in (lease["pid"], lease["owner_pid"])
    ]
    assert scores[0] > scores[1]


@pytest.mark.parametrize("flags", [("--mem", "lots"), ("--mem", "16"), ("--ram", "0"), ("--threads", "0")])
def test_a_bad_size_is_refused(lab, flags):
    lab.run("job", *flags).refuses(flags[0])


def test_a_command_gets_its_gpus_share_of_the_cores_unless_its_user_chooses(lab):
    share = str(max(1, len(os.sched_getaffinity(0)) // 4))
    lab.write("lines", "$JOB batch\n")
    lab.run("plain", job="").succeeds()
    lab.run("flag", "--threads", 7, job="", env={"OMP_NUM_THREADS": "3"}).succeeds()
    lab.gpuslots("run", "--", "gpuslots", "submit", "--gpus", 0, "--", lab.job_script, "nested").succeeds()
    lab.gpuslots("wait", 1).succeeds()
    lab.gpuslots("batch", "lines", env={"OMP_NUM_THREADS": "8"}).succeeds()
    threads = {job.name: job.env.get("OMP_NUM_THREADS") for job in lab.jobs()}
    assert threads == {"plain": share, "flag": "7", "nested": None, "batch": "8"}


def test_the_slurm_profile_gives_each_rule_its_ram_and_threads(lab):
    lab.rules(wide=(1, "gpu=2", ""), declared=(1, "gpu=1, mem_mb=7000", "", "threads: 3"))
    lab.snakemake().succeeds()
    rules = yaml.safe_load(lab.stdout("report", "--slurm-profile"))["set-resources"]
    assert (rules["declared"]["mem_mb"], rules["declared"]["cpus_per_task"]) == (7000, 3)
    assert rules["wide"]["cpus_per_task"] == 2 and rules["wide"]["mem_mb"] >= 1000
