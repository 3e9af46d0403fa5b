"""The normalizers, pre-tokenizers and added tokens of published models, for the benchmark and the tests."""

from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers

from tokenmill.tokenizer import patterns

_CONTRACTION = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)"
_WHITESPACE = r"\s*[\r\n]+|\s+(?!\S)|\s+"
_UPPER, _LOWER = r"\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}", r"\p{Ll}\p{Lm}\p{Lo}\p{M}"
_LEADING = r"[^\r\n\p{L}\p{N}]?"
_NOT_HAN = r"&&[^\p{Han}]"

SPLITS = {
    "Qwen 2": [patterns.QWEN],
    "Qwen 3.5": [
        rf"{_CONTRACTION}|{_LEADING}[\p{{L}}\p{{M}}]+|\p{{N}}| ?[^\s\p{{L}}\p{{M}}\p{{N}}]+[\r\n]*|{_WHITESPACE}"
    ],
    "Tekken": [
        rf"{_LEADING}[{_UPPER}]*[{_LOWER}]+|{_LEADING}[{_UPPER}]+[{_LOWER}]*|\p{{N}}"
        rf"| ?[^\s\p{{L}}\p{{N}}]+[\r\n/]*|{_WHITESPACE}"
    ],
    "DeepSeek V3": [
        r"\p{N}{1,3}",
        "[一-龥぀-ゟ゠-ヿ]+",
        r"""[!"#$%&'()*+,\-./:;<=>?@\[\\\]^_`{|}~][A-Za-z]+|[^\r\n\p{L}\p{P}\p{S}]?[\p{L}\p{M}]+"""
        rf"| ?[\p{{P}}\p{{S}}]+[\r\n]*|{_WHITESPACE}",
    ],
    "nanochat": [patterns.CL100K.replace("{1,3}", "{1,2}")],
    "Kimi": [
        rf"[\p{{Han}}]+|{_LEADING}[{_UPPER}{_NOT_HAN}]*[{_LOWER}{_NOT_HAN}]+{_CONTRACTION}?"
        rf"|{_LEADING}[{_UPPER}{_NOT_HAN}]+[{_LOWER}{_NOT_HAN}]*{_CONTRACTION}?"
        rf"|\p{{N}}{{1,3}}| ?[^\s\p{{L}}\p{{N}}]+[\r\n]*|{_WHITESPACE}"
    ],
    "DeepSeek Coder": [r"[\r\n]", r"\s?\p{L}+", r"\s?\p{P}+", "[一-龥ࠀ-一가-퟿]+", r"\p{N}"],
}
NAMES = (*SPLITS, "Falcon", "SmolLM", "GPT-NeoX")


def untrained(name: str) -> Tokenizer:
    """A byte-level BPE that cuts text as the model does."""
    tokenizer = Tokenizer(models.BPE())
    steps = [pre_tokenizers.Split(Regex(pattern), "isolated") for pattern in SPLITS.get(name, [])]
    if name == "SmolLM":
        steps = [pre_tokenizers.Digits(individual_digits=True)]
    to_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=name not in SPLITS)
    steps.append(to_bytes)
    if name == "Falcon":
        numbers = [pre_tokenizers.Digits(), pre_tokenizers.Split(Regex("[0-9][0-9][0-9]"), "isolated")]
        steps = [pre_tokenizers.Punctuation("contiguous"), to_bytes, *numbers]
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.Sequence(steps), decoders.ByteLevel()
    if name.startswith(("Qwen", "GPT-NeoX")):
        tokenizer.normalizer = normalizers.NFC()
    tokenizer.add_special_tokens([AddedToken("<|endoftext|>", normalized=False)])
    if name == "GPT-NeoX":  # OLMo and ModernBERT have the same
        tokenizer.add_tokens([AddedToken(" " * length, normalized=True) for length in range(24, 1, -1)])
    return tokenizer
