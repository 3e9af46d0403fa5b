"""Text from one WARC file, on one core and on two: python -m benchmarks.crawl [--make] [--folder DIR] [--rounds N]

`--make` writes a WARC file for each of some HTML manuals that Debian ships, laid out like Common Crawl's. It needs what
make_corpus.py needs. The measured file is all of them joined. Each run is a new process, held to its cores.
"""

import argparse
import gzip
import json
import os
import resource
import subprocess
import sys
import tempfile
import time
import uuid
from functools import partial
from pathlib import Path

from benchmarks.make_corpus import unpack

FOLDER = Path(__file__).parents[1] / "data" / "corpora" / "warc"
MANUALS = ("python3.11-doc", "postgresql-doc-15", "git-doc", "apache2-doc", "debian-handbook")
SELECT = (
    "import sys, tokenmill; "
    "tokenmill.select(sys.argv[1], 'out', workers=int(sys.argv[2]), workspace='workspace', progress=False)"
)


def record(kind: str, url: str, content_type: str, block: bytes, *more: str) -> bytes:
    """Each record is a gzip stream of its own."""
    lines = [
        "WARC/1.0",
        f"WARC-Type: {kind}",
        "WARC-Date: 2024-01-01T00:00:00Z",
        f"WARC-Record-ID: <{uuid.uuid5(uuid.NAMESPACE_URL, kind + url).urn}>",
        f"WARC-Target-URI: {url}",
        f"Content-Type: {content_type}",
        f"Content-Length: {len(block)}",
        *more,
    ]
    return gzip.compress("\r\n".join(lines).encode() + b"\r\n\r\n" + block + b"\r\n\r\n", 6, mtime=0)


def fetch_records(host: str, path: str, page: bytes) -> bytes:
    url = f"https://{host}/{path}"
    request = f"GET /{path} HTTP/1.1\r\nHost: {host}\r\n\r\n".encode()
    response = b"HTTP/1.1 200 OK\r\nContent-Type: text/html\r\nContent-Length: %d\r\n\r\n%s" % (len(page), page)
    return (
        record("request", url, "application/http; msgtype=request", request)
        + record(
            "response", url, "application/http; msgtype=response", response, "WARC-Identified-Payload-Type: text/html"
        )
        + record("metadata", url, "application/warc-fields", b"fetchTimeMs: 100\r\n")
    )


def make(folder: Path) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory() as scratch:
        Path(scratch).chmod(0o755)
        for package in MANUALS:
            root = unpack(package, Path(scratch))
            pages = [path for path in sorted(root.rglob("*.html")) if path.is_file() and not path.is_symlink()]
            with open(folder / f"{package}.warc.gz", "wb") as file:
                for page in pages:
                    file.write(
                        fetch_records(f"{package}.example", page.relative_to(root).as_posix(), page.read_bytes())
                    )
            print(
                f"{package}: {len(pages):,} pages, {sum(page.stat().st_size for page in pages) / 1e6:,.0f} MB of HTML"
            )


def timed(crawl: Path, cores: int) -> tuple[float, float]:
    """Seconds on the clock, and of CPU."""
    hold = partial(os.sched_setaffinity, 0, sorted(os.sched_getaffinity(0))[:cores])
    with tempfile.TemporaryDirectory() as scratch:
        wall, cpu = time.perf_counter(), sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])
        subprocess.run([sys.executable, "-c", SELECT, crawl, str(cores)], cwd=scratch, preexec_fn=hold, check=True)
        return time.perf_counter() - wall, sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2]) - cpu


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--make", action="store_true", help="write the WARC files, and measure nothing")
    parser.add_argument("--folder", type=Path, default=FOLDER, help="where the WARC files lie")
    parser.add_argument("--copies", type=int, default=3, help="of the manuals in the measured file")
    parser.add_argument("--rounds", type=int, default=2, help="the fastest counts")
    arguments = parser.parse_args()
    if arguments.make:
        return make(arguments.folder)
    with tempfile.TemporaryDirectory() as scratch:
        crawl = Path(scratch, "manuals.warc.gz")
        crawl.write_bytes(b"".join(map(Path.read_bytes, sorted(arguments.folder.glob("*.warc.gz")))) * arguments.copies)
        rounds = [[timed(crawl, cores) for cores in (1, 2)] for _ in range(arguments.rounds)]
    one, two = (min(times) for times in zip(*rounds, strict=True))
    figures = {"one_core_seconds": one[0], "two_cores_seconds": two[0], "speedup": one[0] / two[0]}
    figures |= {"one_core_cpu_seconds": one[1], "two_cores_cpu_seconds": two[1]}
    print(json.dumps({name: round(value, 2) for name, value in figures.items()}))


if __name__ == "__main__":
    main()
