"""Refusing settings of cleaning that cannot work or have no effect, before any source is read."""

from collections.abc import Sequence
from importlib.util import find_spec
from pathlib import Path

from tokenmill.corpus.cleaning.fasttext_models import FastTextModel, find_model
from tokenmill.corpus.cleaning.judging import Rules
from tokenmill.corpus.cleaning.matching import LEAST_THRESHOLD
from tokenmill.corpus.cleaning.named_files import named_file
from tokenmill.corpus.cleaning.quality.rules import check_quality, thresholds_for
from tokenmill.corpus.cleaning.scores import SCORE_COLUMN
from tokenmill.corpus.formats.column_names import URL
from tokenmill.errors import TokenmillError
from tokenmill.job import Source
from tokenmill.wording import install_extra


def prepare_cleaning(sources: Sequence[Source], memory: int | None, hub_token: str | None) -> list[Source]:
    """The sources with their fastText models found, and with the columns in `keep` that selection must give.

    `memory` is what a model may take, or None on a cluster.
    """
    _check_scoring(sources)
    models: dict[tuple[str, str | None], FastTextModel] = {}
    prepared = []
    for source in sources:
        score = source.score if _uses_score(source) else None
        try:
            _check_near_duplicates(source.near_duplicates)
            rules_of(source)
            if source.block_domains:
                named_file(source.block_domains, "--block-domains")
            if score and isinstance(score, str):
                wanted = (score, source.score_label)
                score = models[wanted] = models.get(wanted) or find_model(*wanted, memory, hub_token)
        except TokenmillError as error:
            raise TokenmillError(f"Source {source.name}: {error}" if len(sources) > 1 else str(error)) from None
        keep = [name for name in source.keep if name != SCORE_COLUMN.name or source.score is None]
        prepared.append(source.model_copy(update={"score": score, "keep": keep + [URL] * bool(source.block_domains)}))
    check_quality(sources)
    return prepared


def rules_of(source: Source) -> Rules:
    limits = {
        "blocked_domain": f"block_domains={Path(source.block_domains or '').name}",
        "language": f"language={','.join(source.language)}",
    }
    return Rules(thresholds_for(source), _language_numbers(source.language) if source.language else [], limits)


def keeps_score(source: Source) -> bool:
    """Of a source as the user gave it. Without a scorer, `keep="score"` means a column of its files."""
    return bool(source.score) and SCORE_COLUMN.name in source.keep


def _uses_score(source: Source) -> bool:
    return bool(source.score) and (source.min_score is not None or bool(source.top_score) or keeps_score(source))


def _check_scoring(sources: Sequence[Source]) -> None:
    """A job's settings reach all its sources, so each has to take effect only in one."""
    scored = [source for source in sources if source.score]
    if any(source.min_score is not None and source.top_score for source in scored):
        raise TokenmillError("min_score and top_score both say which documents stay. Give one of them.")
    for name in ("min_score", "top_score"):
        if _is_set(name, sources) and not _is_set(name, scored):
            raise TokenmillError(
                f"{name} has no effect without --score. Give a fastText model or a function, like --score model.bin. "
                'For a column that the files have, use --where "score > 0.5".'
            )
    models = [source for source in scored if isinstance(source.score, str)]
    if _is_set("score_label", sources) and not _is_set("score_label", models):
        raise TokenmillError("score_label has no effect without a fastText model. Give --score one, or remove it.")
    if scored and not any(map(_uses_score, scored)):
        raise TokenmillError("score has no effect by itself. Add --min-score, --top-score or --keep score.")


def _is_set(name: str, sources: Sequence[Source]) -> bool:
    return any(getattr(source, name) is not None for source in sources)


def _check_near_duplicates(threshold: bool | float) -> None:
    if not isinstance(threshold, bool) and not LEAST_THRESHOLD <= threshold <= 1:
        raise TokenmillError(
            f"near_duplicates cannot be {threshold:g}. "
            f"Give true, false, or a Jaccard similarity from {LEAST_THRESHOLD} to 1, like 0.8."
        )


def _language_numbers(languages: Sequence[str]) -> list[int]:
    if not find_spec("py3langid"):
        raise TokenmillError(f"--language needs py3langid. {install_extra('language')}")
    from tokenmill.corpus.cleaning.language import VARIETIES, language_codes

    codes, wanted = language_codes(), [language.lower() for language in languages]
    for language in wanted:
        if language not in codes:
            raise TokenmillError(f'There is no language "{language}". Choose from: {", ".join(sorted(set(codes)))}.')
    wanted += [variety for language in wanted for variety in VARIETIES.get(language, ())]
    return [number for number, code in enumerate(codes) if code in wanted]
