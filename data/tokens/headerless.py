"""How wide the ids are in a file with no header: nanoGPT's .bin, or datatrove's .ds with its side files."""

import logging
import math
import os
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from shardtune.configs.errors import UserError
from shardtune.configs.text import read_text, reading
from shardtune.data.io.files import named
from shardtune.data.storage.stored_array import StoredArray

log = logging.getLogger(__name__)

WIDTHS_VERSION = 2
"""Version 1 read a bare .bin as `as_first_read` does."""

_DTYPES = {1: "<u1", 2: "<u2", 4: "<u4", 8: "<i8"}
_IDS = range(-100, 1 << 19)
"""No vocabulary is larger. -100 marks a masked label, and is better refused than read as other ids."""
_SAMPLE_BYTES = 1024
_MASK_BYTES = 1 << 20


def bare_shard(path: Path, size: int) -> StoredArray:
    width = _width_by_content(path, size)
    return StoredArray(path, np.dtype(_DTYPES[width]), (math.ceil(size / width),))


def datatrove_shard(path: Path, size: int) -> StoredArray:
    """NAME.ds.metadata has the lines TOKENIZER|WIDTH and COUNT, and NAME.ds.index the end of each document."""
    width, tokens = None, 0
    if (metadata := _beside(path, "metadata")).is_file():
        tokenizer, count, *_ = [*read_text(metadata).strip().splitlines(), "", ""]
        width = {"2": 2, "4": 4}.get(tokenizer.rpartition("|")[2].strip())
        if not count.strip().isdecimal():
            raise UserError(f"{metadata} has no count of tokens on its second line. Copy it again, or remove it.")
        tokens = int(count)
    elif (index := _beside(path, "index")).is_file():
        tokens = int.from_bytes(_read(index, max(index.stat().st_size - 8, 0), 8), "little")
    if not width:
        width = size // tokens if tokens and size == 4 * tokens else min(max(_width_by_content(path, size), 2), 4)
    return StoredArray(path, np.dtype(_DTYPES[width]), (max(tokens, math.ceil(size / width)),))


def as_first_read(shard: StoredArray) -> StoredArray:
    """A bare .bin as version 1 read it, in 16 bits or 32. Stored runs know their data by that reading."""
    if shard.offset or shard.path.suffix.lower() != ".bin":
        return shard
    start = _read(shard.path, 0, _SAMPLE_BYTES)
    halves = np.frombuffer(start, "<u2", len(start) // 2)
    width = 4 if len(halves) >= 64 and halves[1::2].max() < 8 and halves[0::2].max() >= 64 else 2
    return StoredArray(shard.path, np.dtype(_DTYPES[width]), (shard.end // width,))


def log_readings(shards: Sequence[StoredArray]) -> None:
    """Say what was guessed, and what is ignored."""
    bare = [shard for shard in shards if not shard.offset and shard.path.suffix.lower() == ".bin"]
    for width in sorted({shard.dtype.itemsize for shard in bare} - {2}):
        paths = [shard.path for shard in bare if shard.dtype.itemsize == width]
        log.info("%s is read as %d-bit ids, by the pattern of its bytes.", named(paths), 8 * width)
    masks = (_beside(shard.path, "loss") for shard in shards if shard.path.suffix.lower() == ".ds")
    if mask := next((mask for mask in masks if mask.is_file() and 0 in _read(mask, 0, _MASK_BYTES)), None):
        log.warning("%s leaves tokens out of the loss. Such masks are not applied: every token is trained.", mask)


def _width_by_content(path: Path, size: int) -> int:
    """Read too narrowly, ids have a tiny number or zeros after each of them, which no text has."""
    sample = _read(path, 0, _SAMPLE_BYTES)
    if not any(sample):  # padding says nothing
        sample = _read(path, size // 16 * 8, _SAMPLE_BYTES)
    for width in (8, 4):
        ids = np.frombuffer(sample, f"<i{width}", len(sample) // width)
        if len(ids) >= 4 and ids.any() and int(ids.min()) in _IDS and int(ids.max()) in _IDS:
            is_tiny_vocabulary = ids.max() >= 1 << 16 and (ids & 0xFFFF).max() < 64  # as DNA's, in 16 bits
            if not is_tiny_vocabulary:
                return width
    return 1 if _looks_8_bit(sample) else 2


def _looks_8_bit(sample: bytes) -> bool:
    """The two bytes of 16-bit ids are drawn quite differently. Those of bytes of text are drawn alike, and from few."""
    pairs = np.frombuffer(sample, np.uint8, len(sample) // 2 * 2).reshape(-1, 2)
    pairs = pairs[pairs[:, 0] != pairs[:, 1]]
    low, high = (np.bincount(column, minlength=256) for column in pairs.T)
    is_alike = np.minimum(low, high).sum() > 0.6 * len(pairs)
    return bool(len(pairs) >= 128 and is_alike and 4 <= np.count_nonzero(low + high) <= 128)


def _beside(path: Path, kind: str) -> Path:
    return path.with_name(f"{path.name}.{kind}")


def _read(path: Path, offset: int, count: int) -> bytes:
    with reading(path), path.open("rb", buffering=0) as file:
        return os.pread(file.fileno(), count, offset)
