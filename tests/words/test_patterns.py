"""Any pattern, and any row of them, gives the words of `tokenizers`: compiled if it is within the subset."""

import json
import random
import subprocess
import sys
from contextlib import suppress
from itertools import pairwise, product
from pathlib import Path

import datasets
import numpy as np
import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st
from tokenizers import AddedToken, Regex, Tokenizer, models, normalizers
from tokenizers import pre_tokenizers as p

import tokenmill
from benchmarks.published_patterns import NAMES, untrained
from tests.texts import awkward_texts, sample_texts, shuffled_awkward_texts
from tokenmill.core.kernels.strings import strings, strings_of_texts, texts_of
from tokenmill.tokenizer import patterns
from tokenmill.tokenizer.base import Base, components
from tokenmill.tokenizer.words import chunker
from tokenmill.tokenizer.words.cluster_normalizer import ClusterNormalizer
from tokenmill.tokenizer.words.regex_syntax import parse
from tokenmill.tokenizer.words.segments import chunker_and_scanner
from tokenmill.tokenizer.words.tiers import choose_splitting

BEHAVIORS = ["isolated", "removed", "contiguous", "merged_with_previous", "merged_with_next"]
# fmt: off
SETS = [
    "a", "b", "s", "A", " ", "'", "1", "é", "中", r"\n", r"\.", r"\x61", r"\u00e9", r"\x{4E2D}", "}", "]", ".", r"\s",
    r"\S", r"\d", r"\w", r"\W", r"\h", r"\p{L}", r"\p{N}", r"\P{L}", r"\p{^Lu}", r"\p{Lu}", r"\p{M}", r"\p{Han}",
    r"\p{Cyrillic}", "[ab]", "[^a]", "[a-z]", "[]a]", r"[\r\n]", r"[^\s\p{L}]", r"[\w]", r"[\p{L}&&[^\p{Han}a]]",
    "[[:upper:]1]", r"[^(\s|[.,])]",
]
ANCHORS = ["^", "$", r"\A", r"\z", r"\Z", r"\b", r"\B", r"\R"]
BEHIND = ["(?<={})", "(?<!{})", "(?<!b|{})"]
REPEATS = [
    "?", "*", "+", "??", "*?", "+?", "?+", "*+", "++", "{2}", "{1}", "{2}?", "{1,3}", "{,2}", "{2,}", "{1,2}?",
    "{1,3}+", "{2}+", "{,2}+",
]
GROUPS = ["({})", "(?:{})", "(?>{})", "(?i:{})", "(?m:{})", "(?-i:{})", "(?:a(?i){})"]
SIGNS = [
    *"aabs1-^$.|()[]{},:&?*+\\ ", "(?:", "(?:ab)", "(?i)", "(?m)", "(?>", "(?=a)", "(?<=", "(?<n>", "[^", "[:alpha:]",
    "&&", ".*", "{1}", "{2}", "{,}", "{,2}",
]
LETTERS = "aaabbsSſAß  \r\n\n'1²é.中ж\u0301]"
# fmt: on


def draw_pattern(chooser, depth=2):
    def part():
        kind = chooser.choice(["set"] * 6 + ["edge"] + ["group", "group", "ahead"] * bool(depth))
        if kind == "edge":
            return chooser.choice([*ANCHORS, *BEHIND * 2]).format(chooser.choice(SETS))
        if kind == "ahead":
            return chooser.choice(["(?={})", "(?!{})"]).format(draw_pattern(chooser, depth - 1))
        if kind == "group":
            body = chooser.choice(GROUPS).format(draw_pattern(chooser, depth - 1) + chooser.choice(["", "", "", "|"]))
        else:
            body = chooser.choice(SETS)
        return body + chooser.choice([""] * len(REPEATS) + REPEATS)

    return "|".join("".join(part() for _ in range(chooser.randint(1, 3))) for _ in range(chooser.randint(1, 1 + depth)))


def draw_splits(chooser):
    """Those of a few that Oniguruma takes, and that are within the subset."""
    steps = []
    for _ in range(chooser.randint(1, 4)):
        arguments = draw_pattern(chooser, chooser.randint(1, 2)), chooser.choice(BEHAVIORS), chooser.random() > 0.7
        with suppress(Exception):
            parse(arguments[0])
            steps.append(split(*arguments))
    return steps


def split(pattern, behavior="isolated", invert=False):
    return p.Split(Regex(pattern), behavior, invert)


def splitting_of(*steps):
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = p.Sequence(list(steps))
    return choose_splitting(Base("test", tokenizer.to_str()))


def words_of(splitting, texts):
    words, ends = [], [0]
    for chunks, _, segment_ends in chunker_and_scanner(splitting.family)[0].blocks(strings_of_texts(texts)):
        ends += (len(words) + segment_ends).tolist()
        words += texts_of(chunks, np.arange(chunks.size))
    return [words[start:end] for start, end in pairwise(ends)]


def assert_same_words(steps, texts):
    splitting, reference = splitting_of(*steps), p.Sequence(list(steps))
    assert (splitting.tier, splitting.family and splitting.family.name) == (1, "compiled pattern"), splitting.reason
    for text, words in zip(texts, words_of(splitting, texts), strict=True):
        assert words == [word for word, _ in reference.pre_tokenize_str(text) if word], repr(text)


def short_texts(count, seed=0):
    chooser = random.Random(seed)
    return ["".join(chooser.choices(LETTERS, k=chooser.randint(0, 10))) for _ in range(count)]


@pytest.mark.kernel
@settings(max_examples=200)
@given(chooser=st.randoms(use_true_random=True), texts=awkward_texts(*LETTERS))
def test_any_patterns_on_any_text(chooser, texts):
    steps = draw_splits(chooser)
    assume(splitting_of(*steps).tier == 1)
    assert_same_words(steps, texts + short_texts(100, chooser.random()))


@settings(max_examples=50)
@given(chooser=st.randoms(use_true_random=True))
def test_any_row_of_signs_is_read_as_oniguruma_reads_it(chooser):
    for _ in range(10):
        try:
            step = split("".join(chooser.choices(SIGNS, k=chooser.randint(1, 7))), "removed")
        except Exception:
            continue
        if splitting_of(step).tier == 1:
            assert_same_words([step], [*short_texts(40, chooser.random()), "a{,}-^[:&\\{1}"])


def test_a_pattern_that_keeps_only_its_matches_and_leaves_no_gap_copies_nothing():
    step = split(patterns.CL100K.replace("3", "4"), "removed", invert=True)
    assert not chunker_and_scanner(splitting_of(step).family)[0]._rules.drops


@pytest.mark.parametrize("pattern", ["a", "a+|b", "a*", "(?=b)", "", "|a", "a??b?"])
def test_every_behavior_with_gaps_and_empty_matches(pattern):
    texts = ["".join(letters) for length in range(5) for letters in product("abé", repeat=length)]
    for behavior, invert in product(BEHAVIORS, (False, True)):
        assert_same_words([split(pattern, behavior, invert)], texts)


@pytest.mark.parametrize(
    "steps",
    [
        [p.Digits(), p.Punctuation()],
        [p.Punctuation("merged_with_next"), p.WhitespaceSplit(), p.Digits(individual_digits=True)],
        [p.CharDelimiterSplit("e"), p.BertPreTokenizer()],
        [p.Split(". ", "merged_with_previous"), p.Split("[", "removed"), p.Whitespace()],
        [split(patterns.O200K), split(patterns.CL100K, "removed", invert=True), split(r"\d{3}")],
    ],
)
def test_the_other_steps_that_cut(steps):
    assert_same_words(steps, sample_texts()[::100] + shuffled_awkward_texts(1000, ". ", "["))


@pytest.mark.filterwarnings("ignore:The base cuts combining marks")
@pytest.mark.parametrize("name", NAMES)
def test_published_models_train_and_tokenize_on_tier_1(name, tmp_path):
    texts = sample_texts()[::25] + shuffled_awkward_texts(1000, "    ")
    texts = [text for text in texts if text.strip()]
    tokenmill.run(iter(texts), tmp_path / "out", like=untrained(name), vocab_size=600)
    trained = Tokenizer.from_file(str(tmp_path / "out/tokenizer/tokenizer.json"))
    found = datasets.load_from_disk(tmp_path / "out/dataset")["train"]["input_ids"]
    assert list(found) == [encoding.ids for encoding in trained.encode_batch_fast(texts)]
    facts = {
        stage["name"]: stage["facts"] for stage in json.loads((tmp_path / "out/report.json").read_text())["stages"]
    }
    assert (facts["count"]["tier"], facts["tokenize"]["tier"], facts["tokenize"]["redone_shards"]) == (1, 1, 0)


@pytest.mark.kernel
@pytest.mark.parametrize(
    "steps",
    [
        [split(r"(?m:.){7}")],  # a guessed state never meets the true one
        [split(r"(?=(\S{3})+\z)"), split(r"\s+|e", "removed")],
        [split(r"\s*[\r\n]+|\s+(?!\S)|\w+"), split("a", "merged_with_next")],
    ],
)
def test_long_texts_in_small_blocks(steps, monkeypatch):
    monkeypatch.setattr(chunker, "BLOCK_CHUNKS", 50)
    joined = "".join(shuffled_awkward_texts(600))
    assert_same_words(steps, ["", joined, "", "", " " * 3000 + "\n" + "é" * 900, *sample_texts()[:60], ""])


def test_steps_that_make_too_large_an_automaton_together_run_in_rounds():
    steps = [split(rf"\S{{{length}}}", behavior) for length, behavior in ((61, "isolated"), (29, "removed"))]
    steps += [split(r"(?=(?:\S{7})+\z)"), split(r"\S{5}"), split(r"(?:\S\s?){11}")]
    assert len(chunker_and_scanner(splitting_of(*steps).family)[0]._rules.tables) > 2
    assert_same_words(steps, ["é" * length + " " + "a" * (200 - length) for length in range(200)])


def test_a_pattern_that_would_backtrack_for_hours_takes_one_pass():
    [words] = words_of(splitting_of(split(r"(?:a+)+b|\s*\n|\s")), ["a" * 500_000 + " " * 500_000])
    assert (len(words), len(words[0])) == (500_001, 500_000)


def test_a_class_that_only_the_text_has_is_added():
    steps = [split(r"\p{Gothic}+|\p{Adlam}{2}|\p{L}")]
    assert_same_words(steps, ["ab"])
    assert_same_words(steps, ["a𐌰𐌱b", "𞤀𞤁𞤂𐌰"])


def test_if_such_classes_make_the_automaton_too_large_the_words_stay_right():
    steps = [split(r"\p{Gothic}{14}(?=\p{L}{14}\p{Gothic})|\s", "removed")]
    chooser = random.Random(0)
    texts = ["".join(chooser.choices("𐌰𐌰𐌰𐌰𐌰𐌰𐌰𐌰𐌰𐌰𐌰a ", k=200)) for _ in range(20)] + [" ", ""]
    with pytest.warns(tokenmill.TokenmillWarning, match="too large an automaton"):
        assert_same_words(steps, texts)


@pytest.mark.kernel
@pytest.mark.parametrize("behavior", ["isolated", "removed"])
def test_broken_utf8_stays_in_bounds(behavior):
    data = np.random.default_rng(0).choice(np.frombuffer(b"a '\x80\xbf\xc3\xe2\xed\xa0\xf0\xf7\xff", np.uint8), 5000)
    texts = strings(data, np.arange(0, 5001, 10))
    [block] = chunker_and_scanner(splitting_of(split(r"\s|a+", behavior)).family)[0].blocks(texts)
    assert block.chunks.lengths.min() > 0 and block.segment_ends[-1] == block.chunks.size


@pytest.mark.parametrize(
    ("pattern", "reason"),
    [
        (r"(a)\1", r"has `\1` at character 4"),
        (r"\Ga|\X", r"has `\Ga|` at character 1"),
        (r"\xC3\xA9", r"has `\xC3` at character 1"),
        ("(?x) a", "has `(?x)` at character 1"),
        ("(?<=ab)c", "looks behind at more than one character"),
        ("(?:a*|b)+", "repeats a part that may match nothing"),
        ("(?:a+?)*", "has a lazy repeat directly inside or around another repeat"),
        ("(?:ab){1}+", "has `+` at character 10"),
        ("(?=a)(?m:.*)", "begins with `.*` or the like, and has an anchor, a look-around or an atomic group"),
        ("a{3,1}", "has the repeat `{3,1}`"),
        ("(?i:ß)", "ignores case where 'ß' and 'ss' would be the same"),
        ("(?i)la(?:s)t", "ignores case where 'ﬅ' and 'st' would be the same"),
        (r"(?i:[\p{L}])", "ignores case where 'ß' and 'ss' would be the same"),
        ("a{5000}", "needs too large an automaton"),
        ("[ab]{20}a", "needs too large an automaton"),
        ("|".join(map(chr, range(0x4E00, 0x4E60))), "tells more than 84 kinds of characters apart"),
    ],
)
def test_a_pattern_outside_the_subset_goes_to_tier_3_and_says_why(pattern, reason):
    splitting = splitting_of(p.Digits(), split(pattern), p.ByteLevel(use_regex=False))
    assert (splitting.tier, splitting.reason) == (3, f"its pattern {reason}")


NORMALIZERS = ["NFC", "NFD", "NFKC", "NFKD", "Lowercase", "StripAccents", "Nmt", "BertNormalizer"]


@pytest.mark.kernel
@settings(max_examples=40)
@given(
    names=st.lists(st.sampled_from(NORMALIZERS), min_size=1, max_size=3), texts=awkward_texts(), seed=st.integers(0, 99)
)
def test_normalizing_cluster_by_cluster(names, texts, seed):
    tokenizer = Tokenizer(models.BPE())
    tokenizer.normalizer = normalizers.Sequence([getattr(normalizers, name)() for name in names])
    texts = ["", *texts, sample_texts()[seed], *shuffled_awkward_texts(300, "\u0323", "\u09c7", "\u09be", seed=seed)]
    found = ClusterNormalizer(components(Base("", tokenizer.to_str()).spec["normalizer"]))(strings_of_texts(texts))
    assert texts_of(found, np.arange(found.size)) == list(map(tokenizer.normalizer.normalize_str, texts))


@pytest.mark.parametrize(("tokens", "tier"), [(["Covid", "É"], 1), (["Covid", "covid"], 3), (["\u0301"], 3)])
def test_normalized_added_tokens_are_on_tier_1_if_they_stay_distinct(tokens, tier):
    tokenizer = Tokenizer(models.WordPiece())
    tokenizer.normalizer, tokenizer.pre_tokenizer = normalizers.BertNormalizer(), p.BertPreTokenizer()
    tokenizer.add_tokens([AddedToken(token, normalized=True) for token in tokens])
    assert choose_splitting(Base("test", tokenizer.to_str())).tier == tier


def test_a_known_pattern_builds_no_automaton():
    script = """
import sys
from benchmarks.published_patterns import untrained
from tokenmill.learning.counting.counter import Counter
from tokenmill.tokenizer.base import Base
for name in ("Qwen 2", "GPT-NeoX", "Tekken"):
    Counter(Base(name, untrained(name).to_str()))
    print("tokenmill.tokenizer.words.bimachines" in sys.modules)
"""
    printed = subprocess.check_output([sys.executable, "-c", script], cwd=Path(__file__).parents[2], text=True)
    assert printed.split() == ["False", "False", "True"]
