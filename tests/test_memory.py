import gc
import os
import subprocess
import sys

import pytest

from tokenmill.core.collector import no_collections


def test_the_collector_comes_back_when_the_last_of_two_overlapping_blocks_ends():
    first, second = no_collections(), no_collections()
    first.__enter__()
    second.__enter__()
    first.__exit__(None, None, None)
    assert not gc.isenabled()
    second.__exit__(None, None, None)
    assert gc.isenabled()


def test_a_collector_that_the_program_turned_off_stays_off():
    gc.disable()
    try:
        with no_collections():
            pass
        assert not gc.isenabled()
    finally:
        gc.enable()


@pytest.mark.parametrize(("chosen", "used"), [(None, "system"), ("mimalloc", "mimalloc")])
def test_importing_keeps_the_choices_of_the_program(chosen, used):
    program = (
        "import gc, os, tokenmill; tokenmill.train; import pyarrow;"
        "print(pyarrow.default_memory_pool().backend_name, os.environ.get('ARROW_DEFAULT_MEMORY_POOL'),"
        "gc.isenabled(), gc.get_freeze_count())"
    )
    variables = {name: value for name, value in os.environ.items() if name != "ARROW_DEFAULT_MEMORY_POOL"}
    variables |= {"ARROW_DEFAULT_MEMORY_POOL": chosen} if chosen else {}
    printed = subprocess.check_output([sys.executable, "-c", program], env=variables, text=True)
    assert printed.split() == [used, str(chosen), "True", "0"]
