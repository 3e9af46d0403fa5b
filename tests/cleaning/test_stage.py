"""The clean stage as users meet it: its rules, its cache and its refusals."""

import sys
from pathlib import Path

import pytest
from py3langid import langid

from tests.cleaning.corpora import clean, document, lengths, save, words
from tests.selection.selecting import jsonl, write
from tests.texts import sample_texts
from tokenmill import Source, TokenmillError, TokenmillWarning
from tokenmill.corpus.cleaning import language, measuring
from tokenmill.flows.job_files import read_job

GERMAN = "Der Hund läuft über die Wiese, und die Kinder spielen mit ihm, bis es am Abend dunkel wird. "
ENGLISH = "The dog runs across the meadow, and the children play with it until it gets dark in the evening. "


def english(seed):
    return f"We went to the market with all of our friends, and that is where we found {' '.join(words(seed, 13))}."


def test_a_new_threshold_reads_no_text(tmp_path, monkeypatch):
    path = save(tmp_path / "a.parquet", [None, document(1), document(1, "x"), "the end of it.", document(2)])
    first = clean(tmp_path, path, quality="fineweb", near_duplicates=True)
    assert first.dropped == {"null": 1, "top_2_gram": 1, "near_duplicate": 1}
    monkeypatch.setattr(measuring, "ShardReader", None)
    thresholds = {"min_doc_words": 3, "short_line_length": 5} | {f"top_{n}_gram": 1 for n in (2, 3, 4)}
    thresholds |= {"min_avg_word_length": 2, "min_num_sentences": 1}
    second = clean(tmp_path, path, quality="fineweb", near_duplicates=0.5, quality_thresholds=thresholds)
    assert second.dropped == {"null": 1, "near_duplicate": 1}
    assert [label.split()[0] for label in second.redone] == ["judge"] and not second.stage["bytes"]


def test_a_new_file_is_the_only_one_that_is_read(tmp_path):
    save(tmp_path / "days" / "monday.parquet", [document(1), document(2)])
    settings = {"quality": "gopher", "near_duplicates": True}
    clean(tmp_path, tmp_path / "days", **settings)
    save(tmp_path / "days" / "tuesday.parquet", [document(2, "x"), document(3)])
    cleaned = clean(tmp_path, tmp_path / "days", **settings)
    assert cleaned.texts() == [document(1), document(2), document(3)]
    assert ["tuesday" in label for label in cleaned.redone] == [True, True, True]


def test_an_interrupted_stage_goes_on_with_the_shards_that_are_left(tmp_path, monkeypatch):
    paths = [save(tmp_path / f"{day}.parquet", [document(day), document(0, "x")]) for day in range(3)]
    real, started = measuring._signatures, []

    def signatures(texts):
        started.append(True)
        if len(started) > 2:
            raise KeyboardInterrupt
        return real(texts)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(measuring, "_signatures", signatures)
        clean(tmp_path, *paths, near_duplicates=True, workers=1)
    cleaned = clean(tmp_path, *paths, near_duplicates=True)
    assert cleaned.texts() == list(map(document, range(3)))
    assert [label.split()[0] for label in cleaned.redone] == ["sign"]


def test_rules_that_drop_most_of_a_source_warn_and_can_be_given_other_stop_words(tmp_path):
    texts = [f"der {' '.join(words(seed, 80))} und" for seed in range(9)] + [document(1)]
    with pytest.warns(TokenmillWarning, match="drop most of 0: 9 of 10 documents, and 9 fail min_stop_words=2"):
        assert clean(tmp_path, texts, quality="gopher").texts() == texts[9:]
    assert clean(tmp_path, texts, quality="gopher", stop_words="der,die,und").texts() == texts[:9]


def test_each_source_has_its_own_rules(tmp_path):
    texts = [document(1), document(2), document(3)[:-1]]
    strict = Source(save(tmp_path / "strict.parquet", texts), quality="fineweb")
    plain = Source(save(tmp_path / "plain.parquet", ["short"]), quality="none")
    assert clean(tmp_path, strict, plain, texts, quality="gopher").texts() == [*texts[:2], "short", *texts]


@pytest.mark.kernel
def test_languages_are_py3langids():
    texts = [*sample_texts()[::6], GERMAN.upper(), "Ko\u0308ln ist scho\u0308n"]
    codes = language.language_codes()
    assert [codes[number] for number in language.identify(texts)] == [langid.classify(text)[0] for text in texts]


def test_the_language_is_that_of_the_whole_document(tmp_path):
    texts = [f"Home | About us | Contact\n{GERMAN}", f"Startseite | Über uns\n{ENGLISH}"]
    cleaned = clean(tmp_path, texts, language="DE,fr")
    assert cleaned.texts() == texts[:1] and cleaned.dropped == {"language": 1}
    assert cleaned.stage["facts"]["sources"][0]["language"]["found"] == {"de": 1, "en": 1}


def test_chinese_includes_its_varieties(tmp_path):
    texts = ["佢哋喺度食緊飯，我唔知佢幾時先至返嚟。", "他们正在吃饭，我不知道他什么时候才回来。", ENGLISH]
    assert clean(tmp_path, texts, language="zh").texts() == texts[:2]
    assert clean(tmp_path, texts, language="yue").texts() == texts[:1]


def test_later_rules_and_stages_see_the_text_that_c4_leaves(tmp_path):
    menu = f"Turn on JavaScript for {' '.join(words(9, 400))}."
    texts = [None, "", f"{menu}\n{document(1)}", "short", document(1), f"{document(2)}\n{menu}"]
    settings = {"decontaminate": iter([menu]), "deduplicate": True, "score": lengths, "keep": "score"}
    with pytest.warns(TokenmillWarning, match="runs again"):
        cleaned = clean(tmp_path, texts, quality="c4", **settings)
    assert cleaned.rows() == [{"text": text, "score": len(text)} for text in (document(1), document(2))]
    assert cleaned.dropped == {"null": 1, "empty": 1, "too_few_sentences": 1, "duplicate": 1}
    assert [row["row"] for row in cleaned.report["provenance"]["sources"][0]["examples"]] == [2, 5]


def test_finewebs_recipe_runs_as_it_is_written_and_on_a_source_with_urls(tmp_path):
    job = read_job(Path(__file__).parents[2] / "deployments/fineweb.yaml")
    recipe = {name: job[name] for name in ("block_domains", "language", "quality", "near_duplicates", "mask")}
    kept = clean(tmp_path, *(Source(**source) for source in job["sources"]), **recipe).texts()
    assert 300 < len(kept) < 412 and any("<IP_ADDRESS>" in text for text in kept)
    pages = jsonl({"text": kept[0], "url": url} for url in ("https://www.spam.example/", "https://example.org/"))
    assert clean(tmp_path, write(tmp_path / "pages.jsonl", pages), **recipe).dropped == {"blocked_domain": 1}


def test_a_row_counts_for_the_first_rule_that_drops_it(tmp_path):
    rows = [(GERMAN, "bad.org"), (GERMAN, "ok.org"), (ENGLISH, "ok.org")]
    rows += [(text, "ok.org") for text in (english(1), english(2)[:-30], english(3), english(3))]
    source = write(tmp_path / "pages.jsonl", jsonl({"text": text, "url": url} for text, url in rows))
    cleaned = clean(
        tmp_path,
        source,
        block_domains=write(tmp_path / "bad.txt", "bad.org"),
        language="en",
        quality="gopher_quality",
        quality_thresholds="min_doc_words=22",
        decontaminate=iter([GERMAN, ENGLISH[:60], english(1)[-91:]]),
        score=lengths,
        code_version=1,
        min_score=len(english(3)),
        deduplicate=True,
    )
    assert cleaned.rows() == [{"text": english(3)}]
    reasons = ["blocked_domain", "language", "gopher_short_doc", "contaminated", "score", "duplicate"]
    assert [cleaned.drops(reason)["examples"][0]["row"] for reason in reasons] == [0, 1, 2, 3, 4, 6]
    assert [(cleaned.drops(of)["limit"], cleaned.drops(of)["examples"][0].get("value")) for of in reasons[:5]] == [
        ("block_domains=bad.txt", None),
        ("language=en", "de"),
        ("min_doc_words=22", 19),
        ("13 words in a row, or a whole field of 8", "source 1 (list_iterator)"),
        (f"min_score={len(english(3))}", len(english(2)) - 30),
    ]


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"near_duplicates": 1.5}, "from 0.3 to 1"),
        ({"near_duplicates": 0.0}, "from 0.3 to 1"),
        ({"near_duplicates": "nan"}, "from 0.3 to 1"),
        ({"quality": "c5"}, "Choose from: gopher, c4, fineweb"),
        ({"quality": "gopher", "quality_thresholds": "min_words=5"}, 'Did you mean "min_doc_words".*max_doc_words'),
        ({"quality": "gopher", "quality_thresholds": "dup_line_frac=30"}, "from 0 to 1"),
        ({"quality": "gopher", "quality_thresholds": "min_doc_words=-1"}, "of 0 or more"),
        ({"quality": "gopher", "quality_thresholds": "max_doc_words=10"}, "min_doc_words .50. is above"),
        ({"quality": "gopher", "quality_thresholds": "line_punct_thr=0.2"}, "no effect.*fineweb"),
        ({"quality_thresholds": "min_doc_words=5"}, "no effect.*gopher"),
        ({"quality": "gopher", "stop_words": "der"}, "needs 2 different stop words"),
        ({"stop_words": "der,die"}, "stop_words has no effect"),
        ({"language": "en,german"}, 'no language "german". Choose from: .* de, '),
        ({"decontaminate": "no/such/evals.jsonl"}, "evals.jsonl"),
        ({"block_domains": "no/such/list.txt"}, "--block-domains: There is no file.*list.txt"),
        ({"min_score": 0.0}, "min_score has no effect without --score"),
        ({"top_score": 0.1}, "top_score has no effect without --score"),
        ({"score_label": "hq"}, "score_label has no effect"),
        ({"score": lengths, "score_label": "hq", "min_score": 1}, "score_label has no effect"),
        ({"score": lengths}, "score has no effect by itself"),
        ({"score": lengths, "min_score": 1, "top_score": 0.1}, "Give one of them"),
        ({"score": lengths, "top_score": 10}, "top_score cannot be 10"),
        ({"score": lengths, "top_score": 0}, "top_score cannot be 0"),
        ({"score": "no-model.bin", "min_score": 1}, "--score: There is no file or folder no-model.bin"),
        ({"mask": "phone"}, "mask cannot be"),
    ],
)
def test_bad_settings_are_refused_before_any_work(tmp_path, workspace, settings, message):
    with pytest.raises(TokenmillError, match=message):
        clean(tmp_path, write(tmp_path / "a.txt", "some text"), **settings)
    assert not list(workspace.rglob("record.json"))


@pytest.mark.parametrize(
    ("module", "extra", "settings"),
    [("py3langid", "language", {"language": "en"}), ("fasttext", "score", {"score": "a.bin", "min_score": 0.5})],
)
def test_a_missing_extra_is_named(tmp_path, monkeypatch, module, extra, settings):
    monkeypatch.setitem(sys.modules, module, None)
    with pytest.raises(TokenmillError, match=rf"pip install '\.\[{extra}\]'"):
        clean(tmp_path, [ENGLISH], **settings)
