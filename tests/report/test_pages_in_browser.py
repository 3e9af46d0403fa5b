import itertools
import json
import shutil

import pytest
from playwright.sync_api import sync_playwright

import tokenmill
from tests.report.logs import HOSTILE, hostile_report
from tests.report.small_tokenizers import byte_level, lowercase_words
from tokenmill.cli.main import main
from tokenmill.output.report.html_pages import run_page
from tokenmill.output.report.schema import facts_of

pytestmark = pytest.mark.system

HOSTILE_NAME = '<img src=x onerror="ran=1">\'&lt;'


@pytest.fixture(scope="module")
def browser():
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"))
        yield browser
        browser.close()


@pytest.fixture
def pages(tmp_path, monkeypatch):
    """compare.html and report.html, with markup in the corpus and in every name."""
    monkeypatch.chdir(tmp_path)
    (tmp_path / f"{HOSTILE_NAME}.jsonl").write_text(json.dumps({"text": HOSTILE}))
    byte_level().save("<b>bytes.json")
    lowercase_words("x").save("<i>words.json")
    tokenizers = ["--tokenizer", "<b>bytes.json", "--tokenizer", "<i>words.json"]
    assert main(["compare", f"{HOSTILE_NAME}.jsonl", *tokenizers, "--no-open"]) == 0
    report = hostile_report()
    facts_of(report)["train"]["quality"] = json.loads((tmp_path / "out/compare.json").read_text())
    (tmp_path / "out/report.html").write_text(run_page(report), "utf-8")
    return tmp_path / "out"


@pytest.mark.parametrize("name", ["report.html", "compare.html"])
def test_text_stays_text_and_the_page_asks_for_nothing(browser, pages, name):
    # Without the page's own policy, which would hide a fault in the escaping.
    with browser.new_context(bypass_csp=True, offline=True) as context:
        page, requests = context.new_page(), []
        page.on("request", lambda request: requests.append(request.url))
        page.goto((pages / name).as_uri())
        assert requests == [(pages / name).as_uri()]
        assert page.evaluate("window.ran") is None
        assert page.locator("script, img, a, iframe, [onerror], [src]").count() == 0
        assert page.locator(".tokens").all_text_contents() == [HOSTILE, HOSTILE]
        assert page.locator(".measures h3").inner_text().startswith(f"{HOSTILE_NAME}.jsonl")
        assert page.locator(".measures td:first-child").all_inner_texts() == [
            "<b>bytes.json (256)",
            "<i>words.json (2)",
        ]
        if name == "report.html":
            assert page.locator("header p").text_content().startswith(HOSTILE[:30])
            assert HOSTILE in page.locator(".callout p").first.text_content()
            assert page.locator(".callout li").text_content() == HOSTILE
            assert any(HOSTILE in title for title in page.locator("svg title").all_text_contents())


def test_the_page_follows_the_theme_and_fits_a_phone(browser, pages):
    with browser.new_context(viewport={"width": 390, "height": 800}, offline=True) as context:
        page = context.new_page()
        page.goto((pages / "report.html").as_uri())
        backgrounds = []
        for scheme in ("light", "dark"):
            page.emulate_media(color_scheme=scheme)
            backgrounds.append(page.evaluate("getComputedStyle(document.body).backgroundColor"))
        assert backgrounds == ["rgb(245, 246, 248)", "rgb(15, 19, 26)"]
        assert page.evaluate("document.documentElement.scrollWidth") == 390
        timeline = page.get_by_role("img", name="When each stage and task ran").bounding_box()
        assert timeline["width"] > 250 and timeline["x"] + timeline["width"] < 390


@pytest.mark.parametrize("width", [360, 390])
def test_a_phone_shows_what_decides_without_scrolling(browser, pages, tmp_path, width):
    (tmp_path / "a.txt").write_text("x x x\n" * 50)
    sources = [tokenmill.Source("a.txt", name=name, share=share) for name, share in (("long_" * 9, 9), ("b", 1))]
    tokenmill.tokenize(sources, "<b>bytes.json", "mixed")
    wanted = {
        tmp_path / "mixed/report.html": (".mix", ["Share of an epoch", "Epochs"]),
        pages / "compare.html": (".measures", ["Bytes/token", "Unknown", "Round trip"]),
    }
    with browser.new_context(viewport={"width": width, "height": 800}, offline=True) as context:
        page = context.new_page()
        for path, (table, columns) in wanted.items():
            page.goto(path.as_uri())
            frame = page.locator(f"{table} .scroll").bounding_box()
            for column in columns:
                box = page.locator(table).get_by_role("columnheader", name=column, exact=True).bounding_box()
                assert box["x"] + box["width"] <= frame["x"] + frame["width"] <= width


def test_the_names_in_a_chart_do_not_cover_each_other(browser, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "a.txt").write_text("x x x")
    tokenizers = {"one": byte_level(), "two": byte_level(("a", "b")), "three": byte_level(("b", "c"))}
    for name, tokenizer in (tokenizers | {"words": lowercase_words("x")}).items():
        tokenizer.save(f"{name}.json")
    assert (
        main(["compare", "a.txt", *(f"--tokenizer={name}.json" for name in [*tokenizers, "words"]), "--no-open"]) == 0
    )
    page = browser.new_page()
    page.goto((tmp_path / "out/compare.html").as_uri())
    boxes = [label.bounding_box() for label in page.locator(".point-name text").all()]
    assert len(boxes) == 4
    for a, b in itertools.combinations(boxes, 2):
        assert any(
            a[at] + a[size] <= b[at] + 2 or b[at] + b[size] <= a[at] + 2
            for at, size in (("x", "width"), ("y", "height"))
        )
