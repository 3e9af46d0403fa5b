"""Cleaning chats, preference pairs and labelled texts."""

import pytest
from datasets import load_from_disk

import tokenmill
from tests.chats import WEATHER, assistant, system, user
from tests.cleaning.corpora import document, lengths, words
from tests.cleaning.test_stage import ENGLISH, GERMAN
from tests.selection.selecting import jsonl, write
from tokenmill import Source

TEMPLATE = (
    "{% if tools %}{{ tools | tojson }}{% endif %}"
    "{% for m in messages %}{% if 'refuse' in m.content %}{{ raise_exception('no') }}{% endif %}"
    "[{{ m.role }}]\n{{ m.content }}<|endoftext|>\n{% endfor %}{% if add_generation_prompt %}[assistant]\n{% endif %}"
)


def said(seed, count=100):
    return " ".join(words(seed, count))


@pytest.fixture(scope="module")
def tokenizer(tmp_path_factory):
    made = tokenmill.train(iter([said(0)]), vocab_size=300, workspace=tmp_path_factory.mktemp("ws"), progress=False)
    made.chat_template = TEMPLATE
    return made


@pytest.fixture
def tokenized(tmp_path, tokenizer):
    """Numbers the rows of each split, or takes a list as a chat."""

    def run(train, held_out=None, **settings):
        sources = []
        for split, rows in {"train": train, **(held_out or {})}.items():
            records = [{"n": at} | (row if isinstance(row, dict) else {"messages": row}) for at, row in enumerate(rows)]
            sources.append(Source(write(tmp_path / f"{len(sources)}.jsonl", jsonl(records)), split=split))
        settings |= {"chat": "messages"} if "messages" in records[0] else {}
        return tokenmill.tokenize(sources, tokenizer, tmp_path / "out", keep="n", progress=False, **settings)

    return run


def rows_of(result, split="train"):
    return list(load_from_disk(result.dataset)[split]["n"])


def first_ids(result):
    return load_from_disk(result.dataset)["train"][0]["input_ids"]


def test_the_rules_see_the_turns_and_not_the_system_message(tokenized):
    item = said(1, 10)
    chats = [
        [system(GERMAN * 9 + item), user(ENGLISH), assistant("Yes")],
        [system(ENGLISH * 9), user(GERMAN), assistant("Ja")],
        [user(ENGLISH * 3 + "\n" + item.replace(" ", "\n")), assistant("Yes")],
        [system(ENGLISH * 9), user(ENGLISH[:60]), assistant("Yes")],
    ]
    result = tokenized(chats, language="en", decontaminate=iter([item]), score=lengths, code_version=1, min_score=70)
    assert rows_of(result) == [0] and result.dropped == {"language": 1, "contaminated": 1, "score": 1}


def test_quality_rules_judge_a_chat_and_remove_none_of_its_lines(tokenized, tokenizer):
    result = tokenized([[user("Hi"), assistant(document(1))], [user("Hi"), assistant("Hello")]], quality="c4")
    assert rows_of(result) == [0] and "[user]\nHi<" in tokenizer.decode(first_ids(result))


def test_masks_reach_every_message(tokenized, tokenizer):
    chat = [system("Host:\n10.0.0.1"), user('Mail "me":\nann@example.org'), assistant("Sent to ann@example.org.")]
    text = tokenizer.decode(first_ids(tokenized([chat], mask="email,ip")))
    assert all(part in text for part in ("Host:\n<IP_ADDRESS><", 'Mail "me":\n<EMAIL><', "Sent to <EMAIL>.<"))


def test_a_near_copy_is_near_in_its_input_and_in_its_answer(tokenized):
    def chat(question, answer):
        return {"messages": [system(said(0, 400)), user(question), assistant(answer)], "tools": [WEATHER]}

    originals = [(said(seed), said(-seed - 1000, 20 + 180 * (seed % 2))) for seed in range(1, 101)]
    others = [chat(question, said(seed, 20)) for seed, (question, _) in enumerate(originals, 2000)]
    others += [chat(said(seed, 8), answer) for seed, (_, answer) in enumerate(originals, 3000)]
    copies = [chat(f"Please, {question.upper()} now", f"{answer} done") for question, answer in originals]
    result = tokenized([*(chat(*pair) for pair in originals), *others, *copies], near_duplicates=True)
    assert rows_of(result) == list(range(300))


def test_short_answers_and_labels_must_be_equal(tokenized):
    rows = [{"text": said(1) + end, "grade": grade} for end in ("", " too") for grade in ("C", "C++", "-1", "1")]
    assert rows_of(tokenized(rows, label="grade", near_duplicates=True)) == [0, 1, 2, 3]


def test_a_chat_is_a_copy_whatever_its_form_and_its_system_message(tokenized):
    forms = [
        [user("Tea?"), assistant("Yes")],
        [system("Be brief."), user("Tea?"), assistant("Yes")],
        [{"from": "human", "value": "Tea?"}, {"from": "gpt", "value": "Yes"}],
        [user("Tea?"), assistant("No")],
    ]
    assert rows_of(tokenized(forms, deduplicate=True)) == [0, 3]


@pytest.mark.parametrize("setting", ["deduplicate", "near_duplicates"])
def test_no_good_example_is_lost_as_the_copy_of_one_that_is_dropped(tokenized, setting):
    turns = [user(said(1)), assistant(said(2))]
    chats = [[system("refuse"), *turns], [turns[0], turns[1] | {"weight": 0}], turns, turns]
    result = tokenized(chats, on_error="skip", **{setting: True})
    assert rows_of(result) == [2] and sum(result.dropped.values()) == 3


def test_a_labelled_text_is_not_lost_as_the_copy_of_one_without_a_label(tokenized):
    rows = [{"text": said(1), "grade": None}, {"text": said(1), "grade": "good"}, {"text": "Tea", "grade": "bad"}]
    assert rows_of(tokenized(rows, label="grade", near_duplicates=True)) == [1, 2]


def test_the_draw_puts_all_answers_to_one_input_on_one_side(tokenized):
    rows = [{"q": said(at // 3, 5), "good": said(at, 4), "bad": "no"} for at in range(150)]
    result = tokenized(rows, prompt="q", chosen="good", rejected="bad", validation=0.3)
    train, validation = ({at // 3 for at in rows_of(result, split)} for split in ("train", "validation"))
    assert train and validation and train.isdisjoint(validation) and not result.dropped


@pytest.mark.parametrize("setting", ["deduplicate", "near_duplicates"])
def test_no_input_and_no_near_copy_lies_in_two_splits(tokenized, setting):
    def chat(question, answer, end=""):
        return [user(said(question) + end), assistant(said(answer))]

    train = [chat(1, 11), chat(1, 12), chat(2, 13), chat(3, 14), chat(3, 15), chat(1, 11, " now")]
    held_out = {"validation": [chat(1, 11), chat(1, 16)], "test": [chat(2, 17), chat(1, 18)]}
    result = tokenized(train, held_out, **{setting: True})
    assert rows_of(result) == ([3, 4] if setting == "near_duplicates" else [3, 4, 5])
    assert (rows_of(result, "validation"), rows_of(result, "test")) == ([0, 1], [0])
    assert (result.dropped["duplicate"], result.dropped["held_out_input"]) == (1, 3)
