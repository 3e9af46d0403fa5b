"""Finding what the assistant writes, from nothing but the template's output.

Marks (see `marking`) say where each message ends in the real text. From there, the text is compared with a rendering of
a shorter chat:

- A turn starts where the prompt for it ends: after the mark of the message before it, and after what the template adds
  when it asks the model for a turn.
- A turn ends where the chat would end if this turn were the last: after the turn's own mark, and after its closing.

Only the few characters after a mark are compared. So it does not matter if the template rewrites earlier turns, or if a
message quotes another one.
"""

import re
from bisect import bisect_left, bisect_right
from collections.abc import Sequence
from contextlib import suppress
from itertools import accumulate, pairwise, takewhile
from os.path import commonprefix
from typing import NamedTuple

from tokenmill.corpus.examples.values import BadExample, Message, Tools
from tokenmill.tokenizer.chat.dialect import ChatDialect
from tokenmill.tokenizer.chat.marking import Mark, Marked, Marker, markers_for
from tokenmill.tokenizer.chat.sandbox import Renderer

_TAG = r"<[^<>\s]{1,40}>|\[/?[A-Z_]{2,40}\]"
_LONGEST_TAG = 100
_REASONING_TAG = re.compile(r"[<\[][^<>\s]*think[^<>\s]*[>\]]", re.IGNORECASE)
_EMPTY_REASONING = re.compile(r"\n(?=</think>)")
_ANSWER = "Answer"
_BEGINNING = Mark(-1, "", 0)


class Span(NamedTuple):
    message: int
    start: int
    end: int


class Unproved(BadExample):
    def __init__(self, cause: str) -> None:
        super().__init__(f"the assistant's turns cannot be told from the rest, because {cause}")
        self.cause = cause


class SpanFinder:
    def __init__(self, render: Renderer, dialect: ChatDialect, added_tokens: Sequence[str]) -> None:
        self.render, self.dialect = render, dialect
        odd_tokens = [token for token in added_tokens if token.strip() and not re.fullmatch(_TAG, token)]
        tags = "|".join([*map(re.escape, sorted(odd_tokens, key=len, reverse=True)), _TAG])
        self._atom = re.compile(f"{tags}|\\w+|.", re.DOTALL)
        self.next_tag = re.compile(f"\\s*(?:{tags})")
        self.question = dialect.translate({"role": "user", "content": "Question"})
        self.answer = dialect.translate({"role": "assistant", "content": _ANSWER})
        self.last_prompt, self.stops_at_next_tag, self.closings_differ = self._endings()
        self.prompt = render([self.question], prompt=True).rpartition("Question")[2]
        unprompted = render([self.question]).rpartition("Question")[2]
        self.prompt_addition = self.prompt[self.shared_length(self.prompt, unprompted) :]
        self.answer_opening = ""
        chat = [self.question, self.answer, self.question, self.answer]
        text = render(chat)
        first = self(chat, None, text, tagged=False)[0]
        # What the model writes before its answer, like gpt-oss's channel.
        self.answer_opening = text[first.start : first.end].partition(_ANSWER)[0]

    def _endings(self) -> tuple[str, bool, bool]:
        """How the template ends a chat, by a plain answer that is the last message, and one that is not."""
        last = self.render([self.question, self.answer]).rpartition(_ANSWER)[2]
        followed = self.render([self.question, self.answer, self.question]).rpartition(_ANSWER)[2]
        closing = last[: self.shared_length(last, followed)]
        surplus, last_prompt = last[len(closing) :].strip(), ""
        if surplus and not self.next_tag.fullmatch(surplus):
            # Some end every chat with a prompt. It begins as the user's header does, which is no part of the closing.
            ends = [tag.end() for tag in self.next_tag.finditer(closing) if tag.end() < len(closing)]
            last_prompt = last[ends[-1] if ends else len(closing) :]
        # GLM has no closing token: the model stops by writing the tag that opens the next turn.
        # gpt-oss closes the last turn with another token than the rest.
        return last_prompt, not last.strip(), not closing.strip()

    def __call__(self, messages: list[Message], tools: Tools, text: str, tagged: bool = True) -> list[Span]:
        """The spans of all the assistant's messages, in `text`, which is the chat as rendered."""
        for marker in markers_for(text):
            marked = [marker.mark(message, number) for number, message in enumerate(messages)]
            try:
                whole = marker.read(self.render(marked, tools))
            except BadExample:
                continue
            if whole.text == text:
                spans = _Search(self, marker, marked, tools, whole).spans()
                tagged &= self.render.has_generation_tags
                return self._as_tagged(spans, messages, tools, marker.edge) if tagged else spans
        raise Unproved("the template treats a message differently once it is marked")

    def _as_tagged(self, spans: list[Span], messages: list[Message], tools: Tools, edge: str) -> list[Span]:
        """The template's own `{% generation %}` blocks may leave out a turn or its beginning. They never add to a span,
        since some take in the header, and never cut its end, since some forget the closing token.
        """
        edges = list(accumulate(map(len, "".join(self.render.pieces(messages, tools, edge=edge)).split(edge))))
        blocks = [(start, end) for start, end in zip(edges[::2], edges[1::2], strict=False) if end > start]
        narrowed = []
        for span in spans:
            first = bisect_right(blocks, span.start, key=lambda block: block[1])
            if first < len(blocks) and blocks[first][0] < span.end:
                narrowed.append(span._replace(start=max(span.start, blocks[first][0])))
        return narrowed

    def shared_length(self, first: str, second: str) -> int:
        """Of the beginning that both have. `<think>` and `<tool_call>` share nothing: a tag or a word is never cut."""
        length = len(commonprefix([first, second]))
        return min(self._atom_start(first, length), self._atom_start(second, length))

    def _atom_start(self, text: str, at: int) -> int:
        if at == len(text):
            return at
        return next(atom.start() for atom in self._atom.finditer(text, max(0, at - _LONGEST_TAG)) if atom.end() > at)


class _Search:
    """The search in one chat."""

    def __init__(
        self, finder: SpanFinder, marker: Marker, messages: list[Message], tools: Tools, whole: Marked
    ) -> None:
        self._finder, self._marker, self._messages, self._tools, self._whole = finder, marker, messages, tools, whole
        self._turns = [number for number, message in enumerate(messages) if message["role"] == "assistant"]
        # A shorter chat may go on at the first of the assistant's messages in a row, or in the middle of many.
        turns = set(self._turns)
        self._cuts = [turn for turn in self._turns if turn - 1 not in turns or turn - 2 in turns]
        self._marks: dict[int, list[Mark]] = {}
        for mark in whole.marks:
            self._marks.setdefault(mark.message, []).append(mark)

    def spans(self) -> list[Span]:
        spans = [span for turn in self._turns for span in self._spans_of(turn)]
        self._check(spans)
        return spans

    def _spans_of(self, turn: int) -> list[Span]:
        before, message, own = self._context(turn), self._messages[turn], self._own_marks(turn)
        if not own and "tool_calls" not in message and self._marker.has_text(message.get("content")):
            raise Unproved(f"the template leaves out the text of message {turn + 1}")
        later = self._marks.get(turn + 1)
        if own and later and own[0].at < later[0].at < own[-1].at:
            return self._spans_around_results(turn, before, own)
        anchor, start = self._start(before)
        end = self._end([*before, message], own[-1] if own else anchor, turn == len(self._messages) - 1)
        return [Span(turn, start, max(start, end))]

    def _spans_around_results(self, turn: int, before: list[Message], own: list[Mark]) -> list[Span]:
        """Gemma 4 writes a message's tool calls, then the tools' results, and only then the message's text."""
        message = self._messages[turn]
        calls = {key: value for key, value in message.items() if key != "content"}
        later = (self._messages[number] for number in range(turn + 1, len(self._messages)))
        results = list(takewhile(lambda other: other["role"] == "tool", later))
        if own[-1].field != "c" or not results:
            raise Unproved(f"the template puts other messages inside message {turn + 1}")
        is_last = turn + len(results) == len(self._messages) - 1
        return [
            Span(turn, self._start(before)[1], self._end([*before, calls], own[-2], False)),
            Span(
                turn,
                self._start([*before, calls, *results])[1],
                self._end([*before, message, *results], own[-1], is_last),
            ),
        ]

    def _context(self, turn: int) -> list[Message]:
        """The messages before the turn, less the middle of a long chat, or the work would grow with its square."""
        earlier = bisect_left(self._cuts, turn)
        if earlier < 2 or not (turn - 1 in self._marks or self._cuts[earlier - 1] in self._marks):
            return self._messages[:turn]
        return self._messages[: self._cuts[0]] + self._messages[self._cuts[earlier - 1] : turn]

    def _start(self, before: list[Message]) -> tuple[Mark, int]:
        """The last mark before the turn, and where the turn starts."""
        text = self._whole.text
        if not before:
            return self._start_without_prompt(before)
        try:
            prompt = self._rendered(before, prompt=True)
        except BadExample:  # the template wants a question first
            return self._start_without_prompt(before)
        last = next((mark for mark in reversed(prompt.marks) if mark.message in self._marks), _BEGINNING)
        anchor = last._replace(at=_same_place(last, prompt, self._whole))
        opening = prompt.text[last.at :]
        if text.startswith(opening, anchor.at) and self._asks(before, prompt):
            start = anchor.at + len(opening)
            # Reasoning that is empty leaves a blank line, which most tokenizers join to the prompt's line end.
            blank = _EMPTY_REASONING.match(text, start) if opening.endswith("\n") else None
            return anchor, blank.end() if blank else start
        return anchor, self._after(anchor, self._header(before, last, prompt))

    def _asks(self, before: list[Message], prompt: Marked) -> bool:
        """Whether the template adds a prompt here. Some never do, and some not after a tool's result."""
        usual = self._finder.prompt_addition
        return (bool(usual) and prompt.text.endswith(usual)) or prompt.text != self._rendered(before).text

    def _start_without_prompt(self, before: list[Message]) -> tuple[Mark, int]:
        anchor = next((mark for mark in reversed(self._whole.marks) if mark.message < len(before)), _BEGINNING)
        header = self._before_answer(before, anchor, self._whole)[0]
        return anchor, self._after(anchor, header.removesuffix(self._finder.answer_opening).rstrip(" "))

    def _after(self, anchor: Mark, header: str) -> int:
        here = self._whole.text[anchor.at : anchor.at + len(header) + _LONGEST_TAG]
        return anchor.at + self._finder.shared_length(header, here)

    def _header(self, before: list[Message], last: Mark, prompt: Marked) -> str:
        """For when the prompt tells nothing, or has more than the turn does, like an opening `<think>`."""
        header, piece_ends = self._before_answer(before, last, prompt)
        header, unprompted = header.rstrip(" "), self._rendered(before)
        opening, closing = prompt.text[last.at :], unprompted.text[_same_place(last, prompt, unprompted) :]
        prompted = self._finder.shared_length(opening, header)
        if reasoning := _REASONING_TAG.search(header, 0, prompted):
            prompted = reasoning.start()
        closed = self._finder.shared_length(closing, header)
        if not header[closed:prompted].strip() or "assistant" in header[prompted:].lower():
            return header
        # What the template writes in one piece with the header, and without the answer, is header too.
        piece_end = next(end for end in piece_ends if end >= prompted)
        return header[: piece_end if piece_end <= len(header) else prompted]

    def _before_answer(self, before: list[Message], mark: Mark, source: Marked) -> tuple[str, list[int]]:
        """What stands between a mark of `source` and a plain answer, and where in that the template's pieces end."""
        finder, number = self._finder, len(self._messages)
        pieces = finder.render.pieces([*before, self._marker.mark(finder.answer, number), finder.question], self._tools)
        answered = self._marker.read("".join(pieces))
        answer_end = next((mark.at for mark in answered.marks if mark.message == number), None)
        if answer_end is None:
            raise Unproved("the template leaves out the assistant's text")
        at = _same_place(mark, source, answered)
        ends = accumulate(len(self._marker.read(piece).text) for piece in pieces)
        return answered.text[at : answer_end - len(_ANSWER)], [end - at for end in ends]

    def _end(self, chat: list[Message], own: Mark, is_last: bool) -> int:
        """`chat` ends with the turn. Its closing is what follows its last mark, whether the chat goes on or not."""
        finder, text = self._finder, self._whole.text
        other = self._followed(chat) if is_last else self._as_last(chat)
        there = other.text[_same_place(own, self._whole, other) :]
        if is_last:
            last, followed = text[own.at :].removesuffix(finder.last_prompt), there
        else:
            last, followed = there.removesuffix(finder.last_prompt), text[own.at : own.at + len(there) + _LONGEST_TAG]
        closing = last[: finder.shared_length(last, followed)]
        end = own.at + len(closing.rstrip())
        if finder.stops_at_next_tag or (finder.closings_differ and last[len(closing) :].strip()):
            tag = finder.next_tag.match(text, end)
            return tag.end() if tag else own.at + len(closing.rstrip(" "))
        return end

    def _as_last(self, chat: list[Message]) -> Marked:
        try:
            return self._rendered(chat)
        except BadExample:  # the template wants a question first
            return self._rendered([*chat[:-1], self._finder.question, chat[-1]])

    def _followed(self, chat: list[Message]) -> Marked:
        """The chat as it would be if it went on."""
        followers = [self._finder.question]
        if calls := chat[-1].get("tool_calls"):
            result = {"role": "tool", "content": "Result", "tool_call_id": calls[-1].get("id", "trial0001")}
            followers.insert(0, self._finder.dialect.translate(result | {"name": calls[-1]["function"]["name"]}))
        for follower in followers:
            with suppress(BadExample):
                return self._rendered([*chat, follower])
        return self._rendered(chat)

    def _rendered(self, messages: list[Message], prompt: bool = False) -> Marked:
        return self._marker.read(self._finder.render(messages, self._tools, prompt))

    def _own_marks(self, turn: int) -> list[Mark]:
        """Where each field of the message is first written."""
        firsts = {mark.field: mark for mark in reversed(self._marks.get(turn, []))}
        return sorted(firsts.values(), key=lambda mark: mark.at)

    def _check(self, spans: list[Span]) -> None:
        """The spans do not overlap. Each turn's own marks lie in its spans, and nobody else's do."""
        if any(first.end > second.start for first, second in pairwise(spans)):
            raise Unproved("the template writes them into each other")
        starts = [span.start for span in spans]
        for number, message in enumerate(self._messages):
            is_turn = message["role"] == "assistant"
            for mark in self._own_marks(number) if is_turn else self._marks.get(number, []):
                near = spans[max(0, (after := bisect_right(starts, mark.at)) - 2) : after]
                if is_turn and not any(span.message == number and mark.at <= span.end for span in near):
                    raise Unproved(f"the template writes message {number + 1} outside its turn")
                if not is_turn and any(span.start < mark.at < span.end for span in near):
                    raise Unproved(f"the template writes message {number + 1} into the assistant's turn")


def _same_place(mark: Mark, source: Marked, target: Marked) -> int:
    """Where a mark of `source` is in `target`. A tool's name may be written twice: in the call, and with the result."""
    if mark.message == _BEGINNING.message:
        return 0
    repeat = bisect_left(source.places.get(mark[:2], []), mark.at)
    places = target.places.get(mark[:2], [])
    if repeat >= len(places):
        raise Unproved(f"the template shows message {mark.message + 1} only in some chats")
    return places[repeat]
