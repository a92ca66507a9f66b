"""--data and --val_data -> a stream to train on and a stream to validate on, with no token in both."""

import hashlib
import json
import logging
import zlib
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from shardtune.configs.errors import UserError
from shardtune.configs.train import TokenDataSettings
from shardtune.data.io.files import expand, named, split_of, warn_of_mixed_splits, without
from shardtune.data.storage.cache import Entry
from shardtune.data.storage.stored_array import StoredArray
from shardtune.data.tokenizer import Tokenizer
from shardtune.data.tokens.documents import text_files
from shardtune.data.tokens.headerless import WIDTHS_VERSION, as_first_read, log_readings
from shardtune.data.tokens.manifest import (
    TokenManifest,
    check_listing,
    find_manifests,
    is_manifest,
    log_unguarded,
    with_checksums,
)
from shardtune.data.tokens.raw_text import tokenise_once
from shardtune.data.tokens.shards import MOST_SHARDS, foreign_id, is_shard, length_of, open_shard, sample_ids
from shardtune.data.tokens.stream import Stream

log = logging.getLogger(__name__)

GetTokenizer = Callable[[], Tokenizer]
"""Shards need no tokenizer, so it is asked for only if there is raw text."""

TOKENS_TO_INSPECT = 1 << 26


@dataclass(frozen=True)
class TokenSource:
    """What --data or --val_data names."""

    shards: list[StoredArray]
    manifests: dict[Path, TokenManifest]
    entry: Entry | None = None
    """The cache entry, where the shards were made from raw text."""


@dataclass(frozen=True)
class TokenCorpus:
    train: Stream
    val: Stream | None
    rule: str
    """How the validation tokens were chosen, in words."""
    sources: list[TokenSource]
    fingerprint: str
    versions: dict[str, int]
    """Those of the code that made tokens of the files."""

    @property
    def manifests(self) -> dict[Path, TokenManifest]:
        return {path: manifest for source in self.sources for path, manifest in source.manifests.items()}

    @property
    def dropped(self) -> Counter[str]:
        return sum((Counter(source.entry.facts["dropped"]) for source in self.sources if source.entry), Counter())

    @property
    def first_fault(self) -> str:
        faults = (source.entry.facts.get("first_fault") for source in self.sources if source.entry)
        return next(filter(None, faults), "")


def open_corpus(settings: TokenDataSettings, vocab_size: int, get_tokenizer: GetTokenizer) -> TokenCorpus:
    sources = [_open(files, settings, vocab_size, get_tokenizer) for files in _train_and_val_files(settings) if files]
    log_unguarded([shard for source in sources if not source.entry for shard in source.shards])
    train, val, rule = _streams(settings, sources)
    fingerprint = _fingerprint(sources, train, val, vocab_size)
    versions = {name: number for each in sources if each.entry for name, number in each.entry.versions.items()}
    first_read = [replace(source, shards=list(map(as_first_read, source.shards))) for source in sources]
    if first_read != sources:
        fingerprint = _fingerprint(first_read, *_streams(settings, first_read)[:2], vocab_size=None)
        versions["widths"] = WIDTHS_VERSION
    return TokenCorpus(train, val, rule, sources, fingerprint, versions)


def open_sources(
    settings: TokenDataSettings, vocab_size: int, get_tokenizer: GetTokenizer
) -> tuple[list[TokenCorpus], list[TokenCorpus]]:
    """A corpus for each source, and those that each have a val/loss. Without --data_weights there is one."""

    def of_entries(data: list[Path], val_data: list[Path]) -> TokenCorpus:
        return open_corpus(settings.model_copy(update={"data": data, "val_data": val_data}), vocab_size, get_tokenizer)

    sources = [[entry] for entry in settings.data] if settings.data_weights else [settings.data]
    corpora = [of_entries(entries, settings.val_data) for entries in sources]
    if settings.data_weights and settings.val_data:
        return corpora, [of_entries(sources[0], [entry]) for entry in settings.val_data]
    if settings.data_weights and settings.val_ratio:
        entries_of = Counter(file for entry in settings.data for file in _files([entry]) if not is_manifest(file))
        if twice := [file for file, count in entries_of.items() if count > 1]:
            log.warning("%s: in several entries of --data, so one may train on what another holds out.", named(twice))
    return corpora, corpora


def _streams(settings: TokenDataSettings, sources: list[TokenSource]) -> tuple[Stream, Stream | None, str]:
    train, val, rule = _split(settings, *sources)
    if not settings.max_samples:
        return train, val, rule
    count = settings.max_samples * settings.max_length + 1
    return train.first(count), val and val.first(count), rule


def _fingerprint(sources: list[TokenSource], train: Stream, val: Stream | None, vocab_size: int | None) -> str:
    """With `vocab_size`, the ids that it reads are checked too."""
    streams = [train, val] if val else [train]
    in_cache = {shard for source in sources if source.entry for shard in source.shards}
    checksums = _inspect([shard for each in streams for shard in each.shards if shard not in in_cache], vocab_size)
    described = [
        [[each.start, each.stop, [(shard.shape, checksums.get(shard)) for shard in each.shards]] for each in streams],
        [source.entry and source.entry.fingerprint for source in sources],
    ]
    return hashlib.sha256(json.dumps(described).encode()).hexdigest()[:16]


def _train_and_val_files(settings: TokenDataSettings) -> tuple[list[Path], list[Path]]:
    """The files of --data and those of --val_data. One that both name is validated on, and not trained on."""
    files, val_files = _files(settings.data), _files(settings.val_data)
    goes_by_names = settings.split == "train" and not any(map(is_shard, files))  # train+test asks for both
    if goes_by_names and "train" in map(split_of, files):  # as wiki.train.raw beside wiki.valid.raw
        if settings.val_ratio and not val_files:
            val_files = [file for file in files if split_of(file) == "val"]
        if apart := [file.name for file in files if split_of(file) in ("val", "test")]:
            log.info("Not trained on, as their names ask: %s.", named(apart))
            files = [file for file in files if split_of(file) not in ("val", "test")]
    if any(is_shard(file) and split_of(file) == "val" for file in val_files):
        val_files = [file for file in val_files if split_of(file) == "val" or is_manifest(file)]
    if held_out := [file for file in val_files if not is_manifest(file)]:
        files = without(files, held_out)
        if all(map(is_manifest, files)):
            raise UserError(f"--val_data takes all of {named(settings.data)}, and leaves nothing to train on.")
    unmarked = [file for file in files if split_of(file) not in ("val", "test")]
    warn_of_mixed_splits(unmarked, "is taken for training data too. Give each split's folder to --data or --val_data.")
    return files, val_files


def _files(paths: Sequence[Path]) -> list[Path]:
    """Shards with their manifests, or else text. Shards often lie beside the text that they were made from."""
    found = [expand([path]) for path in paths]
    if (count := sum(is_shard(file) for files in found for file in files)) > MOST_SHARDS:
        raise UserError(
            f"{named(paths)} holds {count:,} token shards, and the limit is {MOST_SHARDS:,}. Make larger ones."
        )
    if not count:
        if manifests := find_manifests([file for files in found for file in files]):
            raise UserError(
                f"{next(iter(manifests))} came without its shards. Name their folder, or prepare them again."
            )
        return list(dict.fromkeys(text_files(paths)))  # a second copy would be the tail that is validated on
    for path, files in zip(paths, found, strict=True):
        if not any(is_shard(file) or is_manifest(file) for file in files):
            raise UserError(f"{path} holds no token shards, and the other data does. Run `prepare` on it first.")
    return list(dict.fromkeys(file for files in found for file in files if is_shard(file) or is_manifest(file)))


def _open(files: list[Path], settings: TokenDataSettings, vocab_size: int, get_tokenizer: GetTokenizer) -> TokenSource:
    if any(map(is_shard, files)):
        shards, manifests = [open_shard(file) for file in files if is_shard(file)], find_manifests(files)
        for path, manifest in manifests.items():
            check_listing(path, manifest, shards, vocab_size, whole=path in files)
        log_readings(shards)
        return TokenSource(with_checksums(shards, manifests), manifests)
    entry, shards = tokenise_once(files, settings, get_tokenizer())
    if (highest := entry.facts["highest_id"]) >= vocab_size:
        raise UserError(
            f"The tokenizer gives the id {highest} for {named(files)}, but the model has only {vocab_size} "
            "embeddings. Use the tokenizer that belongs to the model."
        )
    return TokenSource(shards, {}, entry)


def _split(
    settings: TokenDataSettings, data: TokenSource, val_data: TokenSource | None = None
) -> tuple[Stream, Stream | None, str]:
    marks = {shard: split_of(shard.path) for shard in data.shards}
    kept_out = ("val", "test") if "train" in marks.values() else ("val",)  # on its own, "test" is just a name
    shards = [shard for shard, mark in marks.items() if mark not in kept_out]
    marked = [shard for shard, mark in marks.items() if mark == "val"]
    if not shards:
        raise UserError(f"{marked[0].path} is named as a validation shard, and there is no other to train on.")
    whole = _stream(shards)

    if val_data:
        return whole, _stream(val_data.shards), "--val_data" if settings.val_data else "the files named val"
    if not settings.val_ratio:
        return whole, None, "none (--val_ratio 0)" + ", and the files named val are left out" * bool(marked)
    if marked:
        return whole, _stream(marked), f"the files named val ({named([shard.path.name for shard in marked])})"
    first, *others = whole.shards
    if others and not data.entry:
        return _stream(others), _stream([first]), f"the first of {len(whole.shards):,} shards ({first.path.name})"
    cut = len(whole) - max(2, round(len(whole) * settings.val_ratio))
    if cut < 2:
        return whole, None, "none (too few tokens to hold any out)"
    rule = f"the tail of the {'text' if data.entry else 'only shard'} (--val_ratio {settings.val_ratio:g})"
    return replace(whole, stop=cut), replace(whole, start=cut), rule


def _stream(shards: list[StoredArray]) -> Stream:
    if sum(map(length_of, shards)) < 2:
        raise UserError(f"There is no token to predict in {named([shard.path for shard in shards])}. Give more data.")
    return Stream.of(list(filter(length_of, shards)))


def _inspect(shards: list[StoredArray], vocab_size: int | None) -> dict[StoredArray, int]:
    """Check the ids, and give each shard's checksum. Of a large corpus only a sample is read."""
    checksums = dict.fromkeys(shards, 0)
    total = sum(map(length_of, checksums))
    for shard in checksums:
        for ids in sample_ids(shard, length_of(shard) * TOKENS_TO_INSPECT // total):
            for token in (int(ids.min()), int(ids.max())):
                if vocab_size and not 0 <= token < vocab_size:
                    raise foreign_id(shard, token, vocab_size)
            checksums[shard] = zlib.crc32(ids.data, checksums[shard])
    return checksums
