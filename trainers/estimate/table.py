"""An estimate in words, as a table of the presets, and as JSON."""

from dataclasses import asdict
from datetime import timedelta
from typing import Any

from shardtune.configs.devices import GIB
from shardtune.configs.errors import in_units
from shardtune.configs.parallel import PARALLEL
from shardtune.trainers.estimate.estimate import PRESETS, Estimate
from shardtune.trainers.estimate.memory import bytes_of
from shardtune.trainers.fast_paths import FastPaths

_COLUMNS = ("weights", "gradients", "optimizer", "activations", "logits", "peak", "fits", "host", "checkpoint", "sent")
_HEADINGS = {"host": "RAM/node", "checkpoint": "disk/checkpoint", "sent": "sent/step"}


def as_json(estimate: Estimate) -> dict[str, Any]:
    return {
        "parameters": estimate.model.parameters,
        "trained_parameters": estimate.model.trained,
        "paths": {name: getattr(estimate.model.paths, name) for name in ("trees", "mixers", "why_not")},
        "device": estimate.device.name,
        "estimates": _rows(estimate),
        **({"four_bits": _four_bits(estimate)} if estimate.model.four_bits.parameters else {}),
    }


def model_text(estimate: Estimate) -> str:
    model, settings = estimate.model, estimate.settings
    trained = f" ({model.trained:,} trained)" if model.trained != model.parameters else ""
    return f"{settings.model}, {model.parameters:,} parameters{trained}, {settings.precision}"


def four_bits_text(estimate: Estimate) -> str:
    if not estimate.model.four_bits.parameters:
        return ""
    sizes = _four_bits(estimate)
    left = ", ".join(f"{kind} ({in_units(size)})" for kind, size in sizes["unquantised_bytes"].items())
    return f"{sizes['parameters']:,} parameters ({in_units(sizes['bytes'])}); not quantised: {left}"


def _four_bits(estimate: Estimate) -> dict[str, Any]:
    base, size = estimate.model.four_bits, bytes_of(estimate.settings.precision)
    return {
        "parameters": base.parameters,
        "bytes": base.parameters // 2 + base.scale_bytes,
        "unquantised_bytes": {kind: count * size for kind, count in base.unquantised.items()},
    }


def memory_text(estimate: Estimate) -> str:
    device, ranks = estimate.device, estimate.world_size
    per_rank, extras = " per rank" if ranks > 1 else "", ["offload"] if estimate.memory.offloaded else []
    extras += [f"--{name} {size}" for name in PARALLEL if (size := getattr(estimate.settings, name)) > 1]
    layout = f"ZeRO-{estimate.zero['stage']}" + (f" with {' and '.join(extras)}" if extras else "")
    return (
        f"about {in_units(estimate.memory.peak)} of {device.memory_gib:.1f} GiB{per_rank}, "
        f"{layout} on {ranks} x {device.name}{'' if estimate.fits else ': may not fit'}"
    )


def packing_text(paths: FastPaths) -> str:
    if paths.trees is None:
        return ""
    if not paths.trees:
        return f"padded rows, as {paths.why_not['trees']}"
    return (
        f"prefix trees, with convolutions and recurrences on their {paths.mixers}" if paths.mixers else "prefix trees"
    )


def lines(estimate: Estimate) -> list[str]:
    table = [["GiB per rank", *(_HEADINGS.get(column, column) for column in _COLUMNS), "time"]]
    for name, row in _rows(estimate).items():
        fits, mark = "yes" if row["fits"] else "no", "*" if name == estimate.settings.deepspeed else " "
        cells = [fits if column == "fits" else f"{row[f'{column}_bytes'] / GIB:.1f}" for column in _COLUMNS]
        is_timed = row["seconds"] is not None and row["seconds"] < timedelta.max.total_seconds()
        time = str(timedelta(seconds=round(row["seconds"]))) if is_timed else "-"
        table.append([f"{mark} {name}", *cells, time])
    widths = [max(map(len, column)) for column in zip(*table, strict=True)]
    return ["  ".join([row[0].ljust(widths[0]), *map(str.rjust, row[1:], widths[1:])]) for row in table]


def _rows(estimate: Estimate) -> dict[str, dict[str, Any]]:
    return {name: _row(estimate.but(deepspeed=name)) for name in (*PRESETS, estimate.settings.deepspeed)}


def _row(estimate: Estimate) -> dict[str, Any]:
    return {
        **{f"{part}_bytes": size for part, size in asdict(estimate.memory).items()},
        "peak_bytes": estimate.memory.peak,
        "fits": estimate.fits,
        **{name: getattr(estimate, name) for name in ("host_bytes", "checkpoint_bytes", "sent_bytes")},
        "seconds": estimate.seconds,
    }
