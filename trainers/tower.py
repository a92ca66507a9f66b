"""A frozen vision tower's pass, which runs it once for each picture before step 1, and its output in the cache."""

import json
import logging
import secrets
import shutil
import time
from contextlib import suppress
from pathlib import Path
from typing import cast

import numpy as np
import torch
import transformers
from safetensors import SafetensorError, safe_open
from safetensors.torch import save
from torch import Tensor

from shardtune.configs.errors import RunError, in_units
from shardtune.data.io.progress import progress
from shardtune.data.io.workers import map_ahead
from shardtune.data.pictures.marks import tokens_by_picture
from shardtune.data.storage.atomic import writing
from shardtune.data.storage.cache import Entry, cached
from shardtune.data.storage.checksums import Checksum
from shardtune.data.storage.free_memory import usable_cores
from shardtune.trainers.distributed.weights import gathered, vision_towers
from shardtune.trainers.engine import Engine
from shardtune.trainers.fast_paths import FastPaths
from shardtune.trainers.lm.checks import Mismatch
from shardtune.trainers.lm.picture_inputs import Encoded, PictureInputs, Stretch
from shardtune.trainers.lm.vision import Vision
from shardtune.trainers.lm.vision_probe import tower_output
from shardtune.trainers.plan import Plan
from shardtune.trainers.sources.base import counted
from shardtune.trainers.sources.dialogue import DialogueSource

log = logging.getLogger(__name__)


class TowerOutputs:
    """A file for each picture, named by its content, so all data and all runs with this tower share them."""

    def __init__(self, entry: Entry, host: PictureInputs) -> None:
        assert host.stored
        self.entry, self.pictures = entry, host.pictures
        self.made_up = {number: host.stored(number) for number in host.made_up}

    def __call__(self, number: int) -> Encoded:
        if encoded := self.get(number):
            return encoded
        raise RunError(
            f"The vision tower's output in {self.entry.folder} was damaged while it was in use. Give the same command "
            "again: it has the tower make up for it."
        )

    def get(self, number: int) -> Encoded | None:
        """None if it is missing or damaged."""
        if number in self.made_up:
            return self.made_up[number]
        with suppress(OSError, SafetensorError, RuntimeError), safe_open(self._path(number), "pt") as file:
            arrays = {name: file.get_tensor(name) for name in list(file.keys())}
            if file.metadata() == _checked(arrays):
                return Encoded(arrays, [Stretch(int(arrays.pop("tokens")), arrays.pop("shifts"))])
        return None

    def put(self, number: int, encoded: Encoded) -> None:
        [(tokens, shifts)] = encoded.stretches
        arrays = encoded.arrays | {"tokens": torch.tensor(tokens), "shifts": shifts}
        arrays = {name: array.clone(memory_format=torch.contiguous_format) for name, array in arrays.items()}
        draft = self.entry.folder / f".{secrets.token_hex(8)}.draft"  # the jobs of a sweep may write the same picture
        with writing(self.entry.folder):
            draft.write_bytes(save(arrays, _checked(arrays)))
            draft.replace(self._path(number))

    def bytes_for(self, tokens: int) -> int:
        [example, *_] = self.made_up.values()
        return tokens * sum(array.nbytes for array in example.arrays.values()) // example.stretches[0].tokens

    def _path(self, number: int) -> Path:
        return self.entry.folder / f"{self.pictures.digest(number)}.safetensors"


def store_tower_outputs(plan: Plan, engine: Engine, paths: FastPaths) -> FastPaths:
    """Call it on all ranks, after the probe. Those that share a cache share the work."""
    if not paths.stored_vision:
        return paths
    vision = cast(Vision, engine.module.vision)
    host, ranks, settings = vision.host, engine.ranks, plan.settings
    code = [transformers.__version__, type(host.processor.own.image_processor).__name__]
    key = [_tower_digest(vision), host.processor.digest, settings.four_bit, code]
    store = TowerOutputs(cached(settings.cache_dir, "vision", 0, None, {"key": key}, lambda folder: {}), host)
    neighbours, wanted = ranks.sharing(store.entry.folder), _wanted(plan)
    share = sorted(wanted)[neighbours.index(ranks.rank) :: len(neighbours)]
    by_rank = ranks.gather([number for number in share if not store.get(number)])
    missing = sorted(number for rank in neighbours for number in by_rank[rank])
    needed, free = store.bytes_for(sum(map(wanted.__getitem__, missing))), shutil.disk_usage(store.entry.folder).free
    lack = f"its output needs {in_units(needed)}, over half of what is free in --cache_dir"  # checkpoints need room too
    if reason := ranks.first(lack if 2 * needed > free else None):
        log.warning("The vision tower runs each time that a picture comes up, which is slower: %s.", reason)
        host.stored = None
        return paths.but({"stored_vision": reason}, stored_vision=False)

    own = missing[neighbours.index(ranks.rank) :: len(neighbours)]
    if rounds := ranks.highest(len(own)):
        started = time.perf_counter()
        try:
            _run(engine, vision, store, own + [host.made_up[0]] * (rounds - len(own)))
        except Mismatch as error:
            raise RunError(f"For one of the pictures, {error}. Give --vision_cache false.") from error
        seconds, count = time.perf_counter() - started, counted(len(missing), "pictures")
        log.info("The vision tower took %.2f s for %s, and the cache %s.", seconds, count, in_units(needed))
    else:
        log.info("The cache has the vision tower's output for every picture.")
    ranks.wait_for_all()
    host.stored = store
    return paths


def _run(engine: Engine, vision: Vision, store: TowerOutputs, numbers: list[int]) -> None:
    """Under ZeRO-3 all ranks run the tower equally often. Threads decode the next pictures, and write the last."""

    def keep(done: tuple[int, Encoded]) -> None:
        if done[0] not in store.made_up:
            store.put(*done)

    threads = max(usable_cores() // engine.ranks.local_size, 1)
    pixels = map_ahead(lambda number: vision.host.pixels([number]), numbers, threads=min(threads, 8))
    outputs = zip(numbers, (tower_output(vision, each, engine.ranks) for each in pixels), strict=True)
    with engine.drawing(), progress("vision tower", " pictures", len(numbers), keep=True) as bar:
        for _ in map_ahead(keep, outputs):
            bar.update()


def _wanted(plan: Plan) -> dict[int, int]:
    """The pictures that the run comes to, with the tokens of each. A run of under an epoch needs only its own."""
    source, wanted = plan.source, dict[int, int]()
    assert isinstance(source, DialogueSource)
    for examples in source.splits.values():
        indices, seen = np.arange(len(examples.rows)), plan.schedule.total_examples
        if examples is source.train and source.val and seen <= len(examples):  # else replies are drawn for any
            indices = examples.indices(1, range(seen))
        for index in indices:
            for sample in examples.samples_of(np.array([index])):
                wanted |= tokens_by_picture(sample.ids)
    return wanted


def _tower_digest(vision: Vision) -> str:
    """Of the tower as it is loaded, whatever files and adapters that came from."""
    stated = {name: value for name, value in vision.lm.config.to_diff_dict().items() if "vision" in name}
    digest = Checksum(json.dumps(stated, sort_keys=True, default=str).encode())
    for weight in vision.tower_weights:
        with gathered([weight]):
            digest.update(_bytes_of(weight))
    for buffer in (buffer for tower in vision_towers(vision.lm) for buffer in tower.buffers()):
        digest.update(_bytes_of(buffer))
    return digest.hexdigest()


def _checked(arrays: dict[str, Tensor]) -> dict[str, str]:
    digest = Checksum()
    for name, array in sorted(arrays.items()):
        digest.update(f"{name} {array.dtype} {array.shape}".encode())
        digest.update(_bytes_of(array))
    return {"checksum": digest.hexdigest()}


def _bytes_of(tensor: Tensor) -> memoryview:
    return tensor.detach().cpu().flatten().view(torch.uint8).numpy().data
