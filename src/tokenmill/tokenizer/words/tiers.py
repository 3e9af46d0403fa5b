"""Choosing how to split, from a tokenizer's whole configuration. What is not known to be safe goes to tier 3."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import partial
from typing import TypedDict

from tokenmill.tokenizer import patterns
from tokenmill.tokenizer.base import Base, TokenizerJson, components
from tokenmill.tokenizer.words import pipelines
from tokenmill.tokenizer.words.pipelines import SPACE_MARK, Family
from tokenmill.tokenizer.words.reference import WordFinder, normalizing_with

_SCANNED_PATTERNS: dict[str, Callable[[], Family]] = {
    patterns.GPT2: pipelines.gpt2,
    patterns.LLAMA3: partial(pipelines.llama3, digits=3),
    patterns.CL100K: partial(pipelines.llama3, digits=3),
    patterns.QWEN: partial(pipelines.llama3, digits=1),
    patterns.MULTILINGUAL: partial(pipelines.llama3, digits=3, letter=r"[\p{L}\p{M}]"),
    patterns.O200K: pipelines.o200k,
}
# These look no further than one character and its marks.
_BY_CLUSTER = {"BertNormalizer", "Lowercase", "NFC", "NFD", "NFKC", "NFKD", "Nmt", "StripAccents"}
_BY_CHARACTER = {*_BY_CLUSTER, "Precompiled"}  # which goes by graphemes
_DROPS_WHITESPACE = {"BertPreTokenizer", "Whitespace", "WhitespaceSplit"}
_SPACE_RUNS = ({"Regex": " {2,}"}, {"Regex": " +"})
_MARK_SPACES = {"type": "Replace", "pattern": {"String": " "}, "content": SPACE_MARK}
_PREPEND_MARK = {"type": "Prepend", "prepend": SPACE_MARK}


@dataclass(frozen=True)
class DocumentStart:
    """A rule that puts a space, or its mark, before a segment."""

    unless: tuple[str, ...] = ()  # the segment begins with one of these
    first_only: bool = False  # only where a document begins


class SplittingFacts(TypedDict):
    """How text was split into words."""

    tier: int
    splitter: str
    tier_reason: str | None


@dataclass(frozen=True)
class Splitting:
    tier: int
    family: Family | None  # None on tier 3
    # What `tokenizers` does to a chunk; on tier 3, to a document.
    pipeline: TokenizerJson = field(repr=False)
    opening: DocumentStart | None = None
    whole_segments: bool = False  # there is no pre-tokenizer that cuts: the model sees each segment whole
    reason: str | None = None  # why the tier is not 1
    early_normalizers: list[TokenizerJson] = field(default_factory=list)  # the segmenter's, and not in the pipeline

    @property
    def facts(self) -> SplittingFacts:
        name = self.family.name if self.family else "tokenizers"
        return {"tier": self.tier, "splitter": name, "tier_reason": self.reason}


def splitting_pipeline(base: Base) -> TokenizerJson:
    return {name: base.spec[name] for name in ("added_tokens", "normalizer", "pre_tokenizer")}


def choose_splitting(base: Base) -> Splitting:
    normalizers, steps = _steps_of(base)
    late = [token["content"] for token in base.spec["added_tokens"] if token["normalized"] and normalizers]
    if not late and (splitting := _by_hand(normalizers, steps)):
        return splitting
    if _can_come_first(normalizers, steps, late):
        splitting = _by_hand([], steps) or _by_automata(base, steps)
        return replace(splitting, early_normalizers=normalizers) if splitting.family else splitting
    if late:
        return on_tier_3(base, f"its added token {late[0]!r} is looked for in the normalized text")
    return _by_safe_cuts(normalizers, steps) or on_tier_3(base, _no_safe_cut(normalizers + steps))


def _by_hand(normalizers: list[TokenizerJson], steps: list[TokenizerJson]) -> Splitting | None:
    """With a hand-written table of cuts and a scanner, which need no building and are the fastest."""
    return _by_pattern(normalizers, steps) or _by_space_mark(normalizers, steps) or _by_delimiters(normalizers, steps)


def _can_come_first(normalizers: list[TokenizerJson], steps: list[TokenizerJson], late: list[str]) -> bool:
    """Whether the segmenter can do the normalizing. The scheme `first` asks where a character was before that."""
    if not _BY_CLUSTER.issuperset(_kinds(normalizers)) or (normalizers and _marks_first(steps)):
        return False
    return not late or len(set(map(normalizing_with(normalizers), late)) - {""}) == len(late)


def _by_automata(base: Base, steps: list[TokenizerJson]) -> Splitting:
    """The first steps, as far as they compile, cut the chunks. The rest is done once for each distinct chunk."""
    from tokenmill.tokenizer.words.pattern_steps import compiled_steps

    if not any(map(_cuts, steps)) or _marks_first(steps):
        return on_tier_3(base, _no_safe_cut(steps))
    compiled, rest, refusal = compiled_steps(steps)
    left = rest
    if compiled and rest and _only_spells(rest[0]):
        _, left, refusal = compiled_steps(rest[1:])
    if compiled and not left:
        return Splitting(1, pipelines.compiled_patterns(compiled, rest), _pipeline([], rest))
    if len(WordFinder(_pipeline([], compiled)).lists(["Cut these words up"])[0]) > 1:  # else chunks would seldom repeat
        family = pipelines.compiled_patterns(compiled, None)
        return Splitting(2, family, _pipeline([], rest), reason=refusal or _no_scanner(left))
    if splitting := _by_safe_cuts([], steps):
        return replace(splitting, reason=refusal or splitting.reason)
    return on_tier_3(base, refusal or _no_safe_cut(steps))


def _only_spells(step: TokenizerJson) -> bool:
    return not _cuts(step) and step.get("replacement", SPACE_MARK) == SPACE_MARK


def on_tier_3(base: Base, reason: str) -> Splitting:
    whole = base.spec["model"]["type"] in ("BPE", "Unigram") and not any(map(_cuts, _steps_of(base)[1]))
    return Splitting(3, None, splitting_pipeline(base), whole_segments=whole, reason=reason)


def _steps_of(base: Base) -> tuple[list[TokenizerJson], list[TokenizerJson]]:
    """Of the normalizer, and of the pre-tokenizer."""
    normalizers, steps = components(base.spec["normalizer"]), components(base.spec["pre_tokenizer"])
    if _MARK_SPACES in normalizers[-1:]:  # then there is no space left to split at
        steps = [
            step for step in steps if step["type"] != "Split" or step["pattern"] != {"String": " "} or step["invert"]
        ]
    return normalizers, steps


def _cuts(step: TokenizerJson) -> bool:
    return step.get("split", True) and step.get("use_regex", True)


def _by_pattern(normalizers: list[TokenizerJson], steps: list[TokenizerJson]) -> Splitting | None:
    if normalizers or _kinds(steps) not in (["ByteLevel"], ["Split", "ByteLevel"]):
        return None
    to_bytes, make_family = steps[-1], _SCANNED_PATTERNS.get(_pattern_of(steps[0]))
    if not make_family or (len(steps) == 2 and (to_bytes["use_regex"] or to_bytes["add_prefix_space"])):
        return None
    pipeline = _pipeline(normalizers, [*steps[:-1], to_bytes | {"add_prefix_space": False}])
    opening = DocumentStart(unless=(" ",)) if to_bytes["add_prefix_space"] else None
    return Splitting(1, make_family(), pipeline, opening)


def _pattern_of(step: TokenizerJson) -> str:
    """The pattern whose matches the step makes into words, if that is what it does."""
    if step["type"] == "ByteLevel" and step["use_regex"]:
        return patterns.GPT2
    if step["type"] == "Split" and (step["behavior"], step["invert"]) in (("Isolated", False), ("Removed", True)):
        return step["pattern"].get("Regex", "")
    return ""


def _by_space_mark(normalizers: list[TokenizerJson], steps: list[TokenizerJson]) -> Splitting | None:
    if not steps and normalizers in ([_MARK_SPACES], [_PREPEND_MARK, _MARK_SPACES]):
        opening, splits = DocumentStart() if _PREPEND_MARK in normalizers else None, False
    elif not normalizers and _kinds(steps) == ["Metaspace"] and steps[0]["replacement"] == SPACE_MARK:
        scheme, splits = steps[0]["prepend_scheme"], steps[0]["split"]
        opening = None if scheme == "never" else DocumentStart((" ", SPACE_MARK), first_only=scheme == "first")
    else:
        return None
    family = pipelines.metaspace() if splits else pipelines.sentencepiece(marks_spaces=True)
    return Splitting(1, family, _pipeline([_MARK_SPACES], []), opening, whole_segments=not splits)


def _by_delimiters(normalizers: list[TokenizerJson], steps: list[TokenizerJson]) -> Splitting | None:
    if not all(step["type"] in (*_BY_CHARACTER, "Strip") or _shortens_spaces(step, " ") for step in normalizers):
        return None
    if _kinds(steps) in (["BertPreTokenizer"], ["WhitespaceSplit"]):
        name, prefix = "BERT" if steps[0]["type"] == "BertPreTokenizer" else "whitespace", ""
    elif _kinds(steps) == ["WhitespaceSplit", "Metaspace"] and steps[1]["prepend_scheme"] == "always":
        name = prefix = steps[1]["replacement"]
    else:
        return None
    pipeline = _pipeline(normalizers, steps)
    return Splitting(1, pipelines.delimited(name, pipeline, prefix), pipeline) if _cuts_at_space(pipeline) else None


def _by_safe_cuts(normalizers: list[TokenizerJson], steps: list[TokenizerJson]) -> Splitting | None:
    """The first step that cuts at spaces decides. Those before it must stay inside a word; those after it do."""
    cutting = next((step for step in steps if not _stays_in_word(step)), None)
    if not cutting or _marks_first(steps):
        return None
    drops, marks = cutting["type"] in _DROPS_WHITESPACE, cutting["type"] == "Metaspace" and cutting["split"]
    if not (drops or marks or _pattern_of(cutting) in _SCANNED_PATTERNS):
        return None
    space_forms = " " + (cutting["replacement"] if marks else "")
    if not all(_keeps_spaces(step, space_forms, drops) for step in normalizers):
        return None
    pipeline = _pipeline(normalizers, steps)
    if not _cuts_at_space(pipeline):
        return None
    family = pipelines.at_whitespace(pipeline["normalizer"]) if drops else pipelines.before_spaces(normalizers)
    return Splitting(2, family, pipeline, reason=_no_scanner(normalizers + steps))


def _stays_in_word(step: TokenizerJson) -> bool:
    return step["type"] == "Digits" or (
        step["type"] == "Punctuation" and step["behavior"] in ("Isolated", "Contiguous")
    )


def _keeps_spaces(step: TokenizerJson, space_forms: str, spaces_are_dropped: bool) -> bool:
    """Whether a normalizer treats a chunk that begins with a space as it would inside the text."""
    if step["type"] == "Strip":
        return spaces_are_dropped or not step["strip_left"]
    if step["type"] == "Replace" and not _shortens_spaces(step, space_forms):
        old, new = step["pattern"].get("String", ""), step["content"]
        return bool(old and new) and not any(character.isspace() or character in space_forms for character in old + new)
    return step["type"] in (*_BY_CHARACTER, "Replace")


def _shortens_spaces(step: TokenizerJson, space_forms: str) -> bool:
    return step["type"] == "Replace" and step["pattern"] in _SPACE_RUNS and step["content"] in list(space_forms)


def _cuts_at_space(pipeline: TokenizerJson) -> bool:
    """A Precompiled normalizer is a table, which could hold anything."""
    whole, first, second = WordFinder(pipeline).lists(["a b", "a", " b"])
    return bool(first and second) and whole == first + second


def _pipeline(normalizers: list[TokenizerJson], steps: list[TokenizerJson]) -> TokenizerJson:
    return {
        "normalizer": {"type": "Sequence", "normalizers": normalizers},
        "pre_tokenizer": {"type": "Sequence", "pretokenizers": steps},
    }


def _kinds(steps: list[TokenizerJson]) -> list[str]:
    return [step["type"] for step in steps]


def _marks_first(steps: list[TokenizerJson]) -> bool:
    return any(step.get("prepend_scheme") == "first" for step in steps)


def _no_scanner(steps: list[TokenizerJson]) -> str:
    return f"there is no compiled scanner for its steps ({', '.join(_kinds(steps))})"


def _no_safe_cut(steps: list[TokenizerJson]) -> str:
    named = f"its steps ({', '.join(_kinds(steps))})" if steps else "a tokenizer without a pre-tokenizer"
    return f"no cut is known to be safe for {named}"
