"""Packing by declared memory, and by what `auto` learns."""

import subprocess

import pytest

from ..standin import Gpu

AUTO = ("--gpuslots-jobs-per-gpu", "auto")
OOM = "torch.OutOfMemoryError: CUDA out of memory."


def test_bookings_pack_a_gpu_before_anything_is_allocated_and_none_counts_twice(lab):
    lab.gpus.show(1)
    lab.hold("colleague", "--gpu-mem", "8GB", job="hold mib=7600")
    lab.rules(train=(3, 'gpu_mem="8GB"', "hold"))
    run = lab.snakemake(env={"XLA_CLIENT_MEM_FRACTION": "0.2"})
    lab.started("train", 2)
    run.says("waits")
    lab.release()
    run.succeeds()
    colleague, train, *_ = lab.jobs()
    assert lab.most_on_a_gpu() == 3 and train.env["GPUSLOTS_MEM_MB"] == "8000"
    assert train.env["TF_FORCE_GPU_ALLOW_GROWTH"] == "true"
    assert (
        colleague.env["XLA_PYTHON_CLIENT_PREALLOCATE"] == "false"
        and "XLA_PYTHON_CLIENT_PREALLOCATE" not in train.env
    )


def test_a_display_takes_from_declared_memory_but_not_from_slots(lab):
    lab.gpus.show(1)
    lab.outside(0, 3000, kind="G")
    assert "lacks the memory" in lab.run("big", "--gpu-mem", "23GB", "--timeout", "0").fails()
    for name in "abc":
        lab.hold(name, "--jobs-per-gpu", "3", "--timeout", "0")
    assert lab.jobs()[0].env["GPUSLOTS_MEM_MB"] == str((24576 - 320 - 3000) // 3 * 2**20 // 10**6)


@pytest.mark.parametrize("same_run", [True, False])
def test_a_job_beyond_its_share_is_named_in_a_warning_and_in_its_victims_error(lab, same_run):
    lab.gpus.show(1)
    rules = {"victim": (1, 'gpu_mem="8GB"', f"hold; echo {OOM} >&2; exit 1")}
    if same_run:
        rules["greedy"] = (1, 'gpu_mem="4GB"', "hold mib=20000")
    lab.rules(**rules)
    run = lab.snakemake()
    lab.started("victim")
    owner = run if same_run else lab.run("greedy[i=0]", "--gpu-mem", "4GB", job="hold mib=20000")
    owner.says("greedy[i=0] exceeds its share of 4GB")
    lab.release("victim0")
    run.says(
        "victim[i=0] ran out of GPU memory while greedy[i=0] exceeded its share of the GPU, and will run"
    )
    lab.release()
    assert OOM in run.fails() and len(lab.jobs("victim")) == 2


def test_the_victim_of_a_greedy_neighbour_runs_again_for_free_and_the_report_names_the_neighbour(lab):
    lab.gpus.show(1)
    once = f"hold; [ -e tried ] || (touch tried; echo {OOM}; exit 1)"
    lab.rules(victim=(1, 'gpu_mem="8GB"', once), greedy=(1, 'gpu_mem="8GB"', "hold mib=22000"))
    run = lab.snakemake()
    run.says("exceeds its share")
    lab.release("victim0")
    run.says("will run again")
    lab.release()
    assert "2 done, 1 of them on a second try" in run.succeeds() and "Error in rule" not in run.output
    advice = {rule["name"]: rule["advice"] for rule in lab.report()["rules"]}
    assert "greedy[i=0] took 21.5 GiB of a share of 7.5 GiB" in advice["greedy"]
    assert "ran out" not in advice["victim"]


def test_a_retry_that_outgrows_the_largest_gpu_gets_it_whole(lab):
    lab.gpus.show([Gpu(total_mib=20000), Gpu()])
    lab.rules(
        train=(
            1,
            "gpu_mem_mb=lambda w, attempt: 16000 * attempt",
            "exit=${{GPUSLOTS_MEM_MB:+1}}0",
            "retries: 1",
        )
    )
    assert "asks for 32000 MB on its retry" in lab.snakemake().succeeds()
    assert lab.jobs()[1].gpus == "1" and "GPUSLOTS_MEM_MB" not in lab.jobs()[1].env


@pytest.mark.parametrize("trouble", ["paused", "full"])
def test_auto_knows_that_a_job_ran_out_even_if_its_output_cannot_be_written(lab, trouble):
    lab.gpus.show(1)
    # Less than the pipes hold between them, so that the job itself can end.
    shout = f"head -c 100000 /dev/zero; echo {OOM}; exit 1"
    lab.rules(
        train=(
            5,
            "gpu=1",
            f"mib=5000 sleep=0.6; [ {{wildcards.i}} != 3 -o -z ${{{{GPUSLOTS_MEM_MB:-}}}} ] || ({shout})",
        )
    )
    if trouble == "full":
        (lab.work / "logs").mkdir()
        (lab.work / "logs/train.i=3.log").symlink_to("/dev/full")
        run = lab.snakemake(*AUTO, "--gpuslots-log-dir", "logs")
    else:
        run = lab.snakemake(*AUTO, stdout=subprocess.PIPE)  # which nobody reads
    assert "will run again alone" in run.succeeds()


def test_auto_runs_a_rules_first_jobs_alone_then_packs_the_rest_in_steps_and_the_next_run(lab):
    lab.gpus.show(1)
    lab.rules(train=(9, "gpu=1", "mib=5000 util=10 sleep=1"))
    lab.snakemake(*AUTO).succeeds()
    jobs = lab.jobs()
    assert [sum(map(job.overlaps, jobs)) for job in jobs[:3]] == [1, 1, 1] and lab.most_on_a_gpu() == 4
    assert jobs[5].start > min(jobs[3].end, jobs[4].end) > jobs[4].start
    (rule,) = lab.report()["rules"]
    assert rule["peak_memory_mb"] == 5243 and 7 < rule["utilisation"] <= 10
    assert "do best when they share a GPU" in rule["sharing"]

    lab.rules(train=(13, "gpu=1", "hold"))
    lab.snakemake(*AUTO)
    lab.started(count=13)
    # A guess has no neighbour from another run.
    assert lab.run("colleague", "--gpu-mem", "500MB", "--timeout", "0").wait() == 124


def test_auto_learns_from_a_job_before_the_next_one_takes_its_gpu(lab):
    lab.gpus.show(1)
    # The stray child holds the job's output open, so Snakemake hears of the job's end late.
    lab.rules(train=(5, "gpu=1", "mib=5000 sleep=0.6; $JOB stray hold &"))
    lab.snakemake(*AUTO).succeeds()
    assert ["GPUSLOTS_MEM_MB" in job.env for job in lab.jobs("train")] == [False] * 3 + [True] * 2


def test_auto_packs_neither_busy_jobs_nor_those_of_unknown_memory(lab):
    lab.rules(busy=(6, "gpu=1", "mib=1000 util=95 sleep=0.6"), unknown=(6, "gpu=1", "mib=-1 sleep=0.6"))
    lab.snakemake(*AUTO).succeeds()
    assert lab.most_on_a_gpu() == 1
    assert {rule["name"]: rule["peak_memory_mb"] for rule in lab.report()["rules"]} == {
        "busy": 1049,
        "unknown": None,
    }


@pytest.mark.parametrize("where", [pytest.param(">&2", marks=pytest.mark.core), "> {log}"])
def test_a_job_that_runs_out_on_a_guessed_share_runs_again_alone_for_free(lab, where):
    lab.gpus.show(1)
    # Job 3 runs out whenever it has less than a whole GPU.
    check = f"[ {{wildcards.i}} != 3 -o -z ${{{{GPUSLOTS_MEM_MB:-}}}} ] || (echo {OOM} {where}; exit 1)"
    resources = "gpu=1, attempt=lambda wildcards, attempt: attempt"
    lab.rules(
        train=(
            5,
            resources,
            f"mib=5000 sleep=0.6; echo attempt={{resources.attempt}}; {check}",
            'log: "log.{i}"',
        )
    )
    output = lab.snakemake(*AUTO).succeeds()
    _, again = lab.jobs("train3")
    assert not any(job.overlaps(again) for job in lab.jobs() if job != again)
    assert "will run again alone" in output and "Error in rule" not in output
    assert output.count("attempt=1\n") >= 6 and "attempt=2" not in output and "attempt=0" not in output

    before = int(lab.jobs("train4")[0].env["GPUSLOTS_MEM_MB"])
    lab.snakemake(*AUTO, "--force", "train.4").succeeds()
    assert int(lab.jobs("train4")[1].env["GPUSLOTS_MEM_MB"]) > before * 1.2


def test_other_failures_stay_failures_and_running_out_alone_is_reported_as_that(lab):
    lab.gpus.show(1)
    lab.rules(
        big=(1, "gpu=1", f"; echo {OOM}; exit 1"),
        buggy=(5, "gpu=1", "mib=500 sleep=0.6 ; [ {wildcards.i} -le 2 ] || (echo a bug >&2; exit 1)"),
    )
    output = lab.snakemake(*AUTO, "--keep-going").fails()
    assert "big[i=0] ran out of GPU memory while alone on its GPU" in output
    assert len(lab.jobs()) == 6 and "GPUSLOTS_MEM_MB" in lab.jobs("buggy4")[0].env


def test_a_pipe_that_runs_out_beside_a_guessed_neighbour_runs_again_without_outsiders(lab):
    lab.gpus.show(1)
    crowded = "until grep -q small4 $EVENTS/log; do sleep 0.02; done"
    once = f"[ -e tried ] || ({crowded}; touch tried; echo {OOM} >&2; exit 1)"
    snakefile = lab.rules(small=(8, "gpu=1", "mib=1000 util=5 sleep=0.6")) / "Snakefile"
    pipe = f"""
rule write:
    input: "small.0", "small.1", "small.2"
    output: pipe("stream")
    resources: gpu_mem_mb=2000
    priority: 1
    shell: "exec > {{output}}; $JOB write; {once}"
rule read:
    input: "stream"
    output: touch("read")
    resources: gpu_mem_mb=2000
    priority: 1
    shell: "cat {{input}}; $JOB read sleep=0.3"
"""
    snakefile.write_text(snakefile.read_text().replace("input: [", "input: ['read', ") + pipe)
    assert "will run again" in lab.snakemake(*AUTO, jobs=5).succeeds()
    again = lab.jobs("read")[-1]
    assert len(lab.jobs("write")) == 2 and not any(map(again.overlaps, lab.jobs("small")))
