"""Content keys: equal inputs and settings give an equal key."""

import io
import json
from pathlib import Path
from typing import Any

import xxhash

_BLOCK_BYTES = 1 << 18  # stays in the CPU cache between the read and the hash


def make_key(*parts: Any) -> str:
    """Hash JSON values. Include a version of the code that uses them, and raise it when its output changes."""
    return xxhash.xxh3_128_hexdigest(json.dumps(parts, sort_keys=True).encode())


def hash_file(path: Path) -> str:
    digest = xxhash.xxh3_128()
    block = memoryview(bytearray(_BLOCK_BYTES))
    with open(path, "rb", buffering=0) as file:
        while size := file.readinto(block):
            digest.update(block[:size])
    return digest.hexdigest()


class HashedFile(io.BufferedWriter):
    """A new file that is written from start to end. Its `digest` is that of `hash_file`, without reading it again."""

    def __init__(self, path: Path) -> None:
        super().__init__(io.FileIO(path, "w"))
        self.digest = xxhash.xxh3_128()

    def write(self, data: Any) -> int:
        self.digest.update(data)
        return super().write(data)
