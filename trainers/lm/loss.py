"""The head and the cross-entropy as one operation, so that logits exist for one chunk of tokens at a time.

Shapes are in the names: M loss terms, H hidden size, V vocabulary.
"""

from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from transformers import PreTrainedConfig

LOGITS_AT_ONCE = 2**27
"""512 MiB in fp32."""

_ALIGNMENT = 64
"""Tensor cores want a multiple of this. GPT-2's 50,257 is padded, here alone."""


def cross_entropies(
    hidden_MH: Tensor, labels_M: Tensor, weight_VH: Tensor, bias_V: Tensor | None, scale: float, cap: float | None
) -> Tensor:
    logits_MV = F.linear(hidden_MH, weight_VH, bias_V).float()
    if scale != 1:
        logits_MV = logits_MV * scale
    if cap:
        logits_MV = cap * torch.tanh(logits_MV / cap)
    return F.cross_entropy(logits_MV, labels_M, reduction="none")


@dataclass
class HeadLoss:
    scale: float
    cap: float | None
    in_training: Any = cross_entropies
    """That function, or a compiled form of it."""

    @classmethod
    def of(cls, config: PreTrainedConfig) -> "HeadLoss":
        scale = (getattr(config, "logit_scale", None) or 1) / (getattr(config, "logits_scaling", None) or 1)
        return cls(scale, getattr(config, "final_logit_softcapping", None))

    def __call__(self, hidden_MH: Tensor, labels_M: Tensor, weight_VH: Tensor, bias_V: Tensor | None) -> Tensor:
        """Each term's loss, or where gradients are wanted their sum. With no terms the head's gradient is zero."""
        if (padding := -len(weight_VH) % _ALIGNMENT) and not self.cap:
            bias_V = weight_VH.new_zeros(len(weight_VH)) if bias_V is None else bias_V
            weight_VH, bias_V = F.pad(weight_VH, (0, 0, 0, padding)), F.pad(bias_V, (0, padding), value=-torch.inf)
        rows = max(1, LOGITS_AT_ONCE // len(weight_VH))
        if torch.is_grad_enabled():
            total: Tensor = _Summed.apply(hidden_MH, weight_VH, bias_V, labels_M, rows, self)  # type: ignore[no-untyped-call]
            return total
        chunks = zip(hidden_MH.split(rows), labels_M.split(rows), strict=True)
        return torch.cat([cross_entropies(*chunk, weight_VH, bias_V, self.scale, self.cap) for chunk in chunks])


class _Summed(torch.autograd.Function):
    """Takes each chunk's gradients while its logits are at hand, so they are neither kept nor computed twice.
    The backward pass only scales them."""

    @staticmethod
    def forward(
        ctx: Any, hidden_MH: Tensor, weight_VH: Tensor, bias_V: Tensor | None, labels_M: Tensor, rows: int, of: HeadLoss
    ) -> Tensor:
        weight_VH = weight_VH.detach().requires_grad_(ctx.needs_input_grad[1])
        bias_V = None if bias_V is None else bias_V.detach().requires_grad_(ctx.needs_input_grad[2])
        total, chunks = torch.zeros((), device=hidden_MH.device), []
        for hidden, labels in zip(hidden_MH.split(rows), labels_M.split(rows), strict=True):
            chunks.append(hidden.detach().requires_grad_())
            losses = of.in_training if len(labels) > 1 else cross_entropies  # sizes 0 and 1 would each recompile
            with torch.enable_grad():
                loss = losses(chunks[-1], labels, weight_VH, bias_V, of.scale, of.cap).sum()
            loss.backward()
            total += loss.detach()
        of_hidden = torch.cat([chunk.grad for chunk in chunks if chunk.grad is not None])
        ctx.save_for_backward(of_hidden, weight_VH.grad, None if bias_V is None else bias_V.grad)
        return total

    @staticmethod
    def backward(ctx: Any, *factor: Tensor) -> tuple[Tensor | None, ...]:
        return *(None if gradient is None else gradient * factor[0] for gradient in ctx.saved_tensors), None, None, None
