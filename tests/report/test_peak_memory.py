"""The memory that a stage's child processes take."""

import subprocess
import sys

import psutil
import pytest

from tokenmill.core.workspace.timings import StageLog, measure
from tokenmill.units import MB

_MODEL_BYTES = 200 * MB
_FORKING = f"""
import os, sys
model = b"x" * {_MODEL_BYTES}
if os.fork() and os.fork():
    print(flush=True)
sys.stdin.read()
"""


@pytest.mark.skipif(sys.platform == "win32", reason="Windows has no fork")
def test_what_forked_copies_share_counts_once():
    own = psutil.Process()
    before = sum(process.memory_info().rss for process in (own, *own.children(recursive=True)))
    stage = StageLog("clean", 0)
    with subprocess.Popen([sys.executable, "-c", _FORKING], stdin=subprocess.PIPE, stdout=subprocess.PIPE) as child:
        child.stdout.readline()
        with measure(stage):
            pass
    assert 0.5 < (stage.peak_memory_bytes - before) / _MODEL_BYTES < 1.5
