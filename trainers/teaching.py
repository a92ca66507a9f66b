"""The teacher's pass, which stores its top tokens before the student loads, and the examples that bring them along."""

import gc
import logging
import shutil
import time
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, nullcontext
from copy import copy
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from shardtune.configs.errors import RunError, UserError, in_units
from shardtune.data.examples import Batch, Examples, Layout, RankBatches
from shardtune.data.io.progress import progress
from shardtune.data.packing import Packing, samples_in
from shardtune.data.sample import Sample
from shardtune.data.storage.cache import Entry, cached, waiting_to_build
from shardtune.data.storage.checksums import Checksum
from shardtune.data.storage.rows import on_host
from shardtune.data.storage.target_rows import TargetRows, key_of
from shardtune.trainers.distributed.ranks import Ranks
from shardtune.trainers.engine import Engine, loaded
from shardtune.trainers.live_teacher import with_live_teacher
from shardtune.trainers.objectives.base import Targets
from shardtune.trainers.objectives.distill import in_buckets
from shardtune.trainers.plan import Plan
from shardtune.trainers.teacher import Teacher

log = logging.getLogger(__name__)

Span = tuple[Examples, int, range]
"""With an epoch and positions in its order."""

_MISSING = np.dtype([("key", "u8"), ("span", "i4"), ("targets", "i4")])


@dataclass
class Taught:
    """Examples whose micro-batches have the teacher's top tokens as fields. A rank reads only those of its own."""

    examples: Examples
    store: TargetRows
    entry: Entry
    """Held, so that `cache prune` spares it."""

    def __len__(self) -> int:
        return len(self.examples)

    def rank_batches(self, epoch: int, positions: range, layout: Layout) -> RankBatches:
        batches = self.examples.rank_batches(epoch, positions, layout)
        return replace(batches, micro_batches=[batch | self._fields(batch) for batch in batches.micro_batches])

    def _fields(self, batch: Batch) -> Batch:
        found = [np.empty(0, self.store.row)]
        for sample in _samples([batch]):
            if (rows := self.store.get(sample)) is None:
                raise RunError(
                    f"The teacher's tokens in {self.store.folder} were damaged while they were in use. Give the same "
                    "command again: it has the teacher make up for them."
                )
            found.append(rows)
        ids, logprobs = ([rows[name] for rows in found] for name in ("ids", "logprobs"))
        return {"teacher_ids": np.concatenate(ids, dtype=np.int64), "teacher_logprobs": np.concatenate(logprobs)}


def with_teacher(plan: Plan, ranks: Ranks, after_step: int = 0) -> AbstractContextManager[Plan]:
    """`plan`, with what its objective needs of a teacher. Enter it on all ranks, before the student loads."""
    if not (teacher := plan.teacher):
        return nullcontext(plan)
    ranks.check_same("weights in --teacher", teacher.digest)
    if teacher.is_live:
        return with_live_teacher(plan, teacher, ranks)
    return nullcontext(_with_top_tokens(plan, teacher, ranks, after_step))


def _with_top_tokens(plan: Plan, teacher: Teacher, ranks: Ranks, after_step: int) -> Plan:
    settings, spans = plan.settings, list(_spans(plan, after_step))
    key = [teacher.digest, settings.precision, teacher.vocabulary, teacher.top_k, settings.distill_temperature]
    entry = cached(settings.cache_dir, "teacher", 0, None, {"key": key}, lambda folder: {}, top_tokens=1)
    of_data = entry.folder / Checksum(plan.source.fingerprint.encode()).hexdigest()
    with waiting_to_build(of_data) if ranks.is_main else nullcontext():  # the jobs of a sweep take turns
        neighbours, started = ranks.sharing(entry.folder), time.perf_counter()
        store = TargetRows(entry.folder, teacher.row)
        missing = _missing(store, spans, neighbours, ranks)
        if len(missing):
            seconds = time.perf_counter() - started
            seconds += _teach(plan, teacher, store, spans, missing, ranks, writes=ranks.rank == neighbours[0])
            log.info("The teacher took %.2f s for %s samples.", seconds, f"{len(missing):,}")
            gc.collect()  # its engine is held by cycles
            torch.cuda.empty_cache()
            ranks.wait_for_all()
            store = TargetRows(entry.folder, teacher.row)
        else:
            log.info("The cache has the teacher's top tokens, so the teacher is not loaded.")
    source = copy(plan.source)
    source.train, source.val = Taught(source.train, store, entry), source.val and Taught(source.val, store, entry)
    return replace(plan, source=source)


def _spans(plan: Plan, after_step: int) -> Iterator[Span]:
    """They have every sample that is yet to be met. One epoch has all, unless sources are mixed."""
    source, schedule, size = plan.source, plan.schedule, plan.batching.examples_per_step
    if scored := source.val if plan.settings.trains else source.val or source.train:
        yield from ((scored, 1, range(len(scored))[at : at + size]) for at in range(0, len(scored), size))
    numbers = range(after_step + 1, schedule.total_steps + 1) if plan.settings.trains else range(0)
    if (
        not source.mixture
        and len(whole := numbers[-after_step % schedule.steps_per_epoch :]) >= schedule.steps_per_epoch
    ):
        numbers = whole[: schedule.steps_per_epoch]
    yield from ((source.train, step.epoch, step.positions) for step in map(schedule.step, numbers))


def _missing(store: TargetRows, spans: Sequence[Span], neighbours: list[int], ranks: Ranks) -> NDArray[np.void]:
    """The samples that any rank's folder lacks, each with the first span that has it. Ranks share the checking."""
    layout = Layout(1, neighbours.index(ranks.rank), len(neighbours), trees=False)

    def own() -> Iterator[tuple[int, int, int]]:
        for number, (examples, epoch, positions) in enumerate(spans):
            for sample in _samples(examples.rank_batches(epoch, positions, layout).micro_batches):
                if store.get(sample) is None:
                    yield key_of(sample), number, sample.targets
            bar.update()

    def once(parts: list[NDArray[np.void]]) -> NDArray[np.void]:
        joined = np.sort(np.concatenate(parts), order="span")
        return joined[np.sort(np.unique(joined["key"], return_index=True)[1])]

    with progress("checking the teacher's tokens", " steps", len(spans)) as bar:
        by_rank = ranks.gather(np.fromiter(own(), _MISSING))
    needed = int(once([by_rank[rank] for rank in neighbours])["targets"].sum(dtype=np.int64)) * store.row.itemsize
    if needed > (free := shutil.disk_usage(store.folder).free):
        raise UserError(
            f"The teacher's top tokens need {in_units(needed)}, but {store.folder.parent} has {in_units(free)} free. "
            "Free some space, choose another --cache_dir, or lower --distill_top_k."
        )
    return once(by_rank)


def _teach(
    plan: Plan,
    teacher: Teacher,
    store: TargetRows,
    spans: Sequence[Span],
    missing: NDArray[np.void],
    ranks: Ranks,
    writes: bool,
) -> float:
    """Store what is missing, and give the seconds that it took once the teacher had loaded."""
    settings, span_of = teacher.model.settings, missing["span"].copy()
    packing = Packing(settings.max_length, settings.share_prefixes)
    with ExitStack() as stack:
        engine, layout = stack.enter_context(loaded(plan.of(teacher), ranks))
        add, started = stack.enter_context(store.adding()) if writes else None, time.perf_counter()
        bar = stack.enter_context(progress("teacher", " samples", len(missing), keep=True))
        for number in np.unique(span_of):
            examples, epoch, positions = spans[number]
            whole = examples.rank_batches(epoch, positions, Layout(1, trees=False)).micro_batches
            by_key = {key_of(sample): sample for sample in _samples(whole)}
            wanted = [
                by_key[key] for key in missing["key"][slice(*span_of.searchsorted([number, number + 1]))].tolist()
            ]
            batches = packing.rank_batches(wanted, layout)
            for batch in batches.micro_batches:
                own = _top_tokens(teacher, engine, replace(batches, micro_batches=[batch]))
                for part in ranks.gather(own if ranks.rank % settings.sequence_parallel == 0 else []):
                    for sample, rows in part:
                        if add and store.get(sample) is None:
                            add(sample, rows)
                    bar.update(len(part))
        return time.perf_counter() - started


def _top_tokens(teacher: Teacher, engine: Engine, batches: RankBatches) -> list[tuple[Sample, NDArray[np.void]]]:
    """For the samples of one micro-batch."""

    def top(logits_MV: Tensor) -> Tensor:
        """fp32 holds any id exactly."""
        logits_MV = logits_MV[:, : teacher.vocabulary]
        ids_MK = logits_MV.topk(teacher.top_k).indices
        return torch.cat([ids_MK.float(), in_buckets(logits_MV, ids_MK, temperature)], 1)

    def note(targets: Targets) -> dict[str, Any]:
        rows["ids"], rows["logprobs"] = np.hsplit(targets.from_logits(top).cpu().numpy(), [teacher.top_k])
        return {}

    [batch], temperature = batches.micro_batches, teacher.source.settings.distill_temperature
    samples, rows = list(_samples([batch])), np.empty(len(batch["labels"]), teacher.row)
    if (highest := batch["ids"].max()) >= teacher.vocabulary:
        raise UserError(f"The data has the id {highest}, but --teacher has only {teacher.vocabulary} embeddings.")
    if (width := batch["ids"].shape[1]) > teacher.source.settings.max_length and "end" not in batch:
        # A window's last token is only a label, and the model may have no position for it.
        batch |= {"ids": batch["ids"][:, :-1].copy(), "loss_at": batch["loss_at"] - batch["loss_at"] // width}
    engine.run(batches, objective=note)
    teacher.check_finite(bool(np.isfinite(rows["logprobs"]).all()))
    return list(zip(samples, np.split(rows, np.cumsum([sample.targets for sample in samples])), strict=False))


def _samples(batches: Sequence[Batch]) -> Iterator[Sample]:
    for batch in batches:
        yield from samples_in({name: on_host(array) for name, array in batch.items()})
