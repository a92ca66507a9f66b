"""A model, the prompts of a test file, and the place for its replies. Mistakes end here, before weights load."""

import logging
import os
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from pathlib import Path
from tempfile import TemporaryFile
from typing import Any

from shardtune.configs.commands import GenerateSettings, SamplingSettings
from shardtune.configs.errors import UserError
from shardtune.configs.hub import VAL_SPLITS, HubData, was_saved_to_disk
from shardtune.configs.train import DialogueDataSettings
from shardtune.data.dialogue.completions import write_completions, write_json_records
from shardtune.data.dialogue.formats.columns import read_renames
from shardtune.data.dialogue.items import Anchor
from shardtune.data.dialogue.questions import read_questions
from shardtune.data.dialogue.render.parsing import Reply
from shardtune.data.dialogue.render.prompting import Prompting
from shardtune.data.dialogue.render.rendering import Renderer
from shardtune.data.dialogue.render.template import ChatTemplate
from shardtune.data.hub.local_copy import LocalCopy, Use
from shardtune.data.io.files import named, record_files, without
from shardtune.data.io.records import kind_of
from shardtune.data.pictures.processor import Processor
from shardtune.data.storage.outputs import check_output, writing_output
from shardtune.trainers.checkpoints.serving import UsedModel, model_to_use
from shardtune.trainers.lm.adapter_folder import base_of
from shardtune.trainers.lm.pretrained import load_processor, takes_pictures
from shardtune.trainers.lm.trained import TrainedModel
from shardtune.trainers.replies.rewards import Rewards
from shardtune.trainers.resolve import as_trained, quantised_as_trained
from shardtune.trainers.results.inputs import files_named_by, kept_by_run, places_named_by

log = logging.getLogger(__name__)

_KINDS = {".json": "json", ".jsonl": "json", ".csv": "csv", ".tsv": "csv", ".parquet": "parquet"}
_OF_A_MODEL = (
    *("*config.json", "*.safetensors*", "*model*.bin"),
    *("*.jinja", "prompting.json", "persons.json", "tokenizer*"),
)
_FIELDS = {"words": "continuations", "reasoning": "continuation_reasoning", "calls": "continuation_tool_calls"}
_BY_TURN = "continuations_by_turn"


class GenerationPlan:
    def __init__(self, asked: GenerateSettings) -> None:
        self.files = [file for path in asked.data for file in _files_of(path, ("test", *VAL_SPLITS), asked)]
        pasts = (_files_of(path, (), asked) for path in asked.history_data)
        history_files = [file for files in pasts for file in without(files, self.files) or files]
        self.used = model_to_use(asked.model, asked.cache_dir, asked.trust_remote_code)
        self.outputs = _outputs_of(asked, self.files)
        _check_outputs(self.outputs, asked, self.used)
        self.model = model = TrainedModel(self.used.name, asked.revision, asked.trust_remote_code, asked.cache_dir)
        asked = quantised_as_trained(asked, model)
        self.settings = settings = as_trained(asked, model.prompting) if model.prompting else asked
        reading = DialogueDataSettings.parse(
            settings.model_dump(include=DialogueDataSettings.model_fields.keys() - SamplingSettings.model_fields.keys())
        )
        max_prompt = min(
            settings.max_length - 1, model.positions - min(settings.max_new_tokens, max(model.positions // 4, 1))
        )

        def renderer(processor: Processor | None = None) -> Renderer:
            in_data = model.prompting.special_tokens if model.prompting else ()
            self.template = ChatTemplate.chosen(model.tokenizer, settings, in_data, processor)
            return Renderer(self.template, Prompting.of(reading))

        for_pictures = (lambda: renderer(self._processor())) if takes_pictures(model.config) else None
        self.history = history_files if settings.ablation.use_history else []
        self.questions, self.counts = read_questions(
            reading, self.files, self.history, renderer(), max_prompt, for_pictures
        )
        self.pictures = self.template.encoder.pictures
        self._check_pictures()
        if not self.questions:
            raise UserError(f"There is no item to answer in {named(self.files)}. {self.counts.first_fault}".strip())
        if self.counts.first_fault:
            log.info("Bad records are left as they are. The first: %s", self.counts.first_fault)
        self._check_history()
        self.rewards = Rewards(settings, self.questions)

    def facts(self) -> dict[str, Any]:
        counts = {"dropped": self.counts.dropped, "truncated": self.counts.truncated}
        return {"output": str(self.settings.output), "step": self.used.step, "items": len(self.questions), **counts}

    def write_prompts(self) -> dict[str, Any]:
        """Under the names that vLLM takes."""
        tokenizer, output = self.model.tokenizer, self.settings.output
        records = (
            {
                "prompt": tokenizer.decode(question.ids.tolist(), clean_up_tokenization_spaces=False),
                "prompt_token_ids": question.ids.tolist(),
                "stop_token_ids": self.template.stop_ids,
                "place": ", ".join(filter(None, question.anchor)),
                **({} if self.settings.extractor == "continuation" else {"reply": question.number}),
            }
            for question in self.questions
        )
        with writing_output(output) as staged:
            write_json_records(records, staged, output)
        return self.facts()

    def write_replies(self, replies: Sequence[Sequence[Reply]]) -> None:
        """The usual fields have an item's last replies. Where earlier ones are asked for, a list has them all."""
        added: dict[Anchor, dict[str, list[Any]]] = {}
        for question, of_item in zip(self.questions, replies, strict=True):
            fields = {field: [getattr(reply, piece) for reply in of_item] for piece, field in _FIELDS.items()}
            by_turn = added[question.anchor][_BY_TURN] if question.anchor in added else []
            if self.settings.extractor != "continuation":
                by_turn.append({"reply": question.number, **fields})
            added[question.anchor] = {**fields, _BY_TURN: by_turn}
        _check_outputs(self.outputs, self.settings, self.used)  # hours may have passed
        renames = read_renames(self.settings.columns, self.settings.ignore_fields, self.settings.reader)
        with ExitStack() as all_staged:  # none appears before all are whole
            for source, output in zip(self.files, self.outputs, strict=True):
                write_completions(source, renames, added, all_staged.enter_context(writing_output(output)), output)

    def _processor(self) -> Processor:
        model = self.model
        base = base_of(model.name) or model.name
        return load_processor(model.name, base, model.config, self.settings.processor_kwargs, model.trust_remote_code)

    def _check_pictures(self) -> None:
        if not (pictures := self.pictures):
            return
        if self.settings.prompts_only and any(question.ids.min() < 0 for question in self.questions):
            raise UserError("--prompts_only writes token ids, which cannot hold the data's pictures. Leave it out.")
        for output in filter(Path.exists, self.outputs):
            check_output(output, [Path(pictures.name(number)) for number in range(len(pictures))], overwrite=True)

    def _check_history(self) -> None:
        """Without the history that a model was trained to rely on, its scores would be too low."""
        settings = self.settings
        if not (settings.ablation.use_history and settings.max_history and settings.history_strategy != "none"):
            if settings.history_data:
                log.info("--history_data is not needed, as the model's prompts show no history.")
        elif not self.counts.samples_with_history:
            trained_on = " ".join(state.settings["data"]) if (state := self.used.state) else "the training file"
            cause = f"no person has an earlier answer in {named(self.history)}" if self.history else "none is given"
            raise UserError(
                f"The model's prompts show history, but {cause}. Name the persons' earlier answers as --history_data, "
                f"such as {trained_on}, or answer without any by --max_history 0."
            )
        for note in settings.history_notes():
            log.warning(note)


def _files_of(path: Path, splits: Sequence[str], asked: GenerateSettings) -> list[Path]:
    """Of a folder that `datasets` saved, the first of `splits` that it has, or else train."""
    if not was_saved_to_disk(path) or not (data := HubData.named_by(Path(f"hf:{path}"))):
        return record_files([path])
    copy = LocalCopy(data, None, asked.cache_dir, Use(tuple(asked.ignore_fields), is_dialogue=True))
    log.info("Data set: %s, split %s", path, split := copy.chosen([*splits, "train"]))
    return copy.files(split)


def _outputs_of(settings: GenerateSettings, files: Sequence[Path]) -> list[Path]:
    """Several files keep their names, in a folder."""
    output = settings.output
    if settings.prompts_only:
        return [output]
    if len(files) == 1:
        named_for = next((_KINDS[suffix] for suffix in reversed(output.suffixes) if suffix in _KINDS), None)
        kind = "json" if settings.reader else kind_of(files[0])
        if named_for not in (None, kind) and ".txt" not in files[0].suffixes:
            held = "the records that --reader returns" if settings.reader else f"a copy of {files[0].name}"
            raise UserError(f"The output holds {held}, so it is {kind.upper()}. Give --output that ending.")
        return [output]
    if output.is_file() or output.suffix in {file.suffix for file in files} - {""}:
        raise UserError(f"--data is {len(files):,} files, so --output must name a folder for their copies.")
    root = os.path.commonpath([file.parent for file in files])
    copies = [output / file.relative_to(root) for file in files]
    return [Path(f"{copy}.jsonl") if settings.reader else copy for copy in copies]


def _check_outputs(outputs: Sequence[Path], settings: GenerateSettings, used: UsedModel) -> None:
    """No output replaces an input, the model's training data, a file of its run, or one of the user's."""
    named = [settings.model_dump(mode="json"), state.settings if (state := used.state) else {}]
    own = [*_files_of_model(Path(used.name)), *(kept_by_run(used.run) if used.run else ())]
    inputs = [*own, *files_named_by(*named)] if any(map(os.path.exists, outputs)) else []
    reserved, sources = set(map(_real, own)), list(places_named_by(*named))
    for output in outputs:
        check_output(output, inputs, settings.overwrite)
        if (place := _real(output)) in reserved:
            raise UserError(f"{output} is a name that the run keeps for itself. Name another --output.")
        if not (used.run and place.is_relative_to(_real(used.run))):
            for source in sources:
                if not source.is_file() and (place.is_relative_to(_real(source)) or output.match(str(source))):
                    raise UserError(f"{output} would be read as part of the data in {source}. Name another --output.")
    for folder in {_real(output).parent for output in outputs}:
        try:
            TemporaryFile(dir=next(filter(os.path.exists, [folder, *folder.parents]))).close()
        except OSError as error:
            raise UserError(f"Cannot write --output in {folder}: {error.strerror}.") from error


def _files_of_model(folder: Path) -> Iterator[Path]:
    return (file for pattern in _OF_A_MODEL for file in folder.glob(pattern))


def _real(path: Path) -> Path:
    return Path(os.path.realpath(path))
