"""The manual. Each page's examples run in their order, in one folder of small made-up inputs.

A block that cannot run there says why after its language, as in "```sh not run: needs a cluster". It is still checked
against the real options and signatures.
"""

import ast
import inspect
import json
import math
import re
import runpy
import shlex
import shutil
import tomllib
from dataclasses import dataclass
from importlib import import_module
from pathlib import Path

import numpy as np
import pytest

import tokenmill
from tokenmill.cli.main import COMMANDS, main
from tokenmill.flows.job_files import read_job
from tokenmill.job import Job

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
# The reference is written from the code, and the other two run the project's tools, not the product.
MANUAL = [page for page in PAGES if page.stem not in ("reference", "benchmarks", "development")]
EXTRAS = tomllib.loads((ROOT / "pyproject.toml").read_text("utf-8"))["project"]["optional-dependencies"]
ROWS = [json.loads(line) for line in (ROOT / "data/sample.jsonl").read_text("utf-8").splitlines()]
ENGLISH = [row for row in ROWS if row["source"] == "en"][:40]
GERMAN = [row for row in ROWS if row["source"] == "de"][:10]


def test_the_reference_is_that_of_the_code():
    written = runpy.run_path(str(ROOT / "docs/write_reference.py"))["reference"]()
    assert (ROOT / "docs/reference.md").read_text("utf-8") == written, "run: make reference"


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_to_pages_and_headings(page):
    for target, heading in re.findall(r"\]\((?!https?:)([\w./-]*)(?:#([\w-]+))?\)", page.read_text("utf-8")):
        path = page.parent / target if target else page
        assert path.exists(), target
        titles = re.findall(r"(?m)^#+ (.*)", path.read_text("utf-8")) if heading else []
        assert not heading or heading in [re.sub(r"[^\w -]", "", title).lower().replace(" ", "-") for title in titles]


def test_the_readme_names_every_page():
    assert [page.name for page in PAGES[1:] if f"docs/{page.name}" not in PAGES[0].read_text("utf-8")] == []


def test_nothing_tells_the_user_to_install_our_name_from_a_registry():
    """Any installer, and the lists of packages in Prefect's and Ray's settings. `name @ URL` asks no registry."""
    asking = re.compile(
        r"((pipx?|uv|uv tool|conda|poetry|pdm) (install|add|run)|uvx|pip_packages|\bpip\"?:|EXTRA_PIP_PACKAGES)"
        r"[^`\n#&|;]*?(?<=[\s'\"\[=])tokenmill(?![\w./-]|(\[.*?\])? @)"
    )
    bad = ["pip install -U 'tokenmill[s3]'", "uv add numpy tokenmill", "uvx tokenmill", 'pip_packages: ["tokenmill"]']
    assert all(map(asking.search, bad)) and not asking.search("pip install 'tokenmill[torch] @ git+URL'")
    files = [*PAGES, ROOT / "CHANGELOG.md", ROOT / "Dockerfile", *(ROOT / "deployments").iterdir()]
    for folder in ("src", "flows", "tasks", "benchmarks"):
        files += [file for file in (ROOT / folder).rglob("*") if file.suffix in (".py", ".html", ".md")]
    assert [file.name for file in files if asking.search(file.read_text("utf-8"))] == []


@pytest.mark.parametrize("page", MANUAL, ids=lambda page: page.name)
def test_the_options_and_benchmarks_that_a_page_mentions_exist(page):
    prose = re.sub(r"(?ms)^```.*?^```", "", page.read_text("utf-8"))
    reference = (ROOT / "docs/reference.md").read_text("utf-8")
    of_other_programs = {"qos", "long", "deps"}
    for option in set(re.findall(r"(?<![\w-])--(?:no-)?([a-z][a-z-]*)", prose)) - of_other_programs - {"help"}:
        assert option.replace("-", "_") in Job.model_fields or re.search(f"`--(no-)?{option}`", reference), option
    for name in re.findall(r"python -m benchmarks\.(\w+)", prose):
        assert (ROOT / f"benchmarks/{name}.py").exists(), name


@pytest.mark.parametrize("path", sorted((ROOT / "deployments").glob("*.yaml")), ids=lambda path: path.name)
def test_the_job_files_are_valid_and_deployed(path):
    deployments = (ROOT / "deployments/prefect.yaml").read_text("utf-8")
    if path.name == "prefect.yaml":
        for module, name in re.findall(r"\b(tokenmill\.[\w.]+)\.(\w+)", deployments):
            assert hasattr(import_module(module), name)
    else:
        assert read_job(path)["sources"] and f"path: ${{TOKENMILL_JOBS}}/{path.name}" in deployments


@dataclass(frozen=True)
class Block:
    language: str
    runs: bool
    code: str


def blocks_of(page):
    text = page.read_text("utf-8")
    assert not re.search(r"(?m)^    (tokenmill|python|pip) ", text), "put examples in fences, so that they are run"
    for language, remark, code in re.findall(r"(?ms)^```(\w*)(.*?)\n(.*?)^```", text):
        assert re.fullmatch(r"( not run: \w.*)?", remark)
        yield Block(language, not remark, code)


class Reader:
    """Follows a page, as a user with a terminal and a Python prompt in one folder would."""

    def __init__(self, capsys):
        self.capsys, self.names, self.printed = capsys, {}, ""

    def follow(self, block):
        if block.language == "python":
            check_calls(block.code)
            if block.runs:
                exec(block.code, self.names)
        elif block.language == "sh":
            self.shell(block.code, block.runs)
        elif block.language == "console":
            for command, expected in re.findall(r"(?ms)^\$ (.*?)\n(.*?)(?=^\$ |\Z)", block.code):
                self.newly_printed()
                self.shell(command, block.runs)
                assert not block.runs or self.newly_printed().startswith(expected.strip() + "\n")
        elif block.language == "yaml":
            Path("job.yaml").write_text(block.code, "utf-8")
            self.shell("tokenmill run --config job.yaml", block.runs)
        elif block.language == "json":
            json.loads(block.code)
        else:
            assert block.language == "text"

    def shell(self, code, runs):
        here_document = re.compile(r"(?ms)^cat > (\S+) <<'EOF'\n(.*?)^EOF$")
        for name, content in here_document.findall(code):
            Path(name).write_text(content, "utf-8")
        for line in here_document.sub("", code).replace("\\\n", "").splitlines():
            match shlex.split(line, comments=True):
                case ["tokenmill", *arguments]:
                    run_command(arguments, runs)
                case ["pip", "install", requirement]:
                    extras = re.fullmatch(r"\.(?:\[(.*)\])?", requirement)[1]
                    assert not extras or set(extras.split(",")) <= EXTRAS.keys()
                case ["make", target]:
                    assert re.search(f"(?m)^{target}:", (ROOT / "Makefile").read_text("utf-8"))
                case [] | ["source", ".venv/bin/activate"] | ["python3", "-m", "venv", *_]:
                    pass  # the tests have their environment already
                case _:
                    assert not runs, f"mark the block as not run: {line}"

    def newly_printed(self):
        out = self.capsys.readouterr().out
        self.printed += out
        return out


def run_command(arguments, runs):
    """The functions stand in for the flows. They run the same stages, and tests/flows has a real server."""

    def run_flow(name, job, with_prefect):
        if runs:
            settings = {setting: getattr(job, setting) for setting in {"out"} | job.model_fields_set - {"sources"}}
            getattr(tokenmill, name)(job.sources, **settings)

    module, _ = COMMANDS[arguments[0]]
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("tokenmill.cli.running.run_flow", run_flow)
        if not runs and module != "stages":
            patch.setattr(f"tokenmill.cli.{module}.main", lambda parsed: 0)
        assert main(arguments) == 0, arguments


def check_calls(code):
    for node in ast.walk(ast.parse(code)):
        match node:
            case ast.ImportFrom(module=module) if module.startswith("tokenmill"):
                assert all(hasattr(import_module(module), alias.name) for alias in node.names)
            case ast.Attribute(ast.Name("tokenmill"), name):
                assert hasattr(tokenmill, name)
            case ast.Call(ast.Attribute(ast.Name("tokenmill"), name)):
                function = getattr(tokenmill, name)
                keywords = dict.fromkeys(keyword.arg for keyword in node.keywords if keyword.arg)
                bound = inspect.signature(function).bind_partial(*node.args, **keywords)
                if function.__module__ == "tokenmill.api":
                    assert bound.arguments.get("options", {}).keys() <= Job.model_fields.keys()


def write(name, content):
    """A text, or rows as JSON Lines."""
    Path(name).parent.mkdir(parents=True, exist_ok=True)
    Path(name).write_text(content if isinstance(content, str) else "".join(f"{json.dumps(row)}\n" for row in content))


def write_inputs():
    """What the pages take the reader to have."""
    write("data/sample.jsonl", ROWS)
    shutil.copytree(ROOT / "deployments", "deployments")
    for name in ("corpus/a.jsonl", "english/a.jsonl", "web/a.jsonl", "forum/a.jsonl"):
        write(name, ENGLISH)
    for name in ("extra.jsonl", "german/a.jsonl", "pages/a.jsonl"):
        write(name, GERMAN)
    write("held_out.jsonl", ROWS[-1:])
    write("punjabi/a.txt", "ਪੰਜਾਬੀ ਇੱਕ ਭਾਸ਼ਾ ਹੈ।\n" * 20)
    write("evals/a.jsonl", [{"question": ENGLISH[0]["text"]}])
    write(
        "reviews/a.jsonl", [row | {"title": "Good", "body": row["text"], "lang": "en", "label": 1} for row in ENGLISH]
    )
    for name in ("repos/mill/pyproject.toml", "repos/mill/wheel.py", "repos/mill/vendor/river.py"):
        write(name, f"# {name}\n")
    warc = ""
    for row in ENGLISH:
        response = f"HTTP/1.1 200 OK\r\nContent-Type: text/html\r\n\r\n<main><p>{row['text']}</p></main>"
        warc += (
            f"WARC/1.0\r\nWARC-Type: response\r\nWARC-Target-URI: https://{row['id']}.example/\r\n"
            "WARC-Date: 2024-01-01T00:00:00Z\r\nContent-Type: application/http; msgtype=response\r\n"
            f"Content-Length: {len(response.encode())}\r\n\r\n{response}\r\n\r\n"
        )
    write("crawl/a.warc", warc)


def small_model(vocab_size):
    from transformers import LlamaConfig, LlamaForCausalLM

    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1}
    return LlamaForCausalLM(LlamaConfig(vocab_size=vocab_size, **sizes))


# What one page alone needs. Each of these prepares the page, yields to its examples, and checks what the page promises.


def readme(reader):
    reader.names["model"] = small_model(4096)
    yield
    assert math.isfinite(reader.names["loss"].item()) and Path("my-tokenizer/tokenizer.json").exists()


def tutorial(reader):
    yield
    assert reader.names["batch"]["input_ids"].shape[0] == 8 and "sample.jsonl" in reader.printed
    stages = json.loads(Path("out/report.json").read_text())["stages"]
    cached = {stage["name"] for stage in stages if stage["cached"] == stage["tasks"] > 0}
    assert {"select", "split", "count", "merge"} <= cached and "train" not in cached


def sources(reader):
    from datasets import Dataset

    texts = [row["text"] for row in ENGLISH]
    reader.names["dataset"] = Dataset.from_dict({"text": texts, "body": texts})
    reader.names["punjabi_dataset"] = Dataset.from_dict({"text": ["ਪੰਜਾਬੀ ਇੱਕ ਭਾਸ਼ਾ ਹੈ।"]})
    yield


def queries(reader):
    write("code/a.jsonl", [{"content": "print(1)", "license": "mit"}])
    write("clean.py", "def fix(text):\n    return text.strip()\n\n\nhide_addresses = fix\n")
    yield
    run_command(["show", "shards", "--json"], runs=True)
    assert json.loads(reader.newly_printed())["text"] == "Sorting: Write to [address]"


def cleaning(reader):
    import fasttext

    write("code/a.py", "print(1)\n")
    write("bad.txt", f"{ENGLISH[0]['id']}.example\n")
    write("edu.py", "def score(texts):\n    return [len(text) % 5 for text in texts]\n")
    lines = (
        f"__label__{'hq' if row in ENGLISH else 'lq'} {' '.join(row['text'].split())}\n" for row in ENGLISH + GERMAN
    )
    write("labelled.txt", "".join(lines))
    fasttext.train_supervised("labelled.txt", dim=8, wordNgrams=2, bucket=500, thread=1, verbose=0).save_model(
        "model.bin"
    )
    yield


def mixing(reader):
    yield
    assert "german: 10% of the tokens" in reader.printed
    tokens = sum(int(batch["attention_mask"].sum()) for batch in reader.names["loader"])
    assert tokens == pytest.approx(100_000, rel=0.005)
    assert np.fromfile("out/llmc/train_000000.bin", "<i4", 3)[2] == pytest.approx(150_000, rel=0.005)


def tokenizer_formats(reader):
    base = tokenmill.train("corpus/", vocab_size=1000)
    tokenizer = tokenmill.prune("corpus/", base, vocab_size=800, out="out")
    reader.names |= {"tokenizer": tokenizer, "model": small_model(len(base))}
    yield
    assert reader.names["encoding"].encode("Hello") == tokenizer("Hello")["input_ids"]


def export(reader):
    tokenmill.run("corpus/", "out", vocab_size=1000)
    yield


def trainers(reader):
    from tests.chats import assistant, chat_tokenizer, user

    chat_tokenizer().save_pretrained("model")
    turns = [(user(row["text"][:40]), assistant(row["text"][40:80]), assistant("No.")) for row in ENGLISH]
    write("chats.jsonl", [{"messages": [question, good]} for question, good, _ in turns])
    write("pairs.jsonl", [{"chosen": [question, good], "rejected": [question, bad]} for question, good, bad in turns])
    yield
    assert all(map(Path.exists, map(Path, ["sft/axolotl/axolotl.yaml", "sft/llama-factory/llama-factory.yaml"])))
    assert list(Path("out/olmo").glob("validation/*.npy"))


def fine_tuning(reader):
    yield
    assert "It is 4." in reader.printed


def loading(reader):
    import accelerate
    import transformers

    tokenmill.tokenize("corpus/", tokenmill.train("corpus/", vocab_size=1024), "out")
    arguments = transformers.TrainingArguments("checkpoints", max_steps=1, use_cpu=True, save_strategy="no")
    reader.names |= {
        "model": small_model(1024),
        "arguments": arguments,
        "accelerator": accelerate.Accelerator(cpu=True),
    }
    reader.names["epochs"] = 1
    yield
    first, second, third = map(float, re.findall(r"validation loss (\S+)", reader.printed))
    assert math.log(1024) - 0.5 > first > second > third
    assert "sample.jsonl" in reader.printed


def any_other(reader):
    yield


AROUND = {
    around.__name__.replace("_", "-"): around
    for around in (
        readme,
        tutorial,
        sources,
        queries,
        cleaning,
        mixing,
        tokenizer_formats,
        export,
        trainers,
        fine_tuning,
        loading,
    )
}
HUB = {"fine-tuning", "training", "pruning", "reports"}
SLOW = {"fine-tuning", "training", "pruning", "loading", "cleaning", "quality"}


def marked(page):
    marks = [pytest.mark.hub] * (page.stem in HUB) + [pytest.mark.slow] * (page.stem in SLOW)
    return pytest.param(page, marks=marks, id=page.name)


@pytest.mark.filterwarnings("ignore::tokenmill.TokenmillWarning")  # so little text fills no vocabulary
@pytest.mark.parametrize("page", [marked(page) for page in MANUAL])
def test_the_examples_run_as_they_are_written(page, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("webbrowser.open", lambda address: False)
    write_inputs()
    reader, blocks = Reader(capsys), list(blocks_of(page))
    assert any(block.runs for block in blocks), "every page has an example that runs"
    around = AROUND.get(page.stem.lower(), any_other)(reader)
    next(around)
    for block in blocks:
        try:
            reader.follow(block)
        except BaseException as error:
            error.add_note(f"in this example of {page.name}:\n{block.code}")
            raise
    reader.newly_printed()
    next(around, None)
