"""Runs an exported feature model over new rows, a batch at a time."""

import csv
import logging
import math
import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from itertools import chain
from pathlib import Path
from typing import IO, Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from shardtune.configs.errors import UserError
from shardtune.configs.features import PredictSettings
from shardtune.data.features.arrays import Source
from shardtune.data.features.conversion import Conversion
from shardtune.data.features.shards import FEATURES, ShardSet, differing_columns, holds_shards
from shardtune.data.features.sources import file_of, named_paths, open_for_predicting
from shardtune.data.features.survey import Target
from shardtune.data.features.table import Table
from shardtune.data.io.progress import progress
from shardtune.data.storage.atomic import replacing
from shardtune.data.storage.rows import Rows
from shardtune.data.storage.stored_array import write_npy_header
from shardtune.trainers.features.model import FeatureModel, ModelConfig

log = logging.getLogger(__name__)


def write_predictions(settings: PredictSettings) -> int:
    """Write a prediction for each row, in the rows' order. Returns their count."""
    as_array = settings.output is not None and settings.output.suffix.lower() == ".npy"
    if settings.output and not as_array and settings.output.suffix.lower() != ".csv":
        raise UserError(f"--output {settings.output} must end in .csv or .npy.")
    model = FeatureModel.load(settings.model)
    config, target = model.config, model.config.target
    if target.objective == "mask" and not as_array:
        raise UserError("This model predicts masks, which need --output FILE.npy.")
    if target.objective == "regression" and settings.probabilities:
        raise UserError("This model predicts values, so there are no --probabilities.")

    sources = _open(settings, config)
    rows, keys = len(next(iter(sources.values()))), next((it.keys for it in sources.values() if it.keys), None)
    outputs = _outputs(model, sources, settings)
    with _output_file(settings.output, as_array) as file:
        if as_array:
            _write_array(file, rows, (_as_array(each, target, settings.probabilities) for each in outputs))
        else:
            _write_table(file, outputs, target, keys, settings.probabilities)
    if as_array and keys and settings.output:
        with _output_file(settings.output.with_suffix(".keys.txt"), is_binary=False) as file:
            file.writelines(f"{key}\n" for key in keys)
    return rows


def _open(settings: PredictSettings, config: ModelConfig) -> dict[str, Source]:
    paths = named_paths(settings.features)
    if settings.output and settings.output.resolve() in (file_of(path)[0].resolve() for path in paths.values()):
        raise UserError(f"--output {settings.output} is one of the inputs. Choose another file.")
    if FEATURES in paths and holds_shards(paths[FEATURES]):
        shards = ShardSet.open(paths[FEATURES])
        if shards.manifest and shards.manifest.shuffled:
            log.warning("%s is shuffled, so the predictions are not in the order of its source.", shards.folder)
        sources = {name: _of_shards(shards, rows) for name, rows in shards.inputs.items()}
        _check_names(sources, config)
        for name, wanted in config.inputs.items():
            if pair := differing_columns(wanted.columns, shards.columns(name)):
                raise UserError(f"--data has the column {pair[1]} where --model takes {pair[0]}. Give it that order.")
    else:
        paths = dict.fromkeys(config.inputs, paths[FEATURES]) if [*paths] == [FEATURES] * len(config.inputs) else paths
        _check_names(paths, config)
        # What training left out is left out here, but a file of new rows need not have those columns.
        key = {"key_column": settings.key_column or config.key_column} if len(paths) > 1 else {}
        sources = open_for_predicting(paths, settings.model_copy(update=key), partial(_columns, config))
    for name, source in sources.items():
        if source.shape[1:] != (expected := config.inputs[name].shape):
            raise UserError(
                f"The rows of {source.origin} have the shape {source.shape[1:]}, but the model takes {expected}."
            )
    return sources


def _check_names(given: Iterable[str], config: ModelConfig) -> None:
    if set(given) != set(config.inputs):
        raise UserError(
            f"The model takes --data {' '.join(f'{name}=PATH' for name in config.inputs)}, not {', '.join(given)}."
        )


def _of_shards(shards: ShardSet, rows: Rows) -> Source:
    def chunks(size: int) -> Iterator[NDArray[Any]]:
        return (rows.read(start, start + size).copy() for start in range(0, len(rows), size))

    return Source(str(shards.folder), rows.dtype, rows.shape, chunks)


def _columns(config: ModelConfig, name: str, table: Table) -> list[int]:
    """Columns go by name where both files have a header, else by position without those that training left out."""
    wanted = config.inputs[name]
    if wanted.columns and table.names:
        return [table.position(column, "The model needs the column") for column in wanted.columns]
    columns = table.other_columns([table.position(column, "--label_column") for column in table.settings.label_column])
    if len(columns) > math.prod(wanted.shape) and not table.settings.label_column:
        left_out = {table.find(it) for it in (*config.label_column, *config.ignore_columns, config.key_column) if it}
        if len(kept := [at for at in columns if at not in left_out]) == math.prod(wanted.shape):
            return kept
    if len(columns) != math.prod(wanted.shape):
        raise UserError(
            f"{table.path} has {len(columns)} columns of features, but the model takes the shape {wanted.shape}. "
            "--label_column and --ignore_columns leave columns out."
        )
    return columns


def _outputs(model: FeatureModel, sources: dict[str, Source], settings: PredictSettings) -> Iterator[Tensor]:
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    model.to(device)
    fill = model.config.fill if settings.fill is None else settings.fill
    conversions = {name: Conversion(source, keep_dtype=True, fill=fill) for name, source in sources.items()}
    batches = zip(*(source.chunks(settings.batch_size) for source in sources.values()), strict=True)
    with progress("predicting", "row", len(next(iter(sources.values())))) as bar:
        for number, chunks in enumerate(batches):
            inputs = {
                name: torch.as_tensor(conversion.apply(chunk, number * settings.batch_size), device=device)
                for (name, conversion), chunk in zip(conversions.items(), chunks, strict=True)
            }
            with torch.no_grad():
                outputs = model(**inputs).cpu()
            if not outputs.isfinite().all():
                row = number * settings.batch_size + int(outputs.isfinite().logical_not().nonzero()[0, 0])
                raise UserError(
                    f"The model's output for row {row} (counting from 0) of {' '.join(settings.features)} is not "
                    "finite. If the row has missing values, NaN or infinity, --fill NUMBER replaces them."
                )
            yield outputs
            bar.update(len(outputs))
    for note in filter(None, (conversion.note() for conversion in conversions.values())):
        log.warning(note)


def _as_array(outputs: Tensor, target: Target, probabilities: bool = False) -> NDArray[Any]:
    """Classes come as the labels that were trained on, text too."""
    if target.objective == "regression" or probabilities:
        return (outputs.softmax(1) if probabilities else outputs).numpy()
    labels = np.array(target.values if target.classes == list(map(str, target.values)) else target.classes)
    if target.objective == "mask":
        labels = labels.astype(np.result_type(*map(np.min_scalar_type, labels[[0, -1]])))
    return np.asarray(labels[outputs.argmax(1).numpy()])


def _write_array(file: IO[bytes], rows: int, parts: Iterator[NDArray[Any]]) -> None:
    first = next(parts)
    write_npy_header(file, first.dtype, (rows, *first.shape[1:]))
    for part in chain([first], parts):
        file.write(part.tobytes())


def _write_table(
    file: IO[str], outputs: Iterator[Tensor], target: Target, keys: list[str] | None, probabilities: bool
) -> None:
    width, done = math.prod(target.shape), 0
    names = ["prediction"] if width == 1 else [f"prediction_{index}" for index in range(width)]
    writer = csv.writer(file, lineterminator="\n")
    for part in outputs:
        if not done:
            writer.writerow(["key"] * bool(keys) + names + [f"p_{name}" for name in target.classes if probabilities])
        blocks = [np.array(keys[done : done + len(part)])] if keys else []
        blocks += [_as_array(part, target), *([_as_array(part, target, True)] if probabilities else [])]
        writer.writerows(np.hstack([block.reshape(len(part), -1).astype(str) for block in blocks]).tolist())
        done += len(part)


@contextmanager
def _output_file(path: Path | None, is_binary: bool) -> Iterator[IO[Any]]:
    """The file appears only when it is whole."""
    if path is None:
        yield sys.stdout
        return
    with replacing(path) as draft, draft.open("wb") if is_binary else draft.open("w", encoding="utf-8") as file:
        yield file
