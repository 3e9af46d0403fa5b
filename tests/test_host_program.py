"""Importing and calling tokenmill leaves a program as it was. Each test runs this file as that program."""

import gc
import logging
import os
import signal
import subprocess
import sys
import warnings
import weakref
from importlib import import_module

from tests.flows.support import SAMPLE, environment, ui
from tests.flows.zygote import ROOT
from tests.sources.web import web  # noqa: F401

# What these do to a process when they are imported is their own matter.
LIBRARIES = ["datasets", "duckdb", "httpx2", "numba", "pandas", "prefect.main", "prefect.flow_engine", "transformers"]


def state():
    import httpx
    import httpx2
    from prefect.client.base import PrefectHttpxAsyncClient, PrefectHttpxSyncClient

    clients = httpx.Client, httpx.AsyncClient, httpx2.Client, PrefectHttpxSyncClient, PrefectHttpxAsyncClient
    loggers = {"root": logging.root, **logging.root.manager.loggerDict}
    loggers = {name: logger for name, logger in loggers.items() if not name.startswith("prefect")}  # it sets them up
    return {
        **{f"variable {name}": value for name, value in os.environ.items()},
        **{f"client {client}": dict(vars(client)) for client in clients},
        **{f"signal {number}": signal.getsignal(number) for number in signal.valid_signals()},
        **{
            f"logger {name}": setup
            for name, logger in loggers.items()
            if isinstance(logger, logging.Logger) and any(setup := (logger.level, *logger.handlers, *logger.filters))
        },
        "warnings": (list(warnings.filters), warnings.showwarning),
        "collector": (gc.isenabled(), gc.get_threshold(), gc.get_freeze_count()),
        "switch interval": sys.getswitchinterval(),
        "path": list(sys.path),
    }


def imports():
    class Cycle:
        def __init__(self):
            self.itself = self

    gc.disable()
    garbage = weakref.ref(Cycle())
    import tokenmill

    assert tokenmill.run
    gc.collect(0)
    assert garbage() is None, "the program's young objects were moved"
    gc.enable()
    import pyarrow

    assert pyarrow.default_memory_pool().backend_name != "system"


def calls(source):
    for name in LIBRARIES:
        import_module(name)
    from prefect import flow
    from transformers import PreTrainedTokenizerFast  # noqa: F401

    flow(lambda: None, name="earlier")()
    before = state()
    import tokenmill
    from tokenmill.flows.pipeline import tokenize

    tokenmill.run(source, "first", vocab_size=400, where="length(text) > 9", deduplicate=True)
    flow(lambda: tokenize({"sources": [source], "tokenizer": "first/tokenizer", "out": "second"}), name="outer")()
    after = state()
    changes = {name: (before.get(name), after.get(name)) for name in before | after}
    assert not (changed := {name: pair for name, pair in changes.items() if pair[0] != pair[1]}), changed


def check(function, folder, env, *arguments):
    """Without the variables that the tests set, and that tokenmill might have set too."""
    unset = ("ARROW_DEFAULT_MEMORY_POOL", "no_proxy")
    env = {name: value for name, value in env.items() if name not in unset} | {"PYTHONPATH": str(ROOT)}
    words = [sys.executable, "-m", "tests.test_host_program", function.__name__, *arguments]
    done = subprocess.run(words, cwd=folder, env=env, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


def test_importing_leaves_the_collectors_generations_and_arrows_allocator(tmp_path):
    check(imports, tmp_path, os.environ)


def test_a_function_and_a_flow_change_nothing_in_the_process(tmp_path, web):  # noqa: F811
    url = web.add("/corpus.jsonl", b"".join(SAMPLE.read_bytes().splitlines(keepends=True)[:20]))
    with ui(environment(tmp_path / "prefect")) as server:
        check(calls, tmp_path, server.env | server.settings, f"{url}?signature=not-to-be-kept")
    assert list(tmp_path.glob("second/dataset/train/*.arrow"))


if __name__ == "__main__":
    globals()[sys.argv[1]](*sys.argv[2:])
