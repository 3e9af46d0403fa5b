"""Runs commands and functions in processes forked from one that has imported everything."""

import gc
import json
import os
import resource
import signal
import subprocess
import sys
import tempfile
import traceback
from contextlib import contextmanager
from importlib import import_module
from pathlib import Path

import psutil

ROOT = Path(__file__).parents[2]


class Zygote:
    def __init__(self, process):
        self.process = process

    def call(self, function, *arguments, cwd=ROOT, env=None):
        """`function` is `module:name`; what it returns is the exit status."""
        with tempfile.TemporaryDirectory() as folder:
            env = {"TOKENMILL_WORKSPACE": os.environ.get("TOKENMILL_WORKSPACE", folder)} | (env or {})
            request = {"function": function, "arguments": arguments, "cwd": cwd, "env": env, "folder": folder}
            print(json.dumps(request, default=str), file=self.process.stdin, flush=True)
            status = int(self.process.stdout.readline())
            return subprocess.CompletedProcess(arguments, status, *(Path(folder, n).read_text() for n in "12"))

    def child(self):
        """The process of the call that is under way."""
        [child] = psutil.Process(self.process.pid).children()
        return child

    def command(self, *words, **options):
        return self.call("tokenmill.cli.main:main", [str(word) for word in words], **options)


@contextmanager
def zygote(*modules, env=None):
    command = [sys.executable, "-m", __name__, *modules]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen(command, cwd=ROOT, env=env, **pipes) as process:
        yield Zygote(process)


def _answer(request):
    signal.alarm(600)
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    for stream in (1, 2):
        os.dup2(os.open(Path(request["folder"], str(stream)), os.O_WRONLY | os.O_CREAT), stream)
    os.chdir(request["cwd"])
    os.environ.update(request["env"])
    if prefect := sys.modules.get("prefect.context"):
        prefect.refresh_global_settings_context()
    module, name = request["function"].split(":")
    try:
        return getattr(import_module(module), name)(*request["arguments"]) or 0
    except BaseException:
        traceback.print_exc()
        return 70
    finally:
        sys.stdout.flush()


def _serve(modules):
    from tokenmill.cli.running import configure_libraries

    configure_libraries()
    for module in modules:
        import_module(module)
    gc.freeze()
    for line in sys.stdin:
        if not (child := os.fork()):
            os._exit(_answer(json.loads(line)))
        print(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]), flush=True)


if __name__ == "__main__":
    _serve(sys.argv[1:])
