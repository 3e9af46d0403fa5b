"""Normalizers and pre-tokenizers, each with the tier that it should get."""

from tokenizers import Regex, Tokenizer, models
from tokenizers import normalizers as n
from tokenizers import pre_tokenizers as p

from benchmarks.published_patterns import SPLITS
from tokenmill.tokenizer import patterns


def _bytes(use_regex=True, prefix=False):
    return p.ByteLevel(add_prefix_space=prefix, use_regex=use_regex)


def _split(*cuts, prefix=False):
    return p.Sequence([*(p.Split(Regex(pattern), "isolated") for pattern in cuts), _bytes(False, prefix)])


_MARK = n.Replace(" ", "▁")
_ONE_SPACE = n.Replace(Regex(" {2,}"), " ")
_T5 = p.Sequence([p.WhitespaceSplit(), p.Metaspace()])

PIPELINES = {
    "gpt2": (1, None, _bytes()),
    "gpt2, prefix space": (1, None, _bytes(prefix=True)),
    "gpt2, NFC": (1, n.NFC(), _bytes(prefix=True)),
    "llama3": (1, None, _split(patterns.LLAMA3)),
    "cl100k": (1, None, p.Sequence([p.Split(Regex(patterns.CL100K), "removed", invert=True), _bytes(False)])),
    "qwen": (1, n.NFC(), _split(patterns.QWEN)),
    "multilingual": (1, None, _split(patterns.MULTILINGUAL)),
    "o200k": (1, None, _split(patterns.O200K)),
    "o200k, NFC": (1, n.NFC(), _split(patterns.O200K)),
    "bert": (1, n.BertNormalizer(), p.BertPreTokenizer()),
    "bert, cased": (1, n.BertNormalizer(lowercase=False), p.BertPreTokenizer()),
    "bert, NFKC": (1, n.Sequence([n.NFKC(), n.Lowercase(), n.Strip()]), p.BertPreTokenizer()),
    "whitespace split": (1, None, p.WhitespaceSplit()),
    "t5": (1, n.Sequence([n.Nmt(), n.NFKC(), _ONE_SPACE]), _T5),
    "metaspace": (1, None, p.Metaspace()),
    "metaspace, first": (1, None, p.Metaspace(prepend_scheme="first")),
    "metaspace, never": (1, None, p.Metaspace(prepend_scheme="never")),
    "digits": (1, None, p.Sequence([p.Digits(individual_digits=True), _bytes()])),
    "falcon": (1, None, p.Sequence([p.Punctuation("contiguous"), _bytes(), p.Split(Regex("[0-9]{3}"), "isolated")])),
    "gpt2, NFKC": (1, n.Sequence([n.NFKC(), n.Lowercase()]), _bytes(prefix=True)),
    "gpt2, no accents": (1, n.Sequence([n.NFD(), n.StripAccents()]), _bytes()),
    "gpt2, BERT's normalizer": (1, n.BertNormalizer(), _bytes()),
    "llama3, a space before each word": (1, None, _split(patterns.LLAMA3, prefix=True)),
    "whitespace": (1, n.NFKD(), p.Whitespace()),
    "whitespace, stripped": (2, n.Strip(), p.Whitespace()),
    "albert": (2, n.Sequence([n.Replace("``", '"'), n.NFKD(), n.StripAccents(), n.Lowercase()]), _T5),
    "metaspace, NFKC": (2, n.Sequence([n.Nmt(), n.NFKC(), n.Strip(left=False), _ONE_SPACE]), p.Metaspace()),
    "metaspace, runs as marks": (2, n.Replace(Regex(" {2,}"), "▁"), p.Metaspace()),
    "metaspace, first, NFKC": (3, n.NFKC(), p.Metaspace(prepend_scheme="first")),
    "prepend": (3, n.Prepend("x"), _bytes()),
    "left strip": (3, n.Strip(), _bytes()),
    "replace across a space": (3, n.Replace("a b", "c"), _bytes()),
    "own pattern": (1, None, _split(r"\p{L}+ \p{L}+|.")),
    "digits, then marks": (1, n.NFC(), p.Sequence([p.Digits(), p.Metaspace(), p.Punctuation("removed")])),
    "digits of bytes": (1, None, p.Sequence([_bytes(), p.Digits(individual_digits=True), p.Split("Ġ", "removed")])),
    "digits, prefix space": (2, n.NFC(), p.Sequence([p.Digits(), _bytes(prefix=True)])),
    "own pattern, then scripts": (2, n.NFC(), p.Sequence([p.Split(Regex(r"\s|\d"), "removed"), p.UnicodeScripts()])),
    "deepseek": (1, None, _split(*SPLITS["DeepSeek V3"])),
    "kimi, NFC": (1, n.NFC(), _split(*SPLITS["Kimi"])),
    "spaces go with the word before": (1, None, p.Split(" ", "merged_with_previous")),
    "back reference": (3, None, _split(r"(.)\1+")),
    "scripts": (3, None, p.UnicodeScripts()),
}
# The model sees each segment whole. The tier is that of tokenizing with BPE.
UNSPLIT_PIPELINES = {
    "gemma": (1, _MARK, None),
    "gemma, idle split": (1, _MARK, p.Split(" ", "merged_with_previous")),
    "llama2": (1, n.Sequence([n.Prepend("▁"), _MARK]), None),
    "mistral": (1, None, p.Metaspace(prepend_scheme="first", split=False)),
    "unsplit, NFKC": (3, n.Sequence([n.NFKC(), _MARK]), None),
}


def tokenizer_with(pipeline, model=None):
    _, normalizer, pre_tokenizer = (PIPELINES | UNSPLIT_PIPELINES)[pipeline]
    tokenizer = Tokenizer(model or models.BPE())
    tokenizer.normalizer, tokenizer.pre_tokenizer = normalizer, pre_tokenizer
    return tokenizer
