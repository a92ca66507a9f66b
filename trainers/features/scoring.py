"""The loss of a feature model, and the metrics that validation reports."""

from collections.abc import Mapping
from typing import Self

import torch
import torch.distributed as dist
from torch import Tensor, nn

from shardtune.configs.errors import UserError
from shardtune.data.features.shards import LABELS
from shardtune.data.features.survey import Target
from shardtune.trainers.features.model import FeatureModel
from shardtune.trainers.features.networks import BUILT_IN


class Anchored(FeatureModel):
    """A model that ZeRO can train whatever its code does. Both means rely on autograd running the oldest steps last.

    ZeRO-3 reduces the gradients of a module that it gathers whole when those of the module's inputs arrive. Rows have
    none, so a zero stands in as an input. ZeRO-2 needs all ranks to give the same gradients in the same order, also
    where they skip different layers, so each weight of a user's network adds an empty sum.
    """

    def forward(self, *anchor: Tensor, **inputs: Tensor) -> Tensor:
        touched = self.parameters() if self.training and self.config.model not in BUILT_IN else ()
        zero = sum((weights.reshape(-1)[:0].sum() for weights in touched), sum(anchor))
        return super().forward(**inputs) + zero


class Scored(nn.Module):
    """Sums over a micro-batch. A row's loss is the mean over its label's values, so all rows weigh the same."""

    class_values: Tensor

    def __init__(self, model: Anchored) -> None:
        super().__init__()
        self.model, self.target = model, model.config.target
        self.register_buffer("class_values", torch.tensor(self.target.values, dtype=torch.int64), persistent=False)

    def forward(self, labels: Tensor, real_rows: Tensor, **inputs: Tensor) -> dict[str, Tensor]:
        anchor = torch.zeros((), device=labels.device, requires_grad=True)
        outputs, labels = self.model(anchor, **inputs), labels.reshape(len(labels), -1)
        is_regression = self.target.objective == "regression"
        outputs = outputs.reshape(len(labels), *(() if is_regression else outputs.shape[1:2]), -1)
        if outputs.shape[-1] != labels.shape[-1]:
            raise UserError(
                f"--model {self.model.config.model} gives {outputs.shape[-1]:,} outputs for a row whose label has "
                f"{labels.shape[-1]:,} values. It must return the shape {self.target.output_shape} for each row."
            )
        return (self._regression if is_regression else self._classes)(outputs, labels, real_rows)

    def _regression(self, outputs: Tensor, labels: Tensor, real_rows: Tensor) -> dict[str, Tensor]:
        errors = (outputs - labels.to(outputs.dtype)) * real_rows[:, None]
        scaling = self.model.scaled.get(LABELS)
        scaled = errors.view(-1, *self.target.shape) / scaling.spread if scaling else errors
        terms = {"loss": scaled.float().square()}
        if not self.training:
            terms |= {"squared": errors.square(), "absolute": errors.abs()}
        return {name: term.sum() / errors.shape[1] for name, term in terms.items()}

    def _classes(self, logits: Tensor, labels: Tensor, real_rows: Tensor) -> dict[str, Tensor]:
        actual = torch.bucketize(labels.long().contiguous(), self.class_values)
        sums = {"loss": (nn.functional.cross_entropy(logits, actual, reduction="none").mean(1) * real_rows).sum()}
        if not self.training:
            actual, predicted = actual[real_rows].flatten(), logits.argmax(1)[real_rows].flatten()
            tallies = {"actual": actual, "predicted": predicted, "hits": actual[actual == predicted]}
            sums |= {name: classes.bincount(minlength=len(self.class_values)) for name, classes in tallies.items()}
        return sums

    def train(self, mode: bool = True) -> Self:
        """Each rank keeps batch-norm statistics of its own. All evaluate with the main rank's, which are exported."""
        if self.training and not mode and dist.is_initialized():
            for buffer in self.model.network.buffers():
                shared = buffer.contiguous()
                dist.broadcast(shared, src=0)
                if shared is not buffer and 0 not in buffer.stride():
                    buffer.copy_(shared)
        return super().train(mode)


def scores(target: Target, sums: Mapping[str, Tensor], rows: float) -> dict[str, float]:
    """Means over classes leave out those that neither occur nor are predicted."""
    metrics = {"loss": sums["loss"].item() / rows}
    if target.objective == "regression":
        return metrics | {"rmse": (sums["squared"].item() / rows) ** 0.5, "mae": sums["absolute"].item() / rows}
    hits, both = sums["hits"], sums["actual"] + sums["predicted"]
    metrics["accuracy"] = (hits.sum() / sums["actual"].sum()).item()
    if target.objective == "classes":
        return metrics | {"macro_f1": (2 * hits / both).nanmean().item()}
    foreground = torch.tensor([value != 0 for value in target.values], device=hits.device)
    return metrics | {"iou": (hits / (both - hits))[foreground].nanmean().nan_to_num(1.0).item()}
