"""A line of a script means the same with `gpuslots submit` before it, or is refused."""

import subprocess
from pathlib import Path

import pytest

from ..terminal import Terminal
from .test_queue import names, states
from .test_store import change

both_shells = pytest.mark.parametrize("shell", ["bash", "dash"])
SAYS = "sh -c 'echo out; echo err >&2'"


def script(lab, shell, text, name="sweep.sh", **options):
    return lab.start(shell, lab.write(name, text), **options)


def read(lab, name):
    return (lab.work / name).read_text()


def outputs(lab):
    """Return what each job has printed, without our header and footer."""
    logs = [Path(job["log"]).read_text().splitlines() for job in lab.submitted()]
    return [" ".join(line for line in log if not line.startswith("# ")) for log in logs]


@both_shells
def test_a_redirect_gets_the_jobs_output_and_nothing_of_ours(lab, shell):
    text = f"""
        echo before > added
        gpuslots submit {SAYS} > alone
        gpuslots submit {SAYS} > both 2>&1
        gpuslots submit {SAYS} >> added 2> errors
        gpuslots submit --log own.log {SAYS} > id
        gpuslots wait
    """
    script(lab, shell, text).succeeds()
    files = [read(lab, name) for name in ("alone", "both", "added", "id")]
    assert files == ["out\n", "out\nerr\n", "before\nout\n", "4\n"] and read(lab, "errors").endswith(
        "\nerr\n"
    )
    assert [sorted(own.split()) for own in outputs(lab)] == [["err", "out"]] * 4


@both_shells
def test_a_script_and_its_jobs_share_a_file_without_overwriting_each_other(lab, shell):
    text = """
        id=$(gpuslots submit true)
        gpuslots submit printf 'a line from the job\\nand half of one'
        gpuslots wait
        echo ", and id $id"
    """
    lab.write("sweep.sh", text)
    lab.start("sh", "-c", f"nohup {shell} sweep.sh > all.log").succeeds()
    assert read(lab, "all.log") == "a line from the job\nand half of one, and id 1\n"


@both_shells
def test_a_pipe_that_would_store_the_id_as_a_result_is_refused(lab, shell):
    text = """
        gpuslots submit true 2>&1 | tee log
        timeout 1m gpuslots submit true | grep acc | tee log
        gpuslots submit true 2> /dev/null | tail -1 >> results
        gpuslots submit true > /dev/null
        gpuslots submit true | tail -1 > id
        echo "id $(gpuslots submit true | tail -1)"
        for n in 1; do gpuslots submit true; done | tee ids
    """
    output = script(lab, shell, text).succeeds()
    assert output.count("would get only the job's id") == 3 and "id 3" in output
    assert [read(lab, name) for name in ("results", "id", "ids")] == ["", "2\n", "4\n"]


def test_process_substitutions_are_refused(lab):
    text = "gpuslots submit cat <(echo a); gpuslots submit true > >(tee log)"
    script(lab, "bash", text).refuses("will be gone", "`tee` would get")
    assert not lab.submitted()


@both_shells
def test_a_lines_own_input_reaches_its_job(lab, shell):
    text = """
        queue() { gpuslots submit "$@"; }
        gpuslots limit 0
        for word in one two; do
            echo $word > prompts
            gpuslots submit cat < prompts
        done
        gpuslots submit cat <<EOF
        here
        EOF
        queue cat <<EOF
        function
        EOF
        gpuslots submit wc -l <<EOF
        $(seq 3000)
        EOF
        echo piped | gpuslots submit cat
        gpuslots submit --after $(gpuslots submit sh -c 'echo later > prompts') cat < prompts
        gpuslots limit all
        gpuslots wait
    """
    script(lab, shell, text).succeeds()
    assert outputs(lab) == ["one", "two", "here", "function", "3000", "piped", "", "later"]


@both_shells
def test_nothing_is_taken_from_a_scripts_own_stdin(lab, shell):
    text = """
        gpuslots submit cat
        while read word; do gpuslots submit cat; done < list
        cat list | while read word; do gpuslots submit cat > /dev/null; done
        while read word; do gpuslots submit cat; done <<EOF
        a
        b
        EOF
        gpuslots wait
        cat > rest
    """
    with open(lab.write("list", "a\nb\n")) as own:
        script(lab, shell, text, stdin=own).succeeds()
    assert outputs(lab) == [""] * 7 and read(lab, "rest") == "a\nb\n"


def test_a_stdin_that_stays_open_as_under_ssh_holds_nothing_up(lab):
    lab.gpuslots("submit", "cat", stdin=subprocess.PIPE).succeeds()
    lab.stdout("wait")


def test_a_job_whose_file_the_script_has_moved_away_fails(lab):
    text = "gpuslots limit 0; gpuslots submit echo a > out; mv out kept; gpuslots limit all; gpuslots wait"
    script(lab, "bash", text).refuses("out, which was to get its output, was moved")


def test_run_keeps_redirects_pipes_stages_and_waits(lab):
    text = """
        for n in 1 2; do $W sh -c 'tr a-z A-Z; echo note >&2' < list > $D/$n 2>&1 & done
        wait
        $W cat $D/1 $D/2 | tee $D/all
        echo "count $($W grep -c A $D/all)" > $D/count
        $W false || echo failed >> $D/count
    """
    lab.write("list", "a\nb\n")
    for folder, word in (("plain", ""), ("ours", "gpuslots run")):
        (lab.work / folder).mkdir()
        script(lab, "dash", text, env={"D": folder, "W": word}).succeeds()
    ours = [line for line in read(lab, "ours/all").splitlines() if not line.startswith("gpuslots: ")]
    assert ours == read(lab, "plain/all").splitlines() and read(lab, "ours/count") == read(lab, "plain/count")


@both_shells
def test_wait_means_its_callers_jobs_from_anywhere_and_repeats_its_answer(lab, shell):
    lab.write("inner.sh", "gpuslots submit false")
    text = """
        (sh inner.sh; true)
        mkdir scoring; cd scoring
        gpuslots wait && echo first
        (timeout 1m gpuslots wait && echo second)
        gpuslots submit true
        gpuslots wait && echo third
        gpuslots requeue 1
        gpuslots wait || echo fourth
    """
    words = {"first", "second", "third", "fourth"}
    assert words.intersection(script(lab, shell, text).succeeds().splitlines()) == {"third", "fourth"}
    lab.start("bash", "-c", "gpuslots submit false & cd /; gpuslots wait").refuses("job 3, `false`", "0 of 1")


def test_two_scripts_in_one_folder_each_get_their_own_answer(lab):
    text = "gpuslots submit $1; $JOB gate$1 hold; gpuslots wait"
    failing, passing = (lab.start("bash", lab.write("sweep.sh", text), word) for word in ("false", "true"))
    lab.started("gate", 2)
    lab.gpuslots("wait", "1-2").fails()
    lab.release("gatetrue")
    passing.succeeds()
    lab.stdout("clean")
    lab.release()
    failing.refuses("`gpuslots clean` has removed")


def test_a_shell_at_a_prompt_with_nothing_new_gets_this_directorys_jobs(lab):
    terminal = Terminal(lab, "bash", "--norc")
    terminal.type("gpuslots submit true; gpuslots wait\n")
    terminal.expect("1 of 1 job done")
    lab.stdout("submit", "false")
    terminal.type("gpuslots wait\n")
    terminal.expect("job 2, `false`")


def test_wait_includes_follow_ups_and_reports_nothing_when_it_times_out(lab):
    follow_up = "$JOB gate hold; cd /; gpuslots submit $JOB later exit=1"
    lab.stdout("submit", "--gpus", 0, "sh", "-c", follow_up)
    impatient = lab.gpuslots("wait", "--timeout", "0.1s")
    assert "1 job had not ended" in impatient.fails() and impatient.returncode == 124
    waiter = lab.gpuslots("wait")
    lab.release()
    waiter.refuses("1 of 2 jobs done")
    assert lab.started("later").env["GPUSLOTS_JOB_ID"] == "2"


def test_a_requeued_script_gets_new_jobs_and_its_old_ones_do_not_count(lab):
    sweep = "gpuslots submit sh -c '$JOB child hold; [ -e mended ]'; gpuslots wait"
    lab.stdout("submit", "--gpus", 0, "sh", "-c", sweep)
    lab.started()
    lab.stdout("requeue", 1)
    lab.started(count=2)
    lab.release()
    lab.gpuslots("wait").refuses("0 of 2 jobs done")
    lab.write("mended", "")
    assert "Queued 1 job again" in lab.stdout("requeue", "--failed")
    lab.stdout("wait")
    assert states(lab) == ["done", "cancelled", "failed", "done"] and len(names(lab)) == 3


def test_the_jobs_of_a_script_that_has_ended_are_cancelled_with_it(lab):
    lab.stdout("submit", "--gpus", 0, "sh", "-c", "gpuslots submit $JOB child hold")
    lab.stdout("wait", 1)
    assert "Kept 1 job" in lab.stdout("clean")
    assert "Cancelled 1 job that a script had submitted" in lab.stdout("cancel", 1)


@both_shells
def test_no_job_is_done_with_a_file_that_a_loop_has_rewritten_for_another(lab, shell):
    lab.gpus.show(1)
    text = """
        for rate in 1 2 3; do
            echo "rate: $rate" > settings.yaml
            gpuslots submit sh -c '$JOB gate hold; cat "${0#*=}"' --config=settings.yaml
        done
        touch $EVENTS/go
        gpuslots wait
    """
    script(lab, shell, text).refuses("settings.yaml was rewritten for a later job", "1 of 3 jobs done")
    assert states(lab) == ["failed", "failed", "done"]
    lab.gpuslots("requeue", "--failed").refuses("job 1 cannot run again", "Nor can 2")


def test_a_job_that_has_finished_with_anothers_file_fails_after_all(lab):
    text = """
        gpuslots limit 0
        echo echo 1 > job.sh; gpuslots submit sh job.sh
        echo echo 2 > job.sh; gpuslots limit all
        until gpuslots jobs | grep -q "1 done"; do sleep 0.05; done
        gpuslots submit sh job.sh
        gpuslots wait
    """
    script(lab, "bash", text).refuses("job.sh was rewritten", "1 of 2 jobs done")


def test_files_that_grow_or_are_outputs_or_were_mended_by_hand_fail_nothing(lab):
    lab.stdout("limit", 0)
    text = """
        exec 3> open.txt
        for n in 1 2; do
            echo $n >> results.csv; echo $n > last.txt; echo $n > open.txt
            gpuslots submit true results.csv open.txt --out last.txt
        done
    """
    script(lab, "bash", text).succeeds()
    lab.stdout("submit", "sh", lab.write("train.sh", "exit 1"))
    change(lab, "UPDATE jobs SET submitted = submitted - 6")
    lab.stdout("submit", "sh", lab.write("train.sh", "exit 0"))
    lab.stdout("limit", "all")
    lab.stdout("wait")


def test_sbatch_lines_that_ask_for_more_than_the_job_would_get_are_refused(lab):
    lab.stdout("limit", 0)
    lab.write("array.sh", "#!/bin/bash\n#SBATCH --job-name=big-a1\n#SBATCH --array=0-4\ntrue").chmod(0o755)
    lab.write("two.sh", "#SBATCH --gres=gpu:a100:2\ntrue")
    lab.write("one.sh", "#SBATCH --gres=gpu:2080ti:1 # or --gpus=4\n##SBATCH -a 1-3\ntrue\n#SBATCH -G 2")
    lab.gpuslots("submit", "./array.sh").refuses("job array", "SLURM_ARRAY_TASK_ID=$task")
    lab.gpuslots("submit", "bash", "two.sh").refuses("gpuslots submit --gpus 2 bash two.sh")
    lab.stdout("submit", "./array.sh", env={"SLURM_ARRAY_TASK_ID": "0"})
    lab.stdout("submit", "--gpus", 1, "bash", "two.sh")
    lab.stdout("submit", "bash", "one.sh")


def test_each_job_has_its_submitters_nice_value_cores_and_limits(lab):
    shows = "sh -c 'nice; env -u OMP_NUM_THREADS nproc; ulimit -n; $JOB gate hold'"
    text = f"""
        (ulimit -Sn 256; taskset -c 0 gpuslots submit {shows})
        nice -n 7 gpuslots submit {shows}
        touch $EVENTS/go
        gpuslots wait && {shows} > own
    """
    script(lab, "bash", text).succeeds()
    nice, cores, files = read(lab, "own").split()
    assert outputs(lab) == [f"{nice} 1 256", f"{min(int(nice) + 7, 19)} {cores} {files}"]
