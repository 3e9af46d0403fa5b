import pytest

import tokenmill
from tests.estimates.dry_runs import small_samples, sorted_rows  # noqa: F401


@pytest.fixture(autouse=True)
def in_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture(scope="session")
def tokenizer(tmp_path_factory):
    """It knows the prose, and no number."""
    folder = tmp_path_factory.mktemp("tokenizer")
    texts = [row["text"] for row in sorted_rows()[:200]]
    tokenmill.train(iter(texts), vocab_size=500, out=folder / "out", workspace=folder / "workspace")
    return folder / "out/tokenizer"
