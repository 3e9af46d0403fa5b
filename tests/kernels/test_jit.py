import subprocess
import sys

import numpy as np
from numba.core import caching

from tokenmill.core.kernels import jit

USE = """
import sys, numpy as np
from tokenmill.core.kernels.strings import gather
assert bytes(gather(np.frombuffer(b"abc", np.uint8), np.array([1]), np.array([3])).data) == b"bc"
print("numba.np.linalg" in sys.modules)
"""


def test_a_cached_kernel_runs_without_loading_the_compiler():
    _, second = (subprocess.run([sys.executable, "-c", USE], capture_output=True, check=True) for _ in range(2))
    assert second.stdout.split() == [b"False"]


def test_a_kernel_runs_where_no_folder_can_be_written(monkeypatch):
    def refuse(locator):
        raise PermissionError

    monkeypatch.setattr(caching._CacheLocator, "ensure_cache_path", refuse)

    @jit.borrowing
    def first(values):
        return values[0]

    assert first(np.arange(3, 5)) == 3
    assert first._cache._files is None
