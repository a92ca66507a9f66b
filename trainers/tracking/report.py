"""report.html: a run in one file that needs no network."""

import io
import json
from base64 import b64encode
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from jinja2 import Environment, StrictUndefined

from shardtune.data.storage.atomic import writing
from shardtune.trainers.checkpoints.run_folder import RunFolder
from shardtune.trainers.checkpoints.state import RunState
from shardtune.trainers.fast_paths import FastPaths
from shardtune.trainers.plan import Plan

_CHARTS = {
    "Loss": ("train/loss", "val/loss"),
    "Validation scores": ("val/accuracy", "val/macro_f1", "val/iou"),
    "Learning rate": ("train/lr",),
    "Gradient norm": ("train/grad_norm",),
    "Samples a second": ("train/samples_per_second",),
    "Tokens a second": ("train/tokens_per_second",),
    "Memory, GiB": ("memory/device_gib", "memory/host_gib"),
}


def write_report(plan: Plan, paths: FastPaths, state: RunState, folder: RunFolder, has_ended: bool) -> None:
    rows, generations = _lines(folder.metrics), _lines(folder.generations)
    best, unused = state.progress.best_step, plan.settings.unused(plan.settings.task)
    charts = {title: _chart(rows, names, best) for title, names in _CHARTS.items()}
    shown_steps = {best, *(each["step"] for each in generations[:1] + generations[-1:])}
    template = Path(__file__).with_name("report.html.jinja").read_text(encoding="utf-8")
    page = Environment(autoescape=True, undefined=StrictUndefined).from_string(template)
    text = page.render(
        name=plan.settings.wandb_run_name or folder.path.name,
        state=state,
        settings={name: value for name, value in state.settings.items() if name not in unused},
        has_ended=has_ended,
        last=next((row for row in reversed(rows) if row.get("train/loss") is not None), None),
        minutes=sum(row.get("train/step_seconds", 0) for row in rows) / 60,
        charts={title: chart for title, chart in charts.items() if chart},
        data_lines=plan.data.lines,
        paths=paths.rows(),
        generations=[each for each in generations if each["step"] in shown_steps],
    )
    with writing(folder.report):
        folder.report.write_text(text, encoding="utf-8", errors="replace")


def _lines(path: Path) -> list[dict[str, Any]]:
    return [json.loads(line) for line in path.read_bytes().splitlines()] if path.exists() else []


def _chart(rows: list[dict[str, Any]], names: Sequence[str], best_step: int | None) -> str | None:
    """An SVG image as a data address, or None if the run has no such metrics."""
    from matplotlib.figure import Figure  # slow to import
    from matplotlib.ticker import MaxNLocator

    series = {name: [(row["step"], row[name]) for row in rows if row.get(name) is not None] for name in names}
    series = {name: points for name, points in series.items() if any(value for _, value in points)}
    if not series:
        return None
    figure = Figure(figsize=(5.2, 3.0))
    axes = figure.add_axes((0.14, 0.16, 0.83, 0.77))
    for name, points in series.items():
        axes.plot(*zip(*points, strict=True), marker="." if len(points) < 60 else None, linewidth=1.2, label=name)
    if best_step is not None and "val/loss" in names:
        axes.axvline(best_step, color="grey", linestyle=":", label=f"best: step {best_step}")
    if not any(name.startswith("val/") for name in names):  # or a flat line would look like a trend
        axes.set_ylim(0, 1.1 * max(value for points in series.values() for _, value in points))
    axes.set_xlabel("step")
    axes.xaxis.set_major_locator(MaxNLocator(6, integer=True))
    axes.spines[["top", "right"]].set_visible(False)
    axes.grid(alpha=0.25)
    axes.legend(frameon=False, fontsize="small")
    figure.savefig(image := io.BytesIO(), format="svg", metadata={"Date": None})
    return f"data:image/svg+xml;base64,{b64encode(image.getvalue()).decode()}"
