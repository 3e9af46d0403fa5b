"""A template cannot run away, or get round the sandbox, and a long chat costs no more than its length."""

import tracemalloc
from datetime import datetime

import pytest
from jinja2.sandbox import ImmutableSandboxedEnvironment

from tests.chats import WEATHER, assistant, calling, learned, result, template_of, user
from tokenmill.core.workspace.steps import Cancelled
from tokenmill.corpus.examples.values import BadExample
from tokenmill.errors import TokenmillError
from tokenmill.tokenizer.chat import limits
from tokenmill.tokenizer.chat.sandbox import Renderer

PLAIN = "{% for m in messages %}<{{ m.role }}>{{ m.content }}<end>{% endfor %}"
FOR_EVER = "{% for a in range(99999) %}{% for b in range(99999) %}BODY{% endfor %}{% endfor %}"
GROWING = "{% set n = namespace(x=START) %}{% for a in range(99) %}{% set n.x = STEP %}{% endfor %}{{ n.x }}"


@pytest.fixture(autouse=True)
def _short_patience(monkeypatch):
    monkeypatch.setattr(limits, "_SECONDS", 0.1)


@pytest.mark.parametrize(
    "source",
    [
        FOR_EVER.replace("BODY", ""),
        FOR_EVER.replace("BODY", "{{ 'x' * 5000 ~ b }}"),
        FOR_EVER.replace("BODY", "some words"),
        "{% set s = 'x' * 99999 %}{% for a in s %}{% for b in s %}{% endfor %}{% endfor %}",
        "{% set s = 'x' * 999999 %}{% for a in range(9999) %}{{ s }}{% endfor %}",
        "{% set s = 'x' * 999999 %}{% for a in range(9999) %}{{ s[a:] }}{% endfor %}",
        "{% set s = ' ' ~ 'x' * 999999 %}{% for a in range(9999) %}{{ s | trim }}{% endfor %}",
        "{% set s = 'x' * 999999 %}{% for a in range(9999) %}{{ s.split('y') }}{% endfor %}",
        "{% set s = ['x' * 999999] %}{% for a in range(9999) %}{{ s }}{% endfor %}",
        "{% set s = 'x' * 999999 %}{% set t %}{% for a in range(9999) %}{{ s }}{% endfor %}{% endset %}",
        "{% macro f(n) %}{{ f(n - 1) ~ f(n - 1) if n }}{% endmacro %}{{ f(60) }}",
        "{% macro f(s) %}{{ f(s + s) }}{% endmacro %}{{ f('x') }}",
        "{% for a in range(50) recursive %}{{ loop(range(50)) if loop.depth < 9 }}{% endfor %}",
        GROWING.replace("START", "'x'").replace("STEP", "n.x ~ n.x"),
        GROWING.replace("START", "[1]").replace("STEP", "n.x + n.x"),
        GROWING.replace("START", "'x'").replace("STEP", "[n.x, n.x]"),
        GROWING.replace("START", "'x'").replace("STEP", "dict(a=n.x, b=n.x)"),
        GROWING.replace("START", "'\"'").replace("STEP", "n.x | tojson"),
        GROWING.replace("START", "3").replace("STEP", "n.x * n.x"),
        "{{ 'x' * 10 ** 10 }}",
        "{{ 9 ** (9 ** 9) }}",
        "{{ 'x' | center(10000000000) }}",
        "{{ 'x'.ljust(10000000000) }}",
        "{{ ['x'] | map('center', 10000000000) | list }}",
        "{{ '%2000000000d' % 1 }}",
        "{{ '{:{}}'.format(1, 2000000000) }}",
        "{{ [1] | tojson(indent=10000000000) }}",
        "{{ ('x' * 99999).replace('x', 'y' * 99999) }}",
        "{{ ('x' * 99999).join(['y'] * 99999) }}",
        "{{ range(99999) | join('y' * 99999) }}",
        "{% filter center(10000000000) %}x{% endfilter %}",
    ],
)
def test_a_template_that_runs_away_is_refused_in_little_memory(source):
    tracemalloc.start()
    try:
        with pytest.raises(TokenmillError, match=r"The chat template T .*(without end|come to an end)"):
            template_of(source + PLAIN)
        assert tracemalloc.get_traced_memory()[1] < 100_000_000
    finally:
        tracemalloc.stop()


def test_a_template_that_runs_away_on_one_chat_ends_the_job_and_is_no_bad_row():
    source = "{% if messages[0].content == 'now' %}" + FOR_EVER.replace("BODY", "") + "{% endif %}" + PLAIN
    assert learned(source, [user("later"), assistant("a")]) == ["a<end>"]
    with pytest.raises(TokenmillError, match="come to an end"):
        learned(source, [user("now"), assistant("a")])


def test_a_stop_is_heard_inside_a_template(monkeypatch):
    def stopped():
        raise Cancelled

    monkeypatch.setattr(limits, "check_stop", stopped)
    with pytest.raises(Cancelled):
        Renderer("T", FOR_EVER.replace("BODY", ""), {}, datetime.now())([])


def test_a_huge_chat_is_within_the_limits():
    assert len(learned("qwen3", [user("q" * 30_000_000), assistant("a")])) == 1


@pytest.mark.parametrize("use", ["m.content.strip()", "m.get('role').upper()", "loop.index + 1", "n.count + 1"])
def test_what_a_later_sandbox_refuses_is_refused(monkeypatch, use):
    source = "{% set n = namespace(count=1) %}{% for m in messages %}{{ " + use + " }}{% endfor %}"
    assert Renderer("T", source, {}, datetime.now())([user("q")] * 3)
    monkeypatch.setattr(ImmutableSandboxedEnvironment, "is_safe_attribute", lambda *arguments: False)
    render = Renderer("T", source, {}, datetime.now())
    for _ in range(2):
        with pytest.raises(BadExample, match="unsafe"):
            render([user("q")] * 3)


def test_a_string_that_formats_stays_in_the_sandbox():
    render = Renderer("T", "{{ '{}'.format(1) }}{{ '{0.__class__.__name__}'.format(messages) }}", {}, datetime.now())
    for _ in range(2):
        with pytest.raises(BadExample, match="unsafe"):
            render([])


@pytest.mark.parametrize("name", ["qwen2_5", "qwen3", "qwen2_5_training", "llama3_1"])
def test_the_template_reads_each_message_of_a_long_chat_a_few_times(monkeypatch, name):
    pieces, read = Renderer.pieces, []
    monkeypatch.setattr(Renderer, "pieces", lambda *given, **more: read.append(len(given[1])) or pieces(*given, **more))

    def messages_read(steps):
        chat = [user("go"), *(m for n in range(steps) for m in (calling(f"c{n}"), result(f"c{n}", f"r{n}")))]
        template_of(name)
        read.clear()
        assert len(learned(name, chat, tools=[WEATHER])) == steps
        return sum(read)

    assert messages_read(200) <= 12 * messages_read(20)
