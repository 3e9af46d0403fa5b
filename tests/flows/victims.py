"""Runs that need a process of their own. Most of them come to harm."""

import itertools
import json
import os
import resource
import signal
import sys
import tempfile
import threading
from unittest.mock import patch

import tokenmill
from tokenmill.cli.main import main
from tokenmill.errors import TokenmillError
from tokenmill.runners.environment import use_server
from tokenmill.runners.server import running_ui

_CHANGES = ("os.mkdir", "os.rename", "os.link", "os.remove", "os.rmdir")


def run(source, out, options):
    try:
        with patch("tokenmill.api.to_transformers"):  # only for the return value, whose import takes seconds
            tokenmill.run(source, out=out, **options)
    except TokenmillError as error:
        print(error, file=sys.stderr)
        return 1


def run_and_list_changes(source, out, options):
    """Print the path of each change that the run makes to a file system."""
    paths = []
    _on_each_change(paths.append)
    run(source, out, options)
    print(json.dumps(paths))


def run_until_killed(source, out, options, place, number):
    """Die just before change `number` of those whose path contains `place`."""
    counter = itertools.count()
    _on_each_change(lambda path: place in path and next(counter) == number and os.kill(os.getpid(), signal.SIGKILL))
    return run(source, out, options)


def run_with_small_files(source, out, options, size):
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, size))
    return run(source, out, options)


def commands_at_once(first, second):
    if not (child := os.fork()):
        os._exit(main(first))
    return main(second) or os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])


def command_without_prefect_loaded(*words):
    sys.modules["prefect"] = None  # so that importing it fails
    tempfile.tempdir = None  # so that TMPDIR counts
    return main([str(word) for word in words])


def command_with_bundles(*words):
    with patch("tokenmill.runners.executor.SINGLE_STEPS", 1), patch("tokenmill.runners.executor._SMALLEST_SHARE", 4):
        return main([str(word) for word in words])


def command_interrupted_inside_a_lock(*words):
    """What `threading.Event.wait` does if a signal's handler raises while the lock is released."""

    def wait(_):
        with (lock := threading.Lock()):
            lock.release()
            raise KeyboardInterrupt

    with patch("tokenmill.runners.executor.TaskExecutor._wait_a_moment", wait):
        return main(list(words))


def select_in_a_flow(settings):
    from prefect import flow

    from tokenmill.flows.pipeline import select

    ui = running_ui()
    use_server(ui.api, ui.password)
    flow(lambda: select(settings), name="outer")()


def _on_each_change(call):
    def hook(event, arguments):
        if event in _CHANGES or (event == "open" and arguments[2] & os.O_WRONLY):
            call(str(arguments[0]))

    sys.addaudithook(hook)
