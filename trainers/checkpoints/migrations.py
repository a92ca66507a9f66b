"""Every migration of a run or a checkpoint that an earlier release stored. With them, it goes on as it began.

A new setting whose default would change such a run gets the old behaviour's value in `_migrate_settings`. The digests
and fingerprints here are compared with stored ones, so they must never change.
"""

import hashlib
import json
import logging
import os
import zlib
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path
from typing import Any
from zipfile import BadZipFile, ZipFile

import numpy as np

from shardtune.configs.errors import UserError
from shardtune.configs.hub import HubData
from shardtune.configs.output import entity_and_project
from shardtune.configs.text import reading
from shardtune.data.features.cells import missing_texts, plain
from shardtune.data.features.shards import ShardSet
from shardtune.data.features.sources import id_column
from shardtune.data.storage.cache import model_digest
from shardtune.data.storage.stored_array import StoredArray
from shardtune.data.tokens.corpus import TokenCorpus, streams_of
from shardtune.data.tokens.shards import length_of, read_at, sample_ids
from shardtune.trainers.checkpoints.partitions import Partitions
from shardtune.trainers.sources.base import Source
from shardtune.trainers.sources.features import FeatureSource
from shardtune.trainers.sources.tokens import TokenSource

log = logging.getLogger(__name__)


# state.json


def migrate_state(stored: dict[str, Any]) -> dict[str, Any]:
    """A run's or a checkpoint's. Each release is known by a setting that it lacks."""
    if not isinstance(stored.get("settings"), dict) or not isinstance(stored.get("progress"), dict):
        return stored
    if "detect_ids" not in stored["settings"]:
        stored = _migrate_tables(stored)
    if "wandb_samples" not in stored["settings"]:
        stored = _migrate_untrained_best(stored | {"settings": _migrate_settings(stored["settings"])})
    progress = stored["progress"]
    if "best_scores" not in progress and progress.get("best_step") is not None:  # only the loss could choose it
        stored = stored | {"progress": progress | {"best_scores": {"val/loss": progress.get("best_loss")}}}
    return stored


def _migrate_tables(stored: dict[str, Any]) -> dict[str, Any]:
    """At first no label counted as missing, and no column of labels as ids."""
    settings, versions = stored["settings"], stored.get("data_versions", {})
    if settings.get("task") != "features" or ("missing_values" in settings and versions != {"table": 1}):
        return stored
    as_then = {"missing_values": settings.get("missing_values") or [""], "detect_ids": False}
    return stored | {"settings": settings | as_then, "data_versions": {"table": 1}}


def _migrate_untrained_best(stored: dict[str, Any]) -> dict[str, Any]:
    """In version 0.1 the untrained model could be the best."""
    progress = stored["progress"]
    if progress.get("best_step") != 0:
        return stored
    if any(name.startswith("rank-") for name in stored.get("files", ())):  # its best/ is the untrained model
        return stored | {"progress": progress | {"best_step": None, "best_loss": float("inf")}}
    return stored | {"progress": {}, "files": {}, "checksums": {}}  # so is its model/, which leaves the run to finish


def _migrate_settings(stored: dict[str, Any]) -> dict[str, Any]:
    """With the values under which each setting that came later does what version 0.1 did."""
    later: dict[str, Any] = {"deepspeed_scheduler": False}
    if stored.get("task") == "features":
        later |= {"holdout": "random", "exact_labels": True}
    else:
        later |= {"init_missing_weights": True}
    if stored.get("task") == "tokens":
        later |= {"token_dtype": "detect", "split_by_folder": False}
    if stored.get("task") == "dialogue":
        later |= {"auto_thinking": False, "strip_template": False, "allow_cuts": ["words", "calls"]}
        later |= {"allow_val_overlap": True, "allow_history_leaks": True}
        later["ignore_fields"] = ["*", "images", "image", "image_path", "image_paths", "image_url", "image_urls"]
    if stored.get("objective") == "dpo":
        later |= {"disable_dropout": False}
    if stored.get("router_aux_loss_coef"):
        later |= {"router_aux_loss_norm": "choices"}
    if stored.get("use_lora"):
        later |= {"lora_untrained_tokens": False, "lora_experts": False}

    changed: dict[str, Any] = {"export_profiles": False}
    try:
        entity_and_project(stored.get("wandb_project") or "shardtune")
    except ValueError:  # any name was stored
        changed |= {"wandb_project": None}
    if stored.get("lora_dropout") and stored.get("lora_experts") is None:
        changed |= {"lora_experts": False}
    if stored.get("task") == "features" and stored.get("header") is None:
        changed |= {"header": "detect"}
    named = map(HubData.named_by, (*stored.get("data", ()), *stored.get("val_data", ())))
    if not any(data and not data.path for data in named):  # splits were only those of data sets
        changed |= {"split": "train" if stored.get("task") == "tokens" else "all", "val_split": None}
    if not (stored | changed).get("val_split"):
        changed |= {"val_split": "any" if stored.get("val_data") else "none"}
    return later | stored | changed


def warn_of_old_tables(stored_versions: dict[str, int], source: Source) -> None:
    """Say where `_migrate_tables` has made a run read its data otherwise than a new one would."""
    if stored_versions.get("table") != 1 or not isinstance(source, FeatureSource):
        return
    settings, goes_on = source.settings, "The run goes on as it began, but a new one would take"
    if missing := [name for name in source.data.train.shards.classes or () if plain(name) in missing_texts([])]:
        table = settings.labels or settings.data[0]
        log.warning("%s has the class %r. %s that for a missing label.", table, missing[0], goes_on)
    if settings.labels and (ids := id_column(settings.labels, settings)):
        log.warning("The column %s of %s is trained as a target. %s it for ids.", ids, settings.labels, goes_on)


# Checkpoints without checksums


def stored_weight_name(name: str, saved: Partitions) -> str:
    """Version 0.1 trained some multimodal models in their class for text alone."""
    return name if name in saved.weights else name.replace(".language_model.", ".", 1)


def verify_without_checksums(folder: Path, names: Iterable[str], rank: int, world_size: int) -> None:
    """As far as can be done, for one rank's share. A zip file has checksums of its own, which torch does not read."""
    for path in (folder / name for name in names if name.endswith(".pt")):
        try:
            with ZipFile(path) as archive:
                if member := archive.testzip():
                    raise BadZipFile(f"bad CRC of {member}")
        except (OSError, BadZipFile) as error:
            raise UserError(f"{folder} is not a whole checkpoint: {path} is damaged ({error}).") from error
    saved = Partitions(folder)
    saved.try_reading(range(rank, saved.world_size, world_size))
    log.warning("%s is of an earlier release and has no checksums, so damage may go unnoticed.", folder)


# Models and data that were known by samples of their bytes


def is_same_model(digest: str, folder: Path, cache_dir: Path | None = None) -> bool:
    """Whether a stored digest, of any release, is of the model in `folder`."""
    return is_sampled_digest_of(digest, folder) or digest == model_digest(folder, cache_dir)


def is_sampled_digest_of(digest: str, folder: Path) -> bool:
    if len(digest) != 16 or not folder.is_dir():
        return False
    sampled = hashlib.sha256()
    for path in sorted(folder.glob("*.safetensors")) or sorted(folder.glob("*model*.bin")) or [folder / "config.json"]:
        with reading(path), path.open("rb") as file:
            size = path.stat().st_size
            for offset in range(0, size, max(size // 64, 4096)):
                sampled.update(os.pread(file.fileno(), 4096, offset))
    return sampled.hexdigest().startswith(digest)


def is_same_data(fingerprint: str, source: Source) -> bool:
    """Whether a stored fingerprint, of any release, is of the data in `source`."""
    if fingerprint == source.fingerprint:
        return True
    if isinstance(source, FeatureSource):
        parts = filter(None, (source.data.train, source.data.val))
        sets = " ".join(sampled_feature_fingerprint(part.shards) for part in parts)
        return fingerprint == hashlib.sha256(sets.encode()).hexdigest()[:16]
    return isinstance(source, TokenSource) and fingerprint == " ".join(map(sampled_token_fingerprint, source.corpora))


def sampled_feature_fingerprint(shards: ShardSet) -> str:
    blocks, block_bytes = 4, 1 << 14
    checksums = [facts.checksum for facts in shards.manifest.arrays.values()] if shards.manifest else None
    digest = hashlib.sha256(json.dumps([checksums, shards.classes]).encode())
    for name, rows in shards.arrays.items():
        for each in shards.categories(name):
            digest.update(json.dumps([each.column, each.values]).encode())
        for part in rows.parts:
            digest.update(f"{name} {part.dtype.str} {part.shape} {part.fortran_order}".encode())
            last = max(part.end - block_bytes, part.offset)
            for block in range(blocks):
                start = (last - part.offset) * block // (blocks - 1)
                part.verify(start, start + block_bytes)  # or damage would pass for other data
                digest.update(part.read_bytes(part.offset + start, min(part.offset + start + block_bytes, part.end)))
    return digest.hexdigest()[:16]


def sampled_token_fingerprint(corpus: TokenCorpus) -> str:
    sources = [replace(source, shards=list(map(_as_first_read, source.shards))) for source in corpus.sources]
    streams = list(filter(None, streams_of(corpus.settings, sources)[:2]))
    in_cache = {shard for source in sources if source.entry for shard in source.shards}
    checksums = {shard: 0 for stream in streams for shard in stream.shards if shard not in in_cache}
    total = sum(map(length_of, checksums))
    for shard in checksums:
        for ids in sample_ids(shard, length_of(shard) * (1 << 26) // total):
            checksums[shard] = zlib.crc32(ids.data, checksums[shard])
    were_one_source = not corpus.settings.val_data and not in_cache
    described = [
        [[each.start, each.stop, [(shard.shape, checksums.get(shard)) for shard in each.shards]] for each in streams],
        [None] if were_one_source else [source.entry and source.entry.fingerprint for source in sources],
    ]
    return hashlib.sha256(json.dumps(described).encode()).hexdigest()[:16]


def _as_first_read(shard: StoredArray) -> StoredArray:
    """A bare .bin counted as 16 bits wide or 32, by its first kilobyte."""
    if shard.offset or shard.path.suffix.lower() != ".bin":
        return shard
    start = read_at(shard.path, 0, 1024)
    halves = np.frombuffer(start, "<u2", len(start) // 2)
    width = 4 if len(halves) >= 64 and halves[1::2].max() < 8 and halves[0::2].max() >= 64 else 2
    return StoredArray(shard.path, np.dtype(f"<u{width}"), (shard.end // width,))
