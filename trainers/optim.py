"""Which weights are trained, and the optimiser that trains them: AdamW, or a user's.

ZeRO replaces the parameters of each group by flat pieces of them, and steps one piece at a time. So an optimiser must
update each element by itself, and keep all that it remembers in `state`. A user's is tried before weights load.
"""

import io
import logging
from collections.abc import Sequence
from fnmatch import fnmatchcase
from typing import Any
from weakref import WeakSet

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from shardtune.configs.errors import UserError, listed, suggestion
from shardtune.configs.optim import ADAM_OPTIONS, OptimizerSettings
from shardtune.configs.plugins import failure_in, load_plugin
from shardtune.configs.train import TrainSettings
from shardtune.configs.zero import read_zero_config
from shardtune.trainers.distributed.deepspeed_private import full_shape

log = logging.getLogger(__name__)

_ADAM_BYTES = 8
_TRIAL_SHAPES = ((128, 128), (5, 7))
"""Some optimisers factor or quantise only what is large."""
_TRIAL_CUT = 6000
_TRIAL_GRADIENTS = (1e-3, 1e-2, 1.0, 1e-4, 1e-2, 30.0, 1e-3, 1.0)
"""Their size in each step. It jumps, so that any clipping sets in."""

_SPARED = WeakSet[nn.Module]()


def freeze(network: nn.Module, patterns: Sequence[str]) -> None:
    """A pattern matches whole parts of a name, so layers.1 is not layers.10. Tied weights are frozen together."""
    weights = dict(network.named_parameters(remove_duplicate=False))
    for pattern in patterns:
        if not (matched := [name for name in weights if fnmatchcase(f".{name}.", f"*.{pattern}.*")]):
            parts = {part for name in weights for part in name.split(".")}
            raise UserError(
                f"--freeze {pattern} matches no weight. Give whole parts of a name, with * or [0-3] as in a shell. "
                f"The names are {listed(list(weights), 4)}.{suggestion(pattern, parts)}"
            )
        for name in matched:
            weights[name].requires_grad_(False)
    if patterns and not any(weight.requires_grad for weight in weights.values()):
        raise UserError(f"--freeze {' '.join(patterns)} leaves no weight to train.")


def spare_from_decay(part: nn.Module) -> None:
    """For weights that no gradient reaches, and that cannot be frozen. They then stay as they are."""
    _SPARED.update(part.modules())


def make_optimizer(network: nn.Module, settings: OptimizerSettings) -> Optimizer:
    """Each group has an `lr_factor`: its learning rate over the schedule's.

    It is made on stand-ins that have shapes and no values, since under ZeRO-3 the weights themselves are empty.
    """
    groups, weights = _groups(network, settings.weight_decay)
    peak = settings.learning_rate or 1.0
    if settings.optimizer == "adamw":
        betas = settings.adam_beta1, settings.adam_beta2
        optimizer: Optimizer = torch.optim.AdamW(groups, peak, betas, settings.adam_eps, fused=True)
    else:
        optimizer = _make_users(settings.optimizer, groups, peak)
    optimizer.state.clear()
    optimizer.param_groups[:] = [group for group in optimizer.param_groups if group["params"]]
    for group in optimizer.param_groups:
        group["params"] = [weights[stand_in] for stand_in in group["params"]]
        group["lr_factor"] = float(group["lr"]) / peak
    return optimizer


def _groups(network: nn.Module, weight_decay: float) -> tuple[list[dict[str, Any]], dict[Tensor, Tensor]]:
    """The decayed weights and the others, as stand-ins, and the weight that each stands for."""
    decayed: dict[str, Any] = {"params": [], "param_names": [], "weight_decay": weight_decay}
    others: dict[str, Any] = {"params": [], "param_names": [], "weight_decay": 0.0}
    weights: dict[Tensor, Tensor] = {}
    for name, weight in network.named_parameters():
        if weight.requires_grad:
            stand_in = nn.Parameter(torch.empty(full_shape(weight), dtype=torch.float32, device="meta"))
            owner = network.get_submodule(name.rpartition(".")[0])
            is_exempt = stand_in.ndim < 2 or name.endswith("bias") or "Norm" in type(owner).__name__ or owner in _SPARED
            group = others if is_exempt else decayed
            group["params"].append(stand_in)
            group["param_names"].append(name)
            weights[stand_in] = weight
    return [group for group in (decayed, others) if group["params"]], weights


def _make_users(reference: str, groups: list[dict[str, Any]], lr: float) -> Optimizer:
    make = load_plugin(reference, "--optimizer")
    given = sorted(id(weight) for group in groups for weight in group["params"])
    try:
        optimizer = make(groups, lr)
    except Exception as error:
        raise UserError(f"--optimizer {reference} raised {failure_in(reference, error)}") from error
    if not isinstance(optimizer, Optimizer) or not all(group.get("lr") is not None for group in optimizer.param_groups):
        raise UserError(f"--optimizer {reference} must return a torch.optim.Optimizer whose groups have an lr.")
    if sorted(id(weight) for group in optimizer.param_groups for weight in group["params"]) != given:
        raise UserError(
            f"--optimizer {reference} must take each weight of its groups once. To leave some untrained, use --freeze."
        )
    return optimizer


def check_optimizer(network: nn.Module, settings: TrainSettings) -> float:
    """Refuse one that ZeRO would change, or that ignores a flag. Gives the bytes of its state for a trained weight."""
    if (reference := settings.optimizer) == "adamw":
        return _ADAM_BYTES
    changed = settings.model_dump(exclude_defaults=True).keys()
    if flags := sorted(ADAM_OPTIONS & changed):
        raise UserError(
            f"--optimizer {reference} is not given --{', --'.join(flags)}. Set such values in its code, and leave "
            "them out of the command and the DeepSpeed file."
        )
    if flags := sorted(ADAM_OPTIONS & settings.given().keys()):  # at their defaults, as in a run's config.json
        log.warning("These have no effect on --optimizer %s: --%s.", reference, ", --".join(flags))
    optimizer = make_optimizer(network, settings)
    groups, _ = _groups(network, settings.weight_decay)
    has_decay = bool(groups[0]["weight_decay"])
    doubled = _make_users(reference, groups, 2 * (settings.learning_rate or 1.0))
    if {float(group["lr"]) for group in doubled.param_groups} >= {float(each["lr"]) for each in optimizer.param_groups}:
        raise UserError(f"--optimizer {reference} does not use its lr, so --learning_rate would have no effect.")

    if isinstance(optimizer, torch.optim.Adagrad) and type(optimizer) is not torch.optim.Adagrad:
        raise UserError(f"--optimizer {reference} is a subclass of Adagrad, which DeepSpeed would replace by Adagrad.")
    try:
        with torch.random.fork_rng([]):
            whole, cut = _Trial(network, settings, is_cut=False), _Trial(network, settings, is_cut=True)
    except (UserError, torch.OutOfMemoryError):
        raise
    except Exception as error:
        raise _refusal(reference, f"It raised {failure_in(reference, error)}") from error
    if not whole.update.isfinite().all() or not whole.update.any():
        raise UserError(f"--optimizer {reference} left made-up weights as they were, or not finite.")
    if not ((whole.update - cut.update).norm(dim=1) <= 1e-3 * whole.update.norm(dim=1)).all():
        raise _refusal(reference, "Its steps on matrices differ from those on flat pieces of them")
    if "weight_decay" in changed and has_decay:
        undecayed = _Trial(network, settings.model_copy(update={"weight_decay": 0.0}), is_cut=False)
        if undecayed.update.equal(whole.update):
            raise UserError(f"--optimizer {reference} ignores its groups' weight_decay. Give --weight_decay 0.")
    sizes = [sum(weight.numel() for weight in group["params"]) for group in optimizer.param_groups]
    return sum(size * each for size, each in zip(sizes, cut.state_bytes, strict=True)) / sum(sizes)


class _Trial:
    """A few steps on made-up weights: as plain PyTorch takes them, or cut up as by ZeRO, with a resume half way."""

    def __init__(self, network: nn.Module, settings: TrainSettings, is_cut: bool) -> None:
        self.network, self.settings, self.is_cut = network, settings, is_cut
        self.optimizer = make_optimizer(network, settings)
        offload = read_zero_config(settings.deepspeed)["zero_optimization"].get("offload_optimizer") or {}
        self.device = "cuda" if torch.cuda.is_available() and offload.get("device") != "cpu" else "cpu"
        self.generator = torch.Generator().manual_seed(0)
        start = [self._draw(0.1) for _ in self.optimizer.param_groups]
        self.weights = [[nn.Parameter(part) for part in self._parts(flat)] for flat in start]
        for step, size in enumerate(_TRIAL_GRADIENTS):
            if is_cut and step == len(_TRIAL_GRADIENTS) // 2:
                self._resume()
            self._step(size, hides_groups=step % 2 == 0)
        ends = [torch.cat([part.detach().flatten() for part in parts]) for parts in self.weights]
        self.update = torch.stack(ends) - torch.stack(start)
        """A row for each group."""

    @property
    def state_bytes(self) -> list[int]:
        """For an element of each group."""
        states = (self.optimizer.state[parts[0]].values() for parts in self.weights)
        return [sum(value.element_size() for value in state if is_per_element(value)) for state in states]

    def _draw(self, size: float) -> Tensor:
        """The values grow along it, so that no two parts have the same statistics."""
        count = sum(rows * columns for rows, columns in _TRIAL_SHAPES)
        return (size * torch.randn(count, generator=self.generator) * torch.linspace(0.1, 2, count)).to(self.device)

    def _parts(self, flat: Tensor) -> list[Tensor]:
        if self.is_cut:
            return [part.clone() for part in flat.tensor_split([_TRIAL_CUT])]
        parts = flat.split([rows * columns for rows, columns in _TRIAL_SHAPES])
        return [part.view(shape).clone() for part, shape in zip(parts, _TRIAL_SHAPES, strict=True)]

    def _step(self, size: float, hides_groups: bool) -> None:
        """Stages 1 and 2 hide the other groups from a step, and stage 3 empties them."""
        groups = self.optimizer.param_groups
        for group, parts in zip(groups, self.weights, strict=True):
            group |= {"params": [] if self.is_cut else parts, "lr": 0.05}
            for part, gradient in zip(parts, self._parts(self._draw(size)), strict=True):
                part.grad = gradient
        if not self.is_cut:
            self.optimizer.step()
            return
        for group, parts in zip(groups, self.weights, strict=True):
            self.optimizer.param_groups = [group] if hides_groups else groups
            for part in parts:
                group["params"] = [part]
                self.optimizer.step()
            group["params"] = []
        self.optimizer.param_groups = groups

    def _resume(self) -> None:
        for group, parts in zip(self.optimizer.param_groups, self.weights, strict=True):
            group["params"] = parts
        try:
            torch.save(self.optimizer.state_dict(), file := io.BytesIO())
            saved = torch.load(io.BytesIO(file.getvalue()), weights_only=True)["state"]
        except Exception as error:
            raise UserError(
                f"--optimizer {self.settings.optimizer} could not be resumed: its groups or its state hold objects "
                "that only a pickle can load. Keep tensors and Python's own numbers there."
            ) from error
        self.optimizer = make_optimizer(self.network, self.settings)
        for index, part in enumerate(part for parts in self.weights for part in parts):
            self.optimizer.state[part] = saved.get(index, {})
            for key, value in self.optimizer.state[part].items():
                is_scalar = value is None or isinstance(value, int | float) or getattr(value, "ndim", None) == 0
                if not is_scalar and getattr(value, "shape", None) != part.shape:
                    raise _refusal(
                        self.settings.optimizer, f"Its state {key!r} is neither a scalar nor like its weight"
                    )


def is_per_element(value: object) -> bool:
    """For a value in an optimiser's state. The others are scalars, such as the count of steps."""
    return isinstance(value, Tensor) and value.ndim > 0


def _refusal(reference: str, finding: str) -> UserError:
    return UserError(
        f"--optimizer {reference} cannot be used under ZeRO, which gives it flat pieces of the weights, one at a time. "
        f"{finding}. It must update each element by itself, as Muon, Adafactor and LAMB do not, draw no random "
        "numbers, and keep all that it remembers in `state[weight]`, made in its first step."
    )
