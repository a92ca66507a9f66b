"""One file of token ids: NumPy's .npy, nanoGPT's bare .bin, or llm.c's .bin with its header."""

import math
import os
import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from tokenize import TokenError
from typing import Any, BinaryIO

import numpy as np
from numpy.lib import format as npy
from numpy.typing import NDArray

from shardtune.configs.errors import UserError
from shardtune.configs.files import reading

Ids = NDArray[np.integer[Any]]

_BLOCK_TOKENS = 1 << 18
_LLMC_HEADER_BYTES = 1024
_LLMC_DTYPES = {20240520: "<u2", 20240801: "<u4"}
"""By the header's first number."""
_NOT_TOKENS = (
    b"PK\x03\x04\x00\x00",
    b"PK\x03\x04\x14\x00",
    b"PK\x03\x04\x2d\x00",
    b"\x80\x02\x8a\n",
    b"version https:",
)
"""Zip archives, which torch.save writes; what it wrote before; a Git LFS pointer."""
_SPLITS = {"train": "train", "val": "val", "valid": "val", "validation": "val", "test": "test"}


@dataclass(frozen=True)
class Shard:
    path: Path
    dtype: np.dtype[Any]
    offset: int
    """Where the first id stands in the file."""
    tokens: int

    @property
    def bytes(self) -> int:
        return self.offset + self.tokens * self.dtype.itemsize

    def sample(self, tokens: int) -> Iterator[Ids]:
        """All the ids if there are no more than `tokens`, else about so many, in blocks from the start to the end."""
        blocks = max(3, math.ceil(min(tokens, self.tokens) / _BLOCK_TOKENS))
        count = min(self.tokens, max(256, math.ceil(min(tokens, self.tokens) / blocks)))
        with reading(self.path), self.path.open("rb", buffering=0) as file:
            for block in range(blocks):
                file.seek(self.offset + (self.tokens - count) * block // (blocks - 1) * self.dtype.itemsize)
                yield np.frombuffer(file.read(count * self.dtype.itemsize), self.dtype)

    def foreign_id(self, token: int, vocab_size: int) -> UserError:
        return UserError(
            f"{self.path} holds the id {token}, but the model's vocabulary has only the ids 0 to {vocab_size - 1}. "
            "Prepare the shards with the model's own tokenizer, or choose the model that they were made for."
        )


def is_shard(path: Path) -> bool:
    return path.suffix.lower() in (".npy", ".bin")


def split_of(path: Path) -> str | None:
    """The split that a file's name marks it for. The last mark counts, since a data set's name may hold one too."""
    words = re.findall(r"[a-z]+", path.stem.lower())
    return next((_SPLITS[word] for word in reversed(words) if word in _SPLITS), None)


def open_shard(path: Path) -> Shard:
    """Reads only the header."""
    with reading(path), path.open("rb") as file:
        size = os.fstat(file.fileno()).st_size
        start = file.read(_LLMC_HEADER_BYTES)
        file.seek(0)
        if not start:
            raise UserError(f"{path} is empty. Copy or prepare it again, or remove it.")
        if start.startswith(_NOT_TOKENS):
            raise UserError(f"{path} is an archive, model weights or a Git LFS pointer, and not an array of token ids.")
        is_npy = start.startswith(npy.MAGIC_PREFIX) or path.suffix.lower() == ".npy"
        shard = _npy_shard(path, file) if is_npy else _bin_shard(path, start, size)
    if size < shard.bytes:
        raise UserError(f"{path} is cut off: it has {size:,} of {shard.bytes:,} bytes. Copy or prepare it again.")
    if size > shard.bytes:
        raise UserError(f"{path} has {size - shard.bytes:,} bytes after its last token. Save one array in each file.")
    return shard


def _npy_shard(path: Path, file: BinaryIO) -> Shard:
    try:
        read_header = npy.read_array_header_1_0 if npy.read_magic(file) == (1, 0) else npy.read_array_header_2_0
        shape, _, dtype = read_header(file)
    except (ValueError, SyntaxError, TokenError) as error:
        raise UserError(f"{path} is cut off, or is not a .npy file. Copy or prepare it again.") from error
    if dtype.kind not in "iu":
        raise UserError(f"{path} holds {dtype.name} values, but token ids are integers. Save it as uint16 or uint32.")
    if sum(length != 1 for length in shape) > 1:
        raise UserError(
            f"{path} has the shape {shape}, but a token shard is one run of ids. If its rows are not padded, "
            "save `array.ravel()`."
        )
    return Shard(path, dtype, file.tell(), math.prod(shape))


def _bin_shard(path: Path, start: bytes, size: int) -> Shard:
    if dtype := _LLMC_DTYPES.get(int.from_bytes(start[:4], "little")):
        return Shard(path, np.dtype(dtype), _LLMC_HEADER_BYTES, int.from_bytes(start[8:12], "little"))
    width = 4 if _looks_32_bit(start) else 2
    return Shard(path, np.dtype(f"<u{width}"), 0, math.ceil(size / width))


def _looks_32_bit(start: bytes) -> bool:
    """A bare file does not say. Read as 16 bits, ids of 32 make every second number tiny, which no text does."""
    halves = np.frombuffer(start, "<u2", len(start) // 2)
    return bool(len(halves) >= 64 and halves[1::2].max() < 8 and halves[0::2].max() >= 64)
