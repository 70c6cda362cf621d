"""AMD's GPUs, on made-up trees that are mounted over /sys and /dev/dri."""

import json
import shutil
import subprocess

import pytest

from .. import standin
from ..lab import require, until

GIB = 2**30
MOUNT = 'mount --bind "$0/class" /sys/class && mount --rbind "$0/dev" /dev && exec "$@"'
PREPARE = 'for name in null zero urandom; do mount --bind /dev/$name "$0/dev/$name" || exit; done; '


class Tree:
    def __init__(self, lab):
        self.lab, self.root, self.nodes = lab, lab.root / "amd", 1
        self.kfd = self.root / "class/kfd/kfd"
        self.write(self.kfd / "topology/nodes/0", gpu_id=0, properties="cpu_cores_count 16\nsimd_count 0\n")
        self.write(self.root / "dev", null="", zero="", urandom="", kfd="")
        (self.kfd / "proc").mkdir()

    def write(self, folder, **files):
        folder.mkdir(parents=True, exist_ok=True)
        for name, value in files.items():
            (folder / name).write_text(f"{value}\n")

    def add(self, bus, gib=64, function=0, files=None, **facts):
        number, self.nodes = self.nodes, self.nodes + 1
        facts = {
            "simd_count": 416,
            "gfx_target_version": 90010,
            "location_id": bus << 8 | function,
            "drm_render_minor": 127 + number,
            "unique_id": 0xABC000 + bus,
        } | facts
        node = self.kfd / f"topology/nodes/{number}"
        self.write(node, gpu_id=1000 + number, properties="".join(f"{k} {v}\n" for k, v in facts.items()))
        self.write(node / "mem_banks/0", properties=f"heap_type 1\nsize_in_bytes {int(gib * GIB)}")
        usual = {"product_name": "AMD Instinct MI210", "mem_info_vram_used": 2**23, "gpu_busy_percent": 0}
        self.write(self.root / f"class/drm/renderD{127 + number}/device", **usual if files is None else files)
        self.write(self.root / "dev/dri", **{f"renderD{127 + number}": ""})

    def start(self, *command, **options):
        return self.lab.start("unshare", "-rm", "sh", "-c", PREPARE + MOUNT, self.root, *command, **options)

    def json(self, *command):
        process = self.start("gpuslots", *command, "--json", stdout=subprocess.PIPE)
        return json.loads(process.communicate()[0] or process.output)

    def run(self, *flags, job=(), **env):
        return self.start("gpuslots", "run", *flags, "--", self.lab.job_script, "a", *job, env=env)

    def sees(self, *flags, **env):
        self.run(*flags, **env).succeeds()
        env = self.lab.jobs()[-1].env
        return tuple(env.get(f"{name}_VISIBLE_DEVICES") for name in ("ROCR", "HIP", "CUDA"))


@pytest.fixture
def tree(lab):
    require(subprocess.run(["unshare", "-rm", "true"], capture_output=True).returncode == 0, "`unshare -rm`")
    lab.gpus.show(0)
    return Tree(lab)


def test_indices_follow_rocm_smi_and_a_job_gets_rocms_own_numbers(tree):
    for bus in (0x63, 0x43, 0x03):
        tree.add(bus)
    gpus = tree.json("status")["devices"]
    assert [(gpu["index"], gpu["uuid"][-6:]) for gpu in gpus] == [(0, "abc003"), (1, "abc043"), (2, "abc063")]
    assert (gpus[0]["name"], gpus[0]["memory_total_mb"], gpus[0]["state"]) == (
        "AMD Instinct MI210",
        68719,
        "idle",
    )
    assert tree.sees() == ("2", "0", None)
    assert tree.sees("--gpus", 2, "--devices", "2,GPU-0000000000ABC04") == ("0,1", "0,1", None)


def test_inherited_lists_narrow_as_rocm_reads_them(tree):
    for bus in range(4):
        tree.add(bus)
    assert tree.sees("--gpus", "all", ROCR_VISIBLE_DEVICES="3,1,1,2")[0] == "3,1"
    assert tree.sees("--gpus", "all", ROCR_VISIBLE_DEVICES="3,1", HIP_VISIBLE_DEVICES="1")[0] == "1"
    assert tree.sees("--gpus", "all", CUDA_VISIBLE_DEVICES="2") == ("2", "0", None)
    assert tree.sees("--gpus", "all", ROCR_VISIBLE_DEVICES="2,3", CUDA_VISIBLE_DEVICES="2,3")[0] == "2,3"
    tree.run(ROCR_VISIBLE_DEVICES="").refuses("ROCR_VISIBLE_DEVICES='' allows no GPU")


def test_a_gpu_whose_render_node_is_missing_shifts_the_rest(tree):
    tree.add(1), tree.add(2)
    (tree.root / "dev/dri/renderD128").unlink()
    assert tree.sees("--gpus", "all")[0] == "0" and tree.lab.jobs()[0].env["GPUSLOTS_UUIDS"].endswith(
        "abc002"
    )


def test_missing_files_make_figures_unknown(tree):
    tree.add(1, gib=0, files={}, unique_id=0)
    (tree.kfd / "topology/nodes/1/gpu_id").unlink()
    (gpu,) = tree.json("status")["devices"]
    assert [gpu[key] for key in ("name", "memory_total_mb", "memory_used_mb", "utilisation")] == [
        "AMD gfx90a",
        None,
        None,
        None,
    ]
    assert tree.sees("--gpu-mem", "8GB")[0] == "0"


def test_partitions_are_gpus_of_their_own(tree):
    for function in range(4):
        tree.add(5, gib=24, function=function, files={"mem_info_vram_used": 50 * GIB} if not function else {})
    gpus = tree.json("status")["devices"]
    assert len({gpu["uuid"] for gpu in gpus}) == 4 and {gpu["state"] for gpu in gpus} == {"idle"}
    assert tree.sees("--devices", 2)[0] == "2"


def test_only_a_process_with_memory_or_a_queue_makes_a_gpu_busy(tree):
    tree.add(1), tree.add(2), tree.add(3), tree.add(4, files={"mem_info_vram_used": 2 * GIB})
    pid = tree.lab.start("sleep", 600).pid
    tree.write(tree.kfd / f"proc/{pid}", vram_1001=3 * GIB, vram_1002=0, vram_1003=0, vram_1004=0)
    tree.write(tree.kfd / f"proc/{pid}/queues/0", gpuid=1003)
    gpus = tree.json("status")["devices"]
    assert [gpu["state"] for gpu in gpus] == ["busy", "idle", "busy", "idle"]
    assert gpus[0]["unmanaged"][0]["memory_used_mb"] == 3221


def test_a_multi_gpu_job_stays_inside_an_xgmi_hive_and_launch_counts_its_gpus(tree):
    for bus, hive in enumerate((7, 8, 9, 8)):
        tree.add(bus, hive_id=hive)
    launch = ("gpuslots", "launch", "--", tree.lab.job_script, "rank{rank}")
    tree.start("gpuslots", "run", "--gpus", 2, "--", *launch).succeeds()
    assert [job.env["ROCR_VISIBLE_DEVICES"] for job in tree.lab.jobs()] == ["1,3"] * 2


def test_a_ryzens_small_gpu_is_used_only_alone_or_when_named(tree):
    tree.add(1, gib=0.5, simd_count=4, gfx_target_version=100306)
    assert tree.sees()[0] == "0" and "pretend" in tree.run("--fallback-gpus", 2).succeeds()
    tree.lab.gpus.break_driver(standin.DRIVER_NOT_LOADED)
    tree.add(2)
    assert tree.sees("--gpus", "all")[0] == "1" and tree.sees("--devices", 0)[0] == "0"


def test_a_large_apu_is_as_large_as_hip_finds_it(tree):
    files = {"mem_info_vram_total": GIB // 2, "mem_info_vram_used": GIB // 4, "mem_info_gtt_used": 8 * GIB}
    tree.add(1, gib=110, simd_count=80, gfx_target_version=110501, files=files)
    (gpu,) = tree.json("status")["devices"]
    assert (gpu["state"], gpu["memory_total_mb"], gpu["memory_used_mb"]) == ("idle", 118112, 8858)


def test_beside_nvidias_gpus_a_job_never_gets_a_mix_and_their_indices_stay(tree):
    tree.lab.gpus.show(1)
    tree.add(1, gib=24), tree.add(2, gib=24)
    assert [gpu["uuid"][-6:] for gpu in tree.json("status")["devices"]] == [
        tree.lab.gpus.uuid(0)[-6:],
        "abc001",
        "abc002",
    ]
    assert tree.sees() == ("", None, "0") and tree.sees("--gpus", 2) == ("0,1", "0,1", None)
    tree.run("--gpus", 3).refuses("would mix")
    tree.run("--gpus", 2, CUDA_VISIBLE_DEVICES="0").refuses("may use only 1")


def test_auto_learns_from_sysfs(tree):
    tree.add(1, files={"gpu_busy_percent": 10})
    proc = "/sys/class/kfd/kfd/proc/$$"
    tree.lab.rules(
        train=(4, "gpu=1", f"; mkdir {proc}; echo {5 * GIB} > {proc}/vram_1001; sleep 0.8; rm -r {proc}")
    )
    tree.start("snakemake", "--executor", "gpuslots", "-j", 4, "--gpuslots-jobs-per-gpu", "auto").succeeds()
    assert ["GPUSLOTS_MEM_MB" in job.env for job in tree.lab.jobs()] == [False, False, False, True]
    assert [tree.lab.report()["rules"][0][key] for key in ("peak_memory_mb", "utilisation")] == [5369, 10]


def test_doctor_lists_the_gpu_and_skips_what_needs_rocm(tree):
    tree.add(1)
    checks = {check["name"]: check for check in tree.json("doctor")["checks"]}
    assert (checks["driver"]["result"], checks["GPU 0"]["result"]) == ("ok", "skipped")
    assert "libamdhip64" in checks["GPU 0"]["detail"]


def test_a_job_gets_the_gpu_that_it_leased_after_another_is_removed(tree):
    for bus in range(3):
        tree.add(bus)
    tree.run("--devices", 1, job=["hold"])
    tree.lab.started()
    waiter = tree.run("--devices", 1)
    waiter.says("waits")
    nodes = tree.kfd / "topology/nodes"
    shutil.rmtree(nodes / "1")
    (nodes / "2").rename(nodes / "1")
    (nodes / "3").rename(nodes / "2")
    tree.lab.release()
    assert "lost" not in waiter.succeeds()
    assert [job.env["ROCR_VISIBLE_DEVICES"] for job in tree.lab.jobs()] == ["1", "0"]


def test_a_partition_has_one_name_where_its_siblings_are_hidden(tree):
    for function in range(3):
        tree.add(5, gib=24, function=function)
    names = [gpu["uuid"] for gpu in tree.json("status")["devices"]]
    for node in "13":
        shutil.rmtree(tree.kfd / "topology/nodes" / node)
    assert [gpu["uuid"] for gpu in tree.json("status")["devices"]] == names[1:2]


def test_a_size_that_has_wrapped_is_unknown_and_a_second_context_counts(tree):
    tree.add(1), tree.add(2)
    pid = tree.lab.start("sleep", 600).pid
    tree.write(tree.kfd / f"proc/{pid}", vram_1001=2**64 - 2**21, vram_1002=0)
    tree.write(tree.kfd / f"proc/{pid}/context_0", vram_1002=2 * GIB)
    tree.write(tree.kfd / f"proc/{pid}/context_0/queues/0", gpuid=1002)
    assert [gpu["state"] for gpu in tree.json("status")["devices"]] == ["idle", "busy"]


def test_a_render_node_that_may_not_be_opened_is_named(tree):
    tree.add(1, gib=0.5, simd_count=4, gfx_target_version=100306), tree.add(2)
    (tree.root / "dev/dri/renderD128").chmod(0)
    unprivileged = ("setpriv", "--bounding-set=-all", "--inh-caps=-all")
    tree.start(*unprivileged, "gpuslots", "run", "--", "true").refuses(
        "renderD128", "ROCm will fail", "group"
    )


def test_a_gpu_that_a_job_does_not_have_is_left_to_sleep(tree):
    tree.add(1), tree.add(2)
    load = tree.root / "class/drm/renderD129/device/gpu_busy_percent"
    load.unlink()
    subprocess.run(["mkfifo", load], check=True)
    writer = tree.lab.start("sh", "-c", f"echo 0 > {load}")  # it ends once somebody reads
    tree.run(job=["sleep=2.5"]).succeeds()
    assert writer.poll() is None
    tree.json("status")
    until(lambda: writer.poll() == 0)


def test_auto_runs_a_rule_that_names_a_built_in_gpu(tree):
    tree.add(1, gib=0.5, simd_count=4, gfx_target_version=100306), tree.add(2)
    proc = "/sys/class/kfd/kfd/proc/$$"
    uses = f"; mkdir {proc}; echo {GIB // 10} > {proc}/vram_1001; sleep 0.6; rm -r {proc}"
    tree.lab.rules(train=(4, "gpu_devices='0'", uses))
    tree.start("snakemake", "--executor", "gpuslots", "-j", 4, "--gpuslots-jobs-per-gpu", "auto").succeeds()
    assert {job.env["ROCR_VISIBLE_DEVICES"] for job in tree.lab.jobs()} == {"0"}
