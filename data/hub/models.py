"""The files of a model, which is a folder or a hub name. NAME@COMMIT holds a hub name to one commit."""

from pathlib import Path

from transformers.utils.hub import cached_file

from shardtune.configs.hub import at_revision, name_and_revision
from shardtune.data.hub.commits import Commits, commit_of
from shardtune.data.tokenizer import loading


def pinned(model: str, commits: Commits, what: str = "model") -> str:
    """A folder as it is, and a hub name as NAME@COMMIT."""
    if Path(model).is_dir():
        return model
    name, revision = name_and_revision(model)
    with loading(what, model):
        return at_revision(name, commit_of(name, revision, commits))


def model_file(model: str, file: str) -> Path | None:
    """None if the model has no such file. One on the hub is downloaded."""
    name, revision = name_and_revision(model)
    quietly = dict.fromkeys(("_raise_exceptions_for_missing_entries", "_raise_exceptions_for_connection_errors"), False)
    with loading("model", model):
        return Path(path) if (path := cached_file(name, file, revision=revision, **quietly)) else None
