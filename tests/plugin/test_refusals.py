"""What can never run is refused before anything does, with the cause and the fix."""

import pytest

from snakemake_executor_plugin_gpuslots.model.errors import Refusal
from snakemake_executor_plugin_gpuslots.model.terms import Terms
from snakemake_executor_plugin_gpuslots.settings.table import parse_options


@pytest.mark.parametrize(
    ("resources", "flags", "expected"),
    [
        pytest.param(
            "gpu=3", [], ["rule train[i=0]", "3 GPUs", "Ask for 2 or fewer"], marks=pytest.mark.core
        ),
        ('gpu="lots"', [], ["rule train[i=0]", "gpu='lots'", "Write it like 1"]),
        ("gpu=lambda wildcards: -1", [], ["rule train[i=0]", "negative"]),
        ('gpu=1, gpu_devices="0,7"', [], ["rule train[i=0]", "'7'", "Choose among 0,1"]),
        ('gpu_mem="80GB"', [], ["rule train[i=0]", "largest GPU has 24.0 GiB"]),
        ('gpu_mem="plenty"', [], ["rule train[i=0]", "not a size", "largest GPU has 24.0 GiB"]),
        ("gpu=1, gpu_time_limit=4", [], ["rule train[i=0]", "gpu_time_limit='4'", "no unit"]),
        ("gpu=2", ["--gpuslots-max-gpus", "1"], ["rule train[i=0]", "--gpuslots-max-gpus"]),
        ("gpu=1", ["--gpuslots-devices", "1,1"], ["--gpuslots-devices", "twice"]),
        pytest.param(
            "gpu=1", ["--gpuslots-jobs-per-gpu", "0"], ["--gpuslots-jobs-per-gpu '0'"], marks=pytest.mark.core
        ),
        ("gpu=1", ["--gpuslots-log-dir", "Snakefile"], ["--gpuslots-log-dir", "cannot write"]),
    ],
)
def test_an_impossible_job_stops_the_run_before_its_inputs_are_made(lab, resources, flags, expected):
    lab.rules(prepare=(1, "", ""), train=(1, resources, "", 'input: "prepare.0"'))
    lab.snakemake(*flags, "--dry-run").refuses(*expected)
    lab.snakemake(*flags).refuses(*expected)
    assert not lab.jobs()


def behind_a_checkpoint(lab, wanted):
    lab.write(
        "Snakefile",
        f"""
        def results(wildcards):
            with open(checkpoints.plan.get().output[0]) as plan:
                names = plan.read().split()
            return {wanted}
        rule all:
            input: results
        checkpoint plan:
            output: "plan"
            shell: "$JOB plan; echo a > {{output}}"
        rule train:
            output: touch("models/{{name}}.pt")
            resources: gpu_mem="40GB", mem_mb=lambda wildcards: len(wildcards.name)
            shell: "true"
        rule score:
            input: "models/{{name}}.pt"
            output: touch("scores/{{name}}")
            shell: "true"
        rule guess:
            output: touch("guesses/{{name}}")
            shell: "true"
        """,
    )


@pytest.mark.core
@pytest.mark.parametrize(
    "wanted",
    [
        'expand("models/{name}.pt", name=names)',
        '[f"scores/{name}" for name in names]',
        "expand(rules.train.output, name=names)",
    ],
)
def test_an_impossible_rule_behind_a_checkpoint_stops_the_run_before_the_checkpoint(lab, wanted):
    behind_a_checkpoint(lab, wanted)
    for flags in (["--dry-run"], []):
        lab.snakemake(*flags).refuses("rule train, which follows a checkpoint", "largest GPU has 24.0 GiB")
    assert not lab.jobs()


@pytest.mark.core
@pytest.mark.parametrize("wanted", ['"guesses/a"', '"scores/a" if "b" in names else []'])
def test_an_impossible_rule_that_a_checkpoint_need_not_lead_to_stops_nothing(lab, wanted):
    lab.gpus.show(0)
    behind_a_checkpoint(lab, wanted)
    lab.snakemake().succeeds()


def test_no_gpu_at_all_points_to_pretend_gpus_which_say_what_they_are(lab):
    lab.gpus.show(0)
    lab.rules(train=(1, "gpu=3", ""))
    lab.snakemake().refuses("no GPU", "--gpuslots-fallback-gpus")
    assert (
        "no GPU here, so 4 GPUs: 0,1,2,3 (pretend"
        in lab.snakemake("--gpuslots-fallback-gpus", "4x24GB").succeeds()
    )


def test_a_request_that_depends_on_an_input_is_judged_when_that_input_is_fresh(lab):
    lab.write("count", "99")
    lab.write(
        "Snakefile",
        """
        rule train:
            input: "count"
            resources: gpu=lambda wildcards, input: int(open(input[0]).read())
            shell: "$JOB train"
        rule count:
            output: "count"
            shell: "echo 2 > {output}"
        """,
    )
    lab.snakemake("--forceall").succeeds()
    assert lab.jobs()[0].gpus == "0,1"


@pytest.mark.parametrize(
    ("name", "text"),
    [
        *[("jobs_per_gpu", text) for text in ("0", "-1", "1.5", "many", "1001")],
        *[("stagger", text) for text in ("soon", "-3s", "", "nan")],
        *[("busy_mem", text) for text in ("1", "a lot", "1,5GB", "-1GB")],
        *[("fallback_gpus", text) for text in ("0x24GB", "4x", "4x24", "65x1GB", "four")],
        ("max_gpus", "0"),
        ("devices", ""),
        ("lock_dir", ""),
        ("lock_pattern", "/tmp/gpu.lock"),
    ],
)
def test_a_bad_setting_is_refused_by_its_flag(name, text):
    with pytest.raises(Refusal, match=f"^--gpuslots-{name.replace('_', '-')} '{text}': "):
        parse_options({name: text}, Terms.RULE)


def test_settings_are_read_as_people_type_them():
    given = {
        "jobs_per_gpu": "Auto",
        "timeout": " 1.5h",
        "stagger": 3,
        "busy_mem": "1 gib",
        "fallback_gpus": "2 X 8gb",
    }
    options = parse_options(given, Terms.COMMAND)
    assert (options.jobs_per_gpu, options.timeout, options.stagger) == (None, 5400, 3)
    assert (options.busy_mem, options.fallback_gpus) == (1024, (2, 7630))
