"""The checksum of all that shardtune stores and reads back. It finds damage, and is no defence against forgery."""

import hashlib
from pathlib import Path

import xxhash
from isal import isal_zlib

Checksum = xxhash.xxh3_64
"""Like a hash of hashlib. Its `hexdigest` is what is stored."""
checksum_number = xxhash.xxh3_64_intdigest
"""The same checksum of some bytes, as a number."""
crc32 = isal_zlib.crc32
"""For the formats that began with zlib's, which gives the same numbers at a tenth of the speed."""


def file_checksum(path: Path) -> str:
    with path.open("rb", buffering=0) as file:
        return hashlib.file_digest(file, Checksum).hexdigest()


def file_crc32(path: Path, offset: int = 0, before: int = 0) -> int:
    """Of the file from `offset` on. `before` is that of the bytes that these follow."""
    buffer = memoryview(bytearray(1 << 18))
    with path.open("rb", buffering=0) as file:
        file.seek(offset)
        while count := file.readinto(buffer):
            before = crc32(buffer[:count], before)
    return before
