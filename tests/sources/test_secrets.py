import subprocess
import sys

import pytest

from tokenmill.core.places.secrets import hide_secrets, scrub, unhide
from tokenmill.errors import TokenmillError


@pytest.mark.parametrize(
    "url",
    [
        "https://me:sesame@example.com/a.txt",
        "https://sesame@example.com/a.txt",
        "https://me:se@sesame@example.com/a.txt",
        "https://me:sesame/x@example.com/a.txt",
        "https://example.com/a.txt?download=true&anything=sesame",
        "https://example.com/a.txt?sesame",
        "https://me:${PASSWORD}@example.com/a.txt?sig=sesame",
        "az://example.com/a.txt?sv=1&sig=sesame",
    ],
)
def test_secrets_are_hidden_and_come_back(url):
    safe = hide_secrets(url)
    assert "sesame" not in safe + scrub(f"failed for '{url}' twice") and "example.com/a.txt" in safe
    assert hide_secrets(safe) == hide_secrets(url) == safe != hide_secrets(url + "2")
    assert unhide(safe) == url


@pytest.mark.parametrize(
    "source",
    [
        "me@home/what?.txt",
        "https://example.com:8080/@me/a.txt?download=true",
        "https://me:${PASSWORD}@example.com/a.txt?sig=${SIGNATURE}",
        "https://example.com/a.txt?${QUERY}",
        "s3://bucket/part-??.txt",
        "abfs://container@account.dfs.core.windows.net/a.txt",
        "hf://datasets/lab/news@v1/en",
    ],
)
def test_harmless_sources_stay_as_they_are(source):
    assert hide_secrets(source) == source


def test_a_child_process_gets_the_url_back_with_light_imports():
    script = (
        "import sys; from tokenmill.core.places.secrets import unhide;"
        "print(unhide(sys.argv[1]), {'pyarrow', 'httpx2', 'numba', 'prefect'} & set(sys.modules))"
    )
    url = "https://example.com/a.txt?sig=sesame"
    assert subprocess.check_output([sys.executable, "-c", script, hide_secrets(url)], text=True) == f"{url} set()\n"


def test_an_unrelated_process_is_told_to_use_a_reference():
    with pytest.raises(TokenmillError, match=r"write \$\{NAME\}"):
        unhide("https://example.com/a.txt?hidden=0123456789ab")
