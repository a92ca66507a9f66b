"""The flags that a plan recommends: the simplest layout that fits, and of that the fastest.

From the simplest on: ZeRO alone, then groups of ranks for sequences or for experts, then both, the smallest first.
Offload comes after those. Only if none of them fits does the advice change what is trained.
"""

from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from importlib.util import find_spec
from itertools import groupby, product
from math import prod
from typing import Any

from transformers import PreTrainedModel

from shardtune.configs.errors import UserError, in_units
from shardtune.configs.parallel import PARALLEL
from shardtune.trainers.estimate.estimate import GPUS_PER_NODE, PRESETS, Estimate
from shardtune.trainers.lm.refusals import check_trainable
from shardtune.trainers.lm.sizes import footprint_of
from shardtune.trainers.scaling import divisors, obstacles_in_model, obstacles_in_settings
from shardtune.trainers.sources.base import Line
from shardtune.trainers.sources.dialogue import obstacles_to_pictures

_WORTH_A_MENTION = 1.25
"""How many times as fast a layout that is not the simplest must be."""
_CHANGES = {
    "use_lora": "an adapter, and not the model's own weights",
    "load_in_4bit": "the frozen weights are rounded to 4 bits (it needs the extra `qlora`)",
}
"""The flags that change what is trained."""


@dataclass(frozen=True)
class Advice:
    asked: Estimate
    empty_model: Callable[..., PreTrainedModel] | None
    """For a language model, gives it as it would be trained with some settings changed, or refuses those."""
    total_follows: bool
    """Whether the total batch follows from --gradient_accumulation_steps, and so would change with the layout."""

    @cached_property
    def best(self) -> Estimate | None:
        """Offloading an adapter's base moves all of it twice in each micro-batch, so 4 bits come before that."""
        asked, is_adapter = self.asked, self.asked.settings.use_lora
        if found := self._as_asked.simplest(offloads=False):
            return found
        if (asked.fits or not is_adapter) and (found := self._offloaded(self._as_asked)):
            return found
        if asked.fits:  # by a DeepSpeed file of the user's own
            return asked
        changed = list[_Ways]()
        for ways in self._changed():
            if found := ways.simplest(offloads=False):
                return found
            changed.append(ways)
        return next(filter(None, map(self._offloaded, [self._as_asked, *changed] if is_adapter else changed)), None)

    @cached_property
    def faster(self) -> Estimate | None:
        """Experts that are spread within a node save traffic, also where ZeRO alone fits."""
        if not (best := self.best) or not best.model.experts.parameters or self._changes(best):
            return None
        sizes = (size for size in self._as_asked.sizes("expert_parallel") if 1 < size <= GPUS_PER_NODE)
        layouts = [(best.settings.sequence_parallel, size) for size in sizes]
        found = self._as_asked.fastest(layouts, offloads=False)
        return found if found and found.step_seconds * _WORTH_A_MENTION <= best.step_seconds else None

    def as_json(self) -> dict[str, Any]:
        return {
            "recommended": self.best and self._flags(self.best),
            "changes_what_is_trained": self._changes(self.best) if self.best else [],
            "faster": self.faster and self._flags(self.faster),
        }

    def lines(self, more: Iterable[str] = ()) -> list[Line]:
        """`more` are other flags to recommend."""
        if not (best := self.best):
            return [("recommended", "; ".join([self._last_resort(), *more])), *self._not_weighed()]
        lines = [("recommended", " ".join([self._words(best), *more]))]
        if changes := self._changes(best):
            lines += [("note", f"--{name} changes what is trained: {_CHANGES[name]}.") for name in changes]
            if same := self._as_asked.simplest(offloads=True):
                lines.append(("as asked", f"{self._words(same)}, with {in_units(same.host_bytes)} of RAM a node"))
        if faster := self.faster:
            gain = best.step_seconds / faster.step_seconds
            lines.append(("faster", f"{self._words(faster)}: about {gain:.1f}x, with the same update"))
        if best.memory.offloaded:
            lines += self._not_weighed()
        if self.total_follows:
            lines.append(("note", "Leave out --gradient_accumulation_steps, which then follows from the total."))
        return lines

    @cached_property
    def _as_asked(self) -> "_Ways":
        return _Ways(self.asked, self.empty_model() if self.empty_model else None)

    def _offloaded(self, ways: "_Ways") -> Estimate | None:
        """Whoever asks for offload is taken to have the RAM for it."""
        found = ways.simplest(offloads=True)
        return found if found and (found.fits_usual_host or self.asked.memory.offloaded) else None

    @property
    def _may_change(self) -> bool:
        return bool(self.empty_model) and self.asked.settings.trains and not self.asked.settings.from_scratch

    def _changed(self) -> Iterator["_Ways"]:
        settings, changes = self.asked.settings, dict[str, bool]()
        if not (self.empty_model and self._may_change):
            return
        for name in (name for name in _CHANGES if not getattr(settings, name)):
            changes[name] = True
            with suppress(UserError):
                lm, changed = self.empty_model(**changes), self.asked.but(**changes)
                model = footprint_of(lm, changed.settings, changed.model.paths, changed.model.vision.load)
                yield _Ways(replace(changed, model=model), lm)

    def _changes(self, way: Estimate) -> list[str]:
        return [name for name in _CHANGES if getattr(way.settings, name) != getattr(self.asked.settings, name)]

    def _flags(self, way: Estimate) -> dict[str, Any]:
        in_use = [name for name in PARALLEL if any(getattr(each.settings, name) > 1 for each in (way, self.asked))]
        names = [*self._changes(way), "deepspeed", *in_use, "batch_size", "activation_checkpointing"]
        names += ["total_batch_size"] if self.total_follows else []
        return {name: getattr(way.settings, name) for name in names}

    def _words(self, way: Estimate) -> str:
        words = []
        for name, value in self._flags(way).items():
            if value is True:
                words.append(f"--{name}")
            elif value is not False:
                words.append(f"--{name} {value}")
            elif getattr(self.asked.settings, name):
                words.append(f"--{name} false")
        return " ".join(words)

    def _not_weighed(self) -> list[Line]:
        if not self._may_change or (find_spec("peft") and find_spec("bitsandbytes")):
            return []
        return [("note", "--use_lora --load_in_4bit may fit. To weigh that too, install the extra `qlora`.")]

    def _last_resort(self) -> str:
        if found := self._as_asked.simplest(offloads=True):
            return f"more GPUs, or {in_units(found.host_bytes)} of RAM a node and {self._words(found)}"
        smaller = "a lower --max_length" if self.empty_model else "a smaller model"
        return f"more GPUs or {smaller}, as no layout fits"


class _Ways:
    """The ways to run one job, which all give the same update. None of them would be refused."""

    def __init__(self, job: Estimate, lm: PreTrainedModel | None) -> None:
        self.job, self.lm = job.but(**dict.fromkeys(PARALLEL, 1)), lm
        self.known_sizes: dict[str, list[int]] = {}

    def sizes(self, name: str) -> list[int]:
        if name not in self.known_sizes:
            larger = divisors(self.job.world_size)[1:]
            self.known_sizes[name] = [1, *(size for size in larger if self._works(self.job.but(**{name: size})))]
        return self.known_sizes[name]

    def simplest(self, offloads: bool) -> Estimate | None:
        def complexity(layout: tuple[int, ...]) -> tuple[int, int]:
            return sum(size > 1 for size in layout), prod(layout)

        if found := self.fastest([(1, 1)], offloads):
            return found
        layouts = sorted(product(*map(self.sizes, PARALLEL)), key=complexity)[1:]
        return next(filter(None, (self.fastest(alike, offloads) for _, alike in groupby(layouts, complexity))), None)

    def fastest(self, layouts: Iterable[tuple[int, ...]], offloads: bool) -> Estimate | None:
        """Of two that are as fast, the lower stage is taken if it is not 1."""
        presets = sorted(
            (name for name in PRESETS if ("offload" in name) == offloads), key=lambda name: name == "zero1"
        )
        names = (*PARALLEL, "deepspeed", "activation_checkpointing")
        ways = (
            self.job.but(**dict(zip(names, (*layout, *rest), strict=True))).with_fewest_micro_batches()
            for layout, *rest in product(layouts, presets, (False, True))
        )
        fitting = sorted((way for way in ways if way.fits), key=lambda way: way.step_seconds)
        return next(filter(self._works, fitting), None)

    def _works(self, way: Estimate) -> bool:
        if any(obstacles_in_settings(way.settings, way.world_size)):
            return False
        if self.lm is None:
            return True
        if way.model.vision.load and any(obstacles_to_pictures(way.settings)):
            return False
        try:
            check_trainable(self.lm, way.settings)
        except UserError:
            return False
        return not any(obstacles_in_model(way.settings, self.lm))
