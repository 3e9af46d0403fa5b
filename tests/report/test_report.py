import base64
import json
import re
import subprocess
import sys
from xml.etree import ElementTree

import pytest
from markdown_it import MarkdownIt
from rich.console import Console

from tests.report.logs import HOSTILE, healthy, hostile_report, make_log, report_of, task
from tokenmill.job import make_job
from tokenmill.output.report.html_pages import run_page
from tokenmill.output.report.markdown import artifacts
from tokenmill.output.report.report_json import build_report, report_outputs
from tokenmill.output.report.schema import stage_named
from tokenmill.output.report.terminal import print_report
from tokenmill.units import MB
from tokenmill.wording import format_seconds, format_share


def printed(report, **options):
    console = Console(**options)
    with console.capture() as capture:
        print_report(report, console)
    return capture.get()


def test_a_stage_counts_only_this_runs_work():
    tasks = [task(2, 100 * MB, read=0.25, write=0.5), task(2, 300 * MB, cpu=0.5), task(500, 900 * MB, cached=True)]
    report = report_of({"count": tasks, "train": [task(6, 32768)]})
    count, train = report["stages"]
    expected = {
        "tasks": 3,
        "cached": 1,
        "bytes": 400 * MB,
        "rows": 400_000,
        "wall_seconds": 2,
        "share": 0.25,
        "cpu_seconds": 3,
        "cores_used": 1.5,
        "bytes_per_second": 200 * MB,
        "read_seconds": 0.7,
        "compute_seconds": 2.1,
        "write_seconds": 1.2,
    }
    assert {name: count[name] for name in expected} == pytest.approx(expected, rel=0.1)
    assert [(entry["wall_seconds"], entry["bytes"]) for entry in count["task_list"]] == [(2, 100 * MB), (2, 300 * MB)]
    assert count["stragglers"] == []
    assert (report["format_version"], report["slowest_stage"], train["bytes"]) == (1, "train", 0)


def test_the_cpu_time_of_other_processes_counts():
    log = make_log({"count": [task(2), task(2)]})
    log.stages["count"].cpu_seconds = 0.1
    assert json.loads(report_outputs(build_report(log, make_job({})))["report.json"])["cpu_seconds"] == 4


def test_stragglers():
    report = report_of(
        {"count": [task(1), task(1.2), task(9, label="late"), task(1)], "merge": [task(0.01), task(0.5)]}
    )
    assert [[entry["label"] for entry in stage["stragglers"]] for stage in report["stages"]] == [["late"], []]
    assert "Unusually slow tasks: in count: late (9.00 s)" in printed(report)


def test_full_shards_do_not_straggle_behind_a_small_validation_split():
    tasks = [*(task(5) for _ in range(4)), *(task(0.1, MB) for _ in range(4))]
    assert stage_named(report_of({"tokenize": tasks}), "tokenize")["stragglers"] == []


def test_time_spent_compiling_is_told_apart_from_training():
    page = run_page(report_of(healthy(), facts={"train": {"compile_seconds": 1}}))
    assert page.count("1.00 s of train went to compiling") == 1


def test_a_busy_machine_is_noted():
    assert "75% of their time waiting for a core" in printed(report_of({"count": [task(4, cpu=0.25, queued=0.75)]}))
    assert "Machine" not in printed(report_of({"count": [task(40, cpu=0.9, queued=0.1)]}))


def test_ten_thousand_tasks_make_a_small_report():
    tasks = [task(1, label=f"part-{number}") for number in range(9999)] + [task(5, label="the slowest")]
    files = [{"name": f"{number}.gz", "bytes": 1, "seconds": 1} for number in range(10_000)]
    log = make_log({"select": tasks}, facts={"select": {"unsplittable": files}})
    log.warnings += [f"warning {number}" for number in range(10_000)]
    outputs = report_outputs(build_report(log, make_job({"sources": [file["name"] for file in files]})))
    assert all(len(content) < 60_000 and b"the slowest" in content for content in outputs.values())
    report = json.loads(outputs["report.json"])
    activity = stage_named(report, "select")["activity"]
    assert sum(activity["running"]) * activity["step_seconds"] == pytest.approx(10_004, rel=0.01)
    assert max(activity["running"]) == 4
    assert report["warnings"][-1] == "And 9,950 more."


def test_secrets_stay_out():
    sources = ["https://me:hunter2@127.0.0.1/a.jsonl", "https://127.0.0.1/b.jsonl?X-Amz-Signature=hunter2"]
    job = make_job({"sources": sources, "dask": "tls://me:hunter2@127.0.0.1:8786"})
    for content in report_outputs(build_report(make_log(healthy()), job)).values():
        assert b"hunter2" not in content and b"127.0.0.1/b.jsonl" in content


@pytest.mark.parametrize("stages", [{}, {"download": []}, {"count": [task(0, 0)]}, {"count": [task(400_000)]}])
def test_odd_runs_render_everywhere(stages):
    report = report_of(stages)
    for text in (printed(report), run_page(report), artifacts(report)["tokenmill-stages"]):
        assert "total" in text and not re.search(r"\b(nan|inf|None)\b", text)


def test_the_closing_table_fits_80_columns_and_tells_the_run():
    facts = {
        "select": {"rows": {"read": 1200, "kept": 1000, "dropped": {"empty": 150, "too_short": 50, "null": 0}}},
        "count": {"tier": 1, "splitter": "gpt2"},
    }
    text = printed(report_of(healthy(train=[task(4000)]), facts=facts), width=80)
    lines = text.splitlines()
    assert max(map(len, lines)) <= 80 and "…" not in text
    assert "count 0.81 s <1% 8 0 988 4.0 10% 80% 10% 500.0 MB" in [" ".join(line.split()) for line in lines]
    assert "The slowest stage was train: 1 h 06 min" in text
    assert "1,200 read = 1,000 kept + 200 dropped (150 empty, 50 too_short)" in text
    assert "by compiled code" in text


def test_a_cached_run_says_so():
    assert "Everything was cached." in printed(report_of({"download": [], "count": [task(cached=True)]}))


def test_text_stays_text_in_the_terminal():
    report = hostile_report(HOSTILE + "\x1b]0;title\x07\x9b2J\r\u202e\udcff")
    text = printed(report, width=500, force_terminal=True)
    assert HOSTILE + r"\x1b]0;title\x07\x9b2J\r\u202e\udcff" in text
    assert re.sub(r"\x1b\[[\d;]*m|\n", "", text).isprintable()


def test_text_stays_text_in_artifacts():
    hostile = f"{HOSTILE}\n# title ~~s~~ _i_ <https://127.0.0.1/>"
    pages = artifacts(hostile_report(hostile))
    parser = MarkdownIt("commonmark").enable(["table", "strikethrough"])
    for key in ("tokenmill-stages", "tokenmill-advice"):
        inline = [child for token in parser.parse(pages[key]) for child in token.children or ()]
        assert {child.type for child in inline} == {"text", "strong_open", "strong_close"}
        assert any(hostile.replace("\n", r"\n") in child.content for child in inline)
    assert parser.render(pages["tokenmill-stages"]).count("<tr>") == 2 * 8
    svg = ElementTree.fromstring(base64.b64decode(re.search(r"base64,(\S+)\)", pages["tokenmill-timeline"])[1]))
    assert {element.tag.partition("}")[2] for element in svg.iter()} == {"svg", "g", "rect", "line", "text", "title"}
    assert any(HOSTILE[:90] in (element.text or "") for element in svg.iter())


def test_figures_do_not_round_into_a_lie():
    assert [format_share(share, 1) for share in (0, 1e-6, 0.256, 0.99999, 1)] == [
        "0%",
        "<0.1%",
        "25.6%",
        ">99.9%",
        "100%",
    ]
    assert [format_seconds(s) for s in (9.999, 59.99, 3599.9)] == ["10.0 s", "1 min 00 s", "1 h 00 min"]


def test_the_functions_report_without_heavy_imports():
    code = "import sys, tokenmill.output.report.report_json, tokenmill.core.progress.displays; print(*sys.modules)"
    modules = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout.split()
    assert not {"rich", "numpy", "pyarrow", "tokenizers", "prefect"} & set(modules)
