"""`gpuslots report`."""

import html
import json
import re
import shutil

import pytest

from snakemake_executor_plugin_gpuslots.history.file import FOLDER, Entry, History, PastRun
from snakemake_executor_plugin_gpuslots.model.job import GpuInfo, Outcome, RunStart
from snakemake_executor_plugin_gpuslots.report.summary import summarise

from ..browser import chromium
from ..lab import require
from ..made_up import QUIET, write_history


def test_its_advice_can_be_pasted_and_then_packs_the_jobs(lab):
    lab.gpus.show(1)
    lab.rules(
        train=(3, "gpu=1", "mib=5000 util=10 sleep=0.6"), once=(1, "gpu=1", "exit=3"), other=(1, "", "")
    )
    lab.snakemake("--keep-going").fails()
    report = lab.report()
    train = report["rules"][0]
    assert (report["version"], report["state"], list(report["wait_seconds"])) == (1, "ended", ["own"])
    assert {rule["name"]: (rule["jobs"], rule["failures"]) for rule in report["rules"]} == {
        "train": (3, 0),
        "once": (1, 1),
        "other": (1, 0),
    }
    assert train["run_seconds"] >= 1.8 and train["wait_seconds"] >= 1.8 and train["peak_memory_mb"] == 5243
    on_gpu = sum(rule["run_seconds"] for rule in report["rules"] if rule["gpus"])
    assert report["card_hours_used"] * 3600 == pytest.approx(on_gpu, abs=0.01)
    assert report["card_hours_idle"] * 3600 == pytest.approx(report["seconds"] - on_gpu, abs=0.01)

    text = lab.stdout("report", env={"LD_LIBRARY_PATH": "", "COLUMNS": "80"})
    assert (
        "Advice needs 3 successful jobs, and there are 0" in text
        and "GPUs held or kept by this run's jobs" in text
    )
    (advice,) = re.findall("resources: (.*)", text)
    assert advice == 'gpu=1, gpu_mem="6.1GB", runtime=1'

    lab.rules(train=(7, advice, "hold"))
    lab.snakemake()
    lab.started("train", 7)
    assert lab.report()["state"] == "running" and lab.report()["rules"][0]["unfinished"] == 4


def test_with_no_history_it_says_how_to_get_one(lab):
    lab.gpuslots("report").refuses("no run is recorded", "snakemake --executor gpuslots")


def test_a_page_that_cannot_be_written_is_refused(lab):
    write_history(lab.work, 3)
    lab.gpuslots("report", "--html", "no/such/folder.html").refuses("cannot write")


def test_wildcards_stay_text_in_the_page(lab):
    history = History(lab.work / FOLDER, QUIET)
    history.append(Entry("r", begin=RunStart(0, 1, gpus=(GpuInfo("0", "GPU", 24576),))))
    history.append(Entry("r", job=Outcome("train", {"x": '"><img src=x>\x1b[2J'}, 0, ["0"], seconds=1)))
    lab.gpuslots("report", "--html", "page.html").succeeds()
    page = (lab.work / "page.html").read_text()
    assert "<img" not in page and "\x1b" not in page
    assert 'train[x="><img src=x>\\x1b[2J]' in html.unescape(page)


@pytest.mark.parametrize(
    ("facts", "resources", "reason"),
    [
        (
            {"peak_mib": 2000, "utilisation": 30},
            'gpu=1, gpu_mem="2.6GB", jobs_per_gpu=3, runtime=13',
            "About 3",
        ),
        ({"peak_mib": 2000, "utilisation": 90}, "gpu=1, runtime=13", "busy"),
        ({"peak_mib": 23000, "utilisation": 10}, "gpu=1, runtime=13", "over half"),
        ({"peak_mib": 2000}, "gpu=1, runtime=13", "utilisation is unknown"),
        ({}, "gpu=1, runtime=13", "Advice on memory needs 3"),
        ({"exit_code": 1, "out_of_memory": True}, None, "ran out of memory"),
    ],
)
def test_advice(facts, resources, reason):
    jobs = [Outcome("r", {"i": i}, 0, ["0"], seconds=600, **{"exit_code": 0} | facts) for i in "abc"]
    summary = summarise(PastRun(RunStart(0, 1, gpus=(GpuInfo("0", "GPU", 24576),)), jobs, [], 1000, "ended"))
    assert (
        summary.rules[0].resources == (resources and f"resources: {resources}")
        and reason in summary.rules[0].advice
    )
    assert (summary.gpu_seconds_used, summary.gpu_seconds_idle) == (600, 400)


PROBE = """<script>
const jobs = [...document.querySelectorAll(".job")], boxes = jobs.map(job => job.getBoundingClientRect());
jobs[1].dispatchEvent(new PointerEvent("pointerover", {bubbles: true}));
const facts = {
  jobs: jobs.length,
  lanes: [...document.querySelectorAll(".name")].map(name => name.textContent).filter(Boolean),
  failed: document.querySelectorAll(".job.failed").length,
  rows: new Set(boxes.map(box => box.top)).size,
  invisible: boxes.filter(box => box.width < 1 || box.height < 3).length,
  patterns: new Set(jobs.map(job => getComputedStyle(job).backgroundImage)).size,
  details: document.getElementById("details").textContent,
  sorted: [1, 2].map(() => {
    document.querySelectorAll("#jobs button")[5].click();
    return [...document.querySelectorAll("#jobs tbody tr")].map(row => Number(row.cells[5].dataset.n));
  }),
  failures: document.querySelectorAll(".failure").length,
  overflows: document.documentElement.scrollWidth > innerWidth,
  injected: Boolean(window.injected || document.querySelector("img")),
};
document.body.textContent = `FACTS${JSON.stringify(facts)}FACTS`;
</script>"""


@pytest.mark.parametrize(("jobs", "width", "failed"), [(10, 500, 1), (5000, 1200, 13)])
def test_the_page_in_a_browser(lab, jobs, width, failed):
    require(shutil.which("chromium"), "Chromium")
    hostile = '"><img src=x onerror=injected=1></script>[red]\x1b[2J'
    write_history(lab.work, jobs, rules=(hostile, "finetune", "evaluate"))
    assert "\x1b" not in lab.stdout("report") and "[red]\\x1b[2J" in lab.stdout(
        "report", env={"COLUMNS": "200"}
    )
    lab.gpuslots("report", "--html", "page.html").succeeds()
    page = lab.work / "page.html"
    assert not re.search(r"https?:|<link|url\(|@import|<script src", page.read_text())
    page.write_text(page.read_text() + PROBE)

    facts = json.loads(html.unescape(chromium(page, width, 900, "--dump-dom").split("FACTS")[1]))
    assert (facts["jobs"], facts["failed"], facts["rows"], facts["patterns"]) == (jobs, failed, 6, 3)
    assert facts["lanes"][:4] == ["GPU 0", "GPU 1", "GPU 2", "GPU 3"] and "Waiting" in facts["lanes"][4]
    assert re.search(r"\[seed=\d+\]: .*ran .*peak", facts["details"])
    rising, falling = facts["sorted"]
    assert rising == sorted(falling) == falling[::-1] and (len(rising), facts["failures"]) == (jobs, failed)
    assert not (facts["invisible"] or facts["overflows"] or facts["injected"])
