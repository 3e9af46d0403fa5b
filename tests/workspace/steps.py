"""Small real steps, for tests of what executes and stores them."""

from functools import partial

from tokenmill.core.workspace.keys import make_key
from tokenmill.core.workspace.steps import Step


def write(content, task):
    (task.folder / "data").write_bytes(content)
    task.advance(rows=1, size=len(content))
    return {"size": len(content)}


def writing(content=b"hello", stage="count"):
    return Step(f"{len(content)} bytes", make_key(content.hex()), partial(write, content), len(content), stage=stage)


def doing(work, key="work", stage="count"):
    return Step(key, make_key(key), work, stage=stage)
