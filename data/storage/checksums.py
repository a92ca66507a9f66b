"""The checksum of all that shardtune stores and reads back. It finds damage, and is no defence against forgery."""

import hashlib
from pathlib import Path

import xxhash

Checksum = xxhash.xxh3_64
"""Like a hash of hashlib. Its `hexdigest` is what is stored."""


def file_checksum(path: Path) -> str:
    with path.open("rb", buffering=0) as file:
        return hashlib.file_digest(file, Checksum).hexdigest()  # type: ignore[arg-type]
