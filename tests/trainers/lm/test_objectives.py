"""An objective that the loop has never heard of trains as plain PyTorch does, and its sums reach the log."""

import pytest
import torch

from tests.support.reference import assert_follows
from tests.support.same_update import plain_curve, run


def focal(each):
    return each * (1 - (-each).exp()) ** 2


def focal_objective(losses):
    with torch.no_grad():
        each = losses()
    total = focal(each.requires_grad_()).sum()
    weighted = losses(*torch.autograd.grad(total, each))
    return {"loss": total.detach() + (weighted - weighted.detach()), "twice": 2 * total}


def use_focal_objective():
    from shardtune.trainers.tasks import language

    language.supervised = focal_objective


def plain_focal_loss(model, sample):
    prompt, target = sample
    log_odds = model(torch.tensor([prompt + target])).logits[0, len(prompt) - 1 : -1].log_softmax(-1)
    return focal(-log_odds[range(len(target)), target]).sum(), len(target)


@pytest.mark.multiprocess
def test_a_loss_that_is_not_linear_in_the_tokens_losses(models):
    finished = run(models("qwen3"), 2, 3, use_focal_objective)
    assert_follows(finished, plain_curve(models("qwen3"), plain_focal_loss))
    assert finished.column("train/twice") == pytest.approx([2 * loss for loss in finished.column("train/loss")])
