import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from tokenizers import Tokenizer, models, pre_tokenizers

from tests.report.small_tokenizers import byte_fallback, byte_level, lowercase_words
from tests.stages import perform, plan_of
from tokenmill.corpus.selection.shard_reader import ShardReader
from tokenmill.output.report import evaluation
from tokenmill.output.report.comparison import provenance, short_names, tokenizer_names, verdict
from tokenmill.output.report.evaluation import sample_documents, spread_shards
from tokenmill.output.report.html_pages import comparison_page
from tokenmill.output.report.tokenizer_measures import Excerpt, TokenizerMeter
from tokenmill.tasks.train import TrainResult
from tokenmill.tokenizer.loading import load_trained


def measured(tokenizer, *texts):
    sample = [Excerpt(text, len(text.encode()), len(text.encode())) for text in texts]
    return TokenizerMeter(load_trained(tokenizer)).judge([sample])["sources"][0]


def pieces(measures):
    return [(piece["text"], piece["tokens"]) for piece in measures["split"]]


def selected(run, folder, sources, **options):
    for name, texts in sources.items():
        (folder / name).write_text("".join(json.dumps({"text": text}) + "\n" for text in texts))
    plan = plan_of(run, [folder / name for name in sources], **options)
    return plan, perform(run, plan, "download", "select", *["split"] * plan.splits)


def assessed(run, plan, results, *tokenizers):
    bases = [load_trained(tokenizer) for tokenizer in tokenizers]
    return (
        perform(run, plan, "evaluate", earlier=[*results.stages, TrainResult(bases, bases[0], [])]).stages[-1].quality
    )


def test_measures_of_a_byte_level_tokenizer():
    measures = measured(byte_level(("a", "b"), ("Ġ", "ab")), "ab ab ਪ", "ab")
    assert pieces(measures) == [("ab", 1), (" ab", 1), (" ", 1), ("ਪ", 3)]
    del measures["split"]
    assert measures == {
        "tokens": 7,
        "bytes_per_token": 11 / 7,
        "tokens_per_word": 7 / 4,
        "unknown_share": 0,
        "byte_fallback_share": 3 / 7,
        "round_trip_share": 1,
        "unused_share": 252 / 258,
        "length_percentiles": {"p50": 1, "p90": 6, "p99": 6},
    }


def test_byte_fallback():
    measures = measured(byte_fallback("ab"), "aé🦙b")
    assert (measures["byte_fallback_share"], measures["unknown_share"], measures["round_trip_share"]) == (6 / 8, 0, 1)
    assert pieces(measures) == [("a", 1), ("é", 2), ("🦙", 4), ("b", 1)]


def test_unknown_tokens_and_lost_text():
    measures = measured(lowercase_words("the", "cat", "dog"), "the cat", "the llama", "The cat")
    assert (measures["unknown_share"], measures["round_trip_share"], measures["unused_share"]) == (1 / 6, 1 / 3, 1 / 3)
    assert pieces(measures) == [("the", 1), (" ", 0), ("llama", 1)]
    assert [piece["unknown"] for piece in measures["split"]] == [False, False, True]


@pytest.mark.parametrize("tokenizer", [byte_level(("Ġ", "Ã")), byte_fallback("ab "), lowercase_words("a")])
def test_a_split_shows_all_its_text_and_tokens(tokenizer):
    judge = TokenizerMeter(load_trained(tokenizer))

    @settings(max_examples=60)
    @given(st.text(st.sampled_from(" \nabAéİਪ🦙\u0301"), min_size=1, max_size=20))
    def check(text):
        measures = judge.judge([[Excerpt(text, 1, 1)]])["sources"][0]
        assert "".join(text for text, _ in pieces(measures)) == text
        assert sum(tokens for _, tokens in pieces(measures)) == measures["tokens"] == len(tokenizer.encode(text))

    check()


def test_a_sample_is_bounded_and_reaches_all_through_the_corpus(run, tmp_path):
    texts = [f"{number} {'ਪ word ' * 20}" for number in range(4000)]
    _, corpus = selected(run, tmp_path, {"a.jsonl": texts}, shard_size="400kB")
    sample = sample_documents(spread_shards(corpus.corpus.training, 40_000), 40_000)
    assert 38_000 < sum(excerpt.size for excerpt in sample) < 42_000
    assert {excerpt.text for excerpt in sample} < set(texts)
    assert {int(excerpt.text.split()[0]) // 500 for excerpt in sample} == set(range(8))


def test_long_documents_are_cut_and_their_lengths_estimated(run, tmp_path):
    job, corpus = selected(run, tmp_path, {"a.jsonl": ["ਪ" * 100_000] * 5})
    result = assessed(run, job, corpus, byte_level())
    assert result["overall"]["documents"] == 5 and result["overall"]["bytes"] < 15_000
    assert result["tokenizers"][0]["overall"]["length_percentiles"]["p50"] == 300_000


def test_only_held_out_text_is_called_held_out(run, tmp_path):
    texts = [f"document {number}" for number in range(400)]
    job, corpus = selected(run, tmp_path, {"a.jsonl": texts}, validation=0.2)
    result = assessed(run, job, corpus, byte_level())
    held = [
        text for shard in corpus.corpus.splits["validation"] for b in ShardReader(shard) for text in b[0].to_pylist()
    ]
    assert result["overall"] == {"documents": len(held), "bytes": sum(map(len, held))}
    assert "held-out text" in provenance(result)
    for validation in (0, 1e-9):
        job, corpus = selected(run, tmp_path, {"a.jsonl": texts}, validation=validation)
        result = assessed(run, job, corpus, byte_level())
        assert result["overall"]["documents"] == 400 and "training text" in provenance(result)


def test_each_source_and_size_reaches_the_page(run, tmp_path):
    job, corpus = selected(run, tmp_path, {"a.jsonl": ["abab"], "c.jsonl": ["cccc"]})
    result = assessed(run, job, corpus, byte_level(), byte_level(("a", "b")))
    assert [[source["bytes_per_token"] for source in t["sources"]] for t in result["tokenizers"]] == [[1, 1], [2, 1]]
    assert [source["name"][-7:] for source in result["sources"]] == ["a.jsonl", "c.jsonl"]
    assert "(257) needs 25.0% fewer tokens than" in verdict(result)
    page = comparison_page(result)
    assert "Compression against size" in page and page.count("<circle") == 6


def test_short_names_still_tell_tokenizers_apart():
    names = ["openai-community/gpt2", "a/model", "b/model", "out/tokenizer"]
    assert short_names({"tokenizers": [{"name": name} for name in names]}) == ["gpt2", *names[1:]]


@pytest.mark.parametrize("ending", ["", "/tokenizer", "-with-a-long-ending-that-they-share/tokenizer.json"])
def test_long_names_keep_what_differs(ending):
    names = [f"/experiments/{'long' * 12}/x/2026-12-26-{model}-baseline{ending}" for model in ("llama3", "gpt2")]
    result = {"tokenizers": [{"name": name, "vocab_size": 9} for name in names]}
    for first, second in (short_names(result), tokenizer_names(result)):
        assert "llama3" in first and "gpt2" in second and len(first) <= 36


def test_a_winner_that_changes_the_text_is_flagged(run, tmp_path):
    result = assessed(run, *selected(run, tmp_path, {"a.jsonl": ["It IS"]}), lowercase_words("it", "is"), byte_level())
    assert "fewer tokens" in verdict(result) and "But it is lossy: 0% of the documents" in verdict(result)
    assert 'class="best"' not in comparison_page(result)


def test_many_sources_are_judged_as_one(run, tmp_path):
    job, corpus = selected(run, tmp_path, {f"{number}.jsonl": ["some text"] for number in range(12)})
    [source] = assessed(run, job, corpus, byte_level())["sources"]
    assert (source["name"], source["documents"]) == ("All 12 sources", 12)


def test_losing_text_does_not_win(run, tmp_path):
    job, corpus = selected(run, tmp_path, {"a.jsonl": ["words it does not know"]})
    assert "(256) has under 1% unknown" in verdict(assessed(run, job, corpus, lowercase_words("it"), byte_level()))


def test_an_unchanged_rerun_measures_nothing(run, tmp_path, monkeypatch):
    job, corpus = selected(run, tmp_path, {"a.jsonl": ["abab"]})
    first = assessed(run, job, corpus, byte_level())
    with monkeypatch.context() as patch:
        patch.setattr(evaluation, "sample_documents", None)
        assert assessed(run, job, corpus, byte_level()) == first
    assert assessed(run, job, corpus, byte_level(("a", "b"))) != first
    assert assessed(run, *selected(run, tmp_path, {"a.jsonl": ["edited"]}), byte_level()) != first


def test_a_tokenizer_that_cannot_encode_does_not_fail_the_run(run, tmp_path):
    tokenizer = Tokenizer(models.WordLevel({"a": 0}, "missing"))
    tokenizer.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    assert assessed(run, *selected(run, tmp_path, {"a.jsonl": ["a b"]}), tokenizer) is None
    assert "cannot encode" in run.log.warnings[0]
