"""What is compared: each trainer's jobs, and the rows of the table."""

import hashlib
import json
from dataclasses import asdict, dataclass, field, replace
from typing import Any, NamedTuple

MAX_LENGTH = 2048
AGENT_TRACES = "agent_traces.jsonl"
PROMPT_TOKENS, GROUP, REPLY_TOKENS = 1000, 8, 64
"""Of GRPO, whose samples are replies."""
QUESTIONS, EPOCHS_ON_PICTURES = 4, 3
"""A chat has so many questions on its picture, and each is a sample."""


@dataclass(frozen=True)
class Job:
    """One timed run."""

    trainer: str
    """shardtune, trl, trl_dpo, trl_gkd, trl_grpo, one_by_one or nanogpt."""
    data: str
    """A key of DIALOGUES or PAIRS, grpo, pictures, or tokens."""
    size: int
    """The samples in an epoch at most, or the tokens."""
    total: int
    """The samples in a step, or the tokens."""
    precision: str
    warm_steps: int
    timed_steps: int
    """At least. Whole epochs are timed, so that all trainers are timed on the same samples."""
    label: str = ""
    settings: dict[str, Any] = field(default_factory=dict)
    per_conversation: bool = False
    family: str = "qwen3"
    """The type of the model, for dialogues."""
    ranks: int = 1
    has_teacher: bool = False

    @property
    def key(self):
        """A kept result counts for this very job alone."""
        digest = hashlib.sha256(json.dumps(asdict(self), sort_keys=True).encode()).hexdigest()
        return f"{self.trainer}-{self.data}-{digest[:10]}"

    @property
    def unit(self):
        return "tokens" if self.data == "tokens" else "pairs" if self.data in PAIRS else "samples"

    def timed_epochs(self, steps_per_epoch):
        return -(-self.timed_steps // steps_per_epoch)


@dataclass(frozen=True)
class Row:
    name: str
    work: str
    against: str
    ours: list[Job]
    theirs: list[Job]
    """Each side is taken at the fastest of its jobs."""
    target: float | None = None
    in_no_more_memory: bool = False


class Dialogues(NamedTuple):
    file: str
    extractor: str
    template: str = "qwen3"
    """Qwen3's rewrites history, where it drops the think blocks. Qwen2.5's keeps it."""

    def __str__(self):
        what = "agent traces" if self.file == AGENT_TRACES else f"`{self.file}`"
        return f"{self.extractor}, {what}{'' if self.template == 'qwen3' else ', history kept'}"


DIALOGUES = {
    "expanded": Dialogues("users.json", "expanded"),
    "history": Dialogues("users.json", "expanded", "qwen2_5"),
    "agent": Dialogues(AGENT_TRACES, "expanded"),
    "continuation": Dialogues("users.json", "continuation"),
    "short": Dialogues("users_short.json", "expanded"),
}
PAIRS = {"dpo_last": "DPO, one pair a conversation", "dpo_turns": "DPO, a pair at each turn"}
MOST_TELLING_FIRST = [
    *("expanded", "continuation", "history", "distill", "dpo_turns", "agent", "zero3", "dpo_last"),  # compiled once
    *("pictures", "grpo", "qlora", "tokens", "qwen3_5", "gpt_oss", "lfm2", "sequence_parallel", "expert_parallel"),
]


def rows_of(scale):
    rows = [row for total in scale.totals for row in _dialogue_rows(scale, total)]
    steps = scale.timed_steps_if_shared // 2
    tokens = Job("", "tokens", steps * scale.tokens_a_step, scale.tokens_a_step, scale.precision, steps, steps)
    ours = _shardtune(tokens, scale.token_batch_sizes, scale)
    plain = [
        replace(tokens, trainer="nanogpt", label=f"{size} rows", settings={"batch_size": size})
        for size in scale.token_batch_sizes
    ]
    headline = rows[0]
    staged = [replace(job, label=f"{job.label}, ZeRO-3", settings=job.settings | _ZERO3) for job in headline.ours]
    return [
        *rows,
        Row("tokens", f"GPT-2, {tokens.total:,} tokens", "the compiled loop", ours, plain, scale.targets.get("tokens")),
        Row("zero3", f"{headline.work}, ZeRO-3", "our own ZeRO-2", staged, headline.ours, scale.targets.get("zero3")),
        _qlora_row(scale, headline),
        *_preference_rows(scale),
        _distillation_row(scale, headline),
        _grpo_row(scale),
        _pictures_row(scale),
        *_family_rows(scale, headline),
        *_parallel_rows(scale, rows),
    ]


def brief_rows(scale):
    """The rows that have a target, with each side at its likeliest setting, on less data and for fewer steps.

    The first is also run uncompiled, before all else: that gives a figure minutes sooner, and even if compiling fails.
    """
    total = scale.totals[0]
    samples = {data: min(count, total // 2 if data == "agent" else 2 * total) for data, count in scale.samples.items()}
    brief = replace(scale, samples=samples, totals=(total,), warm_steps=1, timed_steps=1, timed_steps_if_shared=8)
    rows = {row.name: replace(row, ours=row.ours[:1], theirs=row.theirs[:1]) for row in rows_of(brief) if row.target}
    first, *others = (rows[name] for name in MOST_TELLING_FIRST)
    [ours] = first.ours
    uncompiled = replace(ours, label=f"{ours.label}, uncompiled", settings=ours.settings | {"compile": "false"})
    return [replace(first, ours=[uncompiled, ours]), *others]


def restart_of(job):
    """The job's first step once more, when all caches are warm."""
    return replace(job, label=f"{job.label}, started again", warm_steps=0, timed_steps=0)


_FAMILIES = {"qwen3_5_text": "Qwen3.5", "gpt_oss": "gpt-oss", "lfm2": "LFM2"}
_ZERO3 = {"deepspeed": "zero3"}
_QLORA = {"load_in_4bit": True, "use_lora": True, "lora_rank": 16, "lora_alpha": 32}
"""On both sides the base is in NF4, and every linear layer but the head has an adapter."""


def _dialogue_rows(scale, total):
    targets = scale.targets if total == scale.totals[0] else {}
    for data, dialogues in DIALOGUES.items():
        work = f"{dialogues}, {min(total, scale.samples[data])} samples"
        alone = Job("trl", data, scale.samples[data], total, scale.precision, scale.warm_steps, scale.timed_steps)
        steps = min(scale.timed_steps_if_shared, 3 * -(-alone.size // total))
        shared = replace(alone, timed_steps=steps) if dialogues.extractor == "expanded" else alone
        ours = _shardtune(shared, scale.dialogue_batch_sizes, scale)
        masked = replace(shared, per_conversation=True), "TRL, a masked sequence per conversation"
        ways = {data: masked if data == "history" else (alone, "TRL, a sequence per sample")}
        if data == "expanded":
            ways["conversation"] = masked[0], f"{masked[1]} (another objective)"
        for name, (job, against) in ways.items():
            tuned = [replace(job, label=label, settings=settings) for label, settings in scale.trl.items()]
            memory_counts = name == "continuation" and bool(targets)
            yield Row(name, work, against, ours, tuned, targets.get(name), memory_counts)
            if name in ("expanded", "continuation"):
                yield Row(
                    f"{name}_defaults", work, f"{against}, at its defaults", ours, [replace(job, label="defaults")]
                )
        if data == "expanded" and scale.name == "cpu":
            plain = [replace(alone, trainer="one_by_one", label="eager")]
            yield Row("plain", work, "plain PyTorch, each sample alone", ours, plain)


def _qlora_row(scale, headline):
    """The compiler takes host memory, which counts on CPU. So there we also run without it."""

    def quantised(job, *remarks, **more):
        return replace(job, label=", ".join([job.label, "QLoRA", *remarks]), settings=job.settings | _QLORA | more)

    ours, theirs = ([quantised(job) for job in side] for side in (headline.ours, headline.theirs))
    if scale.name == "cpu":
        ours.append(quantised(headline.ours[-1], "uncompiled", compile="false"))
    target = scale.targets.get("qlora")
    return Row("qlora", f"{headline.work}, QLoRA", headline.against, ours, theirs, target, in_no_more_memory=True)


def _preference_rows(scale):
    total = scale.totals[0]
    for data, pairs in PAIRS.items():
        job = Job("trl_dpo", data, scale.samples[data], total, scale.precision, scale.warm_steps, scale.timed_steps)
        steps = min(scale.timed_steps_if_shared, 3 * -(-job.size // total))
        ours = _shardtune(replace(job, timed_steps=steps), scale.dialogue_batch_sizes, scale)
        tuned = [replace(job, label=label, settings=settings) for label, settings in scale.trl_dpo.items()]
        work = f"{pairs}, {min(total, job.size)} pairs"
        yield Row(data, work, "TRL's DPOTrainer", ours, tuned, scale.targets.get(data), in_no_more_memory=True)


def _distillation_row(scale, headline):
    ours = [replace(job, has_teacher=True) for job in headline.ours]
    if scale.name == "cpu":  # as for QLoRA
        least = ours[-1]
        ours.append(replace(least, label=f"{least.label}, uncompiled", settings=least.settings | {"compile": "false"}))
    job = replace(headline.theirs[0], trainer="trl_gkd", has_teacher=True)
    tuned = [replace(job, label=label, settings=settings) for label, settings in scale.trl_gkd.items()]
    work = f"distillation, {headline.work}"
    return Row("distill", work, "TRL's GKDTrainer", ours, tuned, scale.targets.get("distill"), in_no_more_memory=True)


def _grpo_row(scale):
    """The compiler takes host memory, which counts on CPU, and has no part in drawing."""
    total, sizes, plain = (GROUP, (1,), {"compile": "false"}) if scale.name == "cpu" else (8 * GROUP, (4, 8), {})
    job = Job("trl_grpo", "grpo", 2 * total, total, scale.precision, warm_steps=2, timed_steps=4)
    ours = _shardtune(job, sizes, replace(scale, shardtune=plain))
    tuned = [replace(job, label=label, settings=settings) for label, settings in scale.trl_grpo.items()]
    work = f"GRPO, {total} replies of {REPLY_TOKENS} tokens, {GROUP} to a prompt of {PROMPT_TOKENS:,}"
    return Row(
        "grpo", work, "TRL's GRPOTrainer, without vLLM", ours, tuned, scale.targets.get("grpo"), in_no_more_memory=True
    )


def _pictures_row(scale):
    """Both sides freeze the tower. TRL takes each chat as one sequence, so it too sees a picture once an epoch."""
    total, size = scale.totals[0], scale.samples["pictures"]
    steps = EPOCHS_ON_PICTURES * -(-size // total)
    job = Job("trl", "pictures", size, total, scale.precision, scale.warm_steps, steps, family="idefics3")
    ours = _shardtune(job, scale.dialogue_batch_sizes, scale)
    if scale.name == "cpu":  # as for GRPO
        ours = _shardtune(job, (1,), replace(scale, shardtune={"compile": "false"}))
    chats = replace(job, per_conversation=True)
    tuned = [replace(chats, label=label, settings=settings) for label, settings in scale.trl_pictures.items()]
    work = f"{EPOCHS_ON_PICTURES} epochs of {QUESTIONS} questions a picture, {min(total, size)} samples"
    return Row("pictures", work, "TRL, a masked sequence per chat", ours, tuned, scale.targets.get("pictures"), True)


def _family_rows(scale, headline):
    for family in scale.families:
        name, work = family.removesuffix("_text"), f"{headline.work}, {_FAMILIES[family]}"
        trees = replace(headline.ours[0], family=family)
        rows = replace(trees, timed_steps=scale.timed_steps)
        padded = [
            replace(job, label=f"{job.label}, padded", settings=job.settings | {"packing": "false"})
            for job in _shardtune(rows, scale.padded_batch_sizes, scale)
        ]
        ours = _shardtune(trees, sorted(scale.dialogue_batch_sizes), scale)
        yield Row(name, work, "our own padded rows", ours, padded, scale.targets.get(name), in_no_more_memory=True)


def _parallel_rows(scale, dialogue_rows):
    """Each is held against the same two ranks and micro-batches without its flag."""
    agent, expanded = (next(row for row in dialogue_rows if row.name == name) for name in ("agent", "expanded"))
    mixture = replace(expanded.ours[0], family="qwen3_moe", settings=expanded.ours[0].settings | _ZERO3)
    for name, work, job in (
        ("sequence_parallel", agent.work, agent.ours[0]),
        ("expert_parallel", f"{expanded.work}, Qwen3-MoE, ZeRO-3", mixture),
    ):
        plain = replace(job, label=f"{job.label}, 2 ranks", ranks=2)
        ours = replace(plain, label=f"{plain.label}, --{name} 2", settings=job.settings | {name: 2})
        yield Row(name, f"{work}, `--{name} 2`", "our own 2 ranks", [ours], [plain], scale.targets.get(name), True)


def _shardtune(job, batch_sizes, scale):
    """The micro-batch size is the one setting that is tuned."""
    return [
        replace(
            job, trainer="shardtune", label=f"--batch_size {size}", settings={"batch_size": size, **scale.shardtune}
        )
        for size in batch_sizes
    ]
