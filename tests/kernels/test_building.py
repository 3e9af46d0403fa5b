import ast
import json
import subprocess
import sys
from pathlib import Path

import pytest

import tokenmill
from tokenmill.cli.main import main
from tokenmill.core.kernels import building, machine_code
from tokenmill.core.kernels.building import KERNEL_LIST, resolve
from tokenmill.core.kernels.machine_code import NAMED_CPUS, Cpu

PACKAGE = Path(tokenmill.__file__).parent
LINES = KERNEL_LIST.read_text().splitlines()


def kernels_that_python_calls():
    """Those that no compiled function calls."""
    kernels, called = [], set()
    for path in PACKAGE.rglob("*.py"):
        if "kernels.jit import" in (source := path.read_text("utf-8")):
            module = ".".join(path.relative_to(PACKAGE.parent).with_suffix("").parts)
            for function in ast.parse(source).body:
                marks = set(map(ast.unparse, getattr(function, "decorator_list", ())))
                kernels += [(module, function.name)] if "kernel" in marks else []
                if marks & {"kernel", "inner", "inlined"}:
                    names = [ast.unparse(node.func) for node in ast.walk(function) if isinstance(node, ast.Call)]
                    called |= {(module, name) if name.startswith("_") else name for name in names}
    return {f"{module}:{name}" for module, name in kernels if not {(module, name), name} & called}


def test_the_list_has_every_kernel():
    missing = kernels_that_python_calls() - {json.loads(line)[0] for line in LINES}
    assert not missing, "run their tests, and then: make kernel-list"
    for kernel, signature in map(resolve, LINES):
        assert kernel.function.__code__.co_argcount == len(signature) - 1, f"{kernel.name}: make kernel-list"


KEYS = """
import json, sys
from tokenmill.core.kernels.building import KERNEL_LIST, Kernel, resolve
keys = {line: Kernel.key(*resolve(line)) for line in KERNEL_LIST.read_text().splitlines()[::-1]}
print(json.dumps([keys, [name.partition(".")[0] for name in sys.modules]]))
"""


def test_a_key_is_the_same_in_another_process_and_needs_only_what_a_build_has():
    keys, modules = json.loads(subprocess.check_output([sys.executable, "-c", KEYS]))
    assert [line for line in LINES if building.Kernel.key(*resolve(line)) != keys[line]] == []
    heavy = "datasets duckdb filelock fsspec httpx httpx2 huggingface_hub jinja2 numba prefect rich transformers yaml"
    assert not set(heavy.split()) & set(modules)


@pytest.mark.skipif(len(NAMED_CPUS) < 3, reason="only x86-64 has levels")
@pytest.mark.parametrize(
    ("lacking", "expected"), [("sha", "x86-64-v4"), ("avx512bw", "x86-64-v3"), ("fma", "x86-64-v2"), ("ssse3", "old")]
)
def test_a_processor_gets_no_code_with_an_instruction_that_it_lacks(monkeypatch, lacking, expected):
    features = f"{NAMED_CPUS[0].features},+sha".replace(f"+{lacking}", f"-{lacking}")
    monkeypatch.setattr(machine_code, "this_cpu", lambda: Cpu("old", features))
    assert machine_code.best_named_cpu.__wrapped__().name == expected


def test_warm_has_nothing_to_do_the_second_time():
    """`make test` has been the first."""
    assert main(["warm"]) == 0
    assert building.build(machine_code.cache_folder(), building.usual_cpus()) == building.Built(len(LINES))


def test_warm_says_where_it_cannot_write(tmp_path, monkeypatch, capsys):
    (tmp_path / "file").touch()
    monkeypatch.setenv("TOKENMILL_KERNEL_CACHE", str(tmp_path / "file/cache"))
    assert main(["warm"]) == 1
    assert f"Cannot write to {tmp_path}/file/cache: Not a directory. " in capsys.readouterr().err
