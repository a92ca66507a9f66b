"""The training loop: one for every task, and the same on every rank."""

import logging
from dataclasses import dataclass
from pathlib import Path

from shardtune.configs.errors import RunError
from shardtune.data.files import replacing_folder
from shardtune.trainers.engine import Engine
from shardtune.trainers.feed import feed
from shardtune.trainers.plan import Plan
from shardtune.trainers.progress import Progress
from shardtune.trainers.ranks import Ranks
from shardtune.trainers.speed import Speedometer
from shardtune.trainers.tracking import Tracker

log = logging.getLogger(__name__)


@dataclass
class Loop:
    plan: Plan
    engine: Engine
    ranks: Ranks
    tracker: Tracker
    progress: Progress
    model_folder: Path

    def run(self) -> None:
        settings, schedule, task, progress = self.plan.settings, self.plan.schedule, self.plan.task, self.progress
        if task.val is not None:
            self.tracker.record(step=0, epoch=0, figures=self.evaluate())

        numbers = range(progress.step + 1, schedule.total_steps + 1)
        shares = feed(task.train, ((step.epoch, step.positions) for step in map(schedule.step, numbers)), self.ranks)
        speedometer = Speedometer(self.ranks)
        for step in map(schedule.step, numbers):
            speedometer.start()
            share = next(shares)
            update = self.engine.update(share, step.learning_rate)
            progress.count_step(update.applied)

            figures = {
                "train/loss": update.loss,
                "train/lr": step.learning_rate,
                "train/grad_norm": update.grad_norm,
                "train/skipped_steps": progress.skipped_steps,
                **speedometer.read(share, task.flops(share)),
            }
            if step.evaluates:
                figures |= self.evaluate()
            self.tracker.record(step.number, step.epoch, figures)

            if not update.applied:
                self.tolerate_skipped_step()
            if progress.is_out_of_patience(settings.early_stopping_patience):
                log.info("Stopping early: val/loss did not improve in %d evaluations.", progress.stale_evaluations)
                break

        if progress.best_step is None:
            self.export()

    def evaluate(self) -> dict[str, float]:
        """Score every validation example once, and export the model if it is the best so far."""
        task, size = self.plan.task, self.plan.batching.examples_per_step
        with self.engine.inference():
            self.tracker.show(self.progress.step, task.generate(self.ranks))
            if task.val is None:
                return {}
            spans = ((1, range(len(task.val))[start : start + size]) for start in range(0, len(task.val), size))
            scores = task.scores(*self.engine.sums(feed(task.val, spans, self.ranks)))
        self.progress.count_evaluation(scores["loss"], self.plan.settings.early_stopping_threshold)
        if self.progress.best_step == self.progress.step:
            self.export()
        return {f"val/{name}": score for name, score in scores.items()}

    def export(self) -> None:
        weights = self.engine.full_weights()
        if not self.ranks.is_main:
            return
        if not all(tensor.isfinite().all() for tensor in weights.values()):
            raise RunError(f"The weights at step {self.progress.step} are not finite, and were not exported.")
        with replacing_folder(self.model_folder) as folder:
            self.plan.task.describe_model(folder)
            self.plan.task.write_weights(self.plan.settings, weights, folder)

    def tolerate_skipped_step(self) -> None:
        # fp16 finds its loss scale by halving it at each overflow, from 2^16.
        limit = 20 if self.plan.settings.precision == "fp16" else 5
        if self.progress.skipped_in_a_row >= limit:
            raise RunError(
                f"The gradient was not finite in {limit} steps in a row, up to step {self.progress.step}. "
                "Lower --learning_rate, raise --precision, or look for bad values in the data."
            )
        log.warning("Step %d was skipped: its gradient was not finite.", self.progress.step)
