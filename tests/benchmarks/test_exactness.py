"""The whole-corpus comparison passes right ids, and notices wrong and missing ones."""

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import tokenmill
from benchmarks.exactness import differing_documents, main
from tests.texts import sample_texts


def written(path, texts):
    pq.write_table(pa.table({"text": texts}), path)
    return path


def test_a_preset_is_trained_and_compared(tmp_path, capsys):
    written(tmp_path / "prose.parquet", sample_texts()[:5])
    with pytest.warns(tokenmill.TokenmillWarning, match="nothing more to learn"):
        assert main(["--corpora", str(tmp_path), "--corpus", "prose", "--tokenizers", "gpt2"]) == 0
    assert "tier 1, 0 shards redone, 0 of 5 documents differ" in capsys.readouterr().out


def test_other_ids_and_a_missing_row_are_noticed(tmp_path):
    source = written(tmp_path / "source.parquet", ["one", "two", "three"])
    tokenizer = tokenmill.run(source, tmp_path / "out", vocab_size=260, workspace=tmp_path / "workspace")
    dataset = tmp_path / "out/dataset"
    assert differing_documents(source, dataset, tokenizer) == []
    assert differing_documents(written(tmp_path / "edited.parquet", ["one", "too", "three"]), dataset, tokenizer) == [1]
    with pytest.raises(ValueError, match="longer"):
        differing_documents(written(tmp_path / "longer.parquet", ["one", "two", "three", "four"]), dataset, tokenizer)
