"""The clean stage as users meet it: its rules, its cache and its refusals."""

import sys

import pytest
from py3langid import langid

from tests.cleaning.corpora import HAN, clean, document, save, words
from tests.selection.selecting import jsonl, write
from tests.stages import perform, plan_of
from tests.texts import sample_texts
from tokenmill import Source, TokenmillError, TokenmillWarning
from tokenmill.cleaning import language, measuring

GERMAN = "Der Hund läuft über die Wiese, und die Kinder spielen mit ihm, bis es am Abend dunkel wird. "
ENGLISH = "The dog runs across the meadow, and the children play with it until it gets dark in the evening. "


def test_a_new_threshold_reads_no_text(tmp_path, monkeypatch):
    path = save(tmp_path / "a.parquet", [None, document(1), document(1, "x"), "the end of it.", document(2)])
    first = clean(tmp_path, path, quality="fineweb", near_duplicates=True)
    assert first.dropped == {"null": 1, "top_2_gram": 1, "near_duplicate": 1}
    monkeypatch.setattr(measuring, "ShardReader", None)
    thresholds = {"min_doc_words": 3, "short_line_length": 5} | {f"top_{n}_gram": 1 for n in (2, 3, 4)}
    thresholds["min_avg_word_length"] = 2
    second = clean(tmp_path, path, quality="fineweb", near_duplicates=0.5, quality_thresholds=thresholds)
    assert second.dropped == {"null": 1, "near_duplicate": 1}
    assert [label.split()[0] for label in second.redone] == ["copies", "judge"] and not second.stage["bytes"]


def test_a_new_file_is_the_only_one_that_is_read(tmp_path):
    save(tmp_path / "days" / "monday.parquet", [document(1), document(2)])
    settings = {"quality": "gopher", "near_duplicates": True}
    clean(tmp_path, tmp_path / "days", **settings)
    save(tmp_path / "days" / "tuesday.parquet", [document(2, "x"), document(3)])
    cleaned = clean(tmp_path, tmp_path / "days", **settings)
    assert cleaned.texts() == [document(1), document(2), document(3)]
    assert ["tuesday" in label for label in cleaned.redone] == [False, True, True, True]


def test_an_interrupted_stage_goes_on_with_the_shards_that_are_left(tmp_path, monkeypatch):
    paths = [save(tmp_path / f"{day}.parquet", [document(day), document(0, "x")]) for day in range(3)]
    real, started = measuring._signatures, []

    def signatures():
        started.append(True)
        if len(started) > 2:
            raise KeyboardInterrupt
        return real()

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(measuring, "_signatures", signatures)
        clean(tmp_path, *paths, near_duplicates=True, workers=1)
    cleaned = clean(tmp_path, *paths, near_duplicates=True)
    assert cleaned.texts() == list(map(document, range(3)))
    assert [label.split()[0] for label in cleaned.redone] == ["copies", "sign"]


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


def test_benchmarks_drop_what_shares_thirteen_words(tmp_path):
    question, answer, chinese = words(101, 30), words(102, 20), "".join(words(103, 30, HAN))
    rows = [{"id": "q1", "question": " ".join(question), "choices": ["no", " ".join(answer)]}, {"question": "Why?"}]
    quiz = write(tmp_path / "evals" / "quiz.jsonl", jsonl(rows))
    lines = write(tmp_path / "evals" / "lines.txt", f"{' '.join(answer)}\n{chinese}\n")
    texts = [
        document(1, " ".join(question[5:17])),
        document(2, ", ".join(question[5:18]).upper()),
        document(3, " ".join(answer[:13])),
        f"前言{chinese[3:20]}。",
    ]
    with pytest.warns(TokenmillWarning, match="shorter than 13 words.*quiz.jsonl: 1 of 2"):
        cleaned = clean(tmp_path, texts, decontaminate=tmp_path / "evals")
    assert cleaned.texts() == texts[:1] and cleaned.dropped == {"contaminated": 3}
    assert cleaned.stage["facts"]["benchmarks"] == {
        str(lines): {"items": 2, "short_items": 0, "hits": 2},
        str(quiz): {"items": 2, "short_items": 1, "hits": 2},
    }


@pytest.mark.kernel
def test_an_iterator_is_a_benchmark_for_every_source(tmp_path):
    texts = [document(1), document(2)]
    assert clean(tmp_path, texts, texts, decontaminate=iter(texts[:1])).texts() == [document(2)] * 2


def test_a_chat_is_judged_by_its_texts(run, tmp_path):
    item = words(1, 13)
    chats = [
        [{"role": "user", "content": "\n".join(said)}, {"role": "assistant", "content": "Yes"}]
        for said in (item, item[1:])
    ]
    source = write(tmp_path / "chats.jsonl", jsonl({"messages": chat} for chat in chats))
    plan = plan_of(run, source, chat="messages", decontaminate=iter([" ".join(item)]))
    assert perform(run, plan, "download", "select", "clean").corpus.splits["train"][0].rows == 1


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"near_duplicates": 1.5}, "from 0.3 to 1"),
        ({"near_duplicates": 0.0}, "from 0.3 to 1"),
        ({"near_duplicates": "nan"}, "from 0.3 to 1"),
        ({"quality": "c4"}, "Choose from: gopher, fineweb"),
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
    ],
)
def test_bad_settings_are_refused_before_any_work(tmp_path, workspace, settings, message):
    with pytest.raises(TokenmillError, match=message):
        clean(tmp_path, write(tmp_path / "a.txt", "some text"), **settings)
    assert not list(workspace.rglob("record.json"))


def test_a_missing_extra_is_named(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "py3langid", None)
    with pytest.raises(TokenmillError, match=r"pip install 'tokenmill\[language\]'"):
        clean(tmp_path, [ENGLISH], language="en")
