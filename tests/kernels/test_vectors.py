import os
import platform
import subprocess
import sys
from functools import cache
from pathlib import Path

import llvmlite.binding as llvm
import pytest
from llvmlite import ir

from tokenmill.core.kernels.vectors import LANES, TABLE_SIZE, bit_mask, look_up

CHECK = """
from tests.texts import sample_texts, shuffled_awkward_texts
from tokenmill.core.kernels.strings import strings_of_texts
from tokenmill.tokenizer.words import pipelines
from tokenmill.tokenizer.words.chunk_table import ChunkTable
from tokenmill.tokenizer.words.segments import chunker_and_scanner

chunker, _ = chunker_and_scanner(pipelines.o200k())
table = ChunkTable()
for block in chunker.blocks(strings_of_texts(sample_texts()[::40] + shuffled_awkward_texts(300))):
    print(block.chunks.offsets.tolist(), table.number(block.chunks).tolist())
"""


SSSE3 = {"NUMBA_CPU_NAME": "nehalem", "NUMBA_CPU_FEATURES": "+ssse3,+sse4.2,+popcnt"}
OTHER_PROCESSORS = [{"NUMBA_CPU_NAME": "generic"}] + [SSSE3] * (platform.machine() == "x86_64")


@cache
def cuts(**variables):
    command, root = [sys.executable, "-c", CHECK], Path(__file__).parents[2]
    return subprocess.run(command, env=os.environ | variables, cwd=root, capture_output=True, check=True).stdout


@pytest.mark.parametrize("variables", OTHER_PROCESSORS, ids=lambda variables: variables["NUMBA_CPU_NAME"])
def test_a_processor_without_avx2_makes_the_same_cuts_and_numbers(variables):
    assert cuts(**variables) == cuts() != b""


@pytest.mark.parametrize(
    ("instructions", "triple", "features", "expected"),
    [
        ("neon", "aarch64-linux-gnu", "+neon", {"tbl": 2, "addp": 3, "umov": 0, "ldrb": 0}),
        ("ssse3", "x86_64-linux-gnu", "+ssse3", {"pshufb": 2, "pmovmskb": 2, "movzbl": 0}),
    ],
)
def test_a_look_up_and_its_mask_compile_to_vector_instructions(instructions, triple, features, expected):
    module, byte = ir.Module(), ir.IntType(8)
    kinds = [ir.VectorType(byte, lanes).as_pointer() for lanes in (TABLE_SIZE, LANES)]
    function = ir.Function(module, ir.FunctionType(ir.IntType(64), kinds), "mask")
    builder = ir.IRBuilder(function.append_basic_block())
    found = look_up(builder, instructions, *map(builder.load, function.args))
    builder.ret(bit_mask(builder, instructions, builder.icmp_signed("<", found, found.type([0] * LANES))))
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    machine = llvm.Target.from_triple(triple).create_target_machine(features=features)
    words = machine.emit_assembly(llvm.parse_assembly(str(module))).split()
    assert {name: words.count(name) for name in expected} == expected
