"""Dropping the rows whose url is in a block list."""

import gzip

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from tests.cleaning.corpora import clean
from tests.selection.selecting import jsonl, write
from tokenmill import Source, TokenmillError

LIST = """[Adblock Plus 2.0]
# A comment, in Köln
! Another
bad.com
  Upper.ORG.   # with a reason
*.wild.net
.dotted.net
https://user@linked.net:8080/
||rule.net^
"quoted.net",
0.0.0.0 first.net second.net
bücher.de
xn--mnchen-3ya.de
straße.de
10.1.2.3
2001:DB8:0::1

only.sub.org
"""
BLOCKED = [
    *("https://bad.com", "http://www.a.BAD.com:8080/x?y#z", "bad.com/page", "//bad.com./", " <https://bad.com> "),
    *("https://ok.org@bad.com/", "https://bad.com?ok.org", "https://bad%2Ecom/", "http://upper.org", "a.wild.net"),
    *(f"https://{name}.net/" for name in ("dotted", "linked", "rule", "quoted", "first", "second")),
    *("http://xn--bcher-kva.de", "http://www.MÜNCHEN.de", "http://xn--strae-oqa.de", "http://10.1.2.3:80/"),
    *("http://[2001:db8::1]:80/", "http://x.only.sub.org"),
]
FREE = [
    *("https://notbad.com", "https://bad.com.au", "https://ok.org/bad.com", "https://bad.com@ok.org"),
    *("https://ok.org/?to=http://bad.com", "http://strasse.de", "http://sub.org", "http://110.1.2.3", "", None),
]


def pages(path, urls, **more):
    return write(path, jsonl({"text": f"page {at}", "url": url} | more for at, url in enumerate(urls)))


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("list.txt", LIST.encode()),
        ("domains", LIST.replace("\n", "\r\n").encode("utf-8-sig")),
        ("list.txt", LIST.encode("utf-16")),
        ("list.txt.gz", gzip.compress(LIST.encode())),
    ],
    ids=["plain", "notepad", "utf-16", "gzip"],
)
def test_a_list_as_people_save_it_blocks_its_domains_and_their_subdomains(tmp_path, name, content):
    (tmp_path / name).write_bytes(content)
    cleaned = clean(tmp_path, pages(tmp_path / "a.jsonl", FREE + BLOCKED), block_domains=tmp_path / name, keep="url")
    assert [row["url"] for row in cleaned.rows()] == FREE
    assert cleaned.dropped == {"blocked_domain": len(BLOCKED)}
    assert cleaned.facts("clean")["sources"][0]["without_host"] == 2


def test_an_edited_list_is_never_stale_and_the_url_stays_out_of_the_output(tmp_path):
    source = tmp_path / "a.parquet"
    pq.write_table(pa.table({"text": ["one", None, "two"], "url": ["http://a.org", "", "http://b.org"]}), source)
    for listed, left in (("a.org", ["two"]), ("b.org", ["one"]), ("c.org", ["one", "two"])):
        for path in (source, write(tmp_path / "a.jsonl", jsonl(pq.read_table(source).to_pylist()))):
            cleaned = clean(tmp_path, path, block_domains=write(tmp_path / "list.txt", listed))
            assert cleaned.rows() == [{"text": text} for text in left] and cleaned.dropped["null"] == 1


def test_a_source_without_urls_is_refused_unless_it_turns_the_list_off(tmp_path):
    listed, web = write(tmp_path / "list.txt", "a.org"), pages(tmp_path / "web.jsonl", ["a.org", "b.org"])
    books = write(tmp_path / "books.jsonl", jsonl([{"text": "a book"}]))
    with pytest.raises(TokenmillError, match=r"books\.jsonl.*--block-domains"):
        clean(tmp_path, web, books, block_domains=listed)
    with pytest.raises(TokenmillError, match="No url in paths names a host"):
        clean(tmp_path, pages(tmp_path / "paths.jsonl", ["/index.html", None]), block_domains=listed)
    cleaned = clean(tmp_path, web, Source(books, block_domains="none"), block_domains=listed)
    assert cleaned.rows() == [{"text": "page 1"}, {"text": "a book"}]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("a.org\nhttps://host.org/one/page\n", "list.txt, line 2: .* is not a domain"),
        ("1,a.org\n", "line 1"),
        ("a.org b.org\n", "line 1"),
        ("@@||allowed.org^\n", "line 1"),
        ("# nothing\n\n", "list.txt lists no domain"),
    ],
)
def test_a_list_that_is_not_one_of_domains_is_refused(tmp_path, content, message):
    with pytest.raises(TokenmillError, match=message):
        clean(tmp_path, pages(tmp_path / "a.jsonl", ["a.org"]), block_domains=write(tmp_path / "list.txt", content))
