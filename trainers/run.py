"""A training job from start to end."""

import logging
import shlex
from contextlib import ExitStack, nullcontext
from dataclasses import replace
from functools import partial
from pathlib import Path

from shardtune.configs.errors import RunError, UserError
from shardtune.configs.train import TrainSettings
from shardtune.data.storage.load_modes import place
from shardtune.trainers.callbacks.base import RunInfo
from shardtune.trainers.callbacks.dispatch import CallbackFailed, Callbacks
from shardtune.trainers.checkpoints.checkpointer import Checkpointer
from shardtune.trainers.checkpoints.folder import Checkpoint, Damaged
from shardtune.trainers.checkpoints.remote import Remote
from shardtune.trainers.checkpoints.resume import ResumePoint
from shardtune.trainers.checkpoints.run_folder import RunFolder
from shardtune.trainers.checkpoints.serving import with_model_to_use
from shardtune.trainers.checkpoints.state import RunState, TrainState
from shardtune.trainers.checkpoints.tensors import load_tensors
from shardtune.trainers.checkpoints.uploader import Uploader
from shardtune.trainers.distributed import torchrun
from shardtune.trainers.distributed.hardware import backends_for, smallest_device
from shardtune.trainers.distributed.ranks import Ranks
from shardtune.trainers.distributed.signals import Interrupted, Signals
from shardtune.trainers.engine import Engine
from shardtune.trainers.estimate.estimate import explaining_memory
from shardtune.trainers.lm.adapter_folder import base_of
from shardtune.trainers.loop import Loop
from shardtune.trainers.plan import Plan, make_plan
from shardtune.trainers.push import RunPusher
from shardtune.trainers.reference import with_reference
from shardtune.trainers.replies.rewards import RewardFailed
from shardtune.trainers.teaching import with_teacher
from shardtune.trainers.tower import store_tower_outputs

log = logging.getLogger(__name__)


def run_training(settings: TrainSettings) -> Path:
    """Train as `settings` say, or go on doing so, and return the run's folder. Call it on every rank."""
    pusher = RunPusher(settings)
    folder, lack = _run(settings, pusher)
    try:
        pusher.push()  # the other ranks do not wait for it, and torchrun would end it if they failed
    except RunError as error:
        raise type(error)(f"{lack or ''}\n{error}".strip()) from None
    if lack and (pusher.repository or not settings.push_to_hub):
        raise RunError(lack)
    return folder


def _run(settings: TrainSettings, pusher: RunPusher) -> tuple[Path, str | None]:
    """The finished run's folder, and why its --checkpoint_url lacks some of it, if it does."""
    ranks = Ranks.from_environment()
    with ranks.connected(), ExitStack() as held:
        settings, start = with_model_to_use(settings)
        if start.entry and settings.use_lora and not base_of(start.name):
            raise UserError(
                "An adapter needs its base for as long as it is used, and a checkpoint does not last. Make a model "
                "of it with `shardtune export --checkpoint`, and name that as --model."
            )
        resume, remote = _find(settings, ranks, held)
        resume = resume.verified(ranks).starting_from(start, settings.trust_remote_code)
        ranks.from_main(lambda: pusher.log_in(resume.folder.path))
        earlier = resume.earlier.train_settings() if resume.earlier else None
        plan = make_plan(settings, ranks.world_size, smallest_device(ranks), earlier)
        ranks.check_same("data", plan.source.fingerprint)
        ranks.check_same("commits of the hub", plan.settings.hub_commits)
        state = ranks.from_main(lambda: resume.state(plan))
        ranks.from_main(pusher.open)
        if remote and resume.is_behind:
            ranks.from_main(lambda: remote.restore(resume.begun or state))
        if ended := ranks.from_main(lambda: resume.ended_at(state)):
            log.info("This run is finished, after step %d. %s", ended.step, _result(plan, ended, resume.folder))
            return resume.folder.path, _send_the_rest(remote, plan, state, resume.checkpoint) if remote else None
        if remote and not resume.checkpoint:
            ranks.from_main(remote.check_may_start_afresh)

        callbacks = Callbacks(plan.settings, ranks, resume.folder.path)
        callbacks.restore(state.progress)
        for line in plan.lines():
            log.info(line)
        resume.announce()
        resume, state = _load(None, remote, plan, resume, state, callbacks)
        plan = held.enter_context(with_teacher(plan, ranks, resume.earliest_step))
        with explaining_memory(plan.settings), backends_for(plan.settings):
            progress, interruption, lack = _train(settings, plan, resume, state, callbacks, remote)
    if interruption:
        raise interruption

    if progress.best_step and progress.best_loss > progress.loss_to_beat:
        name, first = plan.settings.judged_by, plan.settings.as_loss(progress.loss_to_beat)
        best = "highest" if plan.settings.best_is_highest else "lowest"
        log.warning("%s was %s before training, at %.4f. Try a lower --learning_rate.", name, best, first)
    log.info("Done. %s", _result(plan, progress, resume.folder))
    return resume.folder.path, lack


def _find(settings: TrainSettings, ranks: Ranks, held: ExitStack) -> tuple[ResumePoint, Remote | None]:
    """What the run's folder holds, and its --checkpoint_url if it has one."""
    folder, is_restart = ranks.from_main(lambda: _claim(settings, held))
    if remote := Remote.open(settings, folder, ranks, held):
        folder = remote.folder
    elif ranks.world_size > ranks.local_size and settings.save_checkpoints:
        folder.check_shared(ranks)
    resume = ranks.from_main(
        lambda: ResumePoint.find(settings, folder, is_restart, remote.contents if remote else None)
    )
    return replace(resume, folder=folder), remote


def _claim(settings: TrainSettings, held: ExitStack) -> tuple[RunFolder, bool]:
    """With whether torchrun has restarted the job."""
    before_restart = torchrun.folder_before_restart(settings)
    path = before_restart or settings.output_dir
    folder = RunFolder(path) if path else RunFolder.new()
    held.enter_context(folder.claimed())
    folder.check_holds_nothing_else()
    return folder, before_restart is not None


def _send_the_rest(remote: Remote, plan: Plan, state: RunState, last: Checkpoint | None) -> str | None:
    """Of a finished run."""
    with Uploader(remote, plan.settings, state.wandb_id, last if last and not last.is_in_store else None) as uploader:
        return remote.ranks.first(uploader.wait())


def _train(
    settings: TrainSettings,
    plan: Plan,
    resume: ResumePoint,
    state: RunState,
    callbacks: Callbacks,
    remote: Remote | None,
) -> tuple[TrainState, RunError | None, str | None]:
    """A signal or a failed callback is returned and not raised, so that all ranks first leave in order."""
    folder, ranks = resume.folder, callbacks.ranks
    signals = Signals(ranks, _how_to_go_on(settings, folder))
    engine, source, memory = Engine(plan, ranks), plan.source, plan.estimate.memory
    with engine.inference():
        paths = plan.model.probe(engine.module, plan.settings.batch_size, ranks)
    paths = store_tower_outputs(plan, engine, paths)
    if taken := paths.line():
        log.debug("Fast paths: %s.", taken)
    plan, keep_reference = with_reference(plan, engine, plan.layout(ranks.rank, paths), folder.path)
    resume, state = _load(engine, remote, plan, resume, state, callbacks)
    needed = memory.peak - memory.weights
    mode = place(source.stored, plan.settings.load_mode, ranks, training_bytes=needed, host_work=source.host_work)
    paths, layout = paths.but(load_mode=mode), plan.layout(ranks.rank, paths)

    # Only now that all has loaded is the folder touched.
    ranks.from_main(lambda: folder.begin(state, plan.engine_config, resume.checkpoint))
    ranks.from_main(lambda: keep_reference(folder.path))
    if folder.keeps(ranks.rank) and not ranks.is_main:
        folder.begin_on_other_node(state)
    if ranks.local_rank == 0:
        torchrun.remember_run_folder(settings, folder.path)

    interruption: RunError | None = None
    lack = None
    uploader = Uploader(remote, plan.settings, state.wandb_id, resume.checkpoint) if remote else None
    with signals.deferred(), uploader or nullcontext():
        try:
            with (
                callbacks.running(RunInfo(plan, paths, folder, state)),
                Checkpointer(plan, engine, folder, state, resume.checkpoint, uploader) as checkpointer,
            ):
                Loop(plan, layout, engine, ranks, callbacks, checkpointer, signals, state.progress).run()
                callbacks.check(_after_failure(settings, plan, folder, state.progress))
                ranks.from_main(lambda: folder.end(state))
            lack = ranks.first(uploader.wait()) if uploader else None  # first, as `on_end` may switch the machine off
            callbacks.on_end(folder.path)
            callbacks.check(f"The run is finished all the same. {_result(plan, state.progress, folder)}")
        except (Interrupted, CallbackFailed) as error:
            interruption = error
        except RewardFailed as error:
            error.args = (f"{error}\n{_after_failure(settings, plan, folder, state.progress, 'function')}",)
            interruption = error
        ranks.wait_for_all()  # torchrun ends all ranks when one leaves
    engine.close()
    return state.progress, interruption, lack


def _load(
    engine: Engine | None, remote: Remote | None, plan: Plan, resume: ResumePoint, state: RunState, callbacks: Callbacks
) -> tuple[ResumePoint, RunState]:
    """Load the checkpoint, or else the first before it that loads on every rank, and give where that leaves the run.

    With no engine yet, it is only fetched.
    """
    while checkpoint := resume.checkpoint:
        try:
            checkpoint = remote.fetched(checkpoint) if remote else checkpoint
            resume = replace(resume, checkpoint=checkpoint)
            if engine:
                load_tensors(engine, checkpoint)
            break
        except Damaged as damage:
            resume = resume.fall_back(damage, callbacks.ranks)
        state = callbacks.ranks.from_main(partial(resume.state, plan))
        callbacks.restore(state.progress)
        resume.announce()
    return resume, state


def _how_to_go_on(settings: TrainSettings, folder: RunFolder) -> str:
    if not settings.save_checkpoints:
        return "Nothing was saved, as --save_checkpoints is false."
    added = []
    if settings.output_dir is None:
        added.append(f"--output_dir {shlex.quote(str(folder.path))}")
    if settings.resume == "never":
        added.append("--resume auto")
    return (
        f"Run the same command again with {' '.join(added)} to go on."
        if added
        else "Run the same command again to go on."
    )


def _after_failure(
    settings: TrainSettings, plan: Plan, folder: RunFolder, progress: TrainState, what: str = "callback"
) -> str:
    """What the failure of a callback or a reward function has left."""
    if not progress.step:
        return "Nothing has been trained yet."
    if not plan.settings.save_checkpoints:
        return f"The run ended after step {progress.step}, with no checkpoint. {_result(plan, progress, folder)}"
    return f"The run is saved after step {progress.step}. Fix the {what}. {_how_to_go_on(settings, folder)}"


def _result(plan: Plan, progress: TrainState, folder: RunFolder) -> str:
    if progress.best_step is None:
        return f"The model (last step) is in {folder.model.path}"
    best = f"{plan.settings.judged_by} {plan.settings.as_loss(progress.best_loss):.4f}"
    return f"The model (step {progress.best_step}, {best}) is in {folder.model.path}"
