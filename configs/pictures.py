"""Pictures in the data, and the parts of a model that take them."""

from pydantic import Field, Json, JsonValue

from shardtune.configs.base import BoolOrAuto, FullPath, Settings


class PictureSettings(Settings):
    """Pictures"""

    image_dir: FullPath | None = Field(None, description="Where pictures' paths start. Default: the file's folder.")
    max_image_pixels: int = Field(
        100_000_000, ge=1, description="A picture with more pixels is refused before it is decoded."
    )
    processor_kwargs: dict[str, JsonValue] | Json[dict[str, JsonValue]] = Field(
        default_factory=dict,
        description="Settings of the model's image processor, as JSON, such as its size. The export keeps them.",
    )


class VisionSettings(Settings):
    """Training on pictures"""

    train_projector: BoolOrAuto = Field(
        None, description="Train what joins the vision tower to the text model. Default: auto, if there are pictures."
    )
    train_vision_tower: bool = Field(
        False, description="Train the vision tower too; under LoRA, with adapters. --from_scratch implies it."
    )
    vision_cache: bool = Field(
        True, description="Run a frozen tower once for each picture, and keep its output in --cache_dir."
    )
