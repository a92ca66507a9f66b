"""A conversation with a model, prompted as it was in training."""

from typing import Any

import torch

from shardtune.configs.commands import ChatSettings
from shardtune.configs.errors import UserError
from shardtune.data.dialogue.render.bound_template import BoundTemplate
from shardtune.data.dialogue.render.chat import Chat
from shardtune.trainers.distributed.hardware import varying_shapes
from shardtune.trainers.lm.trained import TrainedModel


class Conversation:
    def __init__(self, settings: ChatSettings, name: str) -> None:
        """`name` is the folder or hub name of the model that --model stands for."""
        self.settings = settings
        self.model = model = TrainedModel(name, settings.revision, settings.trust_remote_code, settings.cache_dir)
        self.tokenizer, trained = model.tokenizer, model.prompting
        if not self.tokenizer.chat_template:
            raise UserError(f"{model.name} has no chat template, so it was not trained on dialogues.")
        if settings.person and not trained:
            raise UserError(f"{model.name} was not trained by shardtune on dialogues, so it describes no --person.")
        given = ["task"] if settings.system else []
        self.chat = Chat(trained, self.tokenizer, trained.person(settings.person, given)) if trained else None
        self.name = self.chat.person.name if self.chat else ""
        self.lm = model.load(asked=settings)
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
        sampling = {"do_sample": True, "temperature": temperature} if temperature else {"do_sample": False}
        most = min(self.settings.max_new_tokens, self.model.positions - ids.shape[1])
        if most < 1:
            raise UserError("The conversation is longer than the model's positions.")
        with varying_shapes():
            output = self.lm.generate(
                ids, attention_mask=torch.ones_like(ids), max_new_tokens=most, tokenizer=self.tokenizer, **sampling
            )
        reply = str(self.tokenizer.decode(output[0, ids.shape[1] :], skip_special_tokens=True)).strip()
        self.messages.append({"role": "assistant", "content": reply})
        return reply

    def _prompt(self) -> list[int]:
        if self.chat is None:
            messages: list[Any] = self.messages
            if BoundTemplate(self.tokenizer, self.tokenizer.get_chat_template(), "", str).takes_parts:
                messages = [each | {"content": [{"type": "text", "text": each["content"]}]} for each in self.messages]
            rendered: Any = self.tokenizer.apply_chat_template(messages, add_generation_prompt=True)
            return list(rendered["input_ids"])
        reserved = min(self.settings.max_new_tokens, self.chat.renderer.max_length // 4)
        return self.chat.ids(self.messages, reply_tokens=reserved)
