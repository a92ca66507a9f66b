"""A model, the prompts of a test file, and the place for its replies. Mistakes end here, before weights load."""

import json
import logging
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from shardtune.configs.errors import UserError
from shardtune.configs.generate import GenerateSettings
from shardtune.configs.train import DialogueDataSettings
from shardtune.data.dialogue.answered import write_answered
from shardtune.data.dialogue.formats.columns import read_renames
from shardtune.data.dialogue.questions import read_questions
from shardtune.data.dialogue.render.parsing import Reply
from shardtune.data.dialogue.render.prompting import Prompting
from shardtune.data.dialogue.render.rendering import Renderer
from shardtune.data.dialogue.render.template import ChatTemplate
from shardtune.data.io.files import named, record_files
from shardtune.data.storage.atomic import replacing
from shardtune.trainers.lm.trained import TrainedModel
from shardtune.trainers.resolve import as_trained

log = logging.getLogger(__name__)

_FIELDS = {"words": "continuations", "reasoning": "continuation_reasoning", "calls": "continuation_tool_calls"}


class Exam:
    def __init__(self, asked: GenerateSettings) -> None:
        self.files, history_files = record_files(asked.data), record_files(asked.history_data)
        self.outputs = _outputs(asked, self.files, history_files)
        self.model = model = TrainedModel(asked.model, asked.revision, asked.trust_remote_code)
        self.settings = settings = as_trained(asked, model.prompting) if model.prompting else asked
        self.template = ChatTemplate.chosen(
            model.tokenizer, settings, model.prompting.special_tokens if model.prompting else ()
        )

        reading = DialogueDataSettings.parse(
            settings.model_dump(include=DialogueDataSettings.model_fields.keys() - {"seed"})
        )
        room = min(
            settings.max_length - 1, model.positions - min(settings.max_new_tokens, max(model.positions // 4, 1))
        )
        renderer = Renderer(self.template, Prompting.of(reading))
        shown = history_files if settings.ablation.use_history else []
        self.questions, self.counts = read_questions(reading, self.files, shown, renderer, room)
        if not self.questions:
            raise UserError(f"There is no item to answer in {named(self.files)}. {self.counts.first_fault}".strip())
        self._warn(bool(history_files))

    def facts(self) -> dict[str, Any]:
        counts = {"dropped": self.counts.dropped, "truncated": self.counts.truncated}
        return {"output": str(self.settings.output), "items": len(self.questions), **counts}

    def write_prompts(self) -> dict[str, Any]:
        """Under the names that vLLM takes."""
        tokenizer, output = self.model.tokenizer, self.settings.output
        lines = [
            json.dumps(
                {
                    "prompt": tokenizer.decode(question.ids.tolist(), clean_up_tokenization_spaces=False),
                    "prompt_token_ids": question.ids.tolist(),
                    "stop_token_ids": self.template.stop_ids,
                    "place": ", ".join(filter(None, question.anchor)),
                }
            )
            for question in self.questions
        ]
        with replacing(output) as draft:
            text = "[" + ",\n".join(lines) + "]" if output.suffix == ".json" else "\n".join(lines)
            draft.write_text(text + "\n", encoding="utf-8")
        return self.facts()

    def write_replies(self, replies: Sequence[Sequence[Reply]]) -> None:
        """Only an item whose replies have reasoning or calls gets a list of those."""
        added = {}
        for question, of_item in zip(self.questions, replies, strict=True):
            lists = {field: [getattr(reply, piece) for reply in of_item] for piece, field in _FIELDS.items()}
            added[question.anchor] = {
                key: texts for key, texts in lists.items() if key == "continuations" or any(texts)
            }
        renames = read_renames(self.settings.columns)
        for source, output in zip(self.files, self.outputs, strict=True):
            with replacing(output) as draft:
                write_answered(source, renames, added, draft, output)

    def _warn(self, has_history: bool) -> None:
        if self.counts.first_fault:
            log.warning("Bad records are left as they are. The first: %s", self.counts.first_fault)
        if not self.settings.ablation.use_history:
            if has_history:
                log.warning("--history_data has no effect, as the model's prompts show no history.")
        elif not has_history:
            log.warning(
                "The model's prompts show history, and these have none. Name the training file as --history_data."
            )
        elif not self.counts.samples_with_history:
            log.warning("No prompt has any history: no person has an earlier answer in --history_data.")


def _outputs(settings: GenerateSettings, files: Sequence[Path], history_files: Sequence[Path]) -> list[Path]:
    """Several files keep their names, in a folder."""
    outputs = [settings.output]
    if len(files) > 1 and not settings.prompts_only:
        root = os.path.commonpath([file.parent for file in files])
        outputs = [settings.output / file.relative_to(root) for file in files]
        if settings.output.is_file() or settings.output.suffix in {file.suffix for file in files} - {""}:
            raise UserError(f"--data is {len(files):,} files, so --output must name a folder for their copies.")
    inputs = {(stat.st_dev, stat.st_ino) for stat in map(Path.stat, (*files, *history_files))}
    for output in filter(os.path.exists, outputs):
        if output.is_dir():
            raise UserError(f"--output {output} is a folder. Name a file.")
        if (output.stat().st_dev, output.stat().st_ino) in inputs:
            raise UserError(f"--output {output} is an input, which would be overwritten. Name another file.")
    return outputs
