"""A file of commands is a list of independent commands, and a script is refused."""

import pytest

from snakemake_executor_plugin_gpuslots.model.errors import Refusal
from snakemake_executor_plugin_gpuslots.recipes.experiments import read_table
from snakemake_executor_plugin_gpuslots.recipes.job_list import read_job_list
from snakemake_executor_plugin_gpuslots.recipes.lines import read_lines


def read(text, **config):
    return read_lines({"batch": True, "commands": "cmds.txt", "piped": text.encode(), **config})


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        (
            "net=wide\npython a.py --net $net",
            "(?s)line 1 sets net.*--prologue net=wide.*submit python a.py --net",
        ),
        ('opts="--a 1 --b 2"\npython a.py ${opts}', "line 1 sets opts"),
        ("day=$(date +%F)\npython a.py $day", "line 1 sets day"),
        ("seeds=(1 2)\npython a.py ${seeds[0]}", "line 1 sets seeds"),
        *(
            (f"base=100\n{line}", "line 1 sets base")
            for line in (
                "prog $((base+1))",
                'prog "$((2 * (base - 1)))"',
                "prog ${seeds[base]} ${name:base}",
                "((base > 1)) && prog",
                "let n=base+1; prog $n",
                "base=$((base+1)); prog $base",
                "for ((i = 0; i < base; i++)); do prog; done",
            )
        ),
        ("let base=100\nprog $base", "line 1 sets base"),
        ("n=1; python a.py $n\npython b.py $n", "line 1 sets n, which line 2"),
        ("PATH=/opt/bin\npython a.py", "line 1 sets up"),
        *(
            (f"{line}\npython a.py", "line 1 sets up")
            for line in (
                "cd code",
                "cd code || exit 1",
                "export A=1; echo hello",
                "source venv/bin/activate",
                "[ -f env.sh ] && . env.sh",
                "conda activate lab",
                'eval "$(conda shell.bash hook)"',
                "module load cuda",
                "train() { python b.py; }",
                "exec > all.log 2>&1",
                "mkdir -p run1 && cd run1",
                "mkdir run1; cd run1; cp ../settings.yaml .",
                "git clone repo && cd repo",
                "python -m venv venv && . venv/bin/activate",
                "source venv/bin/activate && which python",
                "source venv/bin/activate && python -m pip install torch",
                "conda activate lab; python --version; nvidia-smi",
                "PATH=/opt/bin:$PATH; which python",
            )
        ),
        ("mkdir -p nowhere/logs\npython a.py > nowhere/logs/a", "line 1 makes a folder"),
        ("for s in 1 2; do\n  python a.py $s\ndone", r"(?s)line 1 is no whole.*submit python a.py \$s\n"),
        ("for s in 1 2\ndo python a.py $s\ndone", r"(?s)line 1 is no whole.*submit python a.py \$s\n"),
        ("python a.py\nfi", "line 2 is no whole"),
        ("python a.py &&\npython b.py", "line 1 is no whole"),
        ("python - <<END\nprint(1)\nEND", "line 1 is no whole"),
        ("python a.py 'one\ntwo'", "line 1 is no whole"),
        ("python a.py\npython b.py\nwait\npython c.py", "(?s)line 3 waits.*submit python a.py"),
        ("python a.py &\npython b.py &\nwait", "line 3 waits"),
        ("server &\nclient; kill $!", "line 2 waits"),
        ("#SBATCH -J big -a1-3\npython a.py", "line 1 is for a job array"),
        ("#SBATCH --array=1-3\npython a.py", "(?s)line 1 is for a job array.*submit python a.py"),
        ("python a.py $SGE_TASK_ID", r"export SGE_TASK_ID=\$task"),
        ("a\nscreen -S x -dm prog", "line 2 hands its work to a server through screen"),
        ("a\nCUDA_VISIBLE_DEVICES=$gpu prog", "line 2 sets CUDA_VISIBLE_DEVICES.*--devices"),
    ],
)
def test_a_script_is_refused_with_its_line_and_the_fix(text, expected):
    with pytest.raises(Refusal, match=expected):
        read(text)


@pytest.mark.parametrize(
    "text",
    [
        "prog &\nnohup prog > log 2>&1 &\nbash -c 'prog &'\nsetsid -f prog\ncoproc prog",
        'eval "prog &"; wait',
        "a & b & wait",
        "server & client; kill $!",
        "cd a && python x.py\ncd b && python x.py",
        "cd run1 && python train.py\npython b.py",
        "cd a && python x.py && cd ..\npushd b; python x.py; popd\npython b.py",
        "conda activate lab; python a.py; conda deactivate\npython b.py",
        "(python a.py && cd a)\npython a.py $(cd a && pwd)\npython b.py",
        "cd a && git pull\ncd b && git pull",
        "time { a; }\ntime -p for s in 1 2; do a $s; done\n! { a; }",
        "CUDA_VISIBLE_DEVICES=${CUDA_VISIBLE_DEVICES:-0} prog",
        "n=1; python a.py $n\nn=2; python a.py $n",
        "unused=1\npython a.py",
        "source one.sh\nsource two.sh",
        "for s in 1 2; do python a.py $s; done",
        "echo CUDA_VISIBLE_DEVICES=$CUDA_VISIBLE_DEVICES; prog $CUDA_VISIBLE_DEVICES",
        "docker run -e CUDA_VISIBLE_DEVICES=$CUDA_VISIBLE_DEVICES image",
        "CUDA_VISIBLE_DEVICES= prog",
        "prog 'a & b' \"wait\" $((3 & 1)) a\\&b &> log",
        "prog <<< text |& cat",
        "prog --x=${a:-${b#*\\}}} 3<>file",
        "wait_for_data.sh",
    ],
)
def test_lines_that_stand_alone_are_jobs(text):
    recipe = read(text)
    assert list(map(recipe.shown, recipe.names)) == text.split("\n")


def test_a_file_as_people_save_it_gives_the_same_jobs():
    saved = (
        "\ufeff#!/bin/bash\r\n#SBATCH --job-name=big-a1\r\n\r\nset -euo pipefail\r\n"
        "  python a.py \\\r\n--x 1  \r\n\t\r\nb"
    )
    assert read(saved).names == read("python a.py --x 1\nb\n").names


@pytest.mark.parametrize(
    ("text", "lines"),
    [
        ("prog a  # --resume \\\nprog b", ["prog a  # --resume", "prog b"]),
        ("prog a \\\n # it's off \\\nprog b", ["prog a  # it's off", "prog b"]),
        ("prog a#b $# ' # ' \\\nc", ["prog a#b $# ' # ' c"]),
        ('prog "a # \\\nb"', ['prog "a # b"']),
    ],
)
def test_a_backslash_continues_a_line_but_no_comment(text, lines):
    recipe = read(text)
    assert list(map(recipe.shown, recipe.names)) == lines


def test_a_line_that_finished_with_the_next_one_in_its_comment_keeps_its_name(tmp_path):
    (former,) = read("prog a  # --resume prog b").names
    (tmp_path / "done").mkdir()
    (tmp_path / "done" / former).touch()
    names = read("prog a  # --resume \\\nprog b", outdir=str(tmp_path)).names
    assert names == [former, *read("prog b").names]


@pytest.mark.parametrize(
    "value", ['"Bearer X"', "'Bearer X.py'", "Bearer\\ X", "$(echo X)", '"$(printf "a %s" X)"', "${A:-a X}"]
)
def test_a_variables_value_is_never_taken_for_the_program(value):
    (job,) = read(f"HDR={value} prog", logdir="logs").jobs.values()
    assert job.public["program"] == "prog"
    assert "X" not in job.log_name


def test_jobs_are_stored_under_the_names_that_they_have_always_had():
    names = read('HDR="Bearer X" prog\npython a.py --token t --lr 0.1\nb & wait\nb & wait').names
    assert names == ["X-9ba394376b", "a.py,lr=0.1-7af8087f7f", "b-404004b20b", "b-404004b20b-2"]


@pytest.mark.parametrize("setting", ["logdir", "outdir"])
def test_no_logs_name_has_an_argument_where_others_may_list_it(tmp_path, setting):
    (tmp_path / "logs").mkdir()
    (tmp_path / "logs").chmod(0o755)
    config = {setting: str(tmp_path)}
    table = {"batch": True, "experiments": "runs.csv", "command": "prog", "piped": b"token,lr\nhunter2,0.1"}
    (line,) = read("prog --token hunter2 --lr 0.1", **config).jobs.values()
    (row,) = read_table(table | config).jobs.values()
    assert line.log_name.startswith("prog,lr=0.1-")
    assert row.log_name.startswith("lr=0.1-")


@pytest.mark.parametrize(
    ("line", "prologue", "variables"),
    [
        ("prog $A ${B:-1} $((C + 1)) \"${#D}\" $1 $? '$E' \\$F # $G", "", "A B C D"),
        ("A=1; for B in 1; do read C; prog $A $B $C; done", "", ""),
        ("A=$A.b; B=1 prog $A $B", "", "A B"),
        ("bash -c 'prog $A'", "", "A"),
        ("prog $GPU1 $GPU2", "", "GPU1 GPU2"),
        ("A1=1; prog $A2", "", "A2"),
        ("prog $A $B", "export A=$C\nD=1; echo $D", "B C"),
    ],
)
def test_a_lines_work_is_its_text_and_the_variables_that_it_does_not_set_first(line, prologue, variables):
    recipe = read(f"set +e\n{line}", prologue=prologue)
    assert recipe.work_of(recipe.names[0]) == (line, frozenset(variables.split()))


@pytest.mark.parametrize("outdir", ["out", "/elsewhere"])
def test_the_work_of_a_named_job_leaves_out_where_its_result_goes(outdir):
    config = {"batch": True, "jobs": "jobs.json", "command": "sh -c 'prog $A'", "prologue": "cd $B"}
    recipe = read_job_list(config | {"piped": b'{"a": ["$C", 1]}', "outdir": outdir})
    assert recipe.work_of("a") == ("sh -c 'prog $A' '$C' 1", {"A", "B"})
