"""A job that computes on a GPU which it does not hold."""

import itertools

import pytest

from ..lab import alive, until

# A program that takes memory on the first GPU that it sees, as CUDA's do, and fails if there is no room.
# With $ORDINAL it takes a later one, as `cuda:1` does.
PROGRAM = """
    #!/bin/bash
    name=$1 mib=$2 visible=${CUDA_VISIBLE_DEVICES-0,1,2,3}
    index=$(cut -d, -f$((ORDINAL + 1)) <<< "$visible,")
    [ -n "$index" ] || { echo "CUDA error: invalid device ordinal" >&2; exit 1; }
    uuid=$(sed -n "$((index + 1))s/ .*//p" $STANDIN/gpus)
    exec 9> $STANDIN/lock && flock 9
    used=$(cat $STANDIN/procs/* 2> /dev/null | while read on pid size _; do
        [ $on = $uuid ] && [ -e /proc/$pid/fd/0 ] && echo $size; done | paste -sd+)
    ((${used:-0} + mib <= 24000)) || { echo "CUDA out of memory" >&2; exit 1; }
    echo "$uuid $$ $mib C 10" > $STANDIN/procs/$$
    exec 9>&- env ON=$index $JOB $name "${@:3}"
"""


@pytest.fixture(autouse=True)
def program(lab):
    path = lab.write("program", PROGRAM)
    path.write_text(path.read_text().lstrip())
    path.chmod(0o755)


def undeclared(lab, jobs, arguments, resources="", before=""):
    command = f"{before} ./program train{{wildcards.i}} {arguments}"
    return lab.write(
        "Snakefile",
        f"""
        rule all:
            input: expand("out.{{i}}", i=range({jobs}))
        rule train:
            output: touch("out.{{i}}")
            {f"resources: {resources}" if resources else ""}
            shell: "{command}"
        """,
    )


def gpus_of(lab, prefix="train"):
    return [job.env["ON"] for job in lab.jobs(prefix)]


def holders(lab, index):
    return [lease["label"] for lease in lab.status()["devices"][index]["leases"]]


def test_jobs_that_declare_nothing_all_finish_spread_over_the_gpus_and_the_next_run_knows(lab):
    lab.gpus.show(4)
    undeclared(lab, 6, "10000 sleep=3")
    output = lab.snakemake().succeeds()
    assert set(gpus_of(lab)) == set("0123") and output.count("resources: gpu=1") == 1
    report = lab.stdout("report")
    assert "No job used a GPU" not in report and "declares no GPU" in report
    assert "out of GPU memory" not in lab.snakemake("--forceall").succeeds()
    assert all(job.gpus for job in lab.jobs()[6:])


def test_small_jobs_that_declare_nothing_still_run_together_also_in_the_next_run(lab):
    lab.gpus.show(1)
    lab.outside(0, 2000)
    undeclared(lab, 6, "500 hold")
    for runs in (1, 2):
        run = lab.snakemake("--forceall")
        lab.started(count=6 * runs)
        until(lambda: sorted(holders(lab, 0)) == [f"train[i={i}]" for i in range(6)])
        lab.release()
        assert "stopped" not in run.succeeds() and len(lab.jobs()) == 6 * runs
        (lab.events / "go").unlink()


def test_the_next_run_knows_the_memory_of_a_job_that_was_seen_only_once(lab):
    lab.gpus.show(1)
    colleague = lab.hold("colleague")
    undeclared(lab, 2, "500 hold")
    run = lab.snakemake()
    first = [lab.started("train", count) for count in (1, 2)]
    until(lambda: not any(alive(job.pid) for job in first))
    run.terminate()
    run.wait()
    colleague.terminate()
    colleague.wait()
    run = lab.snakemake("--ignore-incomplete")
    until(lambda: sorted(holders(lab, 0)) == ["train[i=0]", "train[i=1]"])
    lab.release()
    run.succeeds()


def test_a_rule_asks_for_no_gpu_again_once_its_jobs_use_none(lab):
    undeclared(lab, 1, "500 sleep=3")
    lab.snakemake().succeeds()
    lab.write("program", "#!/bin/bash\nexec $JOB $1 $3")
    for _ in range(2):
        lab.snakemake("--forceall").succeeds()
    assert [job.gpus for job in lab.jobs()] == [None, "0", None]


def test_a_job_that_lands_on_a_colleagues_gpu_is_stopped_and_waits_for_one(lab):
    colleague = lab.hold("colleague", "--devices", 0)
    undeclared(lab, 1, "9000 hold")
    run = lab.snakemake()
    lab.started("train", 2)
    assert gpus_of(lab) == ["0", "1"] and not alive(lab.started("train").pid)
    lab.release()
    assert "was stopped to wait for its turn, since colleague" in run.succeeds()
    assert [job["cause"] for job in lab.report()["retried_attempts"]] == ["strayed"]
    colleague.succeeds()


def test_a_job_that_runs_out_of_memory_beside_anything_else_is_told_what_and_runs_again_once(lab):
    lab.rules(victim=(1, "gpu=1, gpu_devices=0", "hold; echo CUDA out of memory; exit 1"))
    run = lab.snakemake("--gpuslots-ignore-busy")
    lab.started()
    other = lab.outside(0, 9000)
    lab.release()
    output = run.refuses(f"while sleep (PID {other.pid}, user", "and will run again")
    assert "smaller batch" not in output and len(lab.jobs()) == 2


def test_programs_that_choose_one_gpu_hold_it_one_at_a_time_and_their_user_is_told(lab):
    lab.gpus.show(4)
    lab.write("train.sh", "CUDA_VISIBLE_DEVICES=3 exec ./program $1 5000 hold")
    for name in "abc":
        lab.stdout("submit", "sh", "train.sh", f"train{name}")
    until(lambda: sorted(job["state"] for job in lab.submitted()) == ["running", "waiting", "waiting"])
    until(lambda: sum("uses GPU 3" in (job["reason"] or "") for job in lab.submitted()) == 3)
    assert len(holders(lab, 3)) == 1 and sum(alive(job.pid) for job in lab.jobs()) == 1
    lab.release()
    assert "uses GPU 3" in lab.gpuslots("wait").succeeds()
    assert all("uses GPU 3" in lab.stdout("logs", number) for number in (1, 2, 3))
    finished = sorted((job for job in lab.jobs() if job.end < float("inf")), key=lambda job: job.start)
    assert len(finished) == 3 and not any(a.overlaps(b) for a, b in itertools.combinations(finished, 2))


def test_jobs_that_declare_nothing_and_overfill_the_gpu_of_their_choice_all_finish(lab):
    lab.gpus.show(4)
    undeclared(lab, 4, "10000 sleep=2", before="CUDA_VISIBLE_DEVICES=1")
    assert "smaller batch" not in lab.snakemake().succeeds()
    assert gpus_of(lab) == ["1"] * 4


def test_a_job_that_is_seen_on_the_gpu_of_its_choice_and_then_runs_out_of_memory_runs_again_alone(lab):
    fails_once = "500 hold; [ -e tried ] || ! echo CUDA out of memory | tee tried"
    undeclared(lab, 1, fails_once, before="CUDA_VISIBLE_DEVICES=1")
    run = lab.snakemake()
    run.says("so it now holds GPU 1")
    lab.release()
    assert "runs again alone there" in run.succeeds()
    assert lab.jobs()[1].env["GPUSLOTS_UUIDS"] == lab.gpus.uuid(1)


def test_jobs_that_ask_for_one_gpu_and_pick_it_by_their_own_number_all_finish_there(lab):
    undeclared(lab, 4, "15000 sleep=2", "gpu=1", before="ORDINAL=$(({wildcards.i} % 2))")
    assert "as in `cuda:0`" in lab.snakemake().succeeds()
    assert {job.env["ON"] for job in lab.jobs() if job.name in ("train1", "train3")} == {"1"}


def test_such_a_job_is_never_shown_a_gpu_that_the_run_may_not_use(lab):
    undeclared(lab, 1, "500", "gpu=1", before="ORDINAL=1")
    assert lab.snakemake("--gpuslots-devices", 0).fails().count("starts on") == 1


def test_a_job_fails_if_it_chooses_a_gpu_that_the_run_may_not_use(lab):
    undeclared(lab, 1, "500 hold", "gpu=1", before="CUDA_VISIBLE_DEVICES=1")
    lab.snakemake("--gpuslots-devices", 0, "--retries", 2).refuses("this run may not use GPU 1")
    assert len(lab.jobs()) == 1


def test_a_command_that_strays_onto_another_jobs_gpu_fails_and_names_the_fix(lab):
    lab.write("train.sh", "CUDA_VISIBLE_DEVICES=0 exec ./program train 500 hold")
    lab.hold("colleague")
    lab.gpuslots("run", "sh", "train.sh").refuses("was stopped", "Stop it from setting CUDA_VISIBLE_DEVICES")


def test_a_script_without_gpus_goes_on_and_both_users_are_told(lab):
    lab.gpus.show(1)
    colleague = lab.hold("colleague", "--jobs-per-gpu", 2)
    lab.stdout("submit", "--gpus", 0, "./program", "train", 500, "hold")
    until(lambda: "It goes on" in (lab.submitted()[0]["reason"] or ""))
    colleague.says("come onto its GPU 0 without a lease")
    assert lab.run("third", "--jobs-per-gpu", 2, "--timeout", 0).wait() == 124 and len(lab.jobs("train")) == 1


def test_no_job_is_stopped_more_than_twice(lab):
    lab.gpus.show(4)
    for index in (1, 2, 3):
        lab.hold(f"colleague{index}", "--devices", index)
    undeclared(lab, 1, "500 hold", "gpu=1", before="CUDA_VISIBLE_DEVICES=$GPUSLOTS_ATTEMPT")
    run = lab.snakemake()
    for index in (1, 2):
        run.says(f"since colleague{index}")
        lab.release(f"colleague{index}")
    run.says("It goes on")
    lab.release()
    run.succeeds()
    assert gpus_of(lab) == ["1", "2", "3"]


HEALTHY = {
    "a nested run": "gpuslots run --devices 1 ./program train 500 sleep=3",
    "a nested workflow": "cd inner; snakemake --executor gpuslots -j 1 --gpuslots-devices 1",
    "a job that only draws": "echo $FIRST $$ 300 G 0 > $STANDIN/procs/$$; $JOB train sleep=3",
    "a job on the second GPU": "CUDA_VISIBLE_DEVICES=1 ./program train 500 sleep=3",
    "another namespace's PIDs": "echo $FIRST 4194999 9 X 0 > $STANDIN/procs/x; ./program train 500 sleep=3",
}


@pytest.mark.parametrize("case", HEALTHY)
def test_a_healthy_job_is_neither_stopped_nor_given_a_gpu(lab, case):
    lab.hold("colleague", "--devices", 0)
    lab.write("inner/Snakefile", 'rule a:\n    resources: gpu=1\n    shell: "../program train 500 sleep=3"')
    lab.write("Snakefile", f'rule outer:\n    shell: "{HEALTHY[case]}"')
    for runs in (1, 2):
        output = lab.snakemake(env={"FIRST": lab.gpus.uuid(0)}).succeeds()
        assert "outer starts on" not in output and "stopped" not in output and len(lab.jobs("train")) == runs


def test_jobs_that_use_all_gpus_run_together_and_keep_seeing_all(lab):
    both = "CUDA_VISIBLE_DEVICES=1 ./program rank 500 sleep=3 &"
    undeclared(lab, 4, "500 sleep=3; wait", before=both)
    assert "stopped" not in lab.snakemake(jobs=2).succeeds()
    first, second, third, fourth = lab.jobs("train")
    assert first.overlaps(second) and third.overlaps(fourth) and third.gpus is fourth.gpus is None


def test_a_neighbour_on_a_shared_gpu_and_memory_that_lingers_stop_nothing(lab):
    lab.gpus.show(1)
    lab.hold("colleague", "--gpu-mem", "4GB", job="hold mib=3000")
    lingers = "; echo $GPUSLOTS_UUIDS $$ 100 X 0 > $STANDIN/procs/old$$"
    lab.rules(train=(4, 'gpu_mem="8GB"', f"mib=3000 sleep=2 {lingers}"))
    output = lab.snakemake("--gpuslots-busy-mem", "1GB").succeeds()
    assert "stopped" not in output and "without a lease" not in output and len(lab.jobs("train")) == 4


def test_a_client_may_use_the_gpu_of_its_service_also_in_the_next_run(lab):
    lab.gpus.show(1)
    lab.write(
        "Snakefile",
        """
        rule client:
            input: "socket"
            shell: "./program train 500 sleep=3"
        rule server:
            output: service("socket")
            resources: gpu=1
            shell: "touch {output}; ./program server 9000 hold"
        """,
    )
    for runs in (1, 2):
        assert "stopped" not in lab.snakemake().succeeds() and len(lab.jobs("train")) == runs
