"""--data and --val_data -> a stream to train on and a stream to validate on, with no token in both."""

import hashlib
import json
import zlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from shardtune.configs.errors import UserError
from shardtune.configs.train import TrainSettings
from shardtune.data.sources import expand
from shardtune.data.tokens.documents import text_files
from shardtune.data.tokens.manifest import Manifest, check_listing, find_manifests, is_manifest
from shardtune.data.tokens.raw_text import tokenise_once
from shardtune.data.tokens.shards import Shard, is_shard, open_shard, split_of
from shardtune.data.tokens.stream import Stream

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

TOKENS_TO_INSPECT = 1 << 26


@dataclass(frozen=True)
class Corpus:
    train: Stream
    val: Stream | None
    rule: str
    """How the validation tokens were chosen, in words."""
    manifests: dict[Path, Manifest]
    dropped: dict[str, int]
    fingerprint: str


@dataclass(frozen=True)
class _Source:
    shards: list[Shard]
    manifests: dict[Path, Manifest]
    dropped: dict[str, int]
    cache_key: str | None = None
    """The fingerprint of the cache entry, where the source is raw text."""


def open_corpus(
    settings: TrainSettings, vocab_size: int, get_tokenizer: Callable[[], "PreTrainedTokenizerBase"]
) -> Corpus:
    def open_files(files: list[Path]) -> _Source:
        if any(map(is_shard, files)):
            return _open_shards(files)
        entry, shards = tokenise_once(files, settings, get_tokenizer())
        if (highest := entry.facts["highest_id"]) >= vocab_size:
            raise UserError(
                f"The tokenizer gives the id {highest} for {_named(files)}, but the model has only {vocab_size} "
                "embeddings. Use the tokenizer that belongs to the model."
            )
        return _Source(shards, {}, entry.facts["dropped"], entry.fingerprint)

    files, val_files = _files(settings.data), _files(settings.val_data)
    if any(is_shard(file) and split_of(file) == "val" for file in val_files):
        val_files = [file for file in val_files if split_of(file) == "val" or is_manifest(file)]
    if val_files:
        held_out = {file.resolve() for file in val_files}
        files = [file for file in files if file.resolve() not in held_out or is_manifest(file)]
        if all(map(is_manifest, files)):
            raise UserError(f"--val_data takes all of {_named(settings.data)}, and leaves nothing to train on.")
    data, val_data = open_files(files), open_files(val_files) if val_files else None

    train, val, rule = _split(data, val_data, settings)
    for stream, paths in ((train, settings.data), (val, settings.val_data or settings.data)):
        if stream is not None and len(stream) < 2:
            use = "train" if stream is train else "validate"
            raise UserError(f"{_named(paths)} has too few tokens to {use} on ({len(stream)}).")
    if settings.max_samples:
        first = settings.max_samples * settings.max_length + 1
        train, val = train.part(0, first), val and val.part(0, first)

    sources = [data, val_data] if val_data else [data]
    manifests = {path: manifest for source in sources for path, manifest in source.manifests.items()}
    streams = [train, val] if val else [train]
    on_trust = {shard for source in sources if source.cache_key for shard in source.shards}
    checksums = _inspect([s for stream in streams for s in stream.shards if s not in on_trust], manifests, vocab_size)
    described = [[each.start, each.stop, [(s.tokens, checksums.get(s)) for s in each.shards]] for each in streams]
    fingerprint = hashlib.sha256(json.dumps([described, [each.cache_key for each in sources]]).encode()).hexdigest()
    return Corpus(train, val, rule, manifests, data.dropped, fingerprint[:16])


def _files(paths: Sequence[Path]) -> list[Path]:
    """Shards with their manifests, or else text. Shards often lie beside the text that they were made from."""
    found = [expand([path]) for path in paths]
    if not any(is_shard(file) for files in found for file in files):
        if manifests := find_manifests([file for files in found for file in files]):
            raise UserError(
                f"{next(iter(manifests))} came without its shards. Name their folder, or prepare them again."
            )
        return text_files(paths)
    for path, files in zip(paths, found, strict=True):
        if not any(is_shard(file) or is_manifest(file) for file in files):
            raise UserError(f"{path} holds no token shards, and the other data does. Run `prepare` on it first.")
    return list(dict.fromkeys(file for files in found for file in files if is_shard(file) or is_manifest(file)))


def _open_shards(files: list[Path]) -> _Source:
    shards, manifests = [open_shard(file) for file in files if is_shard(file)], find_manifests(files)
    for path, manifest in manifests.items():
        check_listing(path, manifest, shards, named=files)
    return _Source(shards, manifests, {})


def _split(data: _Source, val_data: _Source | None, settings: TrainSettings) -> tuple[Stream, Stream | None, str]:
    marks = [split_of(shard.path) for shard in data.shards]
    kept_out = ("val", "test") if "train" in marks else ("val",)  # on its own, "test" is just a name
    shards = [shard for shard, mark in zip(data.shards, marks, strict=True) if mark not in kept_out and shard.tokens]
    marked = [shard for shard, mark in zip(data.shards, marks, strict=True) if mark == "val"]
    if marked and not shards:
        raise UserError(f"{marked[0].path} is named as a validation shard, and there is no other to train on.")

    if val_data:
        return Stream(shards), Stream(val_data.shards), "--val_data"
    if not settings.val_ratio:
        return Stream(shards), None, "none (--val_ratio 0)" + "; the val shards are not trained on" * bool(marked)
    if marked:
        return Stream(shards), Stream(marked), f"the files named val ({_named([shard.path.name for shard in marked])})"
    if len(shards) > 1 and not data.cache_key:
        return Stream(shards[1:]), Stream(shards[:1]), f"the first of {len(shards):,} shards ({shards[0].path.name})"
    whole = Stream(shards)
    cut = len(whole) - max(2, round(len(whole) * settings.val_ratio))
    if cut < 2:
        return whole, None, "none (too few tokens to hold any out)"
    rule = f"the tail of the {'text' if data.cache_key else 'only shard'} (--val_ratio {settings.val_ratio:g})"
    return whole.part(0, cut), whole.part(cut, len(whole)), rule


def _inspect(shards: list[Shard], manifests: dict[Path, Manifest], vocab_size: int) -> dict[Shard, int]:
    """Check the ids, and give each shard's checksum. Of a large corpus only a sample is read."""
    highest = {path.parent / each.file: each.highest_id for path, one in manifests.items() for each in one.shards}
    checksums = dict.fromkeys(shards, 0)
    total = sum(shard.tokens for shard in checksums)
    for shard in checksums:
        if highest.get(shard.path, 0) >= vocab_size:
            raise shard.foreign_id(highest[shard.path], vocab_size)
        for ids in shard.sample(shard.tokens * TOKENS_TO_INSPECT // total):
            if (lowest := int(ids.min())) < 0 or ids.max() >= vocab_size:
                raise shard.foreign_id(lowest if lowest < 0 else int(ids.max()), vocab_size)
            checksums[shard] = zlib.crc32(ids.data, checksums[shard])
    return checksums


def _named(paths: Sequence[Path | str]) -> str:
    return f"{paths[0]}" + f" and {len(paths) - 1:,} more" * (len(paths) > 1)
