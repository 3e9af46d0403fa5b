"""Refusing settings of cleaning that cannot work, before any file is read."""

from collections.abc import Sequence
from importlib.util import find_spec

from tokenmill.cleaning.bands import LEAST_THRESHOLD
from tokenmill.cleaning.judging import Rules
from tokenmill.cleaning.quality import RULE_SETS, thresholds_of
from tokenmill.errors import TokenmillError
from tokenmill.job import Source
from tokenmill.sources.arguments import listed_sources


def check_cleaning(sources: Sequence[Source]) -> None:
    """A job's settings reach all its sources, so a threshold only has to take effect in one."""
    used: set[str] = set()
    for source in sources:
        try:
            _check_near_duplicates(source.near_duplicates)
            used.update(rules_of(source).thresholds)
        except TokenmillError as error:
            raise TokenmillError(f"Source {source.name}: {error}" if len(sources) > 1 else str(error)) from None
    for source in sources:
        given = {name: name for name in source.quality_thresholds}
        for name, threshold in (given | ({"stop_words": "min_stop_words"} if source.stop_words else {})).items():
            if threshold not in used:
                thresholds_of("fineweb", source.quality_thresholds)  # refuses a name that no rules have
                fitting = [rules for rules in RULE_SETS if threshold in thresholds_of(rules, {})]
                raise TokenmillError(
                    f"{name} has no effect, because no source has the quality rules that use it. "
                    f"Set --quality to one of {', '.join(fitting)}, or remove it."
                )


def rules_of(source: Source) -> Rules:
    thresholds = thresholds_of(source.quality, source.quality_thresholds) if source.quality else {}
    if source.stop_words and (least := thresholds.get("min_stop_words") or 0) > len(set(source.stop_words)):
        raise TokenmillError(
            f"A document needs {least:g} different stop words, but stop_words has {len(set(source.stop_words))}. "
            "Give more, or lower min_stop_words in --quality-thresholds."
        )
    return Rules(thresholds, _language_numbers(source.language) if source.language else [])


def benchmark_sources(source: Source) -> list[Source]:
    """What `decontaminate` names. The job's own settings do not apply to these, and all their text counts."""
    listed = listed_sources(source.decontaminate) if source.decontaminate else []
    benchmarks = [Source(item) if isinstance(item, str) else item for item in listed]
    return [item if item.column or item.query else item.model_copy(update={"column": ["*"]}) for item in benchmarks]


def _check_near_duplicates(threshold: bool | float) -> None:
    if not isinstance(threshold, bool) and not LEAST_THRESHOLD <= threshold <= 1:
        raise TokenmillError(
            f"near_duplicates cannot be {threshold:g}. "
            f"Give true, false, or a Jaccard similarity from {LEAST_THRESHOLD} to 1, like 0.8."
        )


def _language_numbers(languages: Sequence[str]) -> list[int]:
    if not find_spec("py3langid"):
        raise TokenmillError("--language needs py3langid. Install it with `pip install 'tokenmill[language]'`.")
    from tokenmill.cleaning.language import VARIETIES, language_codes

    codes, wanted = language_codes(), [language.lower() for language in languages]
    for language in wanted:
        if language not in codes:
            raise TokenmillError(f'There is no language "{language}". Choose from: {", ".join(sorted(set(codes)))}.')
    wanted += [variety for language in wanted for variety in VARIETIES.get(language, ())]
    return [number for number, code in enumerate(codes) if code in wanted]
