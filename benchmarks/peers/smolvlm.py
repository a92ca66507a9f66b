"""The config and the processor of a model like SmolVLM-256M, made with no network."""

from itertools import product

from examples.pictures.draw import QUESTION, SIGNS

TEXTS = [f"User: {QUESTION.format(way)}\nAssistant:\n" for way in SIGNS]
_TILE, _PATCH, _SHUFFLE = 512, 16, 4
_END = "<end_of_utterance>"


def describe(folder, tokenizer, template, tower_layers, text_layers, vocab_size, tiles):
    """Saves the processor, and gives the config. `template` marks what TRL trains."""
    from transformers import Idefics3Config, Idefics3Processor
    from transformers.models.idefics3.image_processing_pil_idefics3 import Idefics3ImageProcessorPil

    places = [f"<row_{row}_col_{column}>" for row, column in product(range(1, tiles + 1), repeat=2)]
    tokenizer.add_tokens(["<global-img>", *places], special_tokens=True)
    sizes = {"size": {"longest_edge": tiles * _TILE}, "max_image_size": {"longest_edge": _TILE}}
    # TRL would also train the line break after a reply's end.
    tokenizer.chat_template = template.read_text().replace("\n{% endgeneration %}", "{% endgeneration %}{{ '\\n' }}")
    pixels = Idefics3ImageProcessorPil(**sizes, do_image_splitting=tiles > 1)
    processor = Idefics3Processor(pixels, tokenizer, (_TILE // _PATCH // _SHUFFLE) ** 2, tokenizer.chat_template)
    tokenizer.eos_token = _END
    processor.save_pretrained(folder)

    tower = {"hidden_size": 768, "intermediate_size": 3072, "num_attention_heads": 12, "image_size": _TILE}
    text = {"hidden_size": 576, "intermediate_size": 1536, "num_attention_heads": 9, "num_key_value_heads": 3}
    ids = {f"{name}_token_id": getattr(tokenizer, f"{name}_token_id") for name in ("bos", "eos", "pad")}
    text |= ids | {
        "model_type": "llama",
        "vocab_size": max(vocab_size, len(tokenizer)),
        "max_position_embeddings": 8192,
    }
    return Idefics3Config(
        vision_config=tower | {"num_hidden_layers": tower_layers, "patch_size": _PATCH},
        text_config=text | {"num_hidden_layers": text_layers},
        scale_factor=_SHUFFLE,
        image_token_id=processor.image_token_id,
        pad_token_id=tokenizer.pad_token_id,
    )
