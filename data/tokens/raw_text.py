"""Raw text that is given to `train` -> shards in the cache."""

from collections.abc import Sequence
from os.path import commonpath
from pathlib import Path
from typing import Any

from shardtune.configs.errors import UserError
from shardtune.configs.tokens import SHARD_SIZE, TextSettings
from shardtune.configs.train import TokenDataSettings
from shardtune.data.storage.block_checksums import CHECKSUMS, ChecksumFacts, ChecksumFile, ChecksumWriter
from shardtune.data.storage.cache import REBUILD, Entry, cached, content_digest
from shardtune.data.storage.stored_array import StoredArray
from shardtune.data.tokenizer import Tokenizer, tokenizer_digest
from shardtune.data.tokens.bad_records import BadRecords
from shardtune.data.tokens.documents import holds_records, read_documents
from shardtune.data.tokens.encoding import DocumentEncoder
from shardtune.data.tokens.preparation import name_of_data
from shardtune.data.tokens.shards import open_shard
from shardtune.data.tokens.writer import BLOCK_BYTES, write_shards

ENCODING_VERSION = 1
"""Raise this with any change to the ids that the same text and settings give, so that caches are built anew."""


def tokenise_once(
    files: Sequence[Path], settings: TokenDataSettings, tokenizer: Tokenizer
) -> tuple[Entry, list[StoredArray]]:
    """The entry holds all the text and no split, so runs with other seeds and --val_ratio share it too."""

    def build(folder: Path) -> dict[str, Any]:
        encoder, bad = DocumentEncoder(tokenizer, settings.add_bos), BadRecords(skips=settings.skip_bad_records)
        documents = (document for file in files for document in read_documents(file, settings.text_field, bad.add))
        checksums = ChecksumWriter(folder / CHECKSUMS, BLOCK_BYTES)
        shards = write_shards(encoder.encode(documents), encoder.dtype, folder, SHARD_SIZE, checksums)
        if not shards:
            raise UserError(f"There is no text in {commonpath(files)}. {bad.note}".strip())
        return {
            "shards": [shard.file for shard in shards],
            "highest_id": max(shard.highest_id for shard in shards),
            "dropped": {**encoder.dropped, **bad.dropped},
            "first_fault": bad.first,
            "checksums": checksums.finish().model_dump(),
        }

    key = {
        "data": [[content_digest(file, settings.cache_dir), holds_records(file)] for file in files],
        "tokenizer": tokenizer_digest(tokenizer),
        "settings": settings.model_dump(include=set(TextSettings.__annotations__)),
    }
    name, sizes = name_of_data(commonpath(files)), (settings.max_length, settings.max_samples)
    entry = cached(settings.cache_dir, name, *sizes, key, build, encoding=ENCODING_VERSION)
    if fault := entry.facts.get("first_fault"):  # the entry is shared with runs that skip nothing
        BadRecords(skips=settings.skip_bad_records).add(UserError(fault))
    shards = [open_shard(entry.folder / file) for file in entry.facts["shards"]]
    if "checksums" in entry.facts:  # an earlier release's entry is verified only as it is opened
        checksums = ChecksumFile(entry.folder / CHECKSUMS, ChecksumFacts(**entry.facts["checksums"]), REBUILD)
        shards = checksums.guard(shards, checksums.places(shard.nbytes for shard in shards))
    return entry, shards
