import json
from collections import Counter

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import AutoTokenizer

import tokenmill
from tests.texts import shuffled_awkward_texts
from tests.training.texts import AWKWARD, ENGLISH, HELD_OUT, ROWS, TRAINING, ids_of, spec_of, write_texts
from tokenmill import TokenmillError, TokenmillWarning
from tokenmill.learning.counting.table import WordTable
from tokenmill.learning.pruning.choosing import count_tokens, prune_vocabulary
from tokenmill.tokenizer.loading import load_trained
from tokenmill.tokenizer.merge_trees import find_builds

pytestmark = pytest.mark.filterwarnings("ignore:The base cuts combining marks")

TEMPLATE = "{% for message in messages %}<|tool|>{{ message.content }}{% endfor %}"
KINDS = ["gpt2", "llama3", "gemma", "bert", "t5", "suffix", "unigram-bytes"]


@pytest.fixture(scope="module")
def large(bases, tmp_path_factory):
    """Tokenizers of 4,002 tokens for ten languages, with a chat template and tokens added after training."""
    workspace, trained = tmp_path_factory.mktemp("workspace"), {}

    def of(kind):
        if kind not in trained:
            like = bases.get(kind, kind)
            tokenizer = tokenmill.train(iter(TRAINING), like=like, vocab_size=4000, workspace=workspace)
            tokenizer.add_tokens(["<plain>"])
            tokenizer.add_special_tokens({"extra_special_tokens": ["<|tool|>"]}, replace_extra_special_tokens=False)
            tokenizer.chat_template = TEMPLATE
            trained[kind] = tokenizer
        return trained[kind]

    return of


def decoded(tokenizer, texts):
    return tokenizer.backend_tokenizer.decode_batch(ids_of(tokenizer, texts), skip_special_tokens=False)


@pytest.mark.parametrize("kind", KINDS)
def test_a_pruned_tokenizer_is_whole(large, kind, english, tmp_path):
    old, size = large(kind), 3200 if kind in ("bert", "t5", "suffix") else 1700
    returned = tokenmill.prune(english, old, vocab_size=size, out=tmp_path)
    new = AutoTokenizer.from_pretrained(tmp_path / "tokenizer")
    assert sorted(new.get_vocab().values()) == list(range(size)) and new.get_vocab() == returned.get_vocab()
    assert new.get_added_vocab().keys() == old.get_added_vocab().keys()
    assert (new.chat_template, new.special_tokens_map) == (TEMPLATE, old.special_tokens_map)

    new_ids = json.loads((tmp_path / "tokenizer" / "id_map.json").read_text())["old_to_new"]
    assert {token: new_ids[i] for token, i in old.get_vocab().items() if new_ids[i] is not None} == new.get_vocab()
    words = sorted({f"{word} <plain>" for text in HELD_OUT[::3] for word in text.split()})
    mapped = [[new_ids[i] for i in ids] for ids in old(words)["input_ids"]]
    unchanged = [(ids, now) for ids, now in zip(mapped, new(words)["input_ids"], strict=True) if None not in ids]
    assert len(unchanged) > 200 and all(ids == now for ids, now in unchanged)

    texts = [*HELD_OUT[::3], *AWKWARD, *shuffled_awkward_texts(300)]
    if kind in ("gpt2", "llama3", "gemma"):
        assert decoded(new, texts) == decoded(old, texts)
    for before, after in zip(ids_of(old, texts), ids_of(new, texts), strict=True):
        assert old.unk_token_id in before or new.unk_token_id not in after
    assert sum(map(len, ids_of(new, ENGLISH))) < 1.05 * sum(map(len, ids_of(old, ENGLISH)))

    if kind in ("gpt2", "llama3", "gemma", "t5"):
        model = spec_of(new)["model"]
        bare = Tokenizer.from_str(json.dumps({"model": model | {"ignore_merges": False}}))
        learned = [t for t in new.get_vocab().keys() - new.get_added_vocab().keys() if not t.startswith("<0x")]
        assert [row.tokens for row in bare.encode_batch(learned)] == [[token] for token in learned]


def bpe_of(merges, more=(), **options):
    tokens = dict.fromkeys(["a", "b", "c", *(left + right for left, right in merges), *more])
    return Tokenizer(models.BPE({token: number for number, token in enumerate(tokens)}, merges, **options))


@st.composite
def odd_merges(draw):
    """In any order, with several ways to one token, and with tokens that cannot be reached."""
    tokens, merges = ["a", "b", "c"], []
    for _ in range(draw(st.integers(1, 14))):
        pair = draw(st.sampled_from(tokens)), draw(st.sampled_from(tokens))
        if pair not in merges and len("".join(pair)) < 9:
            merges.append(pair)
            tokens.append("".join(pair))
    return draw(st.permutations(merges))


@settings(max_examples=150)
@given(odd_merges(), st.dictionaries(st.text("abc", min_size=1, max_size=12), st.integers(1, 9)), st.data())
def test_any_list_of_merges_is_pruned_to_reachable_tokens(merges, words, data):
    old = bpe_of(merges)
    base, table = load_trained(old), WordTable.from_counts({word.encode(): n for word, n in words.items()})
    reachable = {token for token in old.get_vocab() if old.encode(token).tokens == [token]}
    builds = find_builds(base.spec["model"])
    assert reachable == {token for token, build in builds.items() if build.rank is not None or build.length == 1}
    used = Counter(token for word, count in words.items() for token in old.encode(word).tokens * count)
    assert +Counter(count_tokens(base.spec["model"], table, False, lambda done: None)) == used

    size = data.draw(st.integers(3, len(reachable)))
    pruned = prune_vocabulary(base, table, size, lambda done: None)
    new = Tokenizer.from_str(pruned.json)
    assert new.get_vocab_size() == size and not pruned.unreachable
    assert all(new.encode(token).tokens == [token] for token in new.get_vocab())
    assert pruned.new_tokens == sum(len(new.encode(word)) * count for word, count in words.items())


def test_the_part_of_a_used_token_stays_although_it_is_never_seen():
    old = bpe_of([("c", "c"), ("a", "b"), ("ab", "c")])
    assert set(tokenmill.prune(iter(["abc"]), old, vocab_size=5).get_vocab()) == {"a", "b", "c", "ab", "abc"}


def word_pieces(*tokens):
    tokenizer = Tokenizer(models.WordPiece({token: number for number, token in enumerate(["[UNK]", *tokens])}))
    tokenizer.pre_tokenizer = pre_tokenizers.BertPreTokenizer()
    return tokenizer


def test_tokens_that_the_pre_tokenizer_cuts_go_first_and_are_named_if_they_stay():
    old = word_pieces("[unused0]", "##!", "!", "a", "##a", "aa", "##aa")
    assert set(tokenmill.prune(iter(["a"]), old, vocab_size=6).get_vocab()) == {"[UNK]", "!", "a", "##a", "aa", "##aa"}
    with pytest.warns(TokenmillWarning, match="No text can reach 1 of .* --vocab-size 6 or less"):
        assert len(tokenmill.prune(iter(["a"]), old, vocab_size=7)) == 7


def test_the_only_token_with_a_character_stays():
    pruned = tokenmill.prune(iter(["aa"]), word_pieces("a", "##a", "aa", "aß"), vocab_size=4)
    assert pruned.tokenize("aß aa") == ["aß", "a", "##a"]


def test_what_cannot_be_pruned_is_refused(large, english):
    with pytest.raises(TokenmillError, match="too small for .* The least is --vocab-size 259"):
        tokenmill.prune(english, large("gpt2"), vocab_size=258)
    assert len(tokenmill.prune(english, large("gpt2"), vocab_size=259)) == 259
    with pytest.raises(TokenmillError, match="has 4,002 tokens, so it cannot be pruned to 5,000"):
        tokenmill.prune(english, large("gpt2"), vocab_size=5000)
    with pytest.raises(TokenmillError, match="WordLevel"):
        tokenmill.prune(english, Tokenizer(models.WordLevel({"?": 0, "a": 1, "b": 2}, "?")), vocab_size=2)


def test_shards_and_workers_change_nothing(large, english):
    one = tokenmill.prune(english, large("gpt2"), vocab_size=900, workers=1)
    assert spec_of(one) == spec_of(tokenmill.prune(english, large("gpt2"), vocab_size=900, shard_size="20KB"))


def train_facts(out):
    [stage] = [stage for stage in json.loads((out / "report.json").read_text())["stages"] if stage["name"] == "train"]
    return stage["facts"]


def test_the_held_out_cost_is_that_of_pruning_without_those_documents(large, english, tmp_path):
    old = large("gpt2")
    new = tokenmill.prune(english, old, vocab_size=1200, out=tmp_path)
    facts = train_facts(tmp_path)
    assert facts["corpus_cost"]["new_tokens"] == sum(map(len, ids_of(new, ENGLISH)))
    held_out = ENGLISH[9::10]
    trial = tokenmill.prune(iter([text for text in ENGLISH if text not in held_out]), old, vocab_size=1200)
    assert facts["held_out_cost"] == {
        "documents": len(held_out),
        "is_trial": True,
        "old_tokens": sum(map(len, ids_of(old, held_out))),
        "new_tokens": sum(map(len, ids_of(trial, held_out))),
    }
    growth = {cost["name"]: cost["new_tokens"] / cost["old_tokens"] for cost in facts["script_costs"]}
    assert growth["Russian (Cyrillic)"] > 1.5 > growth["English (Latin)"]
    assert "Russian (Cyrillic)" in (tmp_path / "report.html").read_text()

    tokenmill.prune(english, old, vocab_size=1200, out=tmp_path, validation=0.2)
    assert train_facts(tmp_path)["held_out_cost"]["is_trial"] is False


@pytest.mark.hub
@pytest.mark.filterwarnings("ignore:AutoTokenizer splits")
def test_smollm2_loses_half_its_tokens_and_keeps_its_digit_step(tmp_path):
    texts = [row["text"] for row in ROWS[::3]]
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    old = AutoTokenizer.from_pretrained(name)
    new = tokenmill.prune(write_texts(tmp_path / "a.jsonl", texts), old, vocab_size=24000)
    assert len(new) == 24000 and new.chat_template == old.chat_template
    assert "Digits" in json.dumps(spec_of(new)["pre_tokenizer"])
    assert sum(map(len, ids_of(new, texts))) < 1.02 * sum(map(len, ids_of(old, texts)))
