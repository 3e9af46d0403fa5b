"""What the tests of sources share."""

import io
import logging
import random
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq

from tests.stages import perform, plan_of


def fetch(run, source, hub_token=None, **settings):
    return perform(run, plan_of(run, source, hub_token=hub_token, **settings), "download").stages[0].fetched.files


def contents(files):
    return [file.path.read_bytes() for file in files]


def wide_table(rows=600):
    """The text is about a twentieth of it, and nothing compresses."""
    draw = random.Random(0)
    return pa.table(
        {
            "id": range(rows),
            "image": [draw.randbytes(2000) for _ in range(rows)],
            "text": [draw.randbytes(50).hex() for _ in range(rows)],
            "text.raw": [draw.randbytes(200) for _ in range(rows)],
            "passages": [[{"kind": row % 3, "body": f"passage {row}"}] for row in range(rows)],
        }
    )


def parquet_bytes(table, **options):
    pq.write_table(table, buffer := io.BytesIO(), **{"row_group_size": 200} | options)
    return buffer.getvalue()


def everything_said(run, caplog, files=()):
    """The logs, the run's figures and every stored record, as one text."""
    stored = [f"{path} {path.read_text()}" for path in run.workspace.root.rglob("record.json")]
    logged = [logging.Formatter().format(record) for record in caplog.records]
    return "\n".join([repr(run.log), repr(files), *stored, *logged])


def create(folder, files):
    for name, content in files.items():
        Path(folder, name).parent.mkdir(parents=True, exist_ok=True)
        Path(folder, name).write_bytes(content)
    return folder
