"""Each format is loaded in its real runtime, and has to give the ids of `tokenizers`."""

import json
import re
import warnings
from functools import cache

import gguf
import pytest
import sentencepiece
from hypothesis import given, settings
from hypothesis import strategies as st
from tokenizers import AddedToken, Regex, Tokenizer, models, normalizers, pre_tokenizers

import tokenmill
from benchmarks.tokenizer_formats import SEPARATOR, llama_tokenize, load_tiktoken, runtime_ids
from tests.texts import sample_texts, shuffled_awkward_texts
from tests.training.test_pruning import odd_merges
from tests.training.texts import ENGLISH, FOREIGN, TRAINING, ids_of
from tokenmill import TokenmillError, TokenmillWarning, export
from tokenmill.cli.main import main
from tokenmill.tokenizer import patterns
from tokenmill.tokenizer.byte_level import BYTE_CHARACTERS
from tokenmill.tokenizer.loading import load_base

pytestmark = pytest.mark.filterwarnings("ignore:The base cuts combining marks")

REAL = sample_texts()[::6]
AWKWARD = shuffled_awkward_texts(2000, "1234567", "   ", "<0x41>")
# The tokenizers learn from awkward text too, or it would be all single bytes however it is split.
LEARNED = TRAINING + [text.replace("\0", "") for text in shuffled_awkward_texts(4000, "1234567", "   ", seed=1)]


def with_steps(like, normalizer=None, *steps):
    backend = Tokenizer.from_str(load_base(like).json)
    backend.normalizer, backend.pre_tokenizer = normalizer, pre_tokenizers.Sequence([*steps]) if steps else None
    return backend


def split_by(*regexes):
    splits = [pre_tokenizers.Split(Regex(regex), "isolated") for regex in regexes]
    return with_steps("gpt2", None, *splits, pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False))


OTHER_BASES = {
    "smollm": lambda: with_steps("gpt2", None, pre_tokenizers.Digits(True), pre_tokenizers.ByteLevel(False)),
    "qwen": lambda: split_by(patterns.QWEN),
    "llama3 by merges": lambda: split_by(patterns.LLAMA3),
    "own pattern": lambda: split_by(r" ?\p{L}+|\p{N}{1,2}"),
    "llama2": lambda: with_steps(
        "gemma", normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    ),
}


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    options = {"workspace": tmp_path_factory.mktemp("workspace")}

    @cache
    def of(name):
        change, _, like = name.partition(" of ")
        if change == "pruned":
            return tokenmill.prune(iter(ENGLISH), of(like), vocab_size=1500, **options)
        if change == "extended":
            return tokenmill.extend(iter(FOREIGN), of(like), new_tokens=500, special_tokens="<new>", **options)
        if name == "superbpe":
            texts = (re.sub(r"[^\D0-9]", "", text) for text in LEARNED)
            return tokenmill.train(texts, vocab_size=4000, superwords=0.3, special_tokens=SEPARATOR, **options)
        like = OTHER_BASES[name]() if name in OTHER_BASES else name
        size = 7000 if name == "bert" else 4000
        return tokenmill.train(iter(LEARNED), like=like, vocab_size=size, special_tokens=SEPARATOR, **options)

    return of


def exported(tokenizer, out, format):
    """The files, and what the export said about them."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        files = export(tokenizer, out, format=format)
    return files, "".join(str(warning.message) for warning in caught if warning.category is TokenmillWarning)


def differing(texts, expected, got):
    return [text for text, first, second in zip(texts, expected, got, strict=True) if first != second]


@pytest.fixture(autouse=True)
def no_tiktoken_cache(monkeypatch):
    monkeypatch.setenv("TIKTOKEN_CACHE_DIR", "")


BYTE_LEVEL = ["gpt2", "llama3", "o200k", "multilingual", "smollm", "qwen", "superbpe", "own pattern"]


@pytest.mark.parametrize("name", [*BYTE_LEVEL, "pruned of llama3", "pruned of superbpe", "extended of gpt2"])
def test_tiktoken_gives_the_same_ids(trained, name, tmp_path):
    tokenizer = trained(name)
    files, said = exported(tokenizer, tmp_path, "tiktoken")
    assert [file.name for file in files] == ["tokenizer.tiktoken", "tokenizer.tiktoken.json"]
    assert bool(said) == (name == "own pattern")
    runtime, texts = load_tiktoken(*files), [*REAL, *AWKWARD, f"a {SEPARATOR} b{SEPARATOR}"]
    assert not differing(texts, ids_of(tokenizer, texts), [runtime.encode(t, allowed_special="all") for t in texts])
    assert runtime.n_vocab == len(tokenizer) and runtime.decode(runtime.encode(REAL[0])) == REAL[0]
    assert json.loads(files[1].read_text())["prefix_ids"] == tokenizer("")["input_ids"]


@pytest.mark.parametrize("name", ["gemma", "llama2", "pruned of gemma", "extended of gemma"])
def test_sentencepiece_gives_the_same_ids(trained, name, tmp_path):
    tokenizer = trained(name)
    [file], said = exported(tokenizer, tmp_path, "sentencepiece")
    runtime = sentencepiece.SentencePieceProcessor(str(file))
    texts = [*REAL, *AWKWARD, *([] if name == "llama2" else [f"a {SEPARATOR}b<start_of_turn>"])]
    assert not differing(texts, tokenizer(texts)["input_ids"], runtime.encode(texts, add_bos=True))
    assert said.count("\n- ") == 1 and "Text that spells" in said
    assert (runtime.vocab_size(), runtime.eos_id()) == (len(tokenizer), tokenizer.eos_token_id)
    assert runtime.decode(runtime.encode("  the 🦙\n")) == "  the 🦙\n"


def ties_alone_differ(tokenizer, texts, got):
    """Where the ids differ, both ways have the same score."""
    scores = [score for _, score in json.loads(tokenizer.backend_tokenizer.to_str())["model"]["vocab"]]
    expected = ids_of(tokenizer, texts)
    assert len(differing(texts, expected, got)) < 0.05 * len(texts)
    for first, second in zip(expected, got, strict=True):
        assert sum(scores[i] for i in first) == pytest.approx(sum(scores[i] for i in second), abs=0.01)


def test_sentencepiece_differs_from_unigram_only_where_it_is_said_to(trained, tmp_path):
    [file], said = exported(trained("t5"), tmp_path, "sentencepiece")
    assert "same score" in said and "Nmt, NFKC" in said
    typed = "رَب\u0651\u0650 ש\u05c1\u05bc\u05b8 ก\u0e48\u0e38"
    marked = tokenmill.train(iter([typed]), like="t5", vocab_size=120)
    [model] = exported(marked, tmp_path / "marks", "sentencepiece")[0]
    assert runtime_ids("sentencepiece", [model], None, [typed]) == ids_of(marked, [typed])
    texts = [*REAL, "  ﬁ\x85Ａ e\u0301\t\x07ｶﾞ \u200b한 🦙🦄▁x "]
    ties_alone_differ(trained("t5"), texts, runtime_ids("sentencepiece", [file], None, texts))


GGUF_NAMES = {
    "gpt2": "gpt-2",
    "llama3": "llama-bpe",
    "llama3 by merges": "smaug-bpe",
    "qwen": "qwen2",
    "smollm": "smollm",
    "superbpe": "superbpe",
    "gemma": "default",
    "llama2": "default",
    "pruned of llama3": "llama-bpe",
    "extended of gpt2": "gpt-2",
    "extended of gemma": "default",
}


@pytest.mark.system
@pytest.mark.parametrize("name", GGUF_NAMES)
def test_llama_cpp_gives_the_same_ids(trained, name, tmp_path):
    tokenizer, texts = trained(name), REAL + AWKWARD
    [file], said = exported(tokenizer, tmp_path, "gguf")
    assert gguf.GGUFReader(file).fields["tokenizer.ggml.pre"].contents() == GGUF_NAMES[name]
    if name == "superbpe":
        assert "digits other than 0 to 9" in said
        texts, said = [text for text in texts if not re.search(r"(?![0-9])\d", text)], ""
    assert not differing(texts, ids_of(tokenizer, texts), runtime_ids("gguf", [file], tokenizer, texts))
    assert llama_tokenize(file, "with its BOS") == tokenizer("with its BOS")["input_ids"]
    assert not said


@pytest.mark.system
def test_llama_cpp_differs_only_where_it_is_said_to(trained, tmp_path):
    english = tokenmill.train(iter(ENGLISH), like="o200k", vocab_size=4000, special_tokens=SEPARATOR)
    [file], said = exported(english, tmp_path, "gguf")
    assert "gpt-4o cuts a word" in said
    assert runtime_ids("gguf", [file], english, ENGLISH) == ids_of(english, ENGLISH)
    [file], said = exported(trained("t5"), tmp_path, "gguf")
    assert "same score" in said
    ties_alone_differ(trained("t5"), REAL, runtime_ids("gguf", [file], trained("t5"), REAL))


def test_a_gguf_holds_the_roles_and_the_chat_template(trained, tmp_path):
    trained("llama3").save_pretrained(tmp_path)
    (tmp_path / "chat_template.jinja").write_text("{{ messages }}")
    fields = gguf.GGUFReader(export(tmp_path, tmp_path / "out", format="gguf")[0]).fields
    names = ["ggml.pre", "ggml.bos_token_id", "ggml.eos_token_id", "ggml.add_bos_token", "chat_template"]
    assert [fields[f"tokenizer.{name}"].contents() for name in names] == ["llama-bpe", 0, 1, True, "{{ messages }}"]


@settings(max_examples=40)
@given(merges=odd_merges(), ignore_merges=st.booleans(), texts=st.lists(st.text("abc", min_size=6), max_size=8))
def test_any_list_of_merges_is_exact_or_refused(merges, ignore_merges, texts, tmp_path_factory):
    out, tokens = tmp_path_factory.mktemp("out"), [left + right for left, right in merges]
    for format, alphabet in [("tiktoken", BYTE_CHARACTERS), ("sentencepiece", ["<unk>", *"abc"])]:
        vocab = {token: number for number, token in enumerate(dict.fromkeys([*alphabet, *tokens]))}
        options = {"unk_token": "<unk>", "fuse_unk": True} if format == "sentencepiece" else {}
        tokenizer = Tokenizer(models.BPE(vocab, merges, ignore_merges=ignore_merges, **options))
        if format == "tiktoken":
            tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
        else:
            tokenizer.normalizer = normalizers.Replace(" ", "▁")
        try:
            files = export(tokenizer, out, format=format)
        except TokenmillError as error:
            assert "its BPE model" in str(error)
            continue
        runtime = load_tiktoken(*files) if format == "tiktoken" else sentencepiece.SentencePieceProcessor(str(files[0]))
        assert [runtime.encode(text) for text in texts + tokens] == [tokenizer.encode(t).ids for t in texts + tokens]


@pytest.mark.parametrize(
    ("name", "format", "fault", "preset"),
    [
        ("gemma", "tiktoken", "no ByteLevel step", "llama3"),
        ("t5", "tiktoken", "its model is Unigram", "gpt2"),
        ("bert", "tiktoken", "its model is WordPiece", "gpt2"),
        ("gpt2", "sentencepiece", "its ByteLevel step", "gemma"),
        ("bert", "sentencepiece", "its model is WordPiece", "gemma"),
        ("bert", "gguf", "its model is WordPiece", "llama3"),
        ("multilingual", "gguf", "has none for its Split pattern", "gemma"),
    ],
)
def test_a_misfit_names_the_step_and_a_preset_and_writes_nothing(trained, name, format, fault, preset, tmp_path):
    with pytest.raises(TokenmillError, match=f"{fault}.* preset .*{preset}"):
        export(trained(name), tmp_path / "out", format=format)
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize("format", ["tiktoken", "gguf"])
def test_a_changed_step_is_refused_or_said(format, tmp_path):
    english = tokenmill.train(iter(ENGLISH), vocab_size=400)

    def changed(**steps):
        backend = Tokenizer.from_str(english.backend_tokenizer.to_str())
        backend.add_tokens(steps.pop("added", []))
        for name, step in steps.items():
            setattr(backend, name, step)
        return exported(backend, tmp_path, format)[1]

    with pytest.raises(TokenmillError, match="normalizer has the step Lowercase"):
        changed(normalizer=normalizers.Lowercase())
    with pytest.raises(TokenmillError, match="add_prefix_space"):
        changed(pre_tokenizer=pre_tokenizers.ByteLevel(add_prefix_space=True))
    with pytest.raises(TokenmillError, match="pre-tokenizer has the step Punctuation"):
        changed(pre_tokenizer=pre_tokenizers.Sequence([pre_tokenizers.Punctuation(), pre_tokenizers.ByteLevel(False)]))
    assert "NFC" in changed(normalizer=normalizers.NFC())
    assert '"<mask>", which takes the spaces before it' in changed(added=[AddedToken("<mask>", lstrip=True)])
    assert "overlap" in changed(added=["<a>", "<a>b"])


def qwen_with_nfc():
    backend = split_by(patterns.QWEN)
    backend.normalizer = normalizers.NFC()
    return backend


@pytest.mark.parametrize(
    ("text", "options", "format", "cause"),
    [
        ("किताब मेज़ पर है", {"like": "o200k"}, "gguf", "cuts a word at a combining mark"),
        ("L'ÉCOLE FERMÉE", {"like": "o200k"}, "gguf", "after a capital outside A to Z"),
        ("سال ۱۴۰۲ بود", {"superwords": 0.1}, "gguf", "only the digits 0 to 9"),
        ("সম\u09df হ\u09df", {"like": qwen_with_nfc()}, "tiktoken", "not typed in NFC"),
        ("это дом", {"like": split_by(r" ?[[:alpha:]]+|\S")}, "tiktoken", "reads its Split pattern in another way"),
    ],
)
@pytest.mark.filterwarnings("ignore:The vocabulary has")
def test_other_ids_on_the_tokenizers_own_words_are_refused(text, options, format, cause, tmp_path):
    tokenizer = tokenmill.train(iter([text] * 9), vocab_size=330, **options)
    with pytest.raises(TokenmillError, match=f"ordinary words would get other ids.*{cause}"):
        export(tokenizer, tmp_path / "out", format=format)
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize(
    ("name", "format", "added"),
    [
        ("gpt2", "gguf", [AddedToken("covid", single_word=True)]),
        ("gpt2", "tiktoken", ["covid", "covidiot"]),
        ("t5", "sentencepiece", ["covid"]),
        ("llama2", "gguf", ["covid"]),
    ],
)
def test_other_ids_around_an_added_word_are_refused(trained, name, format, added, tmp_path):
    backend = Tokenizer.from_str(trained(name).backend_tokenizer.to_str())
    backend.add_tokens(added)
    with pytest.raises(TokenmillError, match='"covid" is an ordinary word'):
        export(backend, tmp_path, format=format)


def test_an_ordinary_token_that_looks_special_to_llama_cpp_is_named(tmp_path):
    tokenizer = tokenmill.train(iter(["</s>"]), like=split_by(r"\p{N}+", r"(?=(\d{3})+(?!\d))"), vocab_size=260)
    assert '"</s>", an ordinary token' in exported(tokenizer, tmp_path, "gguf")[1]


def test_the_command_lists_the_files_and_the_differences(trained, tmp_path, capsys):
    trained("gemma").save_pretrained(tmp_path / "out" / "tokenizer")
    arguments = ["export", str(tmp_path / "out"), "--out", str(tmp_path / "deploy"), "--format"]
    assert main([*arguments, "sentencepiece"]) == main([*arguments, "GGUF"]) == 0
    printed = capsys.readouterr()
    assert "tokenizer.model" in printed.out and printed.err.startswith("Warning: SentencePiece gives the ids")
    assert {file.name for file in (tmp_path / "deploy").glob("t*")} == {"tokenizer.model", "tokenizer.gguf"}
    assert main([*arguments, "gguf", "--shuffle"]) == main([*arguments, "onnx"]) == 1
    assert "shuffle applies to a dataset" in (said := capsys.readouterr().err) and "tiktoken, sentencepiece" in said


@pytest.mark.hub
def test_gpt2_from_the_hub_becomes_tiktokens_gpt2(tmp_path):
    runtime = load_tiktoken(*export("gpt2", tmp_path, format="tiktoken"))
    assert runtime.encode("hello world<|endoftext|>", allowed_special="all") == [31373, 995, 50256]
