"""A model, the prompts of a test file, and the place for its replies. Mistakes end here, before weights load."""

import json
import logging
import os
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from pathlib import Path
from tempfile import TemporaryFile
from typing import Any

from shardtune.configs.errors import UserError
from shardtune.configs.generate import GenerateSettings
from shardtune.configs.train import DialogueDataSettings
from shardtune.data.dialogue.answered import open_output, write_answered
from shardtune.data.dialogue.formats.columns import read_renames
from shardtune.data.dialogue.questions import read_questions
from shardtune.data.dialogue.render.parsing import Reply
from shardtune.data.dialogue.render.prompting import PROMPTING, Prompting
from shardtune.data.dialogue.render.rendering import Renderer
from shardtune.data.dialogue.render.template import ChatTemplate
from shardtune.data.io.files import named, record_files
from shardtune.data.io.records import kind_of
from shardtune.data.storage.atomic import replacing
from shardtune.trainers.lm.trained import TrainedModel
from shardtune.trainers.resolve import as_trained
from shardtune.trainers.tracking.scores import SCORES

log = logging.getLogger(__name__)

_FIELDS = {"words": "continuations", "reasoning": "continuation_reasoning", "calls": "continuation_tool_calls"}
_KINDS = {".json": "json", ".jsonl": "json", ".csv": "csv", ".tsv": "csv", ".parquet": "parquet"}
_OF_A_MODEL = ("config.json", "adapter_config.json", "generation_config.json", "chat_template.jinja", PROMPTING)
_OF_A_RUN = ("config.json", "state.json", "metrics.jsonl", "generations.jsonl", SCORES)


class Exam:
    def __init__(self, asked: GenerateSettings) -> None:
        self.files, history_files = record_files(asked.data), record_files(asked.history_data)
        self.outputs = _outputs(asked, self.files)
        self.model = model = TrainedModel(asked.model, asked.revision, asked.trust_remote_code)
        _check_outputs(self.outputs, inputs=[*self.files, *history_files, *_own_files(model.folder)])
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
        with replacing(output) as draft, open_output(draft, output) as file:
            print("[" + ",\n".join(lines) + "]" if ".json" in output.suffixes else "\n".join(lines), file=file)
        return self.facts()

    def write_replies(self, replies: Sequence[Sequence[Reply]]) -> None:
        added = {
            question.anchor: {field: [getattr(reply, piece) for reply in of_item] for piece, field in _FIELDS.items()}
            for question, of_item in zip(self.questions, replies, strict=True)
        }
        renames = read_renames(self.settings.columns)
        with ExitStack() as drafts:  # none appears before all are whole
            for source, output in zip(self.files, self.outputs, strict=True):
                write_answered(source, renames, added, drafts.enter_context(replacing(output)), output)

    def _warn(self, has_history: bool) -> None:
        for note in self.settings.history_notes():
            log.warning(note)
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


def _outputs(settings: GenerateSettings, files: Sequence[Path]) -> list[Path]:
    """Several files keep their names, in a folder."""
    output = settings.output
    if settings.prompts_only:
        return [output]
    if len(files) == 1:
        named_for = next((_KINDS[suffix] for suffix in output.suffixes if suffix in _KINDS), None)
        if named_for not in (None, kind := kind_of(files[0])) and ".txt" not in files[0].suffixes:
            log.warning("%s will be %s, as %s is, whatever its name says.", output, kind.upper(), files[0].name)
        return [output]
    if output.is_file() or output.suffix in {file.suffix for file in files} - {""}:
        raise UserError(f"--data is {len(files):,} files, so --output must name a folder for their copies.")
    root = os.path.commonpath([file.parent for file in files])
    return [output / file.relative_to(root) for file in files]


def _own_files(model: Path) -> Iterator[Path]:
    """Those of a model, and of its run."""
    yield from (model / name for name in _OF_A_MODEL)
    yield from (file for pattern in ("*.safetensors", "*token*") for file in model.glob(pattern))
    yield from (model.parent / name for name in _OF_A_RUN if model.name == "model")


def _check_outputs(outputs: Sequence[Path], inputs: Sequence[Path]) -> None:
    taken = {(stat.st_dev, stat.st_ino) for stat in map(Path.stat, filter(os.path.exists, inputs))}
    for output in filter(os.path.exists, outputs):
        if not output.is_file():
            raise UserError(f"--output {output} is {'a folder' if output.is_dir() else 'no plain file'}. Name a file.")
        if (output.stat().st_dev, output.stat().st_ino) in taken:
            raise UserError(f"--output {output} is an input, which would be overwritten. Name another file.")
    for folder in dict.fromkeys(output.parent for output in outputs):
        try:
            TemporaryFile(dir=next(filter(os.path.exists, [folder, *folder.parents]))).close()
        except OSError as error:
            raise UserError(f"Cannot write --output in {folder}: {error.strerror}.") from error
