"""The teacher of --distill_on_policy, which stays in memory and reads the replies that the student has drawn."""

from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager
from copy import copy
from dataclasses import replace
from itertools import islice

import torch
from torch import Tensor

from shardtune.data.examples import Batch, Layout, RankBatches
from shardtune.data.packing import FILLER, Packing, samples_in
from shardtune.data.sample import Sample
from shardtune.trainers.distributed.hardware import backends_for
from shardtune.trainers.distributed.ranks import Ranks
from shardtune.trainers.engine import Engine
from shardtune.trainers.estimate.estimate import explaining_memory
from shardtune.trainers.models.language import LanguageModelSpec
from shardtune.trainers.objectives.base import Targets
from shardtune.trainers.objectives.distill import on_policy
from shardtune.trainers.plan import Plan
from shardtune.trainers.sources.drawing import DrawingSource, rows_by_sample
from shardtune.trainers.teacher import Teacher


@contextmanager
def with_live_teacher(plan: Plan, teacher: Teacher, ranks: Ranks) -> Iterator[Plan]:
    """`plan`, with a source that shows its replies to the teacher, and an objective that has the teacher's head."""
    source, model = copy(plan.source), copy(plan.model)
    assert isinstance(source, DrawingSource) and isinstance(model, LanguageModelSpec)
    with explaining_memory(plan.settings), backends_for(plan.settings):
        live = LiveTeacher(teacher, Engine(plan.of(teacher), ranks, trains=False))
    source.annotated, model.objective = live.with_states, on_policy(plan.settings, live.logits)
    with closing(live.engine):
        yield replace(plan, source=source, model=model)


class LiveTeacher:
    """It gives its last hidden state at each target. The loss makes logits of those, a chunk at a time."""

    def __init__(self, teacher: Teacher, engine: Engine) -> None:
        self.teacher, self.engine, settings = teacher, engine, teacher.model.settings
        with engine.inference():
            paths = engine.model.probe(engine.module, settings.batch_size, engine.ranks)
        self.packing = Packing(settings.max_length, settings.share_prefixes)
        self.layout = Layout(settings.batch_size, trees=bool(paths.trees))

    def with_states(self, batches: RankBatches) -> RankBatches:
        """All ranks call it together. Each reads its own samples, in micro-batches that suit the teacher."""
        states = iter(self._states([sample for batch in batches.micro_batches for sample in samples_in(batch)]))

        def fields(batch: Batch) -> Batch:
            own = list(islice(states, len(batch["lengths"])))
            return {"teacher_states": torch.cat(own)} if own else {}

        return replace(batches, micro_batches=[batch | fields(batch) for batch in batches.micro_batches])

    def logits(self, states_MH: Tensor) -> Tensor:
        return self._logits_of(states_MH)[:, : self.teacher.vocabulary]

    def _states(self, samples: Sequence[Sample]) -> list[Tensor]:
        """They wait in host memory. The student may have drawn its head's padding, which the teacher lacks."""
        known = [replace(sample, ids=sample.ids.clip(max=self.teacher.vocabulary - 1)) for sample in samples]
        found = rows_by_sample(self.engine, known, self._batches_of, self._states_at)
        return [found[number] for number in range(len(samples))]

    def _batches_of(self, samples: list[Sample]) -> RankBatches:
        batches = self.packing.rank_batches(samples or [FILLER], self.layout)
        own = batches.micro_batches
        own += own[-1:] * (max(self.engine.ranks.gather(len(own))) - len(own))  # ZeRO-3 needs all ranks in each
        return batches

    def _states_at(self, targets: Targets) -> Tensor:
        states_MH, self._logits_of = targets.states()
        self.teacher.check_finite(bool(states_MH.isfinite().all()))
        return states_MH
