"""A causal language model together with its loss, as the one module that DeepSpeed sees.

Shapes are in the names: B rows, T tokens in a row, M loss terms, H hidden size, V vocabulary.
"""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from shardtune.trainers.distributed.sequence_group import SequenceGroup
from shardtune.trainers.distributed.weights import decoder_layers
from shardtune.trainers.lm.balance import Balance, routed_blocks
from shardtune.trainers.lm.loss import ChunkedHead, HeadLoss
from shardtune.trainers.lm.source import SourceFiles
from shardtune.trainers.lm.trees.attention import TREE_ATTENTION, DenseTree, Tree, set_text_attention
from shardtune.trainers.lm.trees.last_mlp import LastMlp
from shardtune.trainers.lm.trees.mixers import Mixers
from shardtune.trainers.lm.trees.stretch import LongRope, SharedHead, SharedTree, Stretch
from shardtune.trainers.lm.vision import PICTURE, Vision
from shardtune.trainers.objectives.base import Loss, Targets, sft
from shardtune.trainers.objectives.head import Head, WholeLogits


class LanguageModel(nn.Module):
    def __init__(
        self,
        lm: PreTrainedModel,
        objective: Loss = sft,
        *,
        router_loss: float = 0.0,
        per_choice: bool = False,
        group: SequenceGroup | None = None,
    ) -> None:
        import deepspeed  # slow to import, and not needed for a plan

        super().__init__()
        self.lm, self.objective = lm, objective
        self.text_config = lm.config.get_text_config()
        self.own_attention_name = self.text_config._attn_implementation
        self.make_tree: Callable[..., Tree] = DenseTree
        self.last_mlp: LastMlp | None = None
        self.group = group
        """The ranks that share each micro-batch while the model runs on trees. Its own attention shares nothing."""
        self.long_rope = LongRope(lm) if group else None
        self.source: SourceFiles | None = None
        """On the main rank, the files that the weights came from."""
        self.vision: Vision | None = None
        """In a run on pictures."""
        self.mixers = Mixers(lm)
        self.mixers.use(on_trees=False)
        blocks = routed_blocks(lm.get_decoder())
        self.balance = Balance(blocks, router_loss, per_choice) if blocks else None
        self.head_loss = HeadLoss.of(self.text_config)
        head = lm.get_output_embeddings()
        self.chunks_logits = _ends_in_plain_head(lm)
        if self.chunks_logits:
            # Calling the head once per chunk would make ranks with different counts of chunks gather differently.
            # This has ZeRO-3 gather it once, for the whole of this module's forward and backward passes.
            for parameter in head.parameters():
                deepspeed.zero.register_external_parameter(self, parameter)
        for name, part in lm.named_modules():  # peft's trained rows of a table read their parts' weights themselves
            for parameter in part.parameters() if name.endswith(".token_adapter") else ():
                deepspeed.zero.register_external_parameter(part, parameter)
        for layer in decoder_layers(lm):  # ZeRO-3 gathers it whole, as hooks on its parts would break its graph
            deepspeed.utils.set_z3_leaf_module(layer, True)
            layer.register_forward_pre_hook(_track_input, with_kwargs=True)

    def forward(
        self,
        ids: Tensor,
        labels: Tensor,
        loss_at: Tensor | None = None,
        depth: Tensor | None = None,
        end: Tensor | None = None,
        token_weights: Tensor | None = None,
        lengths: Tensor | None = None,
        weights: Tensor | None = None,
        objective: Loss | None = None,
        **fields: Tensor,
    ) -> dict[str, Tensor]:
        """The objective's sums for predicting `labels` from the tokens at `loss_at`, or from all.

        With `depth` and `end`, the one row of `ids` is a forest of prefix trees. `token_weights` say how much each
        token counts to the routers; without them, those with a loss count once. The rest is for `Vision`
        and `Targets`.

        The ranks of a group are all given the same. The run's sums count on the first of them, and the loss of each
        has the gradient through its own nodes. Another `objective` gives all of them the whole.
        """
        labels, balance = labels.flatten(), self.balance if self.training else None
        if balance and token_weights is None:
            token_weights = torch.zeros(ids.numel(), device=ids.device)
            token_weights[slice(None) if loss_at is None else loss_at] = 1
        pictures = {name: fields.pop(name) for name in list(fields) if self.vision and name.startswith(PICTURE)}
        stretch, inputs, loss_at = self._own_part(ids, loss_at, depth, end, pictures)
        with ExitStack() as stack:
            routing = {}
            if balance and token_weights is not None:
                routing = stack.enter_context(
                    balance.watching(stretch.own(token_weights) if stretch else token_weights)
                )
            head = self._head(inputs, labels[stretch.targets] if stretch else labels, loss_at)
        head = SharedHead(head, stretch) if stretch else head
        targets = Targets(
            labels, labels.new_tensor([len(labels)]) if lengths is None else lengths, head, weights, fields
        )
        sums = dict((objective or self.objective if len(labels) else sft)(targets))  # filler has no target
        if stretch and stretch.group.place and not objective:
            sums = {"loss": sums["loss"] - sums["loss"].detach()}
        sums |= routing
        if torch.is_grad_enabled() and not sums["loss"].requires_grad:  # ZeRO needs a backward pass of every rank
            sums["loss"] = sums["loss"] + targets.logprobs[:0].sum()
        if balance and (uneven := routing.get("router_loss")) is not None:  # trained on, but not in the logged loss
            sums["loss"] = sums["loss"] + balance.coefficient * (uneven - uneven.detach())
        return {name: total if name == "loss" else total.detach() for name, total in sums.items()}

    def _head(self, inputs: dict[str, object], labels_M: Tensor, loss_at: Tensor | None) -> Head:
        """This runs the layers."""
        targets = slice(None) if loss_at is None else loss_at
        if not self.chunks_logits:
            return WholeLogits(self.lm(**inputs).logits.flatten(0, 1)[targets], labels_M)
        hidden_MH = self.lm.base_model(**inputs).last_hidden_state.flatten(0, 1)[targets]
        head = self.lm.get_output_embeddings()
        bias_V = head.bias if hasattr(head, "bias") else head.original_module.bias
        return ChunkedHead(self.head_loss, hidden_MH, labels_M, head.weight, bias_V)

    def hidden_states(
        self,
        ids: Tensor,
        loss_at: Tensor | None = None,
        depth: Tensor | None = None,
        end: Tensor | None = None,
        **pictures: Tensor,
    ) -> Tensor:
        """Those of this rank's tokens. The states of tokens that are not at `loss_at` may be left unfinished."""
        _, inputs, _ = self._own_part(ids, loss_at, depth, end, pictures)
        hidden_BTH: Tensor = self.lm.base_model(**inputs).last_hidden_state
        return hidden_BTH

    def _own_part(
        self, ids: Tensor, loss_at: Tensor | None, depth: Tensor | None, end: Tensor | None, pictures: dict[str, Tensor]
    ) -> tuple[Stretch | None, dict[str, object], Tensor | None]:
        """This rank's stretch if the micro-batch is shared, the layers' inputs, and where in those a loss is taken."""
        inputs: dict[str, object] = {"input_ids": ids, "use_cache": False}
        stretch = Stretch(self.group, ids, loss_at, depth, end) if self.group and self.uses_trees else None
        if stretch:
            tree, loss_at = SharedTree(self.make_tree(stretch.depth, stretch.end), stretch.group), stretch.loss_at
            inputs |= {"input_ids": stretch.ids, "position_ids": stretch.own(stretch.depth)[None], "tree": tree}
        elif depth is not None and end is not None:
            # Among a probe's arbitrary ids, that of pictures stands for none.
            seen = self.vision.both_ways(self.vision.is_picture(ids[0]) & bool(pictures)) if self.vision else {}
            inputs |= {"position_ids": depth[None], "tree": self.make_tree(depth, end, **seen)}
            inputs |= self.mixers.inputs(depth)
        if self.vision and pictures:
            inputs |= self.vision.inputs(ids, "tree" in inputs, **pictures)
        if self.long_rope:
            self.long_rope.highest = stretch.depth.max() if stretch else None
        if self.last_mlp:
            self.last_mlp.choose(loss_at if "tree" in inputs else None)
        return stretch, inputs, loss_at

    @property
    def uses_trees(self) -> bool:
        return bool(self.text_config._attn_implementation == TREE_ATTENTION)

    def use_trees(self, on: bool) -> None:
        set_text_attention(self.lm, TREE_ATTENTION if on else self.own_attention_name)
        self.mixers.use(on)

    @contextmanager
    def own_attention(self) -> Iterator[None]:
        """Within this `lm` is as transformers has it, and each rank has all of its own tokens."""
        used_trees = self.uses_trees
        self.use_trees(False)
        if self.last_mlp:
            self.last_mlp.choose(None)
        if self.long_rope:
            self.long_rope.highest = None
        try:
            yield
        finally:
            self.use_trees(used_trees)


def _ends_in_plain_head(lm: PreTrainedModel) -> bool:
    """Any other weight after the last layer, such as a scale that starts at 1, would get no gradient from chunks."""
    head = lm.get_output_embeddings()
    known = {*lm.base_model.parameters(), *head.parameters()}
    is_linear = type(getattr(head, "original_module", head)).forward is nn.Linear.forward  # peft may have wrapped it
    return is_linear and all(weight in known for weight in lm.parameters() if weight.requires_grad)


def _track_input(
    layer: nn.Module, arguments: tuple[Any, ...], keywords: dict[str, Any]
) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """ZeRO-3 reduces a layer's gradients when that of its positional input is ready, or too soon if there is none,
    as in the first layer under LoRA. That layer then also shares the others' graph."""
    hidden, *others = arguments or (keywords.pop("hidden_states"),)
    if torch.is_grad_enabled() and not hidden.requires_grad:
        hidden = hidden.detach().requires_grad_()
    return (hidden, *others), keywords
