import os
import subprocess
import sys
from pathlib import Path

CHECK = """
from tests.texts import sample_texts, shuffled_awkward_texts
from tokenmill.kernels.strings import strings_of_texts
from tokenmill.splitting import families
from tokenmill.splitting.chunk_table import ChunkTable
from tokenmill.splitting.segments import cutter_and_scanner

cutter, _ = cutter_and_scanner(families.o200k(composes=False))
table = ChunkTable()
for block in cutter.blocks(strings_of_texts(sample_texts()[::40] + shuffled_awkward_texts(300))):
    print(block.chunks.offsets.tolist(), table.number(block.chunks).tolist())
"""


def test_a_processor_without_avx2_makes_the_same_cuts_and_numbers():
    def cuts(**variables):
        command, root = [sys.executable, "-c", CHECK], Path(__file__).parents[2]
        return subprocess.run(command, env=os.environ | variables, cwd=root, capture_output=True, check=True).stdout

    assert cuts(NUMBA_CPU_NAME="generic") == cuts() != b""
