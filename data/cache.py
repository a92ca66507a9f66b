"""Tokenised data, built once and then shared by ranks, jobs and sweeps."""

import hashlib
import json
import logging
import re
import zlib
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from filelock import FileLock

from shardtune.configs.files import reading
from shardtune.data.files import replacing_folder, write_json, writing

log = logging.getLogger(__name__)

FORMAT_VERSION = 1
MANIFEST = "manifest.json"


@dataclass(frozen=True)
class Entry:
    folder: Path
    fingerprint: str
    facts: dict[str, Any]
    """What the builder returned: counts, mostly."""


def content_digest(path: Path) -> str:
    with reading(path), path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def cached(
    cache_dir: Path,
    name: str,
    block_size: int,
    max_samples: int | None,
    key: Mapping[str, Any],
    build: Callable[[Path], dict[str, Any]],
) -> Entry:
    """The entry for `key`, which must hold all that decides its content. `build` fills a folder if there is none.

    Whoever takes the lock first builds. The others wait on a file lock, which has no time limit and dies with its
    holder, and not in a collective.
    """
    described = json.dumps([FORMAT_VERSION, block_size, max_samples, key], sort_keys=True)
    fingerprint = hashlib.sha256(described.encode()).hexdigest()[:16]
    name = re.sub(r"[^\w.-]+", "-", name)[:40]
    folder = cache_dir / f"dataset_{name}_blk{block_size}_samples{max_samples or 'all'}_{fingerprint}"

    if (facts := _facts_if_whole(folder)) is None:
        with writing(cache_dir), FileLock(cache_dir / f".{folder.name}.lock"):
            if (facts := _facts_if_whole(folder)) is None:
                if folder.exists():
                    log.warning("The cache entry %s is damaged, and is built again.", folder)
                with replacing_folder(folder) as draft:
                    facts = build(draft)
                    files = {path.name: _describe(path) for path in draft.iterdir()}
                    write_json(draft / MANIFEST, {"format_version": FORMAT_VERSION, "files": files, "facts": facts})
                log.info("Cache: built %s", folder)
                return Entry(folder, fingerprint, facts)
    log.info("Cache: reused %s", folder)
    return Entry(folder, fingerprint, facts)


def _facts_if_whole(folder: Path) -> dict[str, Any] | None:
    try:
        manifest = json.loads((folder / MANIFEST).read_bytes())
        if all(_is_intact(folder / name, stored) for name, stored in manifest["files"].items()):
            return dict(manifest["facts"])
    except (OSError, ValueError, KeyError, TypeError):
        pass
    return None


def _describe(path: Path) -> dict[str, int]:
    return {"bytes": path.stat().st_size, "mtime_ns": path.stat().st_mtime_ns, "crc32": _crc32(path)}


def _is_intact(path: Path, stored: Mapping[str, int]) -> bool:
    """Only a file that was touched since it was written is read through, so a warm entry opens at once."""
    stat = path.stat()
    return stat.st_size == stored["bytes"] and (
        stat.st_mtime_ns == stored["mtime_ns"] or _crc32(path) == stored["crc32"]
    )


def _crc32(path: Path) -> int:
    checksum = 0
    with path.open("rb") as file:
        while block := file.read(1 << 22):
            checksum = zlib.crc32(block, checksum)
    return checksum
