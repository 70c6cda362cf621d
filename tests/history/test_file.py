"""The history file."""

import os
from concurrent.futures import ThreadPoolExecutor

from snakemake_executor_plugin_gpuslots.history import file as history
from snakemake_executor_plugin_gpuslots.history.file import Entry, History
from snakemake_executor_plugin_gpuslots.model.job import Outcome

from ..lab import require
from ..made_up import QUIET
from ..users import ALICE

# As format 1 wrote them. They must keep opening.
FORMAT_1 = """\
{"version":1,"run":"r","begin":{"started":100,"pid":1,"pid_started":5.0,"cards":[{"label":"0","name":"A","memory_mib":24576}],"max_cards":null,"pretend":false}}
{"version":1,"run":"r","job":{"rule":"train","wildcards":{"i":"0"},"started":101.5,"cards":["0"],"waits":{"own":1.5},"runtime":2,"booked_mib":8000,"seconds":60.0,"exit_code":0,"peak_mib":5000,"utilisation":20.0,"shared":true,"out_of_memory":false}}
{"version":1,"run":"r","end":162.0}
"""


def line(number, padding=0):
    return Entry(
        "r", job=Outcome("train", {"i": str(number), "pad": "x" * padding}, 1.0, seconds=2.0, exit_code=0)
    )


def test_format_1_opens_whole(tmp_path):
    store = History(tmp_path, QUIET)
    (store.folder / "history.jsonl").write_text(FORMAT_1)
    run = store.runs(now=999)[-1]
    assert (run.state, run.until, run.begin.gpus[0].memory_mib) == ("ended", 162, 24576)
    assert run.jobs == [
        Outcome("train", {"i": "0"}, 101.5, ["0"], {"own": 1.5}, 2, 8000, 60, 0, 5000, 20, True, False)
    ]


def test_a_torn_or_foreign_line_costs_only_itself(tmp_path):
    store = History(tmp_path, QUIET)
    store.append(line(1))
    with open(store.folder / "history.jsonl", "ab") as file:
        file.write(
            b'[]\n\xff\x00\n{"version":2,"run":"r"}\n{"version":1,"run":"r","job":{"rule":3}}\n{"version":1,"ru'
        )
    store.append(line(2))
    assert list(store.read()) == [line(1), line(2)]


def test_writers_at_once_lose_nothing(tmp_path):
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda number: History(tmp_path, QUIET).append(line(number, 5000)), range(400)))
    assert len({entry.job.label for entry in History(tmp_path, QUIET).read()}) == 400


def test_it_is_bounded_and_keeps_the_newest(tmp_path):
    store = History(tmp_path, QUIET)
    for number in range(80):
        store.append(line(number, history.MAX_BYTES // 20))
    assert sum(path.stat().st_size for path in store.folder.iterdir()) < 2.2 * history.MAX_BYTES
    assert [entry.job.wildcards["i"] for entry in store.read()][-20:] == list(map(str, range(60, 80)))


def test_a_history_that_cannot_be_written_costs_one_warning(lab):
    lab.write(".snakemake/gpuslots", "a file in the folder's place")
    lab.rules(train=(3, "gpu=1", ""))
    assert lab.snakemake().succeeds().count("warning") == 1


def test_only_its_user_can_read_it_also_one_that_was_there_before(tmp_path):
    for name in ("history.jsonl", "history.older.jsonl"):
        (tmp_path / name).write_text(FORMAT_1)
        (tmp_path / name).chmod(0o644)
    History(tmp_path, QUIET).runs(now=999)
    History(tmp_path / "new", QUIET).append(line(1))
    assert [path.stat().st_mode & 0o777 for path in tmp_path.rglob("*.jsonl")] == [0o600] * 3


def test_colleagues_who_share_a_directory_each_have_a_history(tmp_path):
    require(os.geteuid() == 0, "root")
    theirs = tmp_path / "history.jsonl"
    theirs.write_text(FORMAT_1)
    os.chown(theirs, ALICE, ALICE)
    History(tmp_path, QUIET).append(line(1))
    assert theirs.read_text() == FORMAT_1 and line(1) in History(tmp_path, QUIET).read()


def test_a_wildcard_that_is_not_utf8_comes_back_whole(tmp_path):
    written = Entry("r", job=Outcome("train", {"name": "caf\udce9"}, 1.0))
    History(tmp_path, QUIET).append(written)
    assert list(History(tmp_path, QUIET).read()) == [written]
