"""Objectives: from the losses of a micro-batch's target tokens to its sums.

The sum named "loss" is trained on. Every sum is added up over the step's micro-batches and ranks, divided by
`RankBatches.supervised`, and logged under its name. An objective also gets the batch's arrays that the model does not
take, by name. Samples that it needs together are a group in a `Forest`.
"""

from collections.abc import Callable

from torch import Tensor

TokenLosses = Callable[..., Tensor]
"""Takes a weight for each target token, or none. Gives the weighted losses, already summed where gradients are wanted,
since logits are not kept. So a loss that is not linear in them calls it twice: without gradients to find the weights,
and then with those."""

Objective = Callable[..., dict[str, Tensor]]


def supervised(losses: TokenLosses) -> dict[str, Tensor]:
    return {"loss": losses().sum()}
