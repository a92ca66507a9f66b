"""A wandb project, written as NAME or TEAM/NAME."""

from typing import Annotated

from pydantic import AfterValidator

# wandb's own rules. It is too slow to import for asking.
_RESERVED, _MAX_LENGTH = "/\\#?%:", 128


def entity_and_project(text: str) -> tuple[str | None, str]:
    names = text.split("/", 1)
    for name in names:
        if not name.strip() or len(name) > _MAX_LENGTH or not name.isprintable() or set(name) & set(_RESERVED):
            raise ValueError(
                f"wandb takes a project as NAME or TEAM/NAME, each of 1 to {_MAX_LENGTH} printable characters "
                f"and none of {' '.join(_RESERVED)}"
            )
    return names[0] if names[1:] else None, names[-1]


def if_valid(stored: str | None) -> str | None:
    """Early releases stored any name."""
    try:
        return stored and _checked(stored)
    except ValueError:
        return None


def _checked(text: str) -> str:
    if text:
        entity_and_project(text)
    return text


WandbProject = Annotated[str, AfterValidator(_checked)]
