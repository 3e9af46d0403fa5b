"""The rules by which the installed spaCy splits English. datatrove's filters count its words and sentences.

A process of its own reads them: here, importing spaCy would also import PyTorch, which takes 2 s and 270 MB.
"""

import json
import sys
from typing import Any, NamedTuple

from tokenmill.core.processes import ask_module
from tokenmill.errors import TokenmillError


class SpacyRules(NamedTuple):
    prefix: str  # this and the next three are regular expressions
    suffix: str
    infix: str
    url: str
    special_cases: list[list[str]]  # the words of each run that is split in a way of its own, like ca|n't
    sequences: list[list[str]]  # words that are looked for afterwards: what the patterns alone make of such a run
    sentence_ends: list[str]


def spacy_rules() -> SpacyRules:
    try:
        return SpacyRules(*ask_module(__name__))
    except ChildProcessError as cause:
        raise TokenmillError(
            f"The quality rules need spaCy, which does not load: {cause}\n"
            "Install it again with `pip install --force-reinstall 'spacy<4'`."
        ) from None


def _read_rules() -> SpacyRules:
    sys.modules["torch"] = None  # type: ignore[assignment]  # spaCy then takes it for missing
    import spacy
    from spacy.attrs import ORTH

    english: Any = spacy.blank("en")
    splitter = english.tokenizer
    matchers = splitter.prefix_search, splitter.suffix_search, splitter.infix_finditer, splitter.url_match
    special_cases = {run: [word[ORTH] for word in words] for run, words in splitter.rules.items()}
    splitter.rules = {}
    with_affix = [
        run
        for run in special_cases
        if splitter.find_prefix(run) or splitter.find_suffix(run) or splitter.find_infix(run)
    ]
    prefix, suffix, infix, url = (matcher.__self__.pattern for matcher in matchers)
    sequences = [[word.text for word in splitter(run)] for run in with_affix]
    sentence_ends = sorted(english.add_pipe("sentencizer").punct_chars)
    return SpacyRules(prefix, suffix, infix, url, list(special_cases.values()), sequences, sentence_ends)


if __name__ == "__main__":
    print(json.dumps(_read_rules()))
