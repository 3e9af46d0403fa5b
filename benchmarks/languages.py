"""How often `--language` is right on the corpus `multilingual`: python -m benchmarks.languages

The corpus has no labels, so this unpacks its Debian packages again, and labels a document by the edition that it is
from. The handbook's editions are only partly translated. A document of it counts as English if 90% of its text is in
lines of the English edition, as translated if at most 10% is, and is left out as mixed otherwise. The other
editions have English pages and markup too: where their script is not Latin, a document with mostly ASCII letters is
left out as mixed.
"""

import json
import tempfile
from collections import Counter, defaultdict
from collections.abc import Iterator
from pathlib import Path

from benchmarks.make_corpus import documents, read_files, unpack
from tokenmill.corpus.cleaning.language import VARIETIES, identify, language_codes

_MODEL_CODES = {"nb": "no"}
_MIXED = 0.1


def handbook(scratch: Path) -> Iterator[tuple[str, str, str]]:
    editions = unpack("debian-handbook", scratch) / "usr/share/doc/debian-handbook/html"
    english = {line for text in read_files(editions / "en-US", "*.html") for line in text.splitlines()}
    for edition in sorted(editions.iterdir()):
        code = edition.name.partition("-")[0]
        for text in documents(read_files(edition, "*.html")):
            lines = text.splitlines()
            share = sum(len(line) for line in lines if line in english) / sum(map(len, lines))
            label = "en" if share >= 1 - _MIXED else _MODEL_CODES.get(code, code) if share <= _MIXED else "mixed"
            yield "handbook", label, text


def by_script(code: str, text: str) -> str:
    letters = Counter(character.isascii() for character in text if character.isalpha())
    return code if letters[False] > letters[True] else "mixed"


def labelled(scratch: Path) -> Iterator[tuple[str, str, str]]:
    """The part of the corpus, the label and the text of each document."""
    yield from handbook(scratch)
    for code in ("hi", "ja"):
        for text in documents(read_files(unpack(f"libreoffice-help-{code}", scratch), "*.html")):
            yield "help pages", by_script(code, text), text
    for code in ("ja", "zh", "ru", "de"):
        for text in documents(read_files(unpack(f"manpages-{code}", scratch) / "usr/share/man", "*.gz")):
            yield "manual pages", code if code == "de" else by_script(code, text), text


def main() -> None:
    answers: dict[str, Counter[tuple[str, str]]] = defaultdict(Counter)
    with tempfile.TemporaryDirectory() as scratch:
        Path(scratch).chmod(0o755)
        rows = list(labelled(Path(scratch)))
    for (part, label, _), number in zip(rows, identify([text for _, _, text in rows]), strict=True):
        found = language_codes()[number]
        answers[part][label, label if found in VARIETIES.get(label, ()) else found] += 1
    figures = {}
    for part, counts in (answers | {"all": sum(answers.values(), Counter())}).items():
        judged = Counter({pair: count for pair, count in counts.items() if pair[0] != "mixed"})
        wrong = Counter({f"{label} as {found}": count for (label, found), count in judged.items() if label != found})
        figures[part] = {
            "documents": judged.total(),
            "mixed": counts.total() - judged.total(),
            "languages": len({label for label, _ in judged}),
            "accuracy": round(1 - wrong.total() / judged.total(), 4),
            "commonest_mistakes": dict(wrong.most_common(5)),
        }
    print(json.dumps(figures, indent=1))


if __name__ == "__main__":
    main()
