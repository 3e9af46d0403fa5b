"""Nothing of a chat is lost: its text holds all that went in, or the row is refused."""

import random
from collections import Counter

import pytest

from tests.chats import (
    CHATS,
    TEMPLATES,
    WEATHER,
    assistant,
    calling,
    learned,
    parts,
    rendered,
    result,
    system,
    tools_of,
    user,
)
from tokenmill.corpus.examples.values import BadExample

PLAIN = "{% for m in messages %}<{{ m.role }}>{{ m.content }}<end>{% endfor %}"
CALLS = (
    "{% for m in messages %}<{{ m.role }}>{{ m.content }}{% for c in m.tool_calls or [] %}"
    "{{ c.function.name }} ARGUMENTS{% endfor %}<end>{% endfor %}"
)
ONLY_TRUE = "{% for k, v in c.function.arguments.items() %}{{ k }}={{ v or '' }}{% endfor %}"


class RandomChat:
    """A chat in one of the forms that people have. Each of its pieces is a word that occurs once."""

    def __init__(self, seed):
        self._draw, self.words, self.earlier_thoughts, self.answers = random.Random(seed), [], [], []
        self._has_tools, self._thinks = self._draw.random() < 0.5, self._draw.random() < 0.3
        self._thoughts = []
        self.messages = [self._text(role) for role in self._draw.choice([[], [], ["system"], ["developer"]])]
        for _ in range(self._draw.randint(1, 3)):
            self.messages += [self._text("user"), *self._tool_steps(), self._answer()]
        self.messages += [self._text("user")] if self._draw.random() < 0.2 else []
        self.tools = [self._tool() for _ in range(self._draw.randint(1, 2))] if self._has_tools else None

    def _word(self):
        self.words.append(f"w{len(self.words)}x{self._draw.randrange(10**6)}y")
        return self.words[-1]

    def _text(self, role):
        form = self._draw.choice(["plain", "plain", "text", "value", "content"])
        if form == "plain":
            return {"role": role, "content": self._draw.choice(["{}", ' {} "é"\n', "a\n{}"]).format(self._word())}
        return {
            "role": role,
            "content": [{"type": "text", form: self._word()} for _ in range(self._draw.randint(1, 2))],
        }

    def _answer(self):
        self.earlier_thoughts += self._thoughts
        first = len(self.words)
        message = self._text("assistant")
        self.answers += self.words[first:]
        self._thoughts = [self._word()] if self._thinks else []
        return message | {self._draw.choice(["reasoning_content", "thinking"]): word for word in self._thoughts}

    def _tool_steps(self):
        if not self._has_tools or self._draw.random() < 0.3:
            return []
        first = len(self.words)
        name, arguments = self._word(), {self._word(): self._word(), self._word(): [self._word()]}
        self.answers += self.words[first:]
        call_id = f"call{first:05}"
        if self._draw.random() < 0.5:
            use = {"type": "tool_use", "id": call_id, "name": name, "input": arguments}
            outcome = {"type": "tool_result", "tool_use_id": call_id, "content": parts(self._word())}
            return [assistant([use]), user([outcome])]
        function = {"name": name, self._draw.choice(["arguments", "parameters", "args"]): arguments}
        outcome = {"role": self._draw.choice(["tool", "ipython"]), "tool_call_id": call_id, "content": self._word()}
        return [assistant("", tool_calls=[{"id": call_id, "function": function}]), outcome]

    def _tool(self):
        properties = {self._word(): {"type": "string", "description": self._word()}}
        schema = {"type": "object", "properties": properties, "required": list(properties)}
        tool = {"name": self._word(), "description": self._word(), "parameters": schema}
        return tool if self._draw.random() < 0.5 else {"type": "function", "function": tool}


def outcomes_under(name, seeds):
    """How many chats were kept, and refused. It asserts that those which were kept are whole."""
    outcomes = Counter()
    for seed in seeds:
        chat, notices = RandomChat(f"{name} {seed}"), Counter()
        try:
            text, spans = rendered(name, chat.messages, notices=notices, tools=chat.tools)
        except BadExample as error:
            outcomes["rejected" if "rejects it" in str(error) else "lost" if "leaves out" in str(error) else error] += 1
            continue
        missing = {word for word in chat.words if word not in text}
        assert missing <= set(chat.earlier_thoughts), seed
        assert notices["earlier_reasoning"] == bool(missing), seed
        assert all(any(word in text[start:end] for start, end in spans) for word in chat.answers), seed
        outcomes["kept"] += 1
    return outcomes


@pytest.mark.parametrize("name", TEMPLATES)
def test_a_random_chat_is_whole_or_refused_under_every_template_in_trl(name):
    assert set(outcomes_under(name, range(5))) <= {"kept", "rejected", "lost"}
    for title in ("one turn", "long", "ends with the user", "white space", "parts"):
        assert learned(name, CHATS[title]), title


@pytest.mark.slow
def test_the_counts_in_the_manual():
    outcomes = sum((outcomes_under(name, range(50)) for name in TEMPLATES), Counter())
    assert outcomes == {"kept": 3826, "lost": 1371, "rejected": 203}


@pytest.mark.parametrize("name", ["qwen2_5", "qwen3", "qwen3_coder", "glm5", "gemma4_v5", "nemotron_3_nano"])
def test_a_template_with_a_place_for_everything_refuses_nothing(name):
    arguments = {"b": 0, "a": False, "a b": [1.5, True, {"c": None}], "text": 'it\'s "é"\n<&>', "": ""}
    call = assistant("", tool_calls=[{"function": {"name": "weather", "arguments": arguments}}])
    assert learned(name, [user("q"), call, result("Oslo", {"degrees": 0}), assistant("a")], tools=[WEATHER])
    for title in ("tool", "tool call last", "tool with text", "two tools"):
        assert learned(name, CHATS[title], tools=tools_of(title)), title


def called_with(arguments):
    return [user("a 0 false"), assistant("", tool_calls=[{"name": "go", "arguments": arguments}])]


@pytest.mark.parametrize(
    ("source", "chat", "lost"),
    [
        (
            PLAIN.replace("messages %", "messages if m.role != 'system' %"),
            [system("a"), user("a"), assistant("a")],
            "text",
        ),
        (PLAIN.replace("messages %", "messages[-4:] %"), [user("user"), assistant("end")] * 3, "text of message 1"),
        (PLAIN.replace("m.content", "m.content[-40:]"), [user("ha" * 30), assistant("ha" * 9)], "text of message 1"),
        (PLAIN.replace("m.content", "m.content | replace('  ', ' ')"), [user("q"), assistant("if:\n  b")], "text"),
        (
            PLAIN.replace("m.content", "m.content if m.content != 'b'"),
            [user("b"), assistant("b b")],
            "text of message 1",
        ),
        (PLAIN, [user("Is it weather in Oslo city?"), calling("Oslo")], "call of weather in message 2"),
        (PLAIN, [user("q"), assistant("a", reasoning="a")], "reasoning of message 2"),
        (PLAIN, [user("q"), assistant("a", reasoning="r"), user("q"), assistant("a")], "reasoning of message 2"),
        (PLAIN, [user("q"), assistant("a", critique="a")], 'key "critique" of message 2'),
        (CALLS.replace("ARGUMENTS", "{{ c.function.arguments | list }}"), called_with({"x": "a"}), "an argument"),
        (CALLS.replace("ARGUMENTS", "{{ c.function.arguments | list }}"), called_with({"x": 0}), "an argument"),
        (CALLS.replace("ARGUMENTS", ONLY_TRUE), called_with({"x": False}), "an argument"),
        ("deepseek_r1_distill", [user("q"), assistant("<think>x</think>A")], "reasoning of message 2"),
        ("qwen3", [user("q"), assistant("End with </think> it."), user("q"), assistant("a")], "text of message 2"),
        ("llama3_1", CHATS["tool with text"], "text of message 2"),
        ("gemma3", [user([{"type": "audio"}, *parts("q")]), assistant("a")], "a part of message 1"),
    ],
)
@pytest.mark.parametrize("loss", ["assistant", "all"])
def test_what_is_left_out_does_not_pass_because_its_words_stand_elsewhere(source, chat, lost, loss):
    with pytest.raises(BadExample, match=f"leaves out or changes .*{lost}.*--chat-template"):
        rendered(source, chat, loss)


def test_a_tool_is_proved_with_its_parameters():
    chat = [user("weather city The weather in a city. Its name."), assistant("a")]
    with pytest.raises(BadExample, match="the tool weather"):
        rendered(PLAIN, chat, tools=[WEATHER])
    names = "{% for t in tools or [] %}{{ t.function.name }}: {{ t.function.description }}{% endfor %}"
    with pytest.raises(BadExample, match="a parameter of the tool weather"):
        rendered(names + PLAIN, chat, tools=[WEATHER])
    with pytest.raises(BadExample, match="the tool other"):
        rendered("{{ tools[0] | tojson if tools }}" + PLAIN, chat, tools=[WEATHER, {"name": "other"}])


def test_the_reasoning_of_earlier_turns_is_counted():
    notices = Counter()
    for title in ("reasoning", "reasoning in the text", "long"):
        rendered("qwen3", CHATS[title], notices=notices)
    assert notices == {"earlier_reasoning": 2}


@pytest.mark.parametrize("name", ["qwen3", "glm5", "gptoss"])
def test_a_closing_question_costs_the_last_answer_nothing(name):
    chat = [user("q"), assistant("A", reasoning="why")]
    text, ((start, end),) = rendered(name, [*chat, user("Thanks")])
    assert text[start:end] == learned(name, chat)[0] + ("<|user|>" if name == "glm5" else "")
    assert "why" in text[start:end]
    without = rendered(name, [user("q"), assistant("A"), user("Thanks")])
    assert text[end:] == without[0][without[1][0][1] :]


def test_a_template_gets_plainer_messages_if_it_would_lose_some():
    assert "AB" in rendered("gemma3", [system(parts("A", "B")), user("q"), assistant("a")])[0]
    chat = [system("One."), {"role": "developer", "content": "Two."}, user("q"), assistant("a")]
    for name in ("gemma3", "gptoss", "qwen3_5_think"):
        assert "One.\n\nTwo." in rendered(name, chat)[0]
        assert len(learned(name, chat)) == 1


def test_variables_reach_the_template_and_their_prose_is_proved():
    chat, source = [user("q"), assistant("a")], "{{ effort }}" + PLAIN
    assert rendered(source, chat, chat_template_kwargs={"effort": "low", "unused": "x"})[0].startswith("low<user>")
    with pytest.raises(BadExample, match="the variable documents"):
        rendered(source, chat, chat_template_kwargs={"documents": [{"text": "Tides come twice."}]})
