"""A conversation with a model, prompted as it was in training."""

from pathlib import Path
from typing import Any

import torch
from transformers import GenerationConfig

from shardtune.configs.chat import ChatSettings
from shardtune.configs.errors import UserError
from shardtune.configs.hub import at_revision
from shardtune.data.dialogue.render.chat import prompt_ids
from shardtune.data.dialogue.render.prompting import PROMPTING, Prompting
from shardtune.data.hub.models import model_file, pinned
from shardtune.data.tokenizer import load_tokenizer
from shardtune.trainers.distributed.backends import varying_shapes
from shardtune.trainers.lm import adapter_folder
from shardtune.trainers.lm.loading import load_config, load_pretrained


class Conversation:
    def __init__(self, settings: ChatSettings) -> None:
        folder = Path(settings.model).expanduser()
        if (folder / "model").is_dir():
            folder /= "model"
        name = str(folder) if folder.is_dir() else pinned(at_revision(settings.model, settings.revision), {})
        self.settings, name = settings, adapter_folder.fetched(name)
        config = load_config(name, settings.trust_remote_code)
        self.tokenizer = load_tokenizer(adapter_folder.tokenizer_of(name), settings.trust_remote_code)
        if not self.tokenizer.chat_template:
            raise UserError(f"{name} has no chat template, so it was not trained on dialogues.")
        prompting = model_file(name, PROMPTING)
        self.folder = prompting.parent if prompting else folder
        self.trained = Prompting.read(prompting) if prompting else None
        if settings.person and not self.trained:
            raise UserError(f"{name} was not trained by shardtune on dialogues, so it describes no --person.")
        self.name = self.trained.person(settings.person).name if self.trained else ""

        on_gpu = torch.cuda.is_available()
        options = {"dtype": "auto" if on_gpu else torch.float32, "device_map": "auto" if on_gpu else None}
        self.lm: Any = load_pretrained(name, config, options | {"trust_remote_code": settings.trust_remote_code})
        if Path(name, "generation_config.json").is_file():  # an adapter's stop tokens are not its base's
            self.lm.generation_config = GenerationConfig.from_pretrained(name)
        if settings.seed is not None:
            torch.manual_seed(settings.seed)
        self.start_over()

    def start_over(self) -> None:
        self.messages = [{"role": "system", "content": self.settings.system}] if self.settings.system else []

    def reply_to(self, text: str) -> str:
        """With no text, the model speaks first, or goes on."""
        self.messages += [{"role": "user", "content": text}] if text else []
        ids = torch.tensor([self._prompt()], device=self.lm.device)
        temperature = self.settings.temperature
        drawing = {"do_sample": True, "temperature": temperature} if temperature else {"do_sample": False}
        positions = getattr(self.lm.config.get_text_config(), "max_position_embeddings", None) or 2**31
        room = min(self.settings.max_new_tokens, positions - ids.shape[1])
        if room < 1:
            raise UserError("The conversation is longer than the model's positions.")
        with varying_shapes():
            output = self.lm.generate(ids, attention_mask=torch.ones_like(ids), max_new_tokens=room, **drawing)
        reply = str(self.tokenizer.decode(output[0, ids.shape[1] :], skip_special_tokens=True)).strip()
        self.messages.append({"role": "assistant", "content": reply})
        return reply

    def _prompt(self) -> list[int]:
        if self.trained is None:
            rendered: Any = self.tokenizer.apply_chat_template(self.messages, add_generation_prompt=True)
            return list(rendered["input_ids"])
        reserved = min(self.settings.max_new_tokens, self.trained.max_length // 4)
        return prompt_ids(self.folder, self.tokenizer, self.messages, self.settings.person, reply_tokens=reserved)
