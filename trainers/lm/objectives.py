"""Objectives: from the losses of a micro-batch's target tokens to its sums.

The sum named "loss" is trained on. Every sum is added up over the step's micro-batches and ranks, divided by
`RankBatches.supervised`, and logged under its name. An objective also gets the batch's arrays that the model does not
take, by name. Samples that it needs together are a group in a `Forest`.

Shapes are in the names: M target tokens, S samples, P pairs, K sources.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from shardtune.configs.objective import DpoSettings

TokenLosses = Callable[..., Tensor]
"""Takes a weight for each target token, or none. Gives the weighted losses, already summed where gradients are wanted,
since logits are not kept. So a loss that is not linear in them calls it twice: without gradients to find the weights,
and then with those."""

Objective = Callable[..., dict[str, Tensor]]

BY_SOURCE = "by_source"
"""In validation, two rows with a column for each source: its summed loss, and what that is divided by."""


def supervised(losses: TokenLosses, weights: Tensor | None = None, sources: Tensor | None = None) -> dict[str, Tensor]:
    """`sources` has a row for each target token, which marks its source. Only validation gives it."""
    losses_M = losses() if weights is None else losses(weights)
    if sources is None:
        return {"loss": losses_M.sum()}
    return {"loss": losses_M.sum(), BY_SOURCE: _by_source(losses_M, weights, sources)}


@dataclass(frozen=True)
class Dpo:
    """Samples come in pairs, the chosen side first. `sample_of` has the sample of each target token."""

    settings: DpoSettings

    def __call__(
        self,
        losses: TokenLosses,
        sample_of: Tensor,
        reference: Tensor,
        weights: Tensor,
        sources: Tensor | None = None,
    ) -> dict[str, Tensor]:
        """`reference` has each sample's log-probability under the starting model, and `weights` each pair's weight."""
        with torch.no_grad():
            logps_S = log_probabilities(losses, sample_of, len(reference))
        is_training = torch.is_grad_enabled()
        logps_P2 = logps_S.requires_grad_(is_training).view(-1, 2)
        rewards_P2 = self.settings.dpo_beta * (logps_P2 - reference.view(-1, 2))
        lengths_P2 = torch.zeros_like(logps_S).index_add(0, sample_of, torch.ones_like(sample_of, dtype=logps_S.dtype))
        losses_P = weights * self._pair_losses(rewards_P2, logps_P2, lengths_P2.view(-1, 2))

        loss = losses_P.sum().float()
        if is_training:  # the tokens' losses, weighted so that their sum has this loss's gradient
            [by_logp_S] = torch.autograd.grad(loss, logps_S)
            weighted = losses(-by_logp_S.float()[sample_of]).sum()
            loss = loss.detach() + (weighted - weighted.detach())
        (chosen, rejected), (of_chosen, of_rejected) = rewards_P2.detach().T, logps_P2.detach().T
        metrics = {
            "rewards/chosen": chosen,
            "rewards/rejected": rejected,
            "rewards/margin": chosen - rejected,
            "rewards/accuracy": chosen > rejected,
            "logps/chosen": of_chosen,
            "logps/rejected": of_rejected,
        }
        sums = {"loss": loss} | {name: (weights * values).sum() for name, values in metrics.items()}
        return sums if sources is None else sums | {BY_SOURCE: _by_source(losses_P, weights, sources)}

    def _pair_losses(self, rewards_P2: Tensor, logps_P2: Tensor, lengths_P2: Tensor) -> Tensor:
        settings = self.settings
        chosen, rejected = (rewards_P2 / lengths_P2 if settings.dpo_loss == "sigmoid_norm" else rewards_P2).T

        def loss(better: Tensor, worse: Tensor) -> Tensor:
            return (
                (-better).sigmoid() + worse.sigmoid() if settings.dpo_loss == "apo_zero" else F.softplus(worse - better)
            )

        smoothed = torch.lerp(loss(chosen, rejected), loss(rejected, chosen), settings.dpo_label_smoothing)
        return smoothed - settings.dpo_sft_weight * logps_P2[:, 0] / lengths_P2[:, 0]


def log_probabilities(losses: TokenLosses, sample_of: Tensor, samples: int) -> Tensor:
    """Of each sample's target. Rewards are small differences of these, so they are summed in double precision."""
    losses_M = losses().double()
    return losses_M.new_zeros(samples).index_add(0, sample_of, -losses_M)


def losses_by_source(sums: Mapping[str, Tensor], names: Sequence[str]) -> dict[str, float]:
    """A source with nothing to validate on has none."""
    columns = zip(names, *sums[BY_SOURCE].tolist(), strict=True) if BY_SOURCE in sums else ()
    return {f"loss/{name}": loss / count for name, loss, count in columns if count}


def _by_source(losses: Tensor, weights: Tensor | None, sources: Tensor) -> Tensor:
    counted = torch.ones_like(losses) if weights is None else weights
    return torch.stack([losses.double(), counted.double()]) @ sources.double()
