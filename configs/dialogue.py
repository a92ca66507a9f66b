"""How dialogues become samples."""

from typing import Literal

from pydantic import Field

from shardtune.configs.base import FullPath, Settings


class SampleSettings(Settings):
    """Dialogue samples"""

    # Each of these changes the token ids, so each is part of the cache's fingerprint.
    extractor: Literal["continuation", "expanded"] = Field(
        "continuation", description="One sample per item, or also one for each earlier reply of the target."
    )
    target_speaker: str | None = Field(None, description="Whom the model learns to be, in items that do not say.")
    prompt_style: Literal["chat"] = Field("chat", description="Turns as messages, profile and task as system text.")
    max_context_turns: int | None = Field(None, ge=0, description="Keep only the last turns of each context.")
    chat_template: FullPath | None = Field(None, description="A Jinja file to use in place of the model's template.")
    enable_thinking: bool | None = Field(
        None, description="The thinking switch of templates that have one. Default: the template's own."
    )


class PackingSettings(Settings):
    """Dialogue batches"""

    share_prefixes: bool = Field(True, description="Compute the tokens that samples begin with in common once.")
    shuffle_unit: Literal["conversation", "sample"] = Field(
        "conversation", description="What is shuffled. Single samples mix more finely and share less."
    )
