"""A `generate` job from start to end."""

import json
import logging
import re
from collections.abc import Sequence
from contextlib import ExitStack
from typing import Any

import torch

from shardtune.configs.errors import RunError, first_line
from shardtune.configs.generate import GenerateSettings, SamplingSettings
from shardtune.configs.train import ModelSettings
from shardtune.data.dialogue.render.encoding import any_of
from shardtune.data.dialogue.render.parsing import Reply
from shardtune.data.io.progress import progress
from shardtune.data.storage.checksums import Checksum
from shardtune.trainers.checkpoints.run_folder import check_exported
from shardtune.trainers.checkpoints.state import model_digest
from shardtune.trainers.distributed.backends import varying_shapes
from shardtune.trainers.distributed.ranks import Ranks
from shardtune.trainers.generation.decoding import Decoder, Request
from shardtune.trainers.generation.exam import Exam
from shardtune.trainers.generation.journal import Journal, Replies, open_journal
from shardtune.trainers.generation.sampling import prompt_keys
from shardtune.trainers.generation.scores import score_replies
from shardtune.trainers.tracking.scores import keep_scores

log = logging.getLogger(__name__)


def run_generation(settings: GenerateSettings) -> dict[str, Any]:
    """Write the output, and return what `generate --json` prints. Call it on every rank."""
    ranks = Ranks.from_environment()
    with ranks.connected(), ExitStack() as held:
        exam = Exam(settings)
        requests = requests_of(exam)
        ranks.check_same("prompts", job := _digest(exam))
        journal = held.enter_context(open_journal(settings.output, job)) if ranks.is_main else None
        if settings.prompts_only:
            return ranks.from_main(exam.write_prompts)
        ranks.from_main(lambda: check_exported(exam.model.folder))
        stop_ids = _make_replies(exam, requests, journal, ranks)
        return ranks.from_main(lambda: _conclude(exam, journal.replies if journal else {}, stop_ids))


def requests_of(exam: Exam) -> list[Request]:
    """An item's replies follow each other. Greedy ones are all the same, so only one is made."""
    settings, prompts = exam.settings, [question.ids for question in exam.questions]
    return [
        Request(prompt, (*key, number), min(settings.max_new_tokens, exam.model.positions - len(prompt)))
        for prompt, key in zip(prompts, prompt_keys(prompts), strict=True)
        for number in range(settings.num_samples if settings.temperature else 1)
    ]


def batches_of(requests: Sequence[Request], size: int) -> list[list[int]]:
    """The requests' numbers, in batches of like lengths that part no prompt's replies. The longest come first."""
    of_a_prompt = 1 + max(request.key[-1] for request in requests)
    size -= size % min(size, of_a_prompt)
    longest_first = sorted(range(len(requests)), key=lambda number: -len(requests[number].prompt))
    return [longest_first[at : at + size] for at in range(0, len(requests), size)]


def _digest(exam: Exam) -> str:
    """Of all that decides the replies."""
    sampling = exam.settings.model_dump(include=SamplingSettings.model_fields.keys() - {"batch_size", "verbose"})
    weights = model_digest(ModelSettings.parse({"model": exam.model.name})) or exam.model.name
    digest = Checksum(json.dumps([weights, sampling]).encode())
    for question in exam.questions:
        digest.update(question.ids.tobytes() + b"\xff" * 4)
    return digest.hexdigest()


def _make_replies(exam: Exam, requests: Sequence[Request], journal: Journal | None, ranks: Ranks) -> list[int]:
    """Returns the stop tokens. The batches do not depend on the ranks, so not even rounding differs between layouts."""
    settings, done = exam.settings, ranks.from_main(lambda: set(journal.replies if journal else ()))
    size = settings.batch_size or (64 if ranks.device.type == "cpu" else 256)
    waiting = [left for batch in batches_of(requests, size) if (left := [n for n in batch if n not in done])]

    lm = exam.model.load(ranks.local_rank, ranks.local_size)
    own_stops = lm.generation_config.eos_token_id
    stops = [*exam.template.stop_ids, *(own_stops if isinstance(own_stops, list) else [own_stops])]
    decoder = Decoder(lm, settings, [token for token in dict.fromkeys(stops) if token is not None])
    with progress("generating", " replies", len(requests), len(done), keep=True) as bar, varying_shapes():
        for at in range(0, len(waiting), ranks.world_size):
            own = next(iter(waiting[at + ranks.rank : at + ranks.world_size]), [])
            try:
                made = decoder.replies([requests[number] for number in own]) if own else []
            except torch.OutOfMemoryError as error:
                raise RunError(
                    f"The device ran out of memory. With a --batch_size below {size}, the same command goes on where "
                    f"it was. ({first_line(error)})"
                ) from error
            replies = {n: ids for part in ranks.gather(dict(zip(own, made, strict=True))) for n, ids in part.items()}
            if journal:
                journal.add(replies)
            bar.update(len(replies))
    return decoder.stop_ids


def _conclude(exam: Exam, tokens: Replies, stop_ids: Sequence[int]) -> dict[str, Any]:
    settings, tokenizer, count = exam.settings, exam.model.tokenizer, len(tokens) // len(exam.questions)
    meant = exam.template.in_data
    added = tokenizer.added_tokens_decoder.values()
    specials = re.compile(any_of(token.content for token in added if token.special and token.content not in meant))
    replies, cut = list[list[Reply]](), 0
    for index, question in enumerate(exam.questions):
        replies.append([])
        for ids in (tokens[index * count + number % count] for number in range(settings.num_samples)):
            cut += (is_cut := ids[-1] not in stop_ids)
            text = str(tokenizer.decode(ids if is_cut else ids[:-1], clean_up_tokenization_spaces=False))
            words, reasoning, calls = question.parser.parse(text)
            replies[-1].append(Reply(specials.sub("", words).strip(), specials.sub("", reasoning).strip(), calls))
    exam.write_replies(replies)

    references = [question.reference for question in exam.questions]
    scores = score_replies([[reply.words for reply in of_item] for of_item in replies], references)
    result = exam.facts() | {"replies": len(replies) * settings.num_samples, "cut": cut}
    result |= {"references": sum(map(bool, references)), "scores": scores}
    keep_scores(settings, exam.files, exam.model.folder.parent, result)
    return result
