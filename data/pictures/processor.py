"""A model's own processor, which says what tokens and pixels a picture becomes."""

import json
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from shardtune.configs.errors import UserError, first_line, suggestion
from shardtune.configs.hub import name_and_revision
from shardtune.data.hub.models import model_file
from shardtune.data.storage.checksums import Checksum
from shardtune.data.tokenizer import loading

if TYPE_CHECKING:
    from PIL.Image import Image
    from torch import Tensor

FILES = ("processor_config.json", "preprocessor_config.json")


class Processed(NamedTuple):
    """Pictures in one row, with a few words before, between and after them."""

    inputs: dict[str, "Tensor"]
    """As the model takes them."""
    expansions: list[str]
    """The text that each picture's placeholder has become."""


class Processor:
    def __init__(self, model: str, token_id: int, options: Mapping[str, Any], trust_remote_code: bool) -> None:
        """The model puts a picture's features where the ids are `token_id`. `options` are for the image processor."""
        from transformers import AutoProcessor

        name, revision = name_and_revision(model)
        with loading("processor of", name):
            try:
                self.own: Any = AutoProcessor.from_pretrained(
                    name, revision=revision, trust_remote_code=trust_remote_code
                )
            except ImportError as error:
                raise UserError(
                    f"The processor of {name} lacks a package. Pictures need the extra `vision`: pip install pillow "
                    f"torchvision. {first_line(error).partition('. ')[0]}."
                ) from error
        if not all(getattr(self.own, part, None) for part in ("image_processor", "image_token")):
            raise UserError(f"{name} has no processor for pictures. Its preprocessor_config.json may be missing.")
        self.placeholder: str = self.own.image_token
        """What a chat template writes for a picture."""
        self.token_id, self.token = token_id, str(self.own.tokenizer.convert_ids_to_tokens(token_id))
        stated = [path.read_text() for file in FILES if (path := model_file(model, file))]
        self.digest = Checksum(json.dumps([stated, options], sort_keys=True).encode()).hexdigest()
        """Equal for equal settings, whatever libraries are installed."""
        self._expansions: dict[tuple[int, int], str] = {}
        self._set(options)

    @property
    def options(self) -> dict[str, Any]:
        """All those of the image processor, by which another gets the same."""
        images = self.own.image_processor
        stated = json.loads(images.to_json_string())
        return {name: stated[name] for name in stated.keys() & images.valid_kwargs.__annotations__.keys()}

    def process(self, images: Sequence["Image"]) -> Processed:
        """Several threads may call it."""
        text = "\nWhat is this?\n".join(["", *[self.placeholder] * len(images), ""])
        asked = {"add_special_tokens": False, "return_text_replacement_offsets": True, "return_tensors": "pt"}
        inputs = dict(self.own(text=[text], images=[list(images)], **asked))
        return Processed(inputs, [each["replacement"] for each in inputs.pop("text_replacement_offsets")[0]])

    def expansion(self, image: "Image") -> str:
        """It follows from the picture's size."""
        if image.size not in self._expansions:
            [self._expansions[image.size]] = self.process([image]).expansions
        return self._expansions[image.size]

    def save(self, folder: Path) -> None:
        """The run saves the tokenizer and the chat template, as it trained them."""
        self.own.to_json_file(folder / FILES[0])
        self.own.image_processor.save_pretrained(folder)

    def _set(self, options: Mapping[str, Any]) -> None:
        from PIL import Image

        images = self.own.image_processor
        known = images.valid_kwargs.__annotations__
        for name in sorted(options.keys() - known.keys()):
            raise UserError(f"--processor_kwargs: {type(images).__name__} has no {name}.{suggestion(name, known)}")
        try:
            self.own.image_processor = type(images).from_dict(images.to_dict(), **options)
            self.process([Image.new("RGB", (64, 64))])
        except Exception as error:  # each processor raises its own kinds
            cause = f"With these --processor_kwargs, {type(self.own).__name__}" if options else type(self.own).__name__
            raise UserError(f"{cause} fails on a picture: {first_line(error)}") from error
