"""A transform moves to worker processes only where that changes nothing but the time."""

import functools
import html
import json
import logging
import random
import re
import subprocess
import sys
import threading
from collections import Counter
from dataclasses import dataclass, field

import pyarrow.parquet as pq
import pytest

import tokenmill
from tests.provenance.showing import places, shown
from tests.selection.selecting import jsonl, write
from tokenmill import TokenmillError, TokenmillWarning
from tokenmill.corpus.selection import transforms

pytestmark = pytest.mark.filterwarnings("ignore::tokenmill.TokenmillWarning")
TEXTS = [f"Text {number} &amp; é {'word ' * 40}" for number in range(2000)]
LATE = "Text 1500 "  # long after the trial
SPACES = re.compile(r"\s+")
CALLS = 0


@pytest.fixture
def select(tmp_path, monkeypatch):
    """Gives the texts, and how many of them the function itself was called on. Any function gets its trial at once."""
    monkeypatch.setattr(transforms, "TRIAL_SECONDS", 0)
    monkeypatch.setattr(transforms, "_SENDING_SECONDS", (0, 0))
    monkeypatch.setattr(transforms, "_CHECKED_SECONDS", 60)
    here, outcomes = [], transforms.outcomes
    monkeypatch.setattr(transforms, "outcomes", lambda function, texts: here.extend(texts) or outcomes(function, texts))

    def select(transform, **settings):
        source = write(tmp_path / "a.jsonl", jsonl({"text": text} for text in TEXTS))
        result = tokenmill.select(source, tmp_path / "out", transform=transform, workers=2, progress=False, **settings)
        return pq.read_table(result.files)["text"].to_pylist(), len(here)

    return select


def reason(tmp_path):
    stages = json.loads((tmp_path / "out/report.json").read_text())["stages"]
    [transform] = next(stage for stage in stages if stage["name"] == "select")["facts"]["local_transforms"]
    return transform["reason"]


def tidy(text):
    return None if "7" in text else SPACES.sub("_", html.unescape(text))


@dataclass(frozen=True)
class Replacer:
    pairs: dict = field(default_factory=lambda: {"word": "w"})

    def __call__(self, text):
        return " ".join(self.pairs.get(word, word) for word in text.split())


def closure(blocked):
    return lambda text: " ".join(word for word in text.split() if word not in blocked)


@pytest.mark.parametrize("function", [tidy, closure({"word"}), Replacer(), functools.partial(SPACES.sub, "-")])
def test_a_function_that_only_computes_moves(select, function):
    texts, here = select(function)
    assert texts == [text for text in map(function, TEXTS) if text]
    assert here < len(TEXTS) / 10


def test_state_that_changes_late_is_changed_here_and_seen_by_all_later_texts(select, tmp_path):
    found = []

    def after_the_mark(text):
        if text.startswith("Text 500 "):
            found.append(text)
        return None if found else text

    assert select(after_the_mark)[0] == TEXTS[:500]
    assert found == [TEXTS[500]]
    assert "keeps something" in reason(tmp_path)


def test_a_global_counter_counts_every_text_once(select, monkeypatch):
    monkeypatch.setattr(sys.modules[__name__], "CALLS", 0)

    def counting(text):
        global CALLS
        CALLS += 1
        return text

    select(counting)
    assert len(TEXTS) == CALLS


def test_an_objects_counts_are_whole(select):
    class Counting:
        late = Counter()

        def __call__(self, text):
            self.late.update(["seen"] * text.startswith(LATE))
            return text

    select(Counting())
    assert Counting.late == {"seen": 1}


def test_a_file_is_written_once_even_if_the_function_catches_everything(select, tmp_path):
    log = tmp_path / "log"

    def noting(text):
        if text.startswith(LATE):
            try:
                with log.open("a") as file:
                    file.write(text)
            except BaseException:
                return "failed"
        return text

    assert select(noting)[0] == TEXTS
    assert log.read_text() == TEXTS[1500]


def test_what_it_prints_and_logs_arrives_here(select, capsys, caplog):
    select(lambda text: (text.startswith(LATE) and print("late")) or text)
    assert capsys.readouterr().out == "late\n"
    select(lambda text: (text.startswith(LATE) and logging.getLogger("own").warning("late")) or text)
    assert caplog.messages == ["late"]


def test_a_seeded_generator_gives_its_own_sequence(select):
    random.seed(0)
    expected = [text for text in TEXTS if random.random() > 0.001]
    random.seed(0)
    assert select(lambda text: text if random.random() > 0.001 else None)[0] == expected


@functools.cache
def hidden():
    return []


@pytest.mark.parametrize(
    "make, why",
    [
        (lambda: (lambda lock: lambda text: lock and text)(threading.Lock()), "cannot be copied"),
        (lambda: (lambda model: lambda text: model and text)(bytes(20_000_000)), "much data"),
        (lambda: lambda text: hidden() or text, "cache"),
        (lambda: lambda text: text if hash(text) else None, "hash"),
    ],
)
def test_what_a_copy_would_not_share_stays_here(select, tmp_path, make, why):
    assert select(make()) == (TEXTS, len(TEXTS))
    assert why in reason(tmp_path)


def test_a_failure_in_a_copy_reads_as_it_does_here(select, tmp_path):
    def failing(text):
        return text if not text.startswith(LATE) else str(1 / 0)

    message = r"a.jsonl, row 1,?500 .* failed with ZeroDivisionError: .* \(test_transform_copies.py, line \d+\)"
    with pytest.raises(TokenmillError, match=message) as caught:
        select(failing)
    assert isinstance(caught.value.__cause__, ZeroDivisionError)
    with pytest.warns(TokenmillWarning, match="The transform failed on some rows"):
        texts, here = select(failing, on_error="skip")
    assert texts == TEXTS[:1500] + TEXTS[1501:] and here < len(TEXTS) / 2
    assert places(shown(tmp_path / "out", "--dropped", "transform_error")) == [("a.jsonl", 1500, TEXTS[1500])]


def test_a_copy_that_fails_where_the_function_does_not_is_given_up(select, monkeypatch, tmp_path):
    monkeypatch.setattr("builtins.translate", str.upper, raising=False)  # as gettext installs `_`
    texts, _ = select(lambda text: translate(text) if text.startswith(LATE) else text)  # noqa: F821
    assert texts == [*TEXTS[:1500], TEXTS[1500].upper(), *TEXTS[1501:]]
    assert reason(tmp_path) == "a copy of it failed"


FILE = """
import os
import yaml
import helper

SALT = os.urandom(4).hex()
yaml.SafeLoader.add_constructor("!late", lambda *_: "set up")
print("loaded")

def fix(text):
    return helper.joined(SALT, yaml.safe_load("!late x") if text.startswith("Text 1500 ") else "")
"""
SCRIPT = """
import tokenmill, sys
from tokenmill.corpus.selection import transforms

transforms.TRIAL_SECONDS, transforms._SENDING_SECONDS, transforms._CHECKED_SECONDS = 0, (0, 0), 60
tokenmill.select, sys.modules.pop("yaml", None)
for name in [name for name in sys.modules if name.startswith("yaml.")]:
    del sys.modules[name]
print("started")
tokenmill.select("a.jsonl", "out", transform="clean.py:fix", code_version="1", workers=2, progress=False)
"""


def test_a_file_sets_up_its_libraries_in_each_worker_and_its_values_stay_the_same(tmp_path):
    write(tmp_path / "a.jsonl", jsonl({"text": text} for text in TEXTS))
    write(tmp_path / "clean.py", FILE)
    write(tmp_path / "helper.py", "def joined(*parts):\n    return ' '.join(parts)\n")
    script = write(tmp_path / "unguarded.py", SCRIPT)
    done = subprocess.run([sys.executable, script], cwd=tmp_path, capture_output=True, text=True, check=True)
    assert (done.stdout, done.stderr) == ("started\nloaded\n", "")
    texts = pq.read_table(tmp_path / "out/part-00000.parquet")["text"].to_pylist()
    assert Counter(text[9:] for text in texts) == {"": 1999, "set up": 1}
    assert len({text[:8] for text in texts}) == 1
    assert "local_transforms" not in (tmp_path / "out/report.json").read_text()


def test_a_small_job_starts_no_process(tmp_path, monkeypatch):
    monkeypatch.setattr(transforms, "shared_pool", lambda size: pytest.fail("a pool was made"))
    source = write(tmp_path / "a.jsonl", jsonl({"text": text} for text in TEXTS[:100]))
    assert tokenmill.select(source, tmp_path / "out", transform=tidy, workers=2, progress=False).documents == 81
