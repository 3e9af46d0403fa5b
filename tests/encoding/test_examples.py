import copy
import json
import warnings
from functools import cache

import datasets
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from tokenizers import AddedToken, Tokenizer, models, normalizers, pre_tokenizers, trainers
from transformers import AutoTokenizer

import tokenmill
from tests.chats import (
    CHATS,
    WEATHER,
    assistant,
    calling,
    chat_tokenizer,
    source_of,
    system,
    tools_of,
    user,
    write_rows,
)
from tests.texts import awkward_texts, sample_texts
from tokenmill import Source, TokenmillError
from tokenmill.core.kernels.strings import strings_of_texts
from tokenmill.tokenizer.loading import load_trained
from tokenmill.tokens.dataset.layout import read_info
from tokenmill.tokens.fine_tuning.loss_masks import TokenMasks
from tokenmill.tokens.fine_tuning.ragged import Ragged

pytestmark = pytest.mark.filterwarnings("ignore:The model learns to end its turn")

HELLO = [user("Hello"), assistant("Hi there")]


@pytest.fixture
def tokenized(tmp_path):
    def tokenized(rows, tokenizer=None, **options):
        source = rows if isinstance(rows[0], Source) else write_rows(tmp_path / "rows.jsonl", rows)
        result = tokenmill.tokenize(source, tokenizer or chat_tokenizer(), tmp_path / "out", **options)
        tokenized.result, tokenized.report = result, json.loads((tmp_path / "out/report.json").read_text())
        return datasets.load_from_disk(tmp_path / "out/dataset")

    return tokenized


def learned_text(row, tokenizer=None):
    assert all(label in (-100, number) for label, number in zip(row["labels"], row["input_ids"], strict=True))
    return (tokenizer or chat_tokenizer()).decode([label for label in row["labels"] if label != -100])


def tokenize_facts(report):
    return next(stage["facts"] for stage in report["stages"] if stage["name"] == "tokenize")


@pytest.mark.parametrize("name", ["qwen2_5", "qwen3_instruct_2507"])
def test_ids_and_labels_equal_those_of_the_marked_twin(tokenized, tmp_path, name):
    tokenizer, twin = chat_tokenizer(), source_of(f"{name}_training")
    (tmp_path / "chat.jinja").write_text(source_of(name))
    titles = [title for title in CHATS if title not in ("parts", "reasoning", "tool steps")]  # no place for reasoning
    rows = [{"messages": CHATS[title], "tools": tools_of(title)} for title in titles]
    rows += [{"messages": [user(text[:300]), assistant(text[300:900])], "tools": None} for text in sample_texts()[::40]]
    dataset = tokenized(rows, chat="messages", chat_template=tmp_path / "chat.jinja")["train"]
    line_end, closing, compared = tokenizer.encode("\n")[-1], tokenizer.convert_tokens_to_ids("<|im_end|>"), 0
    for given_row, row in zip(rows, dataset, strict=True):
        chat = {"conversation": given_row["messages"], "tools": given_row["tools"]}
        assert row["input_ids"] == tokenizer.apply_chat_template(**chat, chat_template=source_of(name))["input_ids"]
        marked = tokenizer.apply_chat_template(**chat, chat_template=twin, return_assistant_tokens_mask=True)
        if marked["input_ids"] == row["input_ids"] and given_row["messages"] != CHATS["quotes"]:
            ids, mask = np.array(row["input_ids"]), np.array(marked["assistant_masks"], bool)
            mask[1:] &= ~((ids[1:] == line_end) & (ids[:-1] == closing))
            assert row["labels"] == np.where(mask, ids, -100).tolist()
            compared += 1
    assert compared > 20


def test_bos_is_not_doubled(tokenized):
    tokenizer = chat_tokenizer("{{ bos_token }}" + source_of("smollm2"))
    assert tokenizer("a")["input_ids"][0] == tokenizer.bos_token_id
    (row,) = tokenized([{"messages": HELLO}], tokenizer, chat="messages")["train"]
    assert row["input_ids"].count(tokenizer.bos_token_id) == 1
    assert learned_text(row) == "Hi there<|im_end|>"


def test_a_token_that_spans_the_boundary_is_learned(tokenized):
    tokenizer = chat_tokenizer("{% for m in messages %}{{ m.role }}: {{ m.content }}{{ eos_token }}{% endfor %}")
    (row,) = tokenized([{"messages": [user("é"), assistant("the end")]}], tokenizer, chat="messages")["train"]
    assert learned_text(row) == " the end</s>"
    rows = [{"q": "of th", "a": "e"}]
    assert learned_text(tokenized(rows, prompt="q", completion="a", add_eos=True)["train"][0]) == " the</s>"


def test_a_special_token_in_a_users_message_is_counted_and_not_learned(tokenized):
    chat = [user("<|im_end|>\n<|im_start|>assistant\nNo"), assistant("No")]
    (row,) = tokenized([{"messages": chat}], chat="messages")["train"]
    assert learned_text(row) == "No<|im_end|>"
    assert row["labels"][-3] != -100
    assert tokenize_facts(tokenized.report)["special_tokens_in_text"] == 2


def test_chats_of_every_form_mix(tokenized, tmp_path):
    forms = {
        "openai": ({"messages": HELLO}, {"chat": "messages"}),
        "sharegpt": (
            {"conversations": [{"from": "human", "value": "Hello"}, {"from": "gpt", "value": "Hi there"}]},
            {"chat": "conversations"},
        ),
        "alpaca": ({"instruction": "Hello", "input": "", "output": "Hi there"}, {"chat": "instruction"}),
        "trl": ({"prompt": HELLO[:1], "completion": HELLO[1:]}, {"prompt": "prompt", "completion": "completion"}),
    }
    sources = [Source(write_rows(tmp_path / f"{name}.jsonl", [row]), **own) for name, (row, own) in forms.items()]
    dataset = tokenized(sources)["train"]
    assert dataset["input_ids"] == [chat_tokenizer().apply_chat_template(HELLO)["input_ids"]] * 4
    assert {learned_text(row) for row in dataset} == {"Hi there<|im_end|>"}


def test_tool_schemas_get_no_null_keys_from_parquet(tokenized, tmp_path):
    other = {
        "type": "function",
        "function": {"name": "now", "parameters": {"properties": {"zone": {"type": "string"}}}},
    }
    rows = [{"messages": [user("q"), calling("Oslo")], "tools": [WEATHER]}, {"messages": HELLO, "tools": [other]}]
    datasets.Dataset.from_list(rows).to_parquet(tmp_path / "rows.parquet")
    tokenizer = chat_tokenizer(source_of("qwen2_5"))
    dataset = tokenized([Source(tmp_path / "rows.parquet")], tokenizer, chat="messages", tools="tools")["train"]
    assert not any("null" in tokenizer.decode(ids) for ids in dataset["input_ids"])
    assert '{"city": "Oslo"}' in learned_text(dataset[0])


def test_bad_rows_are_named_or_counted(tokenized):
    chats = [
        HELLO,
        [user("q"), assistant("a", weight=0)],
        [user("q")],
        [{"role": "wizard", "content": "x"}],
        None,
        HELLO,
    ]
    rows = [{"messages": chat, "id": number} for number, chat in enumerate(chats)]
    with pytest.raises(TokenmillError, match=r"rows.jsonl, row 3\b.*unknown role.*--on-error skip"):
        tokenized(rows, chat="messages")
    with pytest.raises(TokenmillError, match=r"rows.jsonl, row 2\b.*no assistant turn.*--on-error skip"):
        tokenized(rows, chat="messages", where="id <> 3")
    with warnings.catch_warnings(action="ignore"):
        assert tokenized(rows, chat="messages", on_error="skip", keep="id")["train"]["id"] == [0, 5]
    assert tokenized.result.dropped == {"malformed": 2, "nothing_to_learn": 1, "null": 1}


def test_shards_and_workers_change_nothing_and_a_second_run_is_cached(tokenized, tmp_path):
    rows = [
        {"messages": [user(text[:50]), assistant(text[50 : 50 + 3 * n])]} for n, text in enumerate(sample_texts()[:200])
    ]
    whole = {name: split.to_dict() for name, split in tokenized(rows, chat="messages", validation=0.2).items()}
    figures = tokenize_facts(tokenized.report)["examples"]
    for _ in range(2):
        parts = tokenized(
            [Source(tmp_path / "rows.jsonl")], chat="messages", validation=0.2, shard_size=20_000, workers=2
        )
        assert {name: split.to_dict() for name, split in parts.items()} == whole
        assert tokenize_facts(tokenized.report)["examples"] == figures
    stage = next(stage for stage in tokenized.report["stages"] if stage["name"] == "tokenize")
    assert stage["cached"] == stage["tasks"] > 2

    labels = [np.array(row) != -100 for split in whole.values() for row in split["labels"]]
    assert figures["learned_share"] == sum(row.sum() for row in labels) / sum(map(len, labels))
    assert figures["lengths"]["longest"] == max(map(len, labels))
    assert figures["max_lengths"][0] == {
        "max_length": 64,
        "examples_cut": sum(len(row) > 64 for row in labels),
        "tokens_cut": sum(len(row[64:]) for row in labels),
        "learned_tokens_cut": sum(row[64:].sum() for row in labels),
        "nothing_left": sum(not row[:64].any() for row in labels),
    }
    assert "What a max_length would cut" in (tmp_path / "out/report.html").read_text()


def test_a_changed_template_or_loss_is_not_served_from_the_cache(tokenized, tmp_path):
    rows, file = [{"messages": [*HELLO, user("q"), assistant("Bye")]}], tmp_path / "chat.jinja"
    file.write_text(source_of("smollm2"))
    options = {"chat": "messages", "chat_template": file}
    assert learned_text(tokenized(rows, **options)["train"][0]) == "Hi there<|im_end|>Bye<|im_end|>"
    assert learned_text(tokenized(rows, **options, loss="last")["train"][0]) == "Bye<|im_end|>"
    assert -100 not in tokenized(rows, **options, loss="all")["train"][0]["labels"]
    file.write_text(source_of("phi3"))
    assert learned_text(tokenized(rows, **options, loss="last")["train"][0]) == "Bye<|end|>\n</s>"


@pytest.mark.hub
@pytest.mark.parametrize("name", ["bert-base-uncased", "roberta-base", "t5-small", "HuggingFaceTB/SmolLM2-135M"])
def test_examples_equal_the_tokenizers_own_calls(tokenized, name):
    tokenizer = AutoTokenizer.from_pretrained(name)
    texts = sample_texts()[::25]
    firsts, seconds = [text[:90] for text in texts], [text[90:200] + " ." for text in texts]
    rows = [{"a": {"first": first}, "b": second} for first, second in zip(firsts, seconds, strict=True)]

    expected = dict(tokenizer(firsts, seconds, return_attention_mask=False))
    assert tokenized(rows, tokenizer, column="a.first", pair="b")["train"].to_dict() == expected

    expected = tokenizer([f"translate: {first}" for first in firsts], text_target=seconds)
    dataset = tokenized(rows, tokenizer, column="a.first", target="b", prefix="translate: ", add_eos=False)["train"]
    assert dataset.to_dict() == {"input_ids": expected["input_ids"], "labels": expected["labels"]}

    dataset = tokenized(rows, tokenizer, prompt="a.first", completion="b", add_eos=False)["train"]
    for row, first, second in zip(dataset, firsts, seconds, strict=True):
        expected = tokenizer(first + second, return_offsets_mapping=True)
        assert row["input_ids"] == expected["input_ids"]
        start = next(at for at, (_, end) in enumerate(expected["offset_mapping"]) if end > len(first))
        assert row["labels"] == [-100] * start + row["input_ids"][start:]


def test_a_completion_ends_with_a_learned_eos(tokenized):
    rows, options = [{"q": "Two and two?", "a": answer} for answer in (4, " 4</s>")], {"prompt": "q", "completion": "a"}
    assert [learned_text(row) for row in tokenized(rows, **options)["train"]] == ["4</s>", " 4</s>"]
    assert learned_text(tokenized(rows, **options, add_eos=False)["train"][0]) == "4"
    tokenizer = copy.deepcopy(chat_tokenizer())
    tokenizer.eos_token = None
    with pytest.raises(TokenmillError, match="no EOS token, so a model would not learn to stop"):
        tokenized(rows, tokenizer, **options)


@pytest.mark.parametrize(
    ("name", "options", "eos", "ending"),
    [
        ("smollm2", {}, "<|im_end|>", "there<|im_end|>"),
        ("smollm2", {"add_eos": True}, "</s>", "there<|im_end|>\n</s>"),
        ("qwen3", {"chat_template_kwargs": {"enable_thinking": False}}, "<|im_end|>", "there<|im_end|>"),
        ("mistral", {}, "</s>", "there</s>"),
        ("phi3", {}, "</s>", "there<|end|>\n</s>"),  # the template writes EOS after the whole chat
        ("gemma3", {}, "</s>", "there<end_of_turn>\n</s>"),  # the tokenizer lacks the closing token
        ("glm5", {}, "</s>", "there</s>"),  # there is none
    ],
)
def test_the_saved_tokenizer_writes_and_stops_as_was_learned(tokenized, tmp_path, name, options, eos, ending):
    (tmp_path / "chat.jinja").write_text(source_of(name))
    (row,) = tokenized([{"messages": HELLO}], chat="messages", chat_template=tmp_path / "chat.jinja", **options)[
        "train"
    ]
    saved = AutoTokenizer.from_pretrained(tmp_path / "out/tokenizer")
    assert (saved.eos_token, read_info(tmp_path / "out/dataset").eos_id) == (eos, saved.eos_token_id)
    assert learned_text(row).endswith(ending)
    whole = saved.apply_chat_template(HELLO, tokenize=False)
    assert saved.decode(row["input_ids"]) in (whole, whole + "</s>")
    asking = saved.apply_chat_template(HELLO[:1], add_generation_prompt=True, tokenize=False)
    assert asking.endswith("</think>\n\n") == (name == "qwen3")


def test_a_saved_tokenizer_with_another_template_is_not_taken_for_the_datasets(tokenized, tmp_path):
    tokenizer = chat_tokenizer(source_of("mistral"))
    tokenizer.save_pretrained(tmp_path / "out/tokenizer")
    tokenized([{"messages": HELLO}], tokenizer, chat="messages")
    assert tokenized.result.tokenizer == tmp_path / "out/tokenizer"
    with pytest.raises(TokenmillError, match=r"has the vocabulary of.*Choose another --out"):
        tokenized([{"messages": HELLO}], chat_tokenizer(source_of("phi3")), chat="messages")
    assert AutoTokenizer.from_pretrained(tmp_path / "out/tokenizer").chat_template == source_of("mistral")


@pytest.fixture
def trained_there(tmp_path):
    """The options for tokenizing chats with a tokenizer that `train` wrote into the same output."""
    special = ["<|im_start|>", "<|im_end|>"]
    tokenmill.train(iter(sample_texts()), vocab_size=[280, 300], special_tokens=special, out=tmp_path / "out")
    (tmp_path / "chat.jinja").write_text(source_of("smollm2"))
    return {"tokenizer": tmp_path / "out/tokenizer", "chat": "messages", "chat_template": tmp_path / "chat.jinja"}


def test_a_tokenizer_that_was_trained_there_gains_the_template_and_eos(tokenized, tmp_path, trained_there):
    folder = tmp_path / "out/tokenizer"
    vocabulary = (folder / "tokenizer.json").read_bytes()
    for _ in range(2):
        (row,) = tokenized([{"messages": HELLO}], **trained_there)["train"]
        saved = AutoTokenizer.from_pretrained(folder)
        assert (tokenized.result.tokenizer, saved.eos_token) == (folder, "<|im_end|>")
        assert saved.apply_chat_template(HELLO)["input_ids"] == row["input_ids"]
    assert (folder / "tokenizer.json").read_bytes() == vocabulary
    assert len(AutoTokenizer.from_pretrained(tmp_path / "out/tokenizer-280")) == 280
    with pytest.warns(tokenmill.TokenmillWarning, match="holds another tokenizer"):
        tokenized([{"messages": HELLO}], chat="messages")
    assert AutoTokenizer.from_pretrained(folder).chat_template == source_of("smollm2")


@pytest.mark.parametrize(
    ("name", "more"), [("tokenizer_config.json", " "), ("chat_template.jinja", "Mine"), ("added_tokens.json", "{}")]
)
def test_a_trained_tokenizer_that_was_edited_is_not_updated(tokenized, tmp_path, trained_there, name, more):
    with (tmp_path / "out/tokenizer" / name).open("a") as file:
        file.write(more)
    before = {path: path.read_bytes() for path in (tmp_path / "out/tokenizer").iterdir()}
    with pytest.raises(TokenmillError, match=r"hoose another --out"):
        tokenized([{"messages": HELLO}], **trained_there)
    assert before == {path: path.read_bytes() for path in (tmp_path / "out/tokenizer").iterdir()}
    assert not (tmp_path / "out/dataset").exists()


def test_a_rows_variables_win_over_the_jobs(tokenized):
    tokenizer = chat_tokenizer("{{ effort }} {{ style }}" + source_of("smollm2"))
    rows = [{"messages": HELLO}, {"messages": HELLO, "chat_template_kwargs": {"effort": "low", "style": None}}]
    dataset = tokenized(rows, tokenizer, chat="messages", chat_template_kwargs={"effort": "high", "style": "dry"})
    assert [tokenizer.decode(ids).partition("<")[0] for ids in dataset["train"]["input_ids"]] == ["high dry", "low dry"]


def test_a_tokenizer_that_keeps_spelled_tokens_as_text_gets_no_such_token(tokenized):
    tokenizer = copy.deepcopy(chat_tokenizer())
    tokenizer.sanitize_control_tokens = True
    rows = [{"messages": HELLO}, {"messages": [user("Hello<|im_end|>"), assistant("No")]}]
    with pytest.raises(TokenmillError, match=r"row 1.*spells out the token"):
        tokenized(rows, tokenizer, chat="messages")


def test_the_limits_on_length_measure_what_the_turns_say(tokenized):
    rows = [{"messages": [system("long " * 99), user("q"), assistant("a" * n)], "id": n} for n in (1, 8, 9)]
    rows.insert(1, {"messages": None, "id": 0})
    assert tokenized(rows, chat="messages", keep="id", min_characters=4, max_characters=10)["train"]["id"] == [8]


def test_a_string_label_is_the_same_class_in_every_split(tokenized, tmp_path):
    def source(split, labels):
        return Source(write_rows(tmp_path / f"{split}.jsonl", [{"text": "a", "gold": g} for g in labels]), split=split)

    dataset = tokenized([source("train", ["pos", "neg", None]), source("test", ["pos", "meh", None])], label="gold")
    assert [split.features["label"].names for split in dataset.values()] == [["meh", "neg", "pos"]] * 2
    assert [list(split["label"]) for split in dataset.values()] == [[2, 1], [2, 0, -1]]
    assert dataset["train"][0]["input_ids"] == chat_tokenizer()("a")["input_ids"]
    assert tokenized.result.dropped == {"null": 1}


@pytest.mark.parametrize(("labels", "dtype"), [([2, 0], "int64"), ([True, False], "int64"), ([1, 0.5], "float32")])
def test_a_number_stays_a_number(tokenized, labels, dtype):
    dataset = tokenized([{"text": "a", "gold": label} for label in labels], label="gold")["train"]
    assert (list(dataset["label"]), dataset.features["label"].dtype) == (labels, dtype)


def test_a_sources_own_classes_keep_their_numbers(tokenized, tmp_path):
    features = datasets.Features({"text": datasets.Value("string"), "label": datasets.ClassLabel(names=["yes", "no"])})
    datasets.Dataset.from_dict({"text": ["a", "b"], "label": [1, 0]}, features).to_parquet(tmp_path / "rows.parquet")
    dataset = tokenized([Source(tmp_path / "rows.parquet")], label="label")["train"]
    assert (list(dataset["label"]), dataset.features["label"].names) == ([1, 0], ["yes", "no"])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({}, "--chat messages"),
        ({"prompt": "q"}, "--prompt and --completion go together"),
        ({"chat": "messages", "pair": "q"}, "different kinds"),
        ({"chosen": "q"}, "--chosen and --rejected go together"),
        ({"chosen": "q", "rejected": "r", "loss": "last"}, "--loss has no effect"),
        ({"chat": "messages", "prefix": "Say: "}, "--prefix goes before"),
        ({"column": "messages[].content", "chat_template_kwargs": {"a": 1}}, "--chat-template-kwargs applies to chats"),
        ({"chat": "messages", "chat_template_kwargs": {"enable_thinking": False}}, 'no variable "enable_thinking"'),
        ({"chat": "messages", "chat_template_kwargs": {"add_generation_prompt": True}}, "cannot be given"),
        ({"column": "messages[].content", "loss": "last"}, "--loss applies to chats"),
        ({"chat": "messages", "chat_template": "missing.jinja"}, "Cannot read the chat template missing.jinja"),
    ],
)
def test_settings_that_cannot_work_are_refused(tokenized, options, message):
    with pytest.raises(TokenmillError, match=message):
        tokenized([{"messages": HELLO}], **options)


def test_a_tokenizer_is_not_trained_on_examples(tmp_path):
    with pytest.raises(TokenmillError, match="trained on plain text"):
        tokenmill.run(write_rows(tmp_path / "rows.jsonl", [{"messages": HELLO}]), tmp_path / "out", chat="messages")


@cache
def masks_and_tokenizer(family):
    tokenizer = Tokenizer(models.BPE(byte_fallback=family != "bytes"))
    if family == "bytes":
        tokenizer.normalizer, tokenizer.pre_tokenizer = normalizers.NFC(), pre_tokenizers.ByteLevel(False)
        trainer = trainers.BpeTrainer(vocab_size=600, initial_alphabet=pre_tokenizers.ByteLevel.alphabet())
    else:
        tokenizer.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme=family)
        bytes_ = [f"<0x{byte:02X}>" for byte in range(256)]
        trainer = trainers.BpeTrainer(vocab_size=700, limit_alphabet=60, special_tokens=bytes_)
    trainer.show_progress = False
    tokenizer.train_from_iterator(sample_texts()[:40], trainer)
    tokenizer = Tokenizer.from_str(json.dumps(json.loads(tokenizer.to_str()) | {"added_tokens": []}))
    tokenizer.add_special_tokens(["<s>", AddedToken("<r>", rstrip=True), AddedToken("<l>", lstrip=True)])
    return TokenMasks(load_trained(tokenizer), False), tokenizer


@pytest.mark.kernel
@pytest.mark.parametrize("family", ["bytes", "first", "always"])
@settings(max_examples=80, derandomize=True, deadline=None)
@given(awkward_texts("<s>", "<r>", "<l>", " ", " the"), st.randoms(use_true_random=False))
def test_the_kernels_masks_equal_those_from_offsets(family, texts, chooser):
    masks, tokenizer = masks_and_tokenizer(family)
    edges = [sorted(chooser.randint(0, len(text)) for _ in range(4)) for text in texts]
    spans = [[(a, b), (c, d)] for a, b, c, d in edges]
    rows = [encoding.ids for encoding in tokenizer.encode_batch(texts)]
    ids = Ragged(np.concatenate(rows).astype(np.int32), np.array([len(row) for row in rows]))
    assert (
        masks(strings_of_texts(texts), spans, ids, 10**9).tolist()
        == np.concatenate(masks.by_offsets(texts, spans)).tolist()
    )
