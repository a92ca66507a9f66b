"""The models and the data that all trainers are given. Each is made once, in the benchmark's folder."""

import json
import subprocess
import sys
from contextlib import contextmanager
from dataclasses import dataclass
from importlib.metadata import distribution
from pathlib import Path

import numpy as np

from benchmarks.measure import CORPORA
from benchmarks.peers import smolvlm
from benchmarks.peers.jobs import (
    AGENT_TRACES,
    DIALOGUES,
    GROUP,
    MAX_LENGTH,
    PAIRS,
    PROMPT_TOKENS,
    QUESTIONS,
    REPLY_TOKENS,
)
from benchmarks.peers.traces import SAMPLES_A_TRACE, agent_traces
from examples.pictures import draw
from examples.preference.make_pairs import make_pairs, read_conversations, write_pairs

PERSONA_CHAT = CORPORA / "persona_chat"
TOKENIZER = "HuggingFaceTB/SmolLM2-135M-Instruct"
IGNORED = -100


def gpu_names():
    """A line for each."""
    import torch

    return "\n".join(map(torch.cuda.get_device_name, range(torch.cuda.device_count())))


def stock_template(name="qwen3"):
    return Path(distribution("trl").locate_file(f"trl/chat_templates/{name}.jinja"))


@dataclass(frozen=True)
class Inputs:
    folder: Path
    corpus: Path = PERSONA_CHAT
    tokenizer: str = TOKENIZER

    def model(self, job):
        return self.folder / ("gpt2" if job.data == "tokens" else job.family)

    def teacher(self, job):
        return self.folder / f"{job.family}-teacher"

    def data(self, job):
        return self.folder / f"{job.data}-{job.size}.{'bin' if job.data == 'tokens' else 'jsonl'}"

    def flags(self, job):
        """What tells shardtune the job's model and data."""
        flags = {"model": self.model(job), "val_ratio": 0, "eval_generations": 0, "cache_dir": self.folder / "cache"}
        if job.data == "tokens":
            return flags | {"data": self.data(job)}
        if job.data == "grpo":
            flags |= {"objective": "grpo", "data": self.folder / f"{job.size}-prompts.jsonl", "max_length": MAX_LENGTH}
            flags |= {"reward_funcs": "benchmarks.peers.reward:even", "enable_thinking": "false"}
            return flags | {"num_generations": GROUP, "max_new_tokens": REPLY_TOKENS}
        if job.data == "pictures":
            return flags | {"data": self.folder / f"{job.size}-pictures.jsonl", "max_length": MAX_LENGTH}
        if job.data in PAIRS:
            flags |= {"objective": "dpo", "data": self.folder / f"{job.size}-{job.data}.jsonl"}
            return flags | {"enable_thinking": "false", "max_length": MAX_LENGTH}
        if job.has_teacher:
            flags |= {"objective": "distill", "teacher": self.teacher(job)}
        file, extractor, template = DIALOGUES[job.data]
        flags |= {"extractor": extractor, "max_samples": job.size, "chat_template": stock_template(template)}
        if file == AGENT_TRACES:
            return flags | {"data": self.folder / f"{job.size}-{file}", "max_length": MAX_LENGTH}
        return flags | {"data": self.corpus / file, "enable_thinking": "false", "max_length": MAX_LENGTH}

    def count(self, job):
        """The samples in an epoch, or the tokens."""
        return job.size if job.data in ("tokens", "grpo") else self.data(job).read_bytes().count(b"\n")

    def sequences(self, job):
        """shardtune's own samples, as `input_ids` and `labels`."""
        sequences = []
        for sample in map(json.loads, self.data(job).read_text().splitlines()):
            ids = sample["input_ids"]
            sequences.append({"input_ids": ids, "labels": np.where(sample["loss_mask"], ids, IGNORED).tolist()})
        return per_conversation(sequences) if job.per_conversation else sequences

    def chats(self, job):
        """With the whole paths of their pictures."""
        chats = map(json.loads, self.flags(job)["data"].read_text().splitlines())
        return [chat | {"images": [str(self.folder / path) for path in chat["images"]]} for chat in chats]

    def pairs(self, job):
        return [as_trl_pair(json.loads(line)) for line in self.data(job).read_text().splitlines()]

    def is_ready(self, job):
        return self.has_models(job) and self.data(job).exists()

    def has_models(self, job):
        return self.model(job).exists() and (not job.has_teacher or self.teacher(job).exists())

    def make(self, job, scale):
        if not self.model(job).exists():
            with _whole(self.model(job)) as folder:
                if job.data == "tokens":
                    write_gpt2(folder, scale.gpt2, scale.precision)
                elif job.data == "pictures":
                    tokenizer = _tokenizer(self.tokenizer, scale.smolvlm["vocab_size"], self.corpus, smolvlm.TEXTS)
                    config = smolvlm.describe(folder, tokenizer, stock_template("smolvlm_training"), **scale.smolvlm)
                    _write_random(config, folder, scale.precision)
                else:
                    shape = {"qwen3": scale.qwen3, "qwen3_moe": scale.qwen3_moe, **scale.families}[job.family]
                    write_chat_model(folder, shape, scale.precision, self.corpus, self.tokenizer, job.family)
        if job.has_teacher and not self.teacher(job).exists():
            with _whole(self.teacher(job)) as folder:
                write_teacher(folder, self.model(job), scale.qwen3 | scale.teacher, scale.precision)
        self.write_records(job)
        with _whole(self.data(job)) as path, path.open("wb") as file:
            if job.data == "tokens":  # one more, as the first token is no target
                np.random.default_rng(0).integers(scale.gpt2["vocab_size"], size=job.size + 1, dtype="<u2").tofile(file)
            else:
                command = [sys.executable, "-m", "shardtune.launch.preview", "--json", "--limit", "0"]
                subprocess.run([*command, *as_argv(self.flags(job))], stdout=file, check=True)

    def write_records(self, job):
        """Those that are drawn, or made from the corpus."""
        if job.data == "pictures":
            path = self.flags(job)["data"]
            draw.write(path, draw.chats(path.with_suffix(""), job.size // QUESTIONS, seed=0))
        if job.data == "agent":
            lines = [text for text in _texts(json.loads((self.corpus / "users.json").read_text())) if " " in text]
            traces = agent_traces(lines, -(-job.size // SAMPLES_A_TRACE))
            self.flags(job)["data"].write_text("".join(json.dumps(trace) + "\n" for trace in traces))
        if job.data == "grpo":
            self._write_prompts(job)
        if job.data in PAIRS:
            pairs = make_pairs(read_conversations(self.corpus / "users.json"), at_each_turn=job.data == "dpo_turns")
            write_pairs(pairs[: job.size], self.flags(job)["data"])

    def _write_prompts(self, job):
        """Stretches of the corpus, so that two prompts have only the template in common."""
        from transformers import AutoTokenizer

        def prompt(text):
            return [{"role": "user", "content": text}]

        tokenizer, count = AutoTokenizer.from_pretrained(self.model(job)), job.size // GROUP
        frame = tokenizer.apply_chat_template(prompt(""), add_generation_prompt=True, enable_thinking=False)
        text = " ".join(_texts(json.loads((self.corpus / "users.json").read_text())))
        ids, length = tokenizer.encode(text[: 10 * count * PROMPT_TOKENS]), PROMPT_TOKENS - len(frame["input_ids"])
        texts = (tokenizer.decode(ids[number * length :][:length]) for number in range(count))
        self.flags(job)["data"].write_text("".join(json.dumps({"prompt": prompt(each)}) + "\n" for each in texts))


def as_argv(flags):
    return [word for name, value in flags.items() for word in (f"--{name}", str(value))]


def as_trl_pair(preview):
    """One of shardtune's own pairs, as DPOTrainer has it after tokenising."""
    chosen, rejected, start = preview["input_ids"], preview["rejected_input_ids"], preview["loss_mask"].index(1)
    sides = {"chosen_ids": chosen[start:], "rejected_ids": rejected[start:]}
    return {"prompt_ids": chosen[:start], **sides, "length": max(len(chosen), len(rejected))}


def per_conversation(sequences):
    """Each conversation's last sample, with the replies of its earlier samples labelled where they stand in it.

    A conversation's samples follow one another. Where the template rewrites history, a reply stands where the
    two sequences part, which is before the end of its own prompt.
    """
    merged = []
    for sequence in reversed(sequences):
        ids, labels = sequence["input_ids"], sequence["labels"]
        reply = [label for label in labels if label != IGNORED]
        if merged:
            last = merged[-1]
            pairs = list(zip(ids[: -len(reply)], last["input_ids"], strict=False))
            start = next((place for place, (own, other) in enumerate(pairs) if own != other), len(pairs))
            span = slice(start, start + len(reply))
            if last["input_ids"][span] == reply and set(last["labels"][span]) == {IGNORED}:
                last["labels"][span] = reply
                continue
        merged.append({"input_ids": ids, "labels": list(labels)})
    return merged[::-1]


@contextmanager
def _whole(path):
    """What an interrupted call leaves is not taken for the finished thing."""
    partial = path.with_name(f"partial-{path.name}")
    yield partial
    partial.replace(path)


def _tokenizer(name, size, corpus, common):
    """Fitted to the corpus and to some `common` texts, a small vocabulary cuts them into about as many tokens."""
    from transformers import AutoTokenizer

    if len(tokenizer := AutoTokenizer.from_pretrained(name)) <= size:
        return tokenizer
    texts = [*_texts(json.loads((corpus / "users.json").read_text())), *(text * 1000 for text in common)]
    return tokenizer.train_new_from_iterator(texts, size, show_progress=False)


def write_chat_model(folder, shape, precision, corpus=PERSONA_CHAT, tokenizer_name=TOKENIZER, family="qwen3"):
    from transformers import AutoConfig

    common = ["<think>\n\n</think>\n\n", "system\nuser\nassistant\n"]
    tokenizer = _tokenizer(tokenizer_name, shape["vocab_size"], corpus, common)
    tokenizer.chat_template = stock_template().read_text()
    tokenizer.save_pretrained(folder)
    ids = {"bos_token_id": tokenizer.bos_token_id, "eos_token_id": tokenizer.eos_token_id}
    _write_random(AutoConfig.for_model(family, **shape, **ids, tie_word_embeddings=True), folder, precision)


def write_teacher(folder, student, shape, precision):
    from transformers import AutoTokenizer, Qwen3Config

    AutoTokenizer.from_pretrained(student).save_pretrained(folder)
    _write_random(Qwen3Config(**shape, tie_word_embeddings=True), folder, precision)


def write_gpt2(folder, shape, precision):
    from transformers import GPT2Config

    last = shape["vocab_size"] - 1
    _write_random(GPT2Config(**shape, bos_token_id=last, eos_token_id=last), folder, precision)


def _write_random(config, folder, precision):
    import torch
    from transformers import AutoModelForCausalLM, AutoModelForMultimodalLM

    torch.manual_seed(0)
    dtype = torch.bfloat16 if precision == "bf16" else torch.float32
    with torch.device("cuda" if torch.cuda.is_available() else "cpu"):
        kind = AutoModelForMultimodalLM if hasattr(config, "vision_config") else AutoModelForCausalLM
        model = kind.from_config(config, dtype=dtype)
    model.save_pretrained(folder)


def _texts(value):
    if isinstance(value, str):
        yield value
    elif isinstance(value, dict | list):
        for part in value.values() if isinstance(value, dict) else value:
            yield from _texts(part)
