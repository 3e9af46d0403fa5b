"""Rows for the terminal, and as JSON. Text goes in as `Text`, which rich never reads as markup."""

import json

from rich.console import Console
from rich.text import Text

from tokenmill.output.provenance.lookup import Origin
from tokenmill.output.provenance.outputs import Output, Row
from tokenmill.output.provenance.token_text import Token
from tokenmill.tokens.dataset.layout import NO_LOSS
from tokenmill.wording import counted, printable, shorten

_MOST_TOKENS = 200
_MOST_CHARACTERS = 800
_ABOUT_DROPS = ("reason", "limit", "value", "detail", "note")
_ANSWER_TITLES = {"target": "target, which is learned:", "chosen": "chosen:", "rejected": "rejected:"}
_CONTEXT_CHARACTERS = 60
_BOUNDARY = "│"
# Neighbouring tokens take turns.
_PLAIN = ("color(16) on color(153)", "color(16) on color(223)", "color(16) on color(183)")
_LEARNED = ("color(16) on color(114)", "color(16) on color(157)")
_NOT_LEARNED = ("color(16) on color(250)", "color(16) on color(254)")


def json_line(output: Output, row: Row, with_number: bool = False) -> str:
    found = _place(output, row.origin) | {"text": row.text}
    if with_number and row.split:
        found |= {"split": row.split, "number": row.number}
    if row.ids is not None and row.labels is not None:
        found["learned"] = output.decoder.learned(row.ids, row.labels)
    found |= {name: output.decoder.document(ids) for name, ids in row.answers.items()}
    if row.ids is not None and output.info.kind != "documents" and "label" in row.columns:
        found["label"] = row.columns["label"]
    found |= {name: value for name in _ABOUT_DROPS if (value := getattr(row, name)) is not None}
    if row.original:
        found["duplicate_of"] = _place(output, row.original.origin)
        if row.reason != "duplicate":
            found["original_text"] = row.original.text
    return json.dumps(found)


def _place(output: Output, origin: Origin | None) -> dict[str, object]:
    return origin._asdict() if origin else {"source": output.lone_source, "file": None, "row": None}


class RowPrinter:
    def __init__(self, output: Output, whole: bool, wanted: str | None = None) -> None:
        self._wanted = wanted
        self._output = output
        self._whole = whole
        self._console = Console(highlight=False, soft_wrap=True)
        self._has_colour = self._console.color_system is not None and not self._console.no_color
        self._has_labels = self._was_shortened = False

    def print(self, row: Row) -> None:
        self._print_heading(f"dropped: {row.reason}" if row.reason else f"{row.split} row {row.number}", row)
        self._print_body(row)
        self._print_found(row.text or "")
        if original := row.original:
            kept = f", kept as {original.split} row {original.number}" if original.split else ""
            self._print_heading(f"its original{kept}", original)
            if row.reason != "duplicate":
                self._print_text(original)
        self._console.print()

    def print_summary(self) -> None:
        output = self._output
        lines = [", ".join(f"{split}: {counted(output.size(split), 'row')}" for split in output.splits)]
        if dropped := output.dropped_counts():
            listing = ", ".join(f"{reason} {count:,}" for reason, count in dropped.most_common())
            lines.append(f"dropped: {listing}" + (" (see them with --dropped REASON)" if output.is_traced else ""))
        if self._has_labels and self._has_colour:
            lines.append("Green tokens are learned, and grey ones are not.")
        if self._was_shortened:
            lines.append("Long rows are shortened. --full or --row N shows them whole.")
        if not output.is_traced:
            lines.append("This folder does not record each row's file and row. Run the job again to record them.")
        for line in filter(None, lines):
            self._line(line, "dim")

    def _print_heading(self, title: str, row: Row) -> None:
        facts = [counted(len(row.ids), "token")] if row.ids is not None else []
        if row.labels is not None:
            facts.append(f"{sum(label != NO_LOSS for label in row.labels):,} learned")
        if origin := row.origin:
            source = "" if origin.source == origin.file else f"source {origin.source}, "
            facts.insert(0, f"{source}{origin.file}, row {origin.row}")
        elif self._output.lone_source:
            facts.insert(0, f"source {self._output.lone_source}")
        if row.value is not None:
            facts.append(f"measured {row.value}" + (f" against {row.limit}" if row.limit else ""))
        style = "bold red" if row.reason else "bold"
        self._console.print(Text.assemble((printable(title), style), *(f" · {printable(fact)}" for fact in facts)))

    def _print_body(self, row: Row) -> None:
        if row.detail:
            self._line(row.detail, "yellow")
        if row.ids is None:
            self._print_text(row)
        else:
            self._print_tokens(row, row.ids, row.labels)
        for name, ids in row.answers.items():
            self._line(_ANSWER_TITLES[name], "dim")
            self._print_tokens(Row(None, self._output.decoder.document(ids)), ids, None)
        for name, value in row.columns.items():
            self._line(f"{name}: {value if self._whole else shorten(str(value), 200)}", "dim")

    def _print_found(self, text: str) -> None:
        """A long row is shortened, perhaps by the very text that was looked for."""
        if self._wanted and (start := text.find(self._wanted)) >= 0:
            end = start + len(self._wanted)
            before, after = text[max(0, start - _CONTEXT_CHARACTERS) : start], text[end : end + _CONTEXT_CHARACTERS]
            found = printable(before), (printable(self._wanted), "bold reverse"), printable(after)
            self._console.print(Text.assemble((f"found at character {start:,}: ", "dim"), *found))

    def _print_text(self, row: Row) -> None:
        if row.text:
            self._console.print(Text(_lines(self._shortened(row.text))))
        elif not row.note:
            self._line("(no text)", "dim")
        if row.note:
            self._line(row.note, "dim")

    def _print_tokens(self, row: Row, ids: list[int], labels: list[int] | None) -> None:
        decoder = self._output.decoder
        self._has_labels |= labels is not None
        # What an example teaches is mostly at its end, so a long row loses its middle.
        is_long = not self._whole and len(ids) > _MOST_TOKENS
        self._was_shortened |= is_long
        parts = [slice(_MOST_TOKENS // 2), slice(-_MOST_TOKENS // 2, None)] if is_long else [slice(None)]
        stretches = [decoder.tokens(ids[part], labels and labels[part]) for part in parts]
        gap = f" … {counted(len(ids) - _MOST_TOKENS, 'more token')} … "
        if self._has_colour:
            self._console.print(Text.assemble((gap, "dim")).join(map(_coloured, stretches)))
            return
        self._print_text(row)
        self._line("tokens: " + gap.join(_BOUNDARY.join(token.text for token in tokens) for tokens in stretches))
        for text in decoder.learned(ids, labels) if labels else ():
            self._line(f"learned: {self._shortened(text)}")

    def _shortened(self, text: str) -> str:
        is_long = not self._whole and len(text) > _MOST_CHARACTERS
        self._was_shortened |= is_long
        return shorten(text, _MOST_CHARACTERS) if is_long else text

    def _line(self, text: str, style: str = "") -> None:
        self._console.print(Text(printable(text), style))


def _coloured(tokens: list[Token]) -> Text:
    text = Text()
    for position, token in enumerate(tokens):
        styles = _PLAIN if token.is_learned is None else _LEARNED if token.is_learned else _NOT_LEARNED
        style = styles[position % len(styles)] + (" bold" if token.is_special else "")
        # A line end would be invisible, and its colour would run on to the edge of the window.
        *lines, last = token.text.split("\n")
        for line in lines:
            text.append(printable(line) + "↵", style).append("\n")
        text.append(printable(last), style)
    return text


def _lines(text: str) -> str:
    return "\n".join(map(printable, text.split("\n")))
