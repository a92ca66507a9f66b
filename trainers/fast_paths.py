"""The record of which fast paths a job took, and why it left the others."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Literal, Self

Kernel = Literal["flex", "varlen", "dense"]
MixerMethod = Literal["nodes", "paths"]


@dataclass(frozen=True)
class FastPaths:
    """None stands for a path that the task does not have."""

    trees: bool | None = None
    """Dialogues are packed as prefix trees, and not padded."""
    kernel: Kernel | None = None
    """The attention kernel for those trees, and for any micro-batch that ranks share."""
    mixers: MixerMethod | None = None
    """Convolutions and recurrences run on the trees' nodes, or on each path from a root to a leaf."""
    mixer_kernels: bool | None = None
    """The packages with their fast kernels are installed."""
    short_last_mlp: bool | None = None
    """On trees, the last layer's MLP runs only for the tokens whose loss is taken."""
    sequence_parallel: int | None = None
    """So many ranks share each micro-batch."""
    tiled_mlp: bool | None = None
    """Their MLPs run on one tile of tokens at a time."""
    stored_vision: bool | None = None
    """The vision tower runs once for each picture, and its output is kept."""
    chunked_logits: bool | None = None
    compiled: bool | None = None
    """The layers and the loss are compiled for training."""
    graphs: int = 0
    """The graphs that were compiled, and checked, before step 1."""
    graph_breaks: int = 0
    """The places where those graphs end within a layer."""
    late_graphs: int = 0
    """The graphs that were compiled later."""
    uncompiled_calls: int = 0
    """The times that a layer or the loss met something that no graph was checked for, and ran as plain code."""
    load_mode: str | None = None
    why_not: dict[str, str] = field(default_factory=dict)
    """A path or a kernel that was left -> the reason."""
    format_version: int = 1

    def but(self, why_not: Mapping[str, str | None] | None = None, **changes: Any) -> Self:
        reasons = {path: reason for path, reason in (why_not or {}).items() if reason}
        return replace(self, why_not=self.why_not | reasons, **changes)

    def rows(self) -> dict[str, str]:
        """The record as the report shows it."""

        def said(value: object, path: str) -> str:
            return "yes" if value else f"no: {self.why_not[path]}"

        rows = dict[str, str]()
        if self.trees is not None:
            rows["prefix trees"] = said(self.trees, "trees")
        if self.kernel:
            left = [f"not {name}: {self.why_not[name]}" for name in ("flex", "varlen") if name in self.why_not]
            rows["attention kernel"] = "; ".join([self.kernel, *left])
        if self.mixers:
            left = [f"not nodes: {self.why_not['nodes']}"] if "nodes" in self.why_not else []
            rows["convolutions and recurrences"] = "; ".join([f"on {self.mixers}", *left])
        if self.mixer_kernels is not None:
            rows["their fast kernels"] = said(self.mixer_kernels, "mixer_kernels")
        if self.short_last_mlp is not None:
            rows["last MLP on targets alone"] = said(self.short_last_mlp, "short_last_mlp")
        if self.sequence_parallel:
            rows["sequence parallelism"] = f"{self.sequence_parallel} ranks share each micro-batch"
        if self.tiled_mlp is not None:
            rows["MLPs in tiles"] = said(self.tiled_mlp, "tiled_mlp")
        if self.stored_vision is not None:
            rows["vision tower once for each picture"] = said(self.stored_vision, "stored_vision")
        if self.chunked_logits is not None:
            rows["logits in chunks"] = said(self.chunked_logits, "chunked_logits")
        if self.compiled is not None:
            rows["compiled"] = said(self.compiled, "compiled")
        if self.compiled:
            rows["compiled"] += f", in {self.graphs} graphs; {self.uncompiled_calls:,} calls ran uncompiled"
        return rows | {"load mode": str(self.load_mode)}

    def line(self) -> str:
        taken = {
            f"prefix trees with {self.kernel} attention": self.trees,
            f"convolutions and recurrences on {self.mixers}": self.mixers,
            f"micro-batches shared by {self.sequence_parallel} ranks": self.sequence_parallel,
            "MLPs in tiles": self.tiled_mlp,
            "the vision tower once for each picture": self.stored_vision,
            "logits in chunks": self.chunked_logits,
            f"compiled layers ({self.graphs} graphs)": self.compiled,
        }
        return ", ".join(name for name, is_taken in taken.items() if is_taken)
