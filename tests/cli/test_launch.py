"""`gpuslots launch`."""

import subprocess

from ..lab import alive

SHOW = (
    'echo "out$RANK $0 $(cat)"; echo "err$RANK" >&2; $JOB rank{rank} "group={group}"; echo {group} >> groups'
)


def launch(lab, *arguments):
    process = lab.gpuslots(
        "run", "--gpus", "all", "--", "gpuslots", "launch", *arguments, stdin=subprocess.PIPE
    )
    process.communicate(b"typed")
    return process


def test_each_gpu_gets_a_rank_and_rank_0_has_the_terminal(lab):
    lab.gpus.show(3)
    output = launch(lab, "--", "sh", "-c", SHOW, '{rank}/{world_size} {"a": {b}}').succeeds()
    assert 'out0 0/3 {"a": {b}} typed' in output and "out1" not in output and "err2" in output
    ranks = sorted(lab.jobs(), key=lambda job: job.name)
    for number, job in enumerate(ranks):
        assert job.env["RANK"] == job.env["LOCAL_RANK"] == str(number) and job.gpus == "0,1,2"
        assert job.env["WORLD_SIZE"] == job.env["LOCAL_WORLD_SIZE"] == "3"
        assert (job.env["MASTER_ADDR"], job.env["MASTER_PORT"]) == (
            "127.0.0.1",
            ranks[0].env["PET_MASTER_PORT"],
        )

    assert "out2 x \n" in launch(lab, "--all-output", "--", "sh", "-c", SHOW, "x").succeeds()
    groups = (lab.work / "groups").read_text().split()
    assert len(set(groups[:3])) == len(set(groups[3:])) == 1 and groups[0] != groups[3]


def test_a_failing_rank_ends_the_rest_and_gives_its_code(lab):
    process = lab.gpuslots("launch", "--", lab.job_script, "rank{rank}", "hold", "exit=5")
    lab.started(count=2)
    lab.release("rank1")
    assert process.wait() == 5 and "rank 1 of 2" in process.output
    assert not any(alive(job.pid) for job in lab.jobs())


def test_no_visible_gpu_is_refused(lab):
    lab.gpuslots("launch", "--", "true", env={"CUDA_VISIBLE_DEVICES": ""}).refuses("allows no GPU")


def test_ranks_split_the_jobs_threads_unless_the_user_says_otherwise(lab):
    shell = "MKL_NUM_THREADS=5 gpuslots launch -- $JOB rank"
    lab.write("Snakefile", f'rule a:\n  threads: 7\n  resources: gpu=2\n  shell: "{shell}"')
    lab.snakemake().succeeds()
    lab.gpuslots("launch", "--", lab.job_script, "rank", env={"OMP_NUM_THREADS": "4"}).succeeds()
    seen = [[job.env.get(f"{name}_NUM_THREADS") for name in ("OMP", "OPENBLAS", "MKL")] for job in lab.jobs()]
    assert seen == [["3", "3", "5"]] * 2 + [["4", None, None]] * 2
