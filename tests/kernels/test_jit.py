import os
import pickle
import subprocess
import sys
import threading
from typing import NamedTuple

import numpy as np
import pytest

from tokenmill.core.kernels.jit import External, kernel
from tokenmill.core.kernels.strings import _gather

RECORD = np.dtype([("small", np.uint8), ("large", np.int64)], align=True)
_read = External("read", "intp", "intc", "uintp", "intp")


class Bundle(NamedTuple):
    values: np.ndarray
    factors: tuple


@kernel
def same(value):
    return value


@kernel
def last(values):
    return values[-1], values.size


@kernel
def scale(bundle, records, nothing):
    if nothing is not None:
        return
    if not len(records):
        raise ValueError("no records")
    records[0].large = bundle.values[1, 2] * bundle.factors[0] * bundle.factors[1] + records[0].small


@kernel
def read_byte(descriptor, out):
    return _read(descriptor, out.ctypes.data, 1)


def test_numbers_come_back_as_they_went():
    values = (-(2**63), np.uint64(2**64 - 1), np.int8(-3), np.uint32(2**32 - 1), True, np.False_, 0.1, np.float32(0.5))
    assert [(type(value), value) for value in same(values)] == [
        (type(v), v) for v in (np.array(v).item() for v in values)
    ]
    assert same((True, False, True)) == (True, False, True) and same((1, (2, None))) == (1, (2, None))
    assert same((True, False)) == (True, False) and same(None) is None
    with pytest.raises(OverflowError):
        same(2**63)


def test_each_kind_of_array_gets_its_own_code():
    values = np.arange(-6, 0)
    constant = np.frombuffer(values.tobytes(), np.int64)
    for array in [values, constant, values[::-2], values.astype(np.int32), values.view(np.uint64)] * 2:
        assert last(array) == (array[-1], len(array))
    assert last(values.view(np.memmap)) == (-1, 6) and len(last.signatures) == 5


@pytest.mark.parametrize("wrong", [np.arange(3, dtype=">i8"), np.array([None]), [1], "text"])
def test_what_machine_code_would_misread_is_refused(wrong):
    last(np.arange(3))
    with pytest.raises(TypeError, match="A kernel takes numbers"):
        last(wrong)


def test_tuples_records_and_exceptions_pass_and_no_reference_leaks():
    bundle, records = Bundle(np.arange(6).reshape(2, 3), (2, 10)), np.array([(1, 0)], RECORD)
    scale(bundle, records, None)
    before = [*map(sys.getrefcount, (bundle, bundle.values, records, NotImplemented))]
    for _ in range(100):
        scale(bundle, copy := pickle.loads(pickle.dumps(records)), None)
        with pytest.raises(ValueError, match="^no records$"):
            scale(bundle, np.empty(0, RECORD), None)
    assert copy.tolist() == records.tolist() == [(1, 101)]
    assert [*map(sys.getrefcount, (bundle, bundle.values, records, NotImplemented))] == before


def test_python_runs_while_a_kernel_does():
    source, sink = os.pipe()
    read_byte(-1, out := np.zeros(1, np.uint8))
    threading.Timer(0.05, os.write, (sink, b"a")).start()
    assert (read_byte(source, out), out[0]) == (1, ord("a"))
    os.close(source), os.close(sink)


def test_a_kernel_travels_to_a_worker_by_name():
    assert pickle.loads(pickle.dumps(_gather)) is _gather


USE = """
import sys, numpy as np
from tokenmill.core.kernels.jit import kernel, inlined
from limits import STEP

@inlined
def following(value):
    return value + STEP

@kernel
def first(values):
    return following(values[0])

print(first(np.arange(3, 5)), "numba" in sys.modules)
"""


@pytest.fixture
def use(tmp_path):
    """Runs a program with a kernel. Gives its result, and whether it compiled."""
    (tmp_path / "use.py").write_text(USE)
    (tmp_path / "limits.py").write_text("STEP = 1")

    def run(**variables):
        env = os.environ | {"TOKENMILL_KERNEL_CACHE": str(tmp_path / "cache"), "NUMBA_BOUNDSCHECK": "0"} | variables
        ended = subprocess.run([sys.executable, "-B", tmp_path / "use.py"], env=env, capture_output=True, text=True)
        return ended.stdout.strip() or ended.stderr.splitlines()[-1]

    return run


def test_stored_code_runs_without_numba_unless_it_is_stale_or_damaged(use, tmp_path):
    assert (use(), use()) == ("4 True", "4 False")
    [stored] = tmp_path.glob("cache/*/*")
    stored.write_bytes(stored.read_bytes()[:-1])
    assert use() == "4 True"
    (tmp_path / "use.py").write_text(f"# Only the lines have moved.\n{USE}")
    assert use() == "4 False"
    (tmp_path / "limits.py").write_text("STEP = 2")
    assert use() == "5 True"


def test_bounds_are_checked_on_request_though_unchecked_code_is_stored(use, tmp_path):
    (tmp_path / "use.py").write_text(USE.replace("np.arange(3, 5)", "np.ndarray(0, np.int64, np.array([3]))"))
    assert use() == "4 True"
    assert use(NUMBA_BOUNDSCHECK="1") == "IndexError: index is out of bounds"


def test_a_kernel_runs_where_no_folder_can_be_written(use, tmp_path):
    assert use(TOKENMILL_KERNEL_CACHE=str(tmp_path / "use.py" / "cache")) == "4 True"
