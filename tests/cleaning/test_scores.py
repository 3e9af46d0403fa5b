"""Scoring documents with a fastText model or a function, and keeping the best."""

# ruff: noqa: F811

import random
import re
import subprocess

import fasttext
import numpy as np
import psutil
import pytest

from tests.cleaning.corpora import clean, document, lengths, save
from tests.selection.selecting import jsonl, write
from tests.sources.mock_hub import hub  # noqa: F401
from tests.sources.web import local_only, web  # noqa: F401
from tests.texts import sample_texts
from tokenmill import Source, TokenmillError, TokenmillWarning

TEXTS = [text[:600] for text in sample_texts()[:200]]
CACHED = {"code_version": 1}


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    folder = tmp_path_factory.mktemp("models")
    lines = (f"__label__{'hq' if at % 2 else 'lq'} {' '.join(text.split())}\n" for at, text in enumerate(TEXTS))
    path = str(write(folder / "train.txt", "".join(lines)))
    settings = {"dim": 8, "wordNgrams": 2, "bucket": 500, "lr": 1.0, "thread": 1, "verbose": 0}
    fasttext.train_supervised(path, **settings).save_model(str(folder / "softmax.bin"))
    model = fasttext.train_supervised(path, loss="hs", minn=2, maxn=3, **settings)
    model.quantize(qnorm=True, cutoff=300, dsub=4)
    model.save_model(str(folder / "small.ftz"))
    fasttext.train_unsupervised(path, dim=2, bucket=10, epoch=1, thread=1, verbose=0).save_model(
        str(folder / "words.bin")
    )
    return folder


def predicted(path, texts):
    model = fasttext.load_model(str(path))
    found = (model.predict(text.replace("\n", " "), k=-1) for text in texts)
    return [dict(zip(*pair, strict=True)).get("__label__hq", 0) for pair in found]


def as_number(texts):
    return [float(text.split()[0]) for text in texts]


@pytest.mark.parametrize("name", ["softmax.bin", "small.ftz"])
def test_a_models_scores_are_those_of_its_own_predict(tmp_path, models, name):
    texts = [*TEXTS, "two\r\nlines\n", " ", "\0"]
    scores = predicted(models / name, texts)
    least = sorted(scores)[70]
    cleaned = clean(tmp_path, texts, score=models / name, score_label="hq", min_score=least, keep="score")
    assert cleaned.rows() == [{"text": t, "score": s} for t, s in zip(texts, scores, strict=True) if s >= least]
    assert 0 < cleaned.dropped["score"] <= 70


def test_a_model_is_loaded_once_and_a_new_limit_reads_no_text(tmp_path, models, monkeypatch):
    started, start = [], subprocess.Popen
    monkeypatch.setattr(
        subprocess, "Popen", lambda *given, **named: started.append(start(*given, **named)) or started[-1]
    )
    paths = [save(tmp_path / f"{at}.parquet", TEXTS[at::4]) for at in range(4)]
    settings = {"score": models / "softmax.bin", "score_label": "__label__hq", "keep": "score", "workers": 2}
    clean(tmp_path, *paths, min_score=0.5, **settings)
    assert len(started) == 1 and not psutil.pid_exists(started[0].pid)
    for limit in ({"min_score": 0.1}, {"top_score": 0.2}):
        cleaned = clean(tmp_path, *paths, **limit, **settings)
        assert len(started) == 1 and not cleaned.stage["bytes"]
    assert len(cleaned.texts()) == 40


def test_a_model_comes_from_the_hub(tmp_path, models, hub, monkeypatch):
    def as_data_set(handler, answer=hub.answer):
        handler.path = re.sub("^(/api)?(/models)?/(?=lab/)", r"\1/datasets/", handler.path)
        answer(handler)

    monkeypatch.setattr(hub, "answer", as_data_set)
    files = {name: (models / name).read_bytes() for name in ("softmax.bin", "small.ftz")}
    hub.push("lab/one", {"README.md": b"A card", "small.ftz": files["small.ftz"]})
    hub.push("lab/two", files)
    for model in ("lab/one", "lab/two/small.ftz"):
        cleaned = clean(tmp_path, TEXTS, score=model, score_label="hq", keep="score")
        assert [row["score"] for row in cleaned.rows()] == predicted(models / "small.ftz", TEXTS)
    for model, message in {"lab/two": "several models.*like lab/two/", "lab/none": "the Hub does not give it"}.items():
        with pytest.raises(TokenmillError, match=message):
            clean(tmp_path, TEXTS, score=model, score_label="hq", keep="score")


def test_a_model_that_is_saved_again_is_never_stale(tmp_path, models):
    for name in ("softmax.bin", "small.ftz"):
        (tmp_path / "model.bin").write_bytes((models / name).read_bytes())
        cleaned = clean(tmp_path, TEXTS, score=tmp_path / "model.bin", score_label="hq", keep="score")
        assert [row["score"] for row in cleaned.rows()] == predicted(models / name, TEXTS)


@pytest.mark.parametrize(
    ("name", "kept", "label", "message"),
    [
        ("softmax.bin", 1, "good", 'has no label "good". Give --score-label one of: (hq, lq|lq, hq)'),
        ("softmax.bin", 1, None, "Say which label"),
        ("words.bin", 1, "hq", "is no classifier"),
        ("train.txt", 1, "hq", "is not a fastText model"),
        ("softmax.bin", 0, "hq", "is not a fastText model"),
        *((name, kept, "hq", "is cut short") for name in ("softmax.bin", "small.ftz") for kept in (0.01, 0.5, 0.9999)),
    ],
)
def test_a_model_that_cannot_score_is_refused_before_any_work(tmp_path, workspace, models, name, kept, label, message):
    content = (models / name).read_bytes()
    (tmp_path / "model.bin").write_bytes(content[: int(kept * len(content))])
    with pytest.raises(TokenmillError, match=message):
        clean(tmp_path, TEXTS, score=tmp_path / "model.bin", score_label=label, min_score=0.5)
    assert not list(workspace.rglob("record.json"))


def test_a_model_that_does_not_fit_the_memory_is_refused(tmp_path):
    with open(tmp_path / "model.bin", "wb") as file:
        file.truncate(10**9)
    with pytest.raises(TokenmillError, match="Raise --memory"):
        clean(tmp_path, TEXTS, score=tmp_path / "model.bin", score_label="hq", min_score=0.5, memory="1GB")


def test_only_the_rows_that_the_cheaper_rules_kept_are_scored(tmp_path):
    seen = []

    def noting(texts):
        seen.extend(texts)
        return np.array(lengths(texts), np.float32)

    texts = [document(1), "short", None, document(2, "longer"), document(3), document(4)]
    cleaned = clean(
        tmp_path, texts, quality="gopher", decontaminate=iter(texts[4:5]), score=noting, top_score=0.3, **CACHED
    )
    assert seen == [texts[0], texts[3], texts[5]] and cleaned.texts() == [texts[3]]


def test_a_function_without_a_code_version_runs_again(tmp_path):
    script = write(
        tmp_path / "edu.py", "def score(texts):\n    return [open(__file__ + '.txt').read() in t for t in texts]"
    )
    for wanted in ("tea", "jam"):
        write(tmp_path / "edu.py.txt", wanted)
        with pytest.warns(TokenmillWarning, match="edu.py:score runs again"):
            assert clean(tmp_path, ["tea", "jam"], score=f"{script}:score", min_score=1).texts() == [wanted]


@pytest.mark.parametrize("share", [0.0001, 0.1, 0.37, 0.5, 0.9, 1])
def test_the_best_share_is_exact_over_a_source_and_the_first_of_equals_stay(tmp_path, share):
    draw = random.Random(1)
    values = [-1e300, -2.5, -0.0, 0.0, 5e-324, 1.0, float(np.nextafter(1, 2)), 1e300]
    scores = [draw.choice(values) if draw.random() < 0.7 else draw.gauss() for _ in range(900)]
    texts = [f"{score!r} number {at}" for at, score in enumerate(scores)]
    best = sorted(sorted(range(900), key=lambda at: -scores[at])[: max(round(share * 900), 1)])
    for at in range(3):
        write(tmp_path / "parts" / f"{at}.jsonl", jsonl({"text": text} for text in texts[300 * at : 300 * at + 300]))
    for shard_size in ("128MB", "4kB"):
        cleaned = clean(tmp_path, tmp_path / "parts", score=as_number, top_score=share, shard_size=shard_size, **CACHED)
        assert cleaned.texts() == [texts[at] for at in best]


@pytest.mark.parametrize("texts", [["0", "0"], ["1e18", "1e18"], ["1.0000000000000002", "1"]])
def test_scores_that_hardly_differ_are_ranked_and_drawn(tmp_path, texts):
    assert clean(tmp_path, texts, score=as_number, top_score=0.5, **CACHED).texts() == texts[:1]


def test_each_source_has_its_own_best_share_and_one_without_a_scorer_has_no_scores(tmp_path):
    plain = Source(save(tmp_path / "plain.parquet", ["words"]), score="none")
    cleaned = clean(tmp_path, ["1", "2"], ["8", "9"], plain, score=as_number, top_score=0.5, keep="score", **CACHED)
    assert cleaned.rows() == [{"text": "2", "score": 2}, {"text": "9", "score": 9}, {"text": "words", "score": None}]


def test_the_report_has_the_histogram_of_the_scores(tmp_path):
    cleaned = clean(tmp_path, [str(number / 100) for number in range(100)], score=as_number, top_score=0.1, **CACHED)
    score = cleaned.facts("clean")["sources"][0]["score"]
    assert (sum(score["counts"]), score["edges"][0], score["edges"][-1], score["least"]) == (100, 0, 0.99, 0.9)
    page = (cleaned.out / "report.html").read_text()
    assert "How many documents have each value of: score" in page and "top_score=0.1, from 0.9" in page


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda texts: [1.0], "it gave 1 numbers for 2 texts"),
        (lambda texts: 1.0, "must take a list of texts"),
        (lambda texts: [{"score": 1}] * 2, "one number for each"),
        (lambda texts: [1 / 0], r"ZeroDivisionError.*test_scores\.py, line"),
        (lambda texts: [1, None], r"0\.parquet, row 2 .* gave no finite number"),
    ],
)
def test_a_function_that_gives_no_scores_stops_the_run(tmp_path, function, message):
    with pytest.raises(TokenmillError, match=message):
        clean(tmp_path, ["one", None, "two"], score=function, min_score=0, **CACHED)
