"""Replacing email and IP addresses."""

import pyarrow as pa
import pytest
from datasets import load_from_disk

import tokenmill
from tests.cleaning.corpora import clean, document
from tests.selection.selecting import jsonl, write
from tokenmill.corpus.cleaning.masking import AddressMasker

# What stands between « and » is an address.
EMAILS = [
    "Write to «ann.lee+news@mail.example.co.uk». Or «BOB@EXAMPLE.COM», or <«o'neil@x-y.org»>",
    "'«ann@example.org»' mailto:«ann@example.org»?subject=hi ...«_ann@example.org»",
    "«josé@münchen.de» «иван@почта.рф» 请联系«ann@example.cn»谢谢 «kim@example.kr»으로",
    r'{"to": "Ann\n«ann@example.org»"}',
    "https://example.org/?user=«ann%40example.org»",
    "logo@2x.png lodash@4.17.21 @ann.lee a @ b.com root@localhost @@example.org",
]
IPS = [
    "From «203.0.113.7». Then «10.0.0.1»:8080, «192.168.001.010»/24 and «1.2.3.4»-«1.2.3.9»",
    "http://«8.8.8.8»/lookup/«8.8.4.4» 地址«10.1.1.1»已 ssh -v «10.0.0.1» ip.addr==«10.0.0.2» server «1.2.3.4»",
    "IP version 4 gave «1.2.3.4». The record was updated to «1.2.3.4», version 2.0 at «1.2.3.4»",
    "«2001:db8::8a2e:370:7334», [«fe80::1»]:80, addr:«2A00:1450:4001:81b:0:0:0:200e»: up, «::ffff:10.0.0.1»",
    "version 1.2.3.4, Version: 1.2.3.4; v1.2.3.4; ver. 1.2.3.4; release 1.2.3.4; firmware 10.0.0.1 版本1.2.3.4",
    '__version__ = "1.2.3.4" {"version": "1.2.3.4"} AssemblyVersion("1.0.0.0") <Version>1.2.3.4</Version>',
    "from version 1.2.3.4 to 1.2.3.5; versions 1.2.3, 1.2.3.4 and 1.2.3.5; the 1.2.3.4 release; section 4.2.1.3",
    "Chrome/120.0.0.0 pkg==1.2.3.4 pkg-1.2.3.4.tar.gz 1.2.3.4-beta 1.3.6.1.4.1 300.1.1.1 1.2.3 1.000.000.000",
    "a[1::2] std::vector Add::add 12:30:45 00:1B:21:3C:9D:F8 ::1",
]


@pytest.mark.parametrize(
    ("kind", "placeholder", "marked"),
    [("email", "<EMAIL>", text) for text in EMAILS] + [("ip", "<IP_ADDRESS>", text) for text in IPS],
)
def test_addresses_are_replaced_and_their_look_alikes_stay(kind, placeholder, marked):
    masker, parts = AddressMasker([kind]), marked.replace("»", "«").split("«")
    assert masker(pa.array(["".join(parts), None])).to_pylist() == [placeholder.join(parts[::2]), None]
    assert masker.counts == {kind: len(parts) // 2}


@pytest.mark.parametrize("unit", ["a", "a@", "@a.", "1.", "1.2.3.4 ", ":", "f:", "version 1.2 to ", "%40"])
def test_a_long_text_of_one_shape_is_masked_alike_throughout(unit):
    (masked,) = AddressMasker(["email", "ip"])(pa.array([f"{unit * 20_000} ann@example.org or 10.0.0.1"])).to_pylist()
    assert masked.endswith(" <EMAIL> or <IP_ADDRESS>")


def test_the_text_and_the_counts_are_the_same_whatever_the_shards(tmp_path):
    texts = [f"{document(seed)} user{seed}@example.org at 10.0.{seed}.1" for seed in range(100)]
    source = write(tmp_path / "a.jsonl", jsonl({"text": text} for text in [*texts, None, *texts]))
    for shard_size in ("128MB", "20kB"):
        cleaned = clean(tmp_path, source, mask="email,ip", deduplicate=True, shard_size=shard_size)
        assert cleaned.texts() == [f"{document(seed)} <EMAIL> at <IP_ADDRESS>" for seed in range(100)]
        assert cleaned.facts("mask")["replaced"] == {"email": 100, "ip": 100}
    assert "replaced 100 email addresses and 100 IP addresses" in (cleaned.out / "report.html").read_text()


def test_kept_columns_are_masked_too(tmp_path):
    def row(mail):
        return {"text": f"by {mail}", "id": 7, "by": mail, "meta": {"to": [mail, None], "size": 1}}

    source = write(tmp_path / "a.jsonl", jsonl([{"text": None}, row("ann@example.org"), {"text": "plain"}]))
    cleaned = clean(tmp_path, source, mask="email", keep="id,by,meta")
    assert cleaned.rows() == [row("<EMAIL>"), {"text": "plain", "id": None, "by": None, "meta": None}]
    assert [stage["name"] for stage in cleaned.report["stages"]] == ["download", "select", "mask", "publish"]


def test_texts_that_differ_only_in_an_address_stay_on_one_side(tmp_path):
    texts = [f"Letter {number} is from user{sender}@example.org" for number in range(30) for sender in range(4)]
    cleaned = clean(tmp_path, texts, mask="email", validation=0.3, deduplicate=True)
    assert cleaned.texts("validation") and set(cleaned.texts()).isdisjoint(cleaned.texts("validation"))
    assert not cleaned.dropped


def test_no_address_reaches_the_tokenizer_the_dataset_or_the_report(tmp_path):
    texts = [f"zzqqxx@zzqqxx.org {document(seed % 30)}" for seed in range(60)]
    settings = {"mask": "email", "near_duplicates": True, "sample": 0.7, "validation": 0.2, "vocab_size": 400}
    tokenizer = tokenmill.run(iter(texts), tmp_path / "out", progress=False, **settings)
    assert not [file for file in (tmp_path / "out").rglob("*") if file.is_file() and b"zzqq" in file.read_bytes()]
    splits = load_from_disk(tmp_path / "out/dataset").values()
    decoded = [tokenizer.decode(row["input_ids"]) for split in splits for row in split]
    assert sorted(decoded) == sorted(f"<EMAIL> {document(seed)}" for seed in range(30))
