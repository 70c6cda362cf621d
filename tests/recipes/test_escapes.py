"""One guard refuses what would escape its lease, in a line and in a plain command."""

import shlex
import subprocess
import sys

import pytest

from snakemake_executor_plugin_gpuslots.model.errors import Refusal
from snakemake_executor_plugin_gpuslots.processes.escapes import check_command

from .test_lines import read


@pytest.fixture(params=["line", "command", "shell"])
def check(request):
    return {
        "line": read,
        "command": lambda text: check_command(shlex.split(text)),
        "shell": lambda text: check_command(["nice", "/bin/bash", "-lc", f"cd src\ntrue && {text}"]),
    }[request.param]


@pytest.mark.parametrize(
    "text",
    [
        "env CUDA_VISIBLE_DEVICES=0 prog",
        "A='a b' CUDA_VISIBLE_DEVICES=$gpu prog",
        "nohup nice -n 5 time -p timeout -s KILL 1h /usr/bin/env -u A B=1 CUDA_VISIBLE_DEVICES=0,1 prog",
        "env -u CUDA_VISIBLE_DEVICES prog",
        "env --unset=ROCR_VISIBLE_DEVICES prog",
        "env -S 'CUDA_VISIBLE_DEVICES=0 prog'",
        "apptainer exec image.sif env CUDA_VISIBLE_DEVICES=0 prog",
        "docker run -e CUDA_VISIBLE_DEVICES=0 image",
        "sh -c \"export A HIP_VISIBLE_DEVICES='1'; prog\"",
        "bash -o pipefail -c 'unset A CUDA_VISIBLE_DEVICES; prog'",
        "bash -c 'for i in 0 1; do CUDA_VISIBLE_DEVICES=$i prog & done; wait'",
        "bash -c 'CUDA_VISIBLE_DEVICES=$CUDA_VISIBLE_DEVICES,3 prog'",
        "parallel 'CUDA_VISIBLE_DEVICES={%} prog {}' ::: a b",
    ],
)
def test_a_choice_of_gpu_is_refused(check, text):
    with pytest.raises(Refusal, match=r"sets [A-Z]+_VISIBLE_DEVICES.*--devices"):
        check(text)


@pytest.mark.parametrize(
    "text",
    [
        "screen -dm prog",
        "screen -S x -dm prog",
        "screen -L -Logfile log -m -S x -d prog",
        "nohup /usr/bin/screen -AmdS x prog",
        "screen -S x -p 0 -X stuff prog",
        "tmux new -d prog",
        "tmux -L mine new-session -s x -d prog",
        "tmux new -ds x prog",
        "A=1 timeout 5 tmux send-keys -t x prog Enter",
        "tmux new-window prog",
        "tmux select-pane -t 1 \\; send prog Enter",
        "docker run -d image",
        "sudo -u me docker --context x container run --rm --gpus all -e A=1 -itd image",
        "podman run --name=x --detach image",
        "docker exec -d box prog",
        "docker compose -f a.yaml up train -d",
        "docker start box",
        "sh -c 'id=$(docker run -d image)'",
        "eval 'tmux new -d prog'",
        "systemd-run --user prog",
        "sbatch job.sh",
        "sh -c 'echo prog | at now'",
    ],
)
def test_handing_work_to_a_server_is_refused(check, text):
    with pytest.raises(Refusal, match="hands its work to a server"):
        check(text)


@pytest.mark.parametrize(
    "text",
    [
        "env CUDA_VISIBLE_DEVICES=-1 prog",
        "env CUDA_VISIBLE_DEVICES= prog",
        "bash -c 'CUDA_VISIBLE_DEVICES=\"${CUDA_VISIBLE_DEVICES:-0}\" prog'",
        "bash -c 'CUDA_VISIBLE_DEVICES=${CUDA_VISIBLE_DEVICES%%,*} prog'",
        "bash -c 'prog # CUDA_VISIBLE_DEVICES=0; tmux new -d'",
        "echo CUDA_VISIBLE_DEVICES=0",
        "grep -e CUDA_VISIBLE_DEVICES=0 log",
        "nohup python -u train.py --note CUDA_VISIBLE_DEVICES=0",
        "python -c 'CUDA_VISIBLE_DEVICES=0'",
        "echo 'a; screen -dm prog'",
        "python train.py --name screen -dm --launcher sbatch",
        "command -v sbatch",
        "screen -Dm prog",
        "screen -S x prog -d -m",
        "tmux new -s run prog -d",
        "tmux ls",
        "docker run --rm -it image prog -d",
        "docker run --rm image -d 3",
        "docker run --device /dev/kfd --detach=false image",
        "docker start -a box",
        "systemd-run --user --scope prog",
        "sbatch --wait job.sh",
    ],
)
def test_what_only_looks_like_an_escape_is_accepted(check, text):
    check(text)


def test_the_guard_loads_no_parser():
    code = (
        f"import sys; from {check_command.__module__} import check_command\n"
        "check_command(['bash', '-c', 'tmux ls']); sys.exit('tree_sitter' in sys.modules)"
    )
    subprocess.run([sys.executable, "-c", code], check=True)
