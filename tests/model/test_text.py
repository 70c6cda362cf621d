"""Numbers and users' text, as we print them."""

from snakemake_executor_plugin_gpuslots.model.text import duration, job_label, size


def test_sizes_are_in_the_units_that_gpus_are_sold_in():
    assert [size(mib) for mib in (45, 1024, 24576)] == ["45 MiB", "1.0 GiB", "24.0 GiB"]


def test_durations_never_show_sixty_of_anything():
    assert [duration(s) for s in (59.94, 59.96, 3599.7)] == ["59.9 s", "1m 00s", "1h 00m"]


def test_a_label_cannot_steer_a_terminal():
    assert job_label("train", {"a": "1", "b": "\x1b[2J\n"}) == "train[a=1, b=\\x1b[2J\\n]"
