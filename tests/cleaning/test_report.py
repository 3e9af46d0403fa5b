"""What the report and `show` say of cleaning."""

import json
import re

import pytest

from tests.cleaning.corpora import clean, document, words
from tokenmill.cli.main import main
from tokenmill.output.report import cleaning_section
from tokenmill.output.report.summary import NO_ADVICE

MARKUP = "<script>alert(1)</script>"


@pytest.fixture
def cleaned(tmp_path):
    short = [f"the {' '.join(words(seed, 40))} of it" for seed in range(1000, 1120)]
    copies = [f"{MARKUP} {document(500, ending)}" for ending in ("a", "b", "c")]
    texts = [None, *map(document, range(200)), *short, *copies, document(0)]
    return clean(tmp_path, texts, quality="gopher", near_duplicates=True, deduplicate=True)


def test_the_funnel_leads_from_the_rows_read_to_the_rows_kept(cleaned):
    assert cleaning_section.funnel(cleaned.report) == [
        ("rows read", 0, 325, ""),
        ("null", 1, 324, ""),
        ("gopher_short_doc", 120, 204, "min_doc_words=50"),
        ("duplicate", 1, 203, ""),
        ("near_duplicate", 2, 201, "near_duplicates=0.72"),
        ("rows kept", 0, 201, ""),
    ]


def test_each_example_has_its_measured_value(cleaned):
    assert [row["value"] for row in cleaned.drops("gopher_short_doc")["examples"]] == [43] * 3
    assert all(0.9 < row["value"] <= 1 for row in cleaned.drops("near_duplicate")["examples"])


@pytest.mark.parametrize("settings", [{"deduplicate": True}, {"min_characters": 5}])
def test_a_run_that_dropped_most_rows_has_advice(tmp_path, settings):
    page = (clean(tmp_path, ["tea"] * 9 + ["coffee"], **settings).out / "report.html").read_text()
    assert "Most rows of 0 were dropped" in page and NO_ADVICE not in page


def test_each_signal_has_a_histogram_of_all_documents_and_its_thresholds(cleaned):
    signals = {signal["name"]: signal for signal in cleaned.stage["facts"]["sources"][0]["quality"]["signals"]}
    assert {sum(signal["counts"]) for signal in signals.values()} == {324}
    assert [(rule["limit"], rule["failing"]) for rule in signals["words"]["rules"]] == [(50, 120), (100_000, 0)]
    page = (cleaned.out / "report.html").read_text()
    assert page.count("How many documents have each value of") == len(signals) == 21
    assert re.search(r"120 fail <code>min_doc_words", page)


def test_the_largest_cluster_is_shown_as_text(cleaned):
    assert [(cluster["row"], cluster["copies"]) for cluster in cleaning_section.clusters(cleaned.report)] == [
        (321, 2),
        (1, 1),
    ]
    page = (cleaned.out / "report.html").read_text()
    assert MARKUP not in page and "&lt;script&gt;" in page.partition("The largest clusters")[2]


def test_a_rule_that_does_nearly_all_the_dropping_gets_advice(cleaned):
    (advice,) = (advice for advice in cleaned.report["advice"] if advice["kind"] == "one_rule_dominates")
    assert "37% of its documents fail min_doc_words=50" in advice["finding"]
    assert "--dropped gopher_short_doc" in advice["remedy"]


def test_show_finds_the_rows_of_each_reason_and_a_near_copys_original(cleaned, capsys):
    shown = {}
    for reason in cleaned.dropped:
        main(["show", str(cleaned.out), "--dropped", reason, "--json"])
        shown[reason] = [json.loads(line) for line in capsys.readouterr().out.splitlines()]
    assert shown["gopher_short_doc"][0]["row"] == 201
    assert [(row["row"], row["duplicate_of"]["row"]) for row in shown["near_duplicate"]] == [(322, 321), (323, 321)]
    assert [(row["row"], row["duplicate_of"]["row"]) for row in shown["duplicate"]] == [(324, 1)]
