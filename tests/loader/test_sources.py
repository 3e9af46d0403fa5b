# ruff: noqa: F811
"""A mix's sources in the report, and a dataset at an address."""

import json

import fsspec
import pytest

import tokenmill
from tests.loader.samples import numbered, numbers, write_dataset
from tests.sources.mock_s3 import s3, server  # noqa: F401
from tokenmill import TokenmillError, TokenmillWarning
from tokenmill.output.publishing.destinations import publish


def test_the_report_has_each_sources_epochs_and_warns_above_four(tmp_path):
    texts = {"web": [f"a web page, number {n}" for n in range(200)], "<b>wiki": ["an article"] * 9}
    sources = [tokenmill.Source(rows, name=name, share=0.5) for name, rows in texts.items()]
    with pytest.warns(TokenmillWarning, match='"<b>wiki" is repeated'):
        tokenmill.run(sources, tmp_path, vocab_size=280)
    report, page = json.loads((tmp_path / "report.json").read_text()), (tmp_path / "report.html").read_text()
    web, wiki = next(stage for stage in report["stages"] if stage["name"] == "tokenize")["facts"]["sources"]["train"]
    assert (web["rows"], wiki["rows"], wiki["share"]) == (200, 9, 0.5)
    assert wiki["epochs"] == pytest.approx((web["tokens"] + wiki["tokens"]) / 2 / wiki["tokens"])
    assert wiki["epochs"] == pytest.approx(tokenmill.data_loader(tmp_path, batch_size=2).mix[1].epochs)
    assert f"{wiki['epochs']:.2f}, repeated too often" in page and "<b>wiki" not in page
    assert sum("is repeated" in warning for warning in report["warnings"]) == 1


def test_a_dataset_is_loaded_from_and_exported_to_an_address(tmp_path, monkeypatch, s3):
    monkeypatch.chdir(tmp_path)
    dataset, address = write_dataset(tmp_path / "local", numbered(30), numbered(4)), "s3://corpus"
    files = sorted(path for path in dataset.rglob("*") if path.is_file() and ".tokenmill" not in path.parts)
    publish(f"{address}/out", {"dataset": {f"dataset/{path.relative_to(dataset)}": path for path in files}})
    expected = list(map(numbers, tokenmill.data_loader(dataset, batch_size=4)))
    for place in (f"{address}/out", f"{address}/out/dataset"):
        assert list(map(numbers, tokenmill.data_loader(place, batch_size=4))) == expected
    assert len(tokenmill.DataModule(f"{address}/out", batch_size=4).val_dataloader()) == 1
    remote = tokenmill.export(dataset=f"{address}/out", out=f"{address}/megatron", format="megatron")
    local = tokenmill.export(dataset, tmp_path / "local/megatron", format="megatron")
    assert [fsspec.filesystem("s3").cat_file(file) for file in remote] == [file.read_bytes() for file in local]
    with pytest.raises(TokenmillError, match="nowhere"):
        tokenmill.export(dataset, "nowhere://bucket/tokens", format="megatron")
    assert [path.name for path in tmp_path.iterdir()] == ["local"]
