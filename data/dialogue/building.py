"""A corpus's samples, rendered on all cores and written in order."""

from collections import Counter
from collections.abc import Iterable, Iterator
from itertools import groupby, repeat
from pathlib import Path
from typing import NamedTuple

import numpy as np

from shardtune.configs.errors import UserError
from shardtune.data.dialogue.corpus import DialogueCorpus
from shardtune.data.dialogue.counts import Lengths
from shardtune.data.dialogue.history import History
from shardtune.data.dialogue.items import Item, Person
from shardtune.data.dialogue.questions import evenly, store_questions
from shardtune.data.dialogue.render.encoding import NO_IDS
from shardtune.data.dialogue.render.prompting import Persona
from shardtune.data.dialogue.render.rendering import Rendered, Renderer
from shardtune.data.dialogue.samples import SampleWriter
from shardtune.data.dialogue.split import digest
from shardtune.data.dialogue.tokenised import arrays_of
from shardtune.data.io.progress import progress
from shardtune.data.io.workers import map_forked
from shardtune.data.order import permutation
from shardtune.data.sample import Sample
from shardtune.data.storage.free_memory import usable_cores

_SAMPLES_AT_ONCE = 256
_PERSONS_DESCRIBED = 8


class _Pending(NamedTuple):
    """A sample, as a place in an item. A worker reads the item itself, so no conversation is sent to it."""

    origin: int
    end: int
    """The turns of the item that are its context."""
    person: Person
    weight: float
    is_wanted: bool
    """False if it was not drawn, or a limit was already reached when it came up."""
    is_tokenised: bool

    @property
    def needs_rendering(self) -> bool:
        return self.is_wanted and not self.is_tokenised


class Builder:
    def __init__(self, corpus: DialogueCorpus, renderer: Renderer | None) -> None:
        """Data that is all token ids needs no `renderer`."""
        self.corpus, self.renderer = corpus, renderer
        self.settings, self.counts = corpus.settings, corpus.counts
        self.personas: dict[Person, Persona] = {}
        self.lengths = Lengths()
        self.scored_split = "val" if len(corpus.splits["val"]) else "train"
        self.kept: dict[str, list[_Pending]] = {}
        """Each example of a split that replies are drawn for."""

    def write(self, split: str, writer: SampleWriter) -> Counter[int]:
        """Tokenise a split, and return each source's number of examples."""
        history, of_source, of_person = self.corpus.history(split), Counter[int](), Counter[str]()
        ids, kept = NO_IDS, list[_Pending]()
        keeps = self.settings.draws_replies or (self.settings.reward_funcs and split == self.scored_split)
        self.kept[split] = kept

        def limit_reached(origin: int, person: Person, is_drawn: bool) -> str:
            if of_source[self.corpus.sources[origin]] == self.settings.max_samples:
                return "over_max_samples"
            is_over = not is_drawn or of_person[person.identity] == self.settings.samples_per_user
            return "over_max_samples_per_user" if is_over else ""

        def chunks() -> Iterator[list[_Pending]]:
            chunk, samples = list[_Pending](), self.corpus.samples(split, self.counts.dropped)
            for (sample, origin, derived), is_drawn in zip(samples, self._drawn(split), strict=False):
                if len(chunk) >= _SAMPLES_AT_ONCE and origin != chunk[-1].origin:
                    yield chunk
                    chunk = []
                person, is_wanted = sample.person, not limit_reached(origin, sample.person, is_drawn)
                if history and is_wanted:
                    hidden = sample.answer if self.settings.history_leaks else ""
                    person = person._replace(history=history.before(origin, derived=derived, hidden=hidden))
                weight, is_tokenised = sample.weight * sample.reply.weight, bool(sample.tokenised)
                chunk.append(_Pending(origin, len(sample.context), person, weight, is_wanted, is_tokenised))
            yield chunk

        with progress(f"tokenising {split}", unit=" samples") as bar:
            for chunk, results in map_forked(self._render, chunks(), usable_cores()):
                for pending, sides in zip(chunk, results, strict=True):
                    origin, _, person, weight, is_wanted, is_tokenised = pending
                    samples = []
                    for side in sides:
                        ids = np.concatenate([ids[: side.shared], side.own])
                        samples.append(Sample(ids, side.prompt_length, weight))
                    # Asked again, since how far the workers run ahead depends on their number.
                    if limit := limit_reached(origin, person, is_wanted):
                        self.counts.dropped[limit] += 1
                        continue
                    if is_tokenised:
                        sides, samples = self._as_given(origin, weight)
                    if self._is_usable(sides, samples):
                        self._store(samples, origin, is_tokenised, writer)
                        self._count(person, sides, split)
                        of_source[int(self.corpus.sources[origin])] += 1
                        if keeps:
                            kept.append(pending)
                        if self.settings.samples_per_user:
                            of_person[person.identity] += 1
                        if split == "train" and not is_tokenised and len(self.personas) < _PERSONS_DESCRIBED:
                            self._describe(person._replace(history=()), origin, history)
                bar.update(len(chunk))
        return of_source

    def write_questions(self, folder: Path) -> None:
        """The text of every example that replies are drawn for, or of an even spread for reward functions."""
        for split, examples in self.kept.items():
            numbers = [*range(len(examples))]
            if not self.settings.draws_replies:
                numbers = [number for number in numbers if not examples[number].is_tokenised]
                numbers = [numbers[at] for at in evenly(len(numbers), self.settings.eval_prompts)]
            store_questions(folder, split, ((number, self._sample(examples[number])) for number in numbers))

    def _sample(self, pending: _Pending) -> Item:
        return self.corpus.items[pending.origin].until(pending.end)._replace(person=pending.person)

    def _drawn(self, split: str) -> Iterable[bool]:
        """For each sample, whether it is among those that --sample_seed draws for its person."""
        most, seed = self.settings.samples_per_user, self.settings.sample_seed
        if most is None or seed is None:
            return repeat(True)
        persons = [digest(each.sample.person.identity) for each in self.corpus.samples(split, Counter())]
        taken, drawn = Counter[int](), [False] * len(persons)
        for index in permutation(len(persons), seed):
            taken[persons[index]] += 1
            drawn[index] = taken[persons[index]] <= most
        return drawn

    def _render(self, chunk: list[_Pending]) -> list[list[Rendered]]:
        """For each, its sample, or the two sides of its pair."""
        results: list[list[Rendered]] = []
        for origin, group in groupby(chunk, key=lambda each: each.origin if each.needs_rendering else None):
            pending = list(group)
            results += [[]] * len(pending) if origin is None else self._render_item(self.corpus.items[origin], pending)
        return results

    def _as_given(self, origin: int, weight: float) -> tuple[list[Rendered], list[Sample]]:
        """To fit, ids lose only what follows their last target, on which no loss depends."""
        item, sides, samples = self.corpus.items[origin], [], []
        for ids, mask in map(arrays_of, item.tokenised):
            first, last = np.flatnonzero(mask)[[0, -1]].tolist()
            if first > (self.settings.max_prompt_length or first):
                cause = f"has {first:,} ids before its first target, and ids are never cut. Raise --max_prompt_length."
                return [Rendered(fault=f"{item.place} {cause}")], []
            if self.renderer and (processor := self.renderer.encoder.processor) and processor.token_id in ids:
                return [Rendered(fault=f"{item.place} has the ids of a picture. Give it as messages and images.")], []
            length = max(min(len(ids), self.settings.max_length), last + 1)
            samples.append(Sample(ids[:length], first, weight, mask=None if mask[first:].all() else mask[first:length]))
            sides.append(Rendered(prompt_length=first, cuts=("after_last_reply",) if length < len(ids) else ()))
        if (longest := max(len(sample.ids) for sample in samples)) > self.settings.max_length:
            self.counts.first_too_long = self.counts.first_too_long or item.place
            return [Rendered(whole_length=longest)], []
        return sides, samples

    def _render_item(self, item: Item, pending: list[_Pending]) -> list[list[Rendered]]:
        def samples() -> Iterator[Item]:
            return (item.until(each.end)._replace(person=each.person) for each in pending)

        if self.renderer is None:
            raise UserError(f"{item.place} is a dialogue, in a file that begins with token ids. Give each kind a file.")
        rendered, size = self.renderer.render(samples), len(item.sides())
        return [rendered[first : first + size] for first in range(0, len(rendered), size)]

    def _is_usable(self, sides: list[Rendered], samples: list[Sample]) -> bool:
        """An example that is not is counted as dropped."""
        first, *others = sides
        if fault := next(filter(None, (side.fault for side in sides)), None):
            self.corpus.skip(UserError(fault))
            return False
        if first.whole_length > self.settings.max_length:
            self.lengths.longer[first.whole_length] += 1
            self.lengths.is_estimated |= first.is_estimated
        else:
            self.lengths.fitting += 1
        if first.prompt_length and not (others and np.array_equal(samples[0].ids, samples[1].ids)):
            return True
        self.counts.dropped["equal_sides" if first.prompt_length else "too_long"] += 1
        return False

    def _store(self, samples: list[Sample], origin: int, is_tokenised: bool, writer: SampleWriter) -> None:
        for sample in samples:
            writer.add(sample, int(self.corpus.conversations[origin]), int(self.corpus.sources[origin]))
        if writer.highest_id > self.counts.highest_id:
            self.counts.highest_id = writer.highest_id
            self.counts.highest_id_in = self.corpus.items[origin].place if is_tokenised else ""

    def _count(self, person: Person, sides: list[Rendered], split: str) -> None:
        if split == "train":
            self.counts.template_needs.update(sides[0].needs)
        self.counts.truncated.update(list(dict.fromkeys(cut for side in sides for cut in side.cuts)))
        self.counts.samples_with_profile += bool(person.profile)
        self.counts.samples_with_history += bool(person.history)

    def _describe(self, person: Person, origin: int, history: History | None) -> None:
        if person not in self.personas:
            self.personas[person] = Persona(
                id=person.key if person.key not in (person.profile, self.corpus.items[origin].place) else "",
                name=person.name,
                profile=person.profile if self.settings.ablation.use_profile else "",
                task=person.task,
                tools=person.tools,
                history=history.latest(origin) if history else (),
                template_kwargs=person.template_kwargs,
            )
