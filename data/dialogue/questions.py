"""What a model is asked: a test file's items, or a run's validation samples, each with the prompt of training."""

import json
import os
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack
from functools import cache
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import NamedTuple

import numpy as np
from pydantic import TypeAdapter

from shardtune.configs.errors import UserError, first_line
from shardtune.configs.train import DialogueDataSettings
from shardtune.data.dialogue.corpus import DialogueCorpus
from shardtune.data.dialogue.counts import Counts
from shardtune.data.dialogue.extractors import extract
from shardtune.data.dialogue.items import Anchor, Item, Turn
from shardtune.data.dialogue.render.bound_template import TEMPLATE_FAULTS
from shardtune.data.dialogue.render.parsing import ReplyParser
from shardtune.data.dialogue.render.prompts import Prompt, Prompter
from shardtune.data.dialogue.render.rendering import Renderer
from shardtune.data.dialogue.render.styles import Styled, as_chat
from shardtune.data.dialogue.render.tags import with_thought_apart
from shardtune.data.dialogue.samples import DialogueExamples
from shardtune.data.dialogue.split import digest
from shardtune.data.io.progress import progress
from shardtune.data.pictures.store import PictureWriter
from shardtune.data.sample import Ids

_ITEM = TypeAdapter(Item)
_PLACE = np.dtype([("number", "<i8"), ("start", "<i8"), ("stop", "<i8"), ("is_new_kind", "?")])
_TYPICAL = 1000


class Question(NamedTuple):
    ids: Ids
    prompt: Styled
    """What those show, before any cut to fit."""
    reference: Turn
    """The item's own reply. It is blank if there is none, or if that is labelled false."""
    parser: ReplyParser
    anchor: Anchor
    number: int
    """Which of the conversation's replies it asks for, from 1."""
    columns: str
    """As in `Item`."""
    shown: Prompt
    """`prompt`, before its style."""

    @property
    def messages(self) -> list[Turn]:
        system, turns, _ = self.prompt
        return [Turn("system", system), *turns] if system else list(turns)


class _Asker:
    def __init__(self, prompter: Prompter) -> None:
        self.prompter, self.parser_of = prompter, cache(ReplyParser)

    def question(self, item: Item, prompt: Prompt, ids: Ids) -> Question:
        prompter, styled = self.prompter, self.prompter.style(prompt.person, prompt.turns, prompt.named)
        may_call = bool(item.person.tools) or any(turn.calls for turn in item.turns)
        writer = prompter.writer(prompt, prompter.text(prompt))
        parser = self.parser_of(writer, may_call, bool(item.prefix), prompter.style is not as_chat)
        own = Turn("assistant", "") if item.unwanted and not item.reply.trained else with_thought_apart(item.reply)
        calls = own.calls and parser.read_back(own.calls, styled.tools)
        reference = Turn("assistant", own.text.strip(), reasoning=own.reasoning, calls=calls)
        number = 1 + sum(turn.role == "assistant" for turn in item.context)
        return Question(ids, styled, reference, parser, item.anchor, number, item.columns, prompt)


def store_questions(folder: Path, split: str, samples: Iterable[tuple[int, Item]]) -> None:
    """In a cache entry, the text of those examples of a split that replies are drawn for, each with its number."""
    places, kinds = bytearray(), set[object]()
    with (folder / f"{split}.questions").open("wb") as file:
        for number, sample in samples:
            kind = (sample.reply.is_blank, bool(sample.reply.calls), *json.loads(sample.columns or "{}"))
            start, placeless = file.tell(), sample._replace(place="", anchor=Anchor(), tail=())
            file.write(json.dumps(placeless, ensure_ascii=False).encode(errors="surrogatepass"))  # pictures' marks
            places += np.array([(number, start, file.tell(), kind not in kinds)], _PLACE).tobytes()
            kinds.add(kind)
    (folder / f"{split}.places").write_bytes(places)


class StoredQuestions:
    """Each is read when it is asked for, and has the very ids after which its reply is trained."""

    def __init__(self, folder: Path, split: str, examples: DialogueExamples, renderer: Renderer) -> None:
        self.path, self.examples, self.asker = folder / f"{split}.questions", examples, _Asker(renderer.prompter)
        self.places = np.fromfile(folder / f"{split}.places", _PLACE)

    def at(self, indices: Iterable[int]) -> list[Question]:
        questions = []
        with self.path.open("rb") as file:
            for index in indices:
                number, start, stop, _ = self.places[index].item()
                item = _ITEM.validate_python(json.loads(os.pread(file.fileno(), stop - start, start)))
                sample, *_ = self.examples.samples_of(np.array([number]))
                prompt, ids = self.asker.prompter.to_train(item)[0], np.array(sample.ids[: sample.prompt_length])
                questions.append(self.asker.question(item, prompt, ids))
        return questions

    def spread(self, most: int) -> list[Question]:
        return self.at(evenly(len(self.places), most))

    def typical(self) -> list[Question]:
        """An even spread, and the first with each set of columns."""
        return self.at(np.union1d(evenly(len(self.places), _TYPICAL), np.flatnonzero(self.places["is_new_kind"])))


def evenly(total: int, most: int) -> list[int]:
    count = min(most, total)
    return [at * total // count for at in range(count)]


def read_questions(
    settings: DialogueDataSettings,
    data: Sequence[Path],
    history_data: Sequence[Path],
    renderer: Renderer,
    budget: int,
    for_pictures: Callable[[], Renderer] | None = None,
) -> tuple[list[Question], Counts]:
    """Each prompt has at most `budget` tokens.

    For a model that takes pictures, `for_pictures` gives the renderer with its processor. If the data has any, that is
    used instead, and its encoder has them.
    """
    questions = []
    with ExitStack() as files:
        folder = Path(files.enter_context(TemporaryDirectory()))
        writer = PictureWriter(settings, folder, files) if for_pictures else None
        corpus = DialogueCorpus(settings, [history_data], [data], folder, files, "answer", renderer.stripped, writer)
        if for_pictures and corpus.pictures:
            renderer = for_pictures()
            renderer.encoder.pictures = corpus.pictures
        asker = _Asker(renderer.prompter)
        total = len(corpus.splits["val"]) if settings.extractor == "continuation" else None
        with progress("prompting", " items", total=total) as bar:
            for item in _items(corpus):
                try:
                    prompt = renderer.prompter.prompt(item)
                    ids, cuts = renderer.fitted(prompt, budget, item.prefix)
                    question = asker.question(item, prompt, ids)
                except UserError as error:  # of a picture
                    corpus.skip(UserError(f"{item.place}: {error}"))
                    continue
                except TEMPLATE_FAULTS as error:
                    corpus.skip(UserError(f"{item.place}: the template refuses it: {first_line(error)}"))
                    continue
                if not len(ids):
                    corpus.skip(
                        UserError(f"{item.place}: no prompt for it fits in {budget} tokens. Raise --max_length.")
                    )
                    continue
                corpus.counts.truncated.update(cuts)
                corpus.counts.samples_with_history += bool(item.person.history)
                questions.append(question)
                bar.update()
    return questions, corpus.counts


def _items(corpus: DialogueCorpus) -> Iterator[Item]:
    """Each item to its end, after the earlier replies that --extractor takes from it.

    An item that is in the history's own data too has the history that it has there, and so no future.
    """
    history, twins, ends = corpus.history("val"), defaultdict(list), defaultdict(list)
    for index in map(int, corpus.splits["train"]) if history else ():
        for mark in _marks(corpus.items[index]):
            twins[mark].append(index)
    if (extractor := corpus.settings.extractor) != "continuation":
        for each in extract(extractor, corpus.items, corpus.splits["val"], corpus.conversations, Counter()):
            ends[each.origin].append(len(each.sample.context))
    for index in map(int, corpus.splits["val"]):
        item, in_history = corpus.items[index], index
        if history:
            place, answered, asked = (twins.get(mark, []) for mark in _marks(item))
            is_asked = item.context or item.prefix or item.timestamp
            same = place or (answered if item.answer else asked if is_asked else [])
            in_history = same[0] if len(same) == 1 else index  # one that comes up again and again is not this item
        last = item.to_its_end()
        for sample in (*(last.until(end) for end in ends[index] if end < len(last.context)), last):
            answers = history.before(in_history, derived=sample is not last) if history else sample.person.history
            yield sample._replace(person=sample.person._replace(history=answers))


def _marks(item: Item) -> list[int]:
    """What may tell it in another file: its place, its question with its answer, and its question."""
    question = (item.person.identity, item.context, item.prefix, item.conversation_id, item.timestamp)
    return [digest(repr(mark)) for mark in (item.anchor, (question, item.answer), question)]
