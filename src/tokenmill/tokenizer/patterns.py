"""The published split patterns that have a compiled scanner."""

GPT2 = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"

_CONTRACTION = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)"
_WHITESPACE = r"\s*[\r\n]+|\s+(?!\S)|\s+"


def _llama3_with(letter: str, number: str) -> str:
    run = f"{letter}+" if letter == r"\p{L}" else f"[{letter}]+"
    return rf"{_CONTRACTION}|[^\r\n{letter}\p{{N}}]?{run}|{number}| ?[^\s{letter}\p{{N}}]+[\r\n]*|{_WHITESPACE}"


LLAMA3 = _llama3_with(r"\p{L}", r"\p{N}{1,3}")
# The same words as Llama 3's, in the spelling of GPT-4's cl100k_base.
CL100K = (
    r"'(?i:[sdmt]|ll|ve|re)|[^\r\n\p{L}\p{N}]?+\p{L}+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]++[\r\n]*|\s*[\r\n]|\s+(?!\S)|\s+"
)
QWEN = _llama3_with(r"\p{L}", r"\p{N}")
# Llama 3's, with marks counted as letters: a vowel sign stays in its word.
MULTILINGUAL = _llama3_with(r"\p{L}\p{M}", r"\p{N}{1,3}")

_UPPER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]"
_LOWER = r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
O200K = "|".join(
    [
        rf"[^\r\n\p{{L}}\p{{N}}]?{_UPPER}*{_LOWER}+{_CONTRACTION}?",
        rf"[^\r\n\p{{L}}\p{{N}}]?{_UPPER}+{_LOWER}*{_CONTRACTION}?",
        r"\p{N}{1,3}",
        r" ?[^\s\p{L}\p{N}]+[\r\n/]*",
        _WHITESPACE,
    ]
)
