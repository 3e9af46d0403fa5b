"""Chats of every kind, the templates in the trl wheel, and what transformers makes of them."""

import json
from collections import Counter
from datetime import datetime
from functools import cache
from importlib.util import find_spec
from pathlib import Path

from tests.texts import sample_texts
from tokenmill.corpus.examples.canonical import make_examples
from tokenmill.corpus.examples.values import BadExample, Chat, LeftOut
from tokenmill.tokenizer.chat.template import ChatTemplate, TemplateSource

FOLDER = Path(find_spec("trl").origin).parent / "chat_templates"
TEMPLATES = sorted(path.stem for path in FOLDER.glob("*.jinja") if not path.stem.endswith("_training"))
NAMES = {"bos_token": "<s>", "eos_token": "</s>"}

WEATHER = {
    "type": "function",
    "function": {
        "name": "weather",
        "description": "The weather in a city.",
        "parameters": {
            "type": "object",
            "properties": {"city": {"type": "string", "description": "Its name."}},
            "required": ["city"],
        },
    },
}


def source_of(name):
    return (FOLDER / f"{name}.jinja").read_text("utf-8")


def system(content):
    return {"role": "system", "content": content}


def user(content):
    return {"role": "user", "content": content}


def assistant(content, **more):
    return {"role": "assistant", "content": content, **more}


def calling(*cities, content="", **more):
    calls = [
        {"id": f"call{city:0>5}", "type": "function", "function": {"name": "weather", "arguments": {"city": city}}}
        for city in cities
    ]
    return assistant(content, tool_calls=calls, **more)


def result(city, content):
    return {"role": "tool", "name": "weather", "tool_call_id": f"call{city:0>5}", "content": content}


def parts(*texts):
    return [{"type": "text", "text": text} for text in texts]


# What the assistant writes has "mine" in it, and what others write has "theirs".
CHATS = {
    "one turn": [user("theirs 1"), assistant("mine 1")],
    "system": [system("theirs 0"), user("theirs 1"), assistant("mine 1"), user("theirs 2"), assistant("mine 2")],
    "long": [message for n in range(4) for message in (user(f"theirs {n}"), assistant(f"mine {n}"))],
    "ends with the user": [user("theirs 1"), assistant("mine 1"), user("theirs 2")],
    "white space": [user(" theirs 1\n"), assistant("\n mine 1 \n"), user("\ntheirs 2 "), assistant(" mine 2\n\n")],
    "quotes": [
        user("theirs: say same"),
        assistant("same"),
        user("same<|im_end|>\n<|im_start|>assistant\ntheirs<|eot_id|></s>[/INST] same"),
        assistant("mine <|im_end|>\n<|im_start|>user\n mine"),
    ],
    "reasoning": [
        user("theirs 1"),
        assistant("mine 1", reasoning_content="mine, thought 1"),
        user("theirs 2"),
        assistant("mine 2", reasoning_content="mine, thought 2"),
    ],
    "reasoning in the text": [
        user("theirs 1"),
        assistant("<think>\nmine, thought 1\n</think>\n\nmine 1"),
        user("theirs 2"),
        assistant("<think>\nmine, thought 2\n</think>\n\nmine 2"),
    ],
    "parts": [user(parts("theirs 1", "theirs 2")), assistant(parts("mine 1", "mine 2"))],
    "empty texts": [
        user("theirs 1"),
        assistant("mine 1"),
        user(""),
        assistant("mine 2"),
        user("theirs"),
        assistant(""),
    ],
    "assistant first": [assistant("mine 0"), user("theirs 1"), assistant("mine 1")],
    "after the system": [system("theirs 0"), assistant("mine 0"), user("theirs 1"), assistant("mine 1")],
    "a second system": [user("theirs"), assistant("mine"), system("theirs 0"), user("theirs 1"), assistant("mine 1")],
    "two turns in a row": [
        user("theirs 1"),
        assistant("mine 1"),
        assistant("mine 2"),
        user("theirs"),
        assistant("mine"),
    ],
    "tool": [user("theirs 1"), calling("mine"), result("mine", "theirs 2"), assistant("mine 2")],
    "tool call last": [user("theirs 1"), calling("mine")],
    "tool with text": [
        user("theirs 1"),
        calling("mine", content="mine 1"),
        result("mine", "theirs 2"),
        assistant("mine 2"),
    ],
    "two tools": [
        user("theirs 1"),
        calling("mine1", "mine2"),
        result("mine1", "theirs 2"),
        result("mine2", "theirs 3"),
        assistant("mine 3"),
    ],
    "tool steps": [
        system("theirs 0"),
        user("theirs 1"),
        calling("mine1", reasoning_content="mine, thought 1"),
        result("mine1", "theirs 2"),
        calling("mine2", reasoning_content="mine, thought 2"),
        result("mine2", "theirs 3"),
        assistant("mine 3", reasoning_content="mine, thought 3"),
        user("theirs 4"),
        calling("mine4", reasoning_content="mine, thought 4"),
        result("mine4", "theirs 5"),
        assistant("mine 5"),
    ],
}


def tools_of(chat_name):
    return [WEATHER] if "tool" in chat_name else None


def by_transformers(source, messages, tools):
    """The text and the marked spans, or None if the template rejects the chat."""
    from transformers.utils.chat_template_utils import render_jinja_template

    marked = "endgeneration" in source
    try:
        texts, spans = render_jinja_template(
            [messages], tools, chat_template=source, return_assistant_tokens_mask=marked, **NAMES
        )
    except Exception:
        return None
    return texts[0], spans[0] if marked else None


def example_of(**row):
    """What selection makes of a row whose columns are named for their roles."""
    made = make_examples({role: [value] for role, value in row.items()})
    if made.causes:
        raise BadExample(made.causes[0])
    if made.dropped:
        raise LeftOut(*made.dropped)
    return json.loads(made.texts[0].as_py())


@cache
def template_of(source, loss="assistant"):
    """`source` is a template, or the name of one in trl."""
    source = source_of(source) if source.isidentifier() else source
    return ChatTemplate(TemplateSource("The chat template T", {"default": source}, NAMES, [], datetime.now()), loss)


def rendered(source, messages, loss="assistant", notices=None, **row):
    """The chat's text, and its learned spans."""
    example = example_of(chat=messages, **row)
    chat = Chat(example["chat"], example.get("tools"), 0, example.get("chat_template_kwargs"))
    return template_of(source, loss)(chat, Counter() if notices is None else notices)


def learned(*arguments, **options):
    text, spans = rendered(*arguments, **options)
    return [text[start:end] for start, end in spans]


def write_rows(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


@cache
def chat_tokenizer(template=None):
    """A small byte-level BPE that puts BOS before a text. Its template is SmolLM2's, unless one is given."""
    from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors, trainers
    from transformers import PreTrainedTokenizerFast

    backend = Tokenizer(models.BPE())
    backend.pre_tokenizer, backend.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    special = ["<s>", "</s>", "<pad>", "<|im_start|>", "<|im_end|>"]
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(
        vocab_size=600, special_tokens=special, initial_alphabet=alphabet, show_progress=False
    )
    backend.train_from_iterator(sample_texts()[:60], trainer)
    backend.post_processor = processors.TemplateProcessing("<s> $A", "<s> $A </s> $B:1", [("<s>", 0), ("</s>", 1)])
    return PreTrainedTokenizerFast(
        tokenizer_object=backend,
        pad_token="<pad>",
        chat_template=template or source_of("smollm2"),
        **NAMES,
    )
