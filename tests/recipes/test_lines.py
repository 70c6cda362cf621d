"""A file of commands is a list of independent commands, and a script is refused."""

import pytest

from snakemake_executor_plugin_gpuslots.model.errors import Refusal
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
        ("#SBATCH --array=1-3\npython a.py", "(?s)line 1 is for a job array.*submit python a.py"),
        ("python a.py $SGE_TASK_ID", r"export SGE_TASK_ID=\$task"),
        *(
            (line, "line 1 leaves a command in the background")
            for line in (
                "prog &",
                "prog & # later",
                "prog & sleep 1",
                "prog & disown",
                "coproc prog",
                "a & b & wait -n",
                "(prog &)",
                "nohup prog > log 2>&1 &",
                "for s in 1 2; do prog $s & done",
                "bash -c 'prog &'",
                "setsid -f prog",
                "tmux new-session -d prog",
            )
        ),
        *(
            (line, "line 1 sets [A-Z]+_VISIBLE_DEVICES")
            for line in (
                "nohup env CUDA_VISIBLE_DEVICES=0 prog",
                "CUDA_VISIBLE_DEVICES=$gpu prog",
                "export HIP_VISIBLE_DEVICES='1'; prog",
                "bash -c 'CUDA_VISIBLE_DEVICES=1 prog'",
                "unset CUDA_VISIBLE_DEVICES; prog",
            )
        ),
    ],
)
def test_a_script_is_refused_with_its_line_and_the_fix(text, expected):
    with pytest.raises(Refusal, match=expected):
        read(text)


@pytest.mark.parametrize(
    "text",
    [
        "a & b & wait",
        "server & client; kill $!",
        "cd a && python x.py\ncd b && python x.py",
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
        "\ufeff#!/bin/bash\r\n#SBATCH --gpus=1\r\n\r\nset -euo pipefail\r\n  python a.py \\\r\n--x 1  "
        "\r\n\t\r\nb"
    )
    assert read(saved).names == read("python a.py --x 1\nb\n").names
